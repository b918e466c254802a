// Updates elements in place, so that focus and selected text survive each new status.
// Whatever the gateway says is only ever set as text.

/** @type {(id: string) => HTMLElement} */
export const byId = (id) => document.getElementById(id);

/** @type {(root: Element, name: string) => HTMLElement} */
export const slot = (root, name) => root.querySelector(`[data-slot="${name}"]`);

/** @typedef {string | number | [text: string, tone: string]} Content */

/** @type {(element: HTMLElement, content: Content) => void} */
export function write(element, content) {
  const [text, tone] = Array.isArray(content) ? content : [content.toLocaleString()];
  if (element.textContent !== text) element.textContent = text;
  if (tone) element.dataset.tone = tone;
  else delete element.dataset.tone;
}

/** @type {(root: Element, contents: Record<string, Content>) => void} */
export function fill(root, contents) {
  for (const [name, content] of Object.entries(contents)) write(slot(root, name), content);
}

/**
 * Keeps one copy of a template in `parent` for each item.
 * @template T
 * @param {Element} parent
 * @param {string} template
 * @param {T[]} items
 * @param {(item: T, index: number) => string | number} keyOf
 * @param {(element: HTMLElement, item: T) => void} update
 */
export function repeat(parent, template, items, keyOf, update) {
  const keys = items.map((item, index) => String(keyOf(item, index)));
  const wanted = new Set(keys);
  const kept = new Map();
  for (const child of [...parent.children]) {
    if (wanted.has(child.dataset.key)) kept.set(child.dataset.key, child);
    else child.remove();
  }
  keys.forEach((key, index) => {
    const element = kept.get(key) ?? byId(template).content.firstElementChild.cloneNode(true);
    element.dataset.key = key;
    if (parent.children[index] !== element) parent.insertBefore(element, parent.children[index]);
    update(element, items[index]);
  });
}
