// Follows the event stream, and carries out what the operator asks.

import { command, events, forgetToken, hasToken, setToken, subjectOf, Unauthorized } from "./api.js";
import { byId, write } from "./dom.js";
import { History } from "./history.js";
import { render } from "./view.js";
import { title } from "./words.js";

const SAMPLE = "200ms";
const RETRY_MS = 500;

const main = document.querySelector("main");
const unlock = byId("unlock");
const dialog = byId("confirm");
const order = dialog.querySelector("form");
const past = new History();
let following = new AbortController();

/** A hidden tab lets go of the stream, so that a forgotten one costs the gateway nothing. */
async function follow() {
  following.abort();
  following = new AbortController();
  const { signal } = following;
  if (!hasToken()) return lock("");
  while (!signal.aborted && !document.hidden) {
    try {
      for await (const [name, data] of events(SAMPLE, signal)) handle(name, data, performance.now());
    } catch (error) {
      if (signal.aborted) return;
      if (error instanceof Unauthorized) return lock(error.message);
      write(byId("link"), ["no answer, retrying", "bad"]);
      main.classList.add("stale");
    }
    await new Promise((wake) => setTimeout(wake, RETRY_MS));
  }
}

/** @type {(name: string, data: any, now: number) => void} */
function handle(name, data, now) {
  if (name === "drain") {
    past.handleDrain(data, now);
  } else if (name === "verdict") {
    past.handleVerdict(data, now);
    write(byId("announcement"), `${title(subjectOf(data))}: ${data.verdict}`);
  } else if (name === "status") {
    showUnlocked(true);
    write(byId("link"), ["live", "rising"]);
    main.classList.remove("stale");
    past.handleStatus(data, now);
    render(data, past, now);
  }
}

/** @param {string} why */
function lock(why) {
  following.abort();
  forgetToken();
  showUnlocked(false);
  for (const fact of byId("masthead").querySelectorAll("span")) write(fact, "");
  write(unlock.querySelector(".problem"), why);
  unlock.elements.token.focus();
}

/** @param {boolean} isUnlocked */
function showUnlocked(isUnlocked) {
  main.hidden = !isUnlocked;
  byId("lock").hidden = !isUnlocked;
  unlock.hidden = isUnlocked;
}

/** @param {import("./api.js").Subject} subject */
function confirmDrain(subject) {
  const problem = order.querySelector(".problem");
  order.reset();
  write(problem, "");
  write(byId("confirm-title"), `Drain ${title(subject)}?`);
  for (const field of order.querySelectorAll('[data-slot="backend-only"]')) {
    field.hidden = subject.kind !== "backends";
  }
  order.onsubmit = (event) => {
    event.preventDefault();
    const given = [...new FormData(order)].filter(([, value]) => value);
    command(subject, "drain", { ...Object.fromEntries(given), wait: "false" }).then(
      () => dialog.close(),
      (error) => write(problem, error.message),
    );
  };
  dialog.showModal();
}

/** A link may carry the token in its fragment, which no server or log ever sees. */
function start() {
  const [, token] = location.hash.match(/^#token=(.+)/) ?? [];
  if (token) {
    // A token is printable ASCII, which is also all that a header can carry. A stray % is itself.
    setToken(token.replace(/%([2-6][0-9a-f]|7[0-9a-e])/gi, (code) => decodeURIComponent(code)));
    history.replaceState(null, "", location.pathname);
  }
  follow();
}

main.addEventListener("click", ({ target }) => {
  const { verb, kind, name } = target.closest("button")?.dataset ?? {};
  if (verb) write(byId("problem"), "");
  if (verb === "Drain") confirmDrain({ kind, name });
  if (verb === "Resume") {
    command({ kind, name }, "resume").catch((error) => write(byId("problem"), error.message));
  }
});
unlock.addEventListener("submit", (event) => {
  event.preventDefault();
  setToken(unlock.elements.token.value);
  unlock.reset();
  follow();
});
order.elements.cancel.addEventListener("click", () => dialog.close());
byId("lock").addEventListener("click", () => lock(""));
document.addEventListener("visibilitychange", () => hasToken() && follow());
window.addEventListener("hashchange", start);
start();
