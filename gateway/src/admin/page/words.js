// How figures, states and verdicts are put to a reader.

/** @import {Blocker, Subject} from "./api.js" */

const TONES = {
  starting: "bad",
  warming: "rising",
  active: "good",
  draining: "warn",
  drained: "idle",
  clean: "good",
  forced: "warn",
  unconfirmed: "bad",
  cancelled: "plain",
};

const REASONS = {
  operator: "by an operator",
  fleet: "across the fleet",
  unlisted: "no longer listed",
  read_only: "sent READONLY",
  emptied: "no backend left",
  stopping: "gateway stopping",
};

export const MEANINGS = {
  clean: "Safe to stop",
  forced: "No caller is waiting",
  unconfirmed: "Not known to be idle",
  cancelled: "Resumed meanwhile",
};

/** @type {(word: string) => [text: string, tone: string]} */
export const toned = (word) => [word, TONES[word]];

/** @type {(reasons: string[]) => string} */
export const because = (reasons) => reasons.map((reason) => REASONS[reason] ?? reason).join(", ");

/** @type {(subject: Subject) => string} */
export const title = ({ kind, name }) => (kind === "listeners" ? `listener ${name}` : name);

/** @type {(number: number, noun: string) => string} */
export const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;

/** @type {(parts: unknown[]) => string} */
export const series = (parts) => parts.filter(Boolean).join(" · ");

/** @type {(ms: number) => string} */
export function duration(ms) {
  if (ms < 1_000) return `${Math.round(ms)} ms`;
  if (ms < 120_000) return `${(ms / 1_000).toFixed(1)} s`;
  return `${Math.round(ms / 60_000)} min`;
}

/** @type {(blocker: Blocker) => string} */
export const details = ({ holder, peer, process, age_ms, idle_ms }) =>
  series([
    peer && `from ${peer}`,
    process && `${process.name}, pid ${process.pid}`,
    age_ms !== undefined && `${duration(age_ms)} old`,
    idle_ms !== undefined && `idle for ${duration(idle_ms)}`,
    holder !== "proxy" && holder,
  ]);
