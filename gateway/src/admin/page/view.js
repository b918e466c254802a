// Shows a status, and what led up to it.

import { pathOf, subjectOf } from "./api.js";
import { byId, fill, repeat, slot } from "./dom.js";
import { drawDrain, drawSpark } from "./plot.js";
import { because, count, details, duration, MEANINGS, series, title, toned } from "./words.js";

/**
 * @import {Drainable, Listener, Pool, Status, Subject, Verdict} from "./api.js"
 * @import {Drain, History} from "./history.js"
 */

const MOST_BLOCKERS = 4;
const MOST_VERDICTS = 10;
const RATE_MS = 3_000;
const LIFTED_BY_RESUME = ["operator", "fleet", "read_only"];

/** @type {(status: Status, history: History, now: number) => void} */
export function render(status, history, now) {
  const { kernel, listeners } = status;
  fill(byId("masthead"), {
    process: series([status.version, location.host, `pid ${status.pid}`]),
    ready: status.ready ? ["ready", "good"] : ["not ready", "bad"],
    kernel:
      kernel.mode === "on"
        ? [`kernel on · ${count(status.steered, "connect")} steered`, "good"]
        : ["kernel off", "plain"],
  });
  slot(byId("masthead"), "kernel").title = kernel.reason ?? "";

  const strays = status.backends.filter((backend) => !backend.pools.length);
  const pools = status.pools.concat(strays.length ? { name: "In no pool", backends: strays } : []);
  const verdicts = status.verdicts.slice(0, MOST_VERDICTS);
  const byName = ({ name }) => name;
  const bySubject = ({ subject }) => pathOf(subject);
  const byPlace = (_, index) => index;
  repeat(byId("drains"), "drain", history.drains(), bySubject, (card, it) => showDrain(card, it, now));
  repeat(byId("pools"), "pool", pools, byName, (card, it) => showPool(card, it, history, now));
  repeat(byId("listeners"), "listener", listeners, byName, (row, it) => showListener(row, it, history));
  repeat(byId("verdicts"), "verdict", verdicts, byPlace, showVerdict);
}

/** @type {(card: HTMLElement, drain: Drain, now: number) => void} */
function showDrain(card, drain, now) {
  const shown = drain.blockers.slice(0, MOST_BLOCKERS);
  const more = drain.blockers.length - shown.length;
  fill(card, {
    name: title(drain.subject),
    origin: drain.by ? `asked by ${drain.by}` : because(drain.reasons),
    more: more ? `and ${more} more` : "",
    ...account(drain, now),
  });
  const showBlocker = (item, blocker) => fill(item, { what: blocker.what, details: details(blocker) });
  repeat(slot(card, "blockers"), "blocker", shown, (_, index) => index, showBlocker);
  drawDrain(slot(card, "plot"), drain, now);
}

/** @type {(drain: Drain, now: number) => Record<string, import("./dom.js").Content>} */
function account({ subject, samples, began, ended, deadline, verdict, isReopened }, now) {
  if (verdict) {
    const [word, tone] = toned(verdict.verdict);
    const isEmptyListener = subject.kind === "listeners" && word === "clean";
    const meaning = isEmptyListener ? "No clients left" : MEANINGS[word];
    return {
      state: [word, tone],
      headline: isReopened ? ["Resumed since", "plain"] : [meaning, tone],
      detail: series([
        `took ${duration(verdict.elapsed_ms)}`,
        `${verdict.finished} finished`,
        `${verdict.idle_closed} idle closed`,
        `${verdict.cut} cut`,
      ]),
    };
  }
  if (ended) return { state: ["ended", "plain"], headline: "No longer draining", detail: "" };
  const { work, links = 0 } = samples.at(-1) ?? {};
  return {
    state: toned("draining"),
    headline: work ? `Waiting for ${work} in flight` : `Waiting for ${count(links, "connection")}`,
    detail: series([
      `${duration(now - began)} so far`,
      deadline > now && `${duration(deadline - now)} to the deadline`,
    ]),
  };
}

/** @type {(card: HTMLElement, pool: Pool, history: History, now: number) => void} */
function showPool(card, { name, protocol, virtual, available, min_active, backends }, history, now) {
  const tone = available === backends.length ? "good" : "warn";
  const isShort = available < Math.max(min_active, 1);
  fill(card, {
    name,
    about: series([protocol, virtual && `virtual address ${virtual}`]),
    available: protocol ? [`${available} of ${backends.length} in service`, isShort ? "bad" : tone] : "",
  });
  const subject = ({ address }) => ({ kind: "backends", name: address });
  // One scale for the pool, so that its backends can be compared.
  const most = backends
    .flatMap((backend) => history.recent(subject(backend)))
    .reduce((most, { work }) => Math.max(most, work), 1);
  const isWeighted = backends.some(({ weight }) => weight !== backends[0].weight);
  const showBackend = (row, backend) => {
    showDrainable(row, subject(backend), backend);
    fill(row, {
      weight: isWeighted ? `×${backend.weight}` : "",
      health: backend.healthy ? "healthy" : [backend.check_error ?? "not checked yet", "bad"],
      work: backend.in_flight,
      kernel: backend.kernel_connections ?? "–",
    });
    drawSpark(slot(row, "spark"), history.recent(subject(backend)), most, now);
  };
  repeat(slot(card, "backends"), "backend", backends, ({ address }) => address, showBackend);
}

/** @type {(row: HTMLElement, listener: Listener, history: History) => void} */
function showListener(row, listener, history) {
  const subject = { kind: "listeners", name: listener.name };
  const samples = history.recent(subject);
  const last = samples.at(-1);
  const first = samples.find(({ at }) => at >= last.at - RATE_MS);
  // Counts start again with each process.
  const rate = Math.max(0, (1000 * (last.calls - first.calls)) / (last.at - first.at || 1));
  showDrainable(row, subject, listener);
  fill(row, {
    address: listener.address,
    route: `${listener.protocol}${listener.tls ? " + TLS" : ""} → ${listener.pools.join(", ")}`,
    rate: Math.round(rate),
    errors: listener.errors ? [listener.errors.toLocaleString(), "bad"] : 0,
  });
}

/** @type {(row: HTMLElement, subject: Subject, it: Drainable) => void} */
function showDrainable(row, subject, { state, reasons, warnings, connections }) {
  fill(row, {
    name: subject.name,
    state: toned(state),
    reasons: because(reasons),
    warnings: warnings.join("; "),
    connections,
  });
  const verb = reasons.some((reason) => LIFTED_BY_RESUME.includes(reason)) ? "Resume" : "Drain";
  const button = row.querySelector("button");
  if (button.textContent !== verb) button.textContent = verb;
  button.ariaLabel = `${verb} ${title(subject)}`;
  Object.assign(button.dataset, subject, { verb });
}

/** @type {(row: HTMLElement, verdict: Verdict) => void} */
function showVerdict(row, verdict) {
  const when = new Date(verdict.at_unix_ms);
  const isToday = when.toDateString() === new Date().toDateString();
  fill(row, {
    name: title(subjectOf(verdict)),
    verdict: toned(verdict.verdict),
    when: isToday ? when.toLocaleTimeString() : when.toLocaleString(),
    by: verdict.by,
    took: duration(verdict.elapsed_ms),
    finished: verdict.finished,
    idle: verdict.idle_closed,
    cut: verdict.cut,
  });
}
