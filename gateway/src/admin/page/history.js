// What this tab has seen: recent figures for every subject, and the course of each drain.

import { pathOf, subjectOf } from "./api.js";

/**
 * @import {About, Blocker, Drainable, Status, Subject, Verdict} from "./api.js"
 * @typedef {{at: number, work?: number, links: number, calls?: number}} Sample
 * @typedef {{subject: Subject, began: number, samples: Sample[], reasons: string[],
 *   blockers: Blocker[], by?: string, deadline?: number, lastSeen?: number, ended?: number,
 *   verdict?: Verdict, isReopened?: boolean}} Drain
 */

export const RECENT_MS = 30_000;
/** How much of the time before and after a drain its plot shows. */
export const MARGIN_MS = 1_500;
/** A status and an event that are this close may have arrived in either order. */
const CROSSING_MS = 500;
const MOST_SAMPLES = 1_000;
const MOST_DRAINS = 4;

export class History {
  /** @type {Map<string, Sample[]>} */
  #recent = new Map();
  /** @type {Map<string, Drain>} */
  #drains = new Map();

  /** @type {(subject: Subject) => Sample[]} */
  recent(subject) {
    return this.#recent.get(pathOf(subject)) ?? [];
  }

  /** Those under way, or else the last to end. */
  drains() {
    const all = [...this.#drains.values()].reverse();
    const running = all.filter((drain) => !drain.ended);
    const latest = () => all.sort((a, b) => b.ended - a.ended).slice(0, 1);
    return running.length ? running.slice(0, MOST_DRAINS) : latest();
  }

  /** @type {(status: Status, at: number) => void} */
  handleStatus({ backends, listeners }, at) {
    const recent = new Map();
    const note = (subject, seen, sample) => {
      const kept = this.recent(subject).filter((old) => old.at > at - RECENT_MS);
      recent.set(pathOf(subject), [...kept, sample]);
      this.#follow(subject, seen, sample);
    };
    for (const it of backends) {
      const links = Math.max(it.connections, it.kernel_connections ?? 0);
      note({ kind: "backends", name: it.address }, it, { at, work: it.in_flight, links });
    }
    for (const it of listeners) {
      note({ kind: "listeners", name: it.name }, it, { at, links: it.connections, calls: it.calls });
    }
    this.#recent = recent;
    const shown = this.drains();
    for (const [path, drain] of this.#drains) {
      if (!recent.has(path)) drain.ended ??= at;
      if (drain.ended && !shown.includes(drain)) this.#drains.delete(path);
    }
  }

  /** @type {(event: About & {timeout_ms: number}, at: number) => void} */
  handleDrain(event, at) {
    const subject = subjectOf(event);
    const known = this.#drains.get(pathOf(subject));
    const drain = known && !known.ended ? known : this.#begin(subject, at);
    Object.assign(drain, { by: event.by, deadline: at + event.timeout_ms });
  }

  /** @type {(verdict: Verdict, at: number) => void} */
  handleVerdict(verdict, at) {
    const subject = subjectOf(verdict);
    const drain = this.#drains.get(pathOf(subject)) ?? this.#begin(subject, at);
    const began = at - verdict.elapsed_ms;
    Object.assign(drain, { verdict, by: verdict.by, began, ended: at, blockers: verdict.blockers });
    // These verdicts say that nothing is left, which no sample could say as promptly.
    if (verdict.verdict === "clean" || verdict.verdict === "forced") {
      drain.samples.push({ at, work: verdict.backend ? 0 : undefined, links: 0 });
    }
  }

  /** @type {(subject: Subject, at: number) => Drain} */
  #begin(subject, at) {
    const samples = this.recent(subject).filter((sample) => sample.at >= at - MARGIN_MS);
    const drain = { subject, began: at, samples, reasons: [], blockers: [] };
    this.#drains.delete(pathOf(subject));
    this.#drains.set(pathOf(subject), drain);
    return drain;
  }

  /** @type {(subject: Subject, seen: Drainable, sample: Sample) => void} */
  #follow(subject, seen, sample) {
    const { at } = sample;
    const isDraining = seen.state === "draining";
    let drain = this.#drains.get(pathOf(subject));
    if (!seen.reasons.length && at > drain?.ended + CROSSING_MS) drain.isReopened = true;
    // Not every drain is announced: some begin by themselves, or before this page was opened.
    const isOver = !drain || at > drain.ended + MARGIN_MS;
    const isOverdue = drain?.verdict?.verdict === "unconfirmed" && !drain.isReopened;
    if (isOver && isDraining && !isOverdue) {
      drain = this.#begin(subject, at);
    } else if (isOver) {
      return;
    }
    if (drain.samples.length >= MOST_SAMPLES) {
      drain.samples = drain.samples.filter((_, index) => index % 2 === 0);
    }
    drain.samples.push(sample);
    if (drain.ended) return;
    Object.assign(drain, { reasons: seen.reasons, blockers: seen.blockers });
    if (seen.deadline_ms) drain.deadline = at + seen.deadline_ms;
    if (isDraining) drain.lastSeen = at;
    else if (at > (drain.lastSeen ?? drain.began) + CROSSING_MS) drain.ended = at;
  }
}
