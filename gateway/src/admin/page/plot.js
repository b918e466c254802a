// Work over time, as SVG.

import { MARGIN_MS, RECENT_MS } from "./history.js";
import { toned } from "./words.js";

/** @import {Drain, Sample} from "./history.js" */

const PADDING = { left: 44, right: 18, top: 30, bottom: 28 };
/** A deadline further off than this would flatten the drain against the left edge. */
const NEAR_DEADLINE_MS = 15_000;

/** @type {(svg: SVGElement, samples: Sample[], most: number, now: number) => void} */
export function drawSpark(svg, samples, most, now) {
  const { width, height } = svg.viewBox.baseVal;
  const x = (at) => width * (1 + (at - now) / RECENT_MS);
  const y = (work) => (height - 1) * (1 - work / most);
  svg.firstElementChild.setAttribute("d", area(samples, "work", x, y, height));
}

/** @type {(svg: SVGElement, drain: Drain, now: number) => void} */
export function drawDrain(svg, { samples, began, ended, deadline, verdict }, now) {
  const { left, top } = PADDING;
  const right = svg.clientWidth - PADDING.right;
  const bottom = svg.clientHeight - PADDING.bottom;
  const showsDeadline = !ended && deadline < now + NEAR_DEADLINE_MS;
  const first = began - MARGIN_MS;
  const last = ended ? ended + MARGIN_MS : Math.max(now + MARGIN_MS, showsDeadline ? deadline : 0);
  const most = Math.max(1, ...samples.flatMap(({ work = 0, links }) => [work, links]));
  const rise = Math.max(1, round(most / 4));
  const ceiling = rise * Math.ceil(most / rise);
  const x = (at) => left + (right - left) * Math.max(0, (at - first) / (last - first));
  const y = (value) => bottom - ((bottom - top) * value) / ceiling;

  const shapes = [];
  for (let value = 0; value <= ceiling; value += rise) {
    shapes.push(shape("line", { x1: left, x2: right, y1: y(value), y2: y(value) }));
    shapes.push(label(value.toLocaleString(), left - 8, y(value) + 4, "end"));
  }
  const run = round((last - first) / 7);
  for (let offset = 0; began + offset <= last; offset += run) {
    shapes.push(label(`${offset / 1000} s`, x(began + offset), bottom + 18, "middle"));
  }
  const mark = (at, [text, tone], anchor) => {
    const line = { x1: x(at), x2: x(at), y1: top - 18, y2: bottom, "data-tone": tone };
    const beside = x(at) + (anchor === "end" ? -5 : 5);
    shapes.push(shape("line", line), label(text, beside, top - 9, anchor, tone));
  };
  mark(began, ["drain", "plain"], x(began) > left + 10 ? "end" : "start");
  if (showsDeadline) mark(deadline, ["deadline", "bad"], "end");
  if (verdict) mark(ended, toned(verdict.verdict), right - x(ended) < 80 ? "end" : "start");
  shapes.push(
    shape("path", { class: "work area", d: area(samples, "work", x, y, bottom) }),
    shape("path", { class: "links", d: steps(samples, "links", x, y) }),
    shape("path", { class: "work", d: steps(samples, "work", x, y) }),
  );
  svg.replaceChildren(...shapes);
}

/** The least of 1, 2 and 5 times a power of ten that is no smaller. */
function round(/** @type {number} */ value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= value);
}

/**
 * Counts change in steps, so no slope is drawn between samples.
 * @typedef {(value: number) => number} Scale
 * @type {(samples: Sample[], field: "work" | "links", x: Scale, y: Scale) => string}
 */
function steps(samples, field, x, y) {
  return samples
    .filter((sample) => sample[field] !== undefined)
    .map(({ at, [field]: value }, index) => (index ? `H${x(at)}V` : `M${x(at)} `) + y(value))
    .join("");
}

/** @type {(samples: Sample[], field: "work", x: Scale, y: Scale, floor: number) => string} */
function area(samples, field, x, y, floor) {
  const outline = steps(samples, field, x, y);
  return outline && `${outline}V${floor}H${x(samples[0].at)}Z`;
}

/** @type {(text: string, x: number, y: number, anchor: string, tone?: string) => SVGElement} */
function label(text, x, y, anchor, tone = "plain") {
  const element = shape("text", { x, y, "text-anchor": anchor, "data-tone": tone });
  element.textContent = text;
  return element;
}

/** @type {(name: string, attributes: Record<string, string | number>) => SVGElement} */
function shape(name, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  return element;
}
