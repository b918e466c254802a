// The admin API. Its OpenAPI document says what each field means.

/**
 * @typedef {{kind: "backends" | "listeners", name: string}} Subject
 * @typedef {{holder: string, what: string, peer?: string, age_ms?: number, idle_ms?: number,
 *   process?: {pid: number, name: string}}} Blocker
 * @typedef {{backend?: string, listener?: string, by: string}} About
 * @typedef {About & {verdict: string, at_unix_ms: number, elapsed_ms: number, finished: number,
 *   idle_closed: number, cut: number, blockers: Blocker[]}} Verdict
 * @typedef {{state: string, reasons: string[], deadline_ms: ?number, connections: number,
 *   pools: string[], blockers: Blocker[], warnings: string[], address: string}} Drainable
 * @typedef {Drainable & {healthy: boolean, check_error: ?string, in_flight: number,
 *   kernel_connections: ?number, weight?: number}} Backend
 * @typedef {Drainable & {name: string, protocol: string, tls: boolean, calls: number,
 *   errors: number}} Listener
 * @typedef {{name: string, protocol?: string, min_active?: number, available?: number,
 *   virtual?: ?string, backends: Backend[]}} Pool
 * @typedef {{pid: number, version: string, ready: boolean, steered: number,
 *   kernel: {mode: string, reason?: string}, listeners: Listener[], pools: Pool[],
 *   backends: Backend[], verdicts: Verdict[]}} Status
 */

const TOKEN = "ebbgate-token";

export class Unauthorized extends Error {}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
/** @param {string} token */
export const setToken = (token) => sessionStorage.setItem(TOKEN, token.trim());
export const forgetToken = () => sessionStorage.removeItem(TOKEN);

/** @type {(about: About) => Subject} */
export const subjectOf = ({ backend, listener = "" }) =>
  backend ? { kind: "backends", name: backend } : { kind: "listeners", name: listener };

/** @type {(subject: Subject) => string} */
export const pathOf = ({ kind, name }) => `${kind}/${encodeURIComponent(name)}`;

/**
 * @param {Subject} subject
 * @param {"drain" | "resume"} verb
 * @param {Record<string, string>} query
 */
export async function command(subject, verb, query = {}) {
  await request(`${pathOf(subject)}/${verb}?${new URLSearchParams(query)}`, { method: "POST" });
}

/**
 * Yields server-sent events, which EventSource cannot ask for with a token.
 * @param {string} sample How often to be sent the whole status.
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<[name: string, data: any]>}
 */
export async function* events(sample, signal) {
  const { body } = await request(`events?sample=${sample}`, { signal });
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const blocks = (unfinished + chunk.value).split("\n\n");
    unfinished = blocks.pop();
    for (const block of blocks) {
      const [, name, data] = block.match(/^event: (\w+)\ndata: (.*)$/s) ?? [];
      if (name) yield [name, JSON.parse(data)];
    }
  }
}

/** @type {(path: string, options: RequestInit) => Promise<Response>} */
async function request(path, options) {
  const headers = {
    authorization: `Bearer ${sessionStorage.getItem(TOKEN)}`,
    "ebbgate-caller": "status page",
  };
  const response = await fetch(`v1/${path}`, { ...options, headers });
  if (response.status === 401) throw new Unauthorized("The gateway does not accept that token.");
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
}
