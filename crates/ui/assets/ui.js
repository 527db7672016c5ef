// @ts-check
// The server makes every page. This adds what needs no new one: checks while typing, and the live view.

const token = new URLSearchParams(location.search).get("token") ?? "";
const TYPING_PAUSE_MS = 250;
const POLL_MS = 500;

/**
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} kind
 * @returns {T}
 */
function one(selector, kind) {
  const found = document.querySelector(selector);
  if (found instanceof kind) return found;
  throw new Error(`the page has no ${selector}`);
}

/**
 * A refusal is thrown, in the server's words.
 * @template T
 * @param {string} method
 * @param {string} path
 * @param {object} [body]
 * @returns {Promise<T>}
 */
async function ask(method, path, body) {
  const request = { method, headers: { Authorization: `Bearer ${token}` }, body: body && JSON.stringify(body) };
  const answer = await fetch(`/api/${path}`, request).catch(() => {
    throw new Error("faultload ui does not answer; is it still running?");
  });
  if (answer.ok) return answer.json();
  throw new Error(answer.status === 400 ? (await answer.json()).error : await answer.text());
}

/** @param {unknown} error */
function reason(error) {
  return error instanceof Error ? error.message : String(error);
}

/** @param {HTMLFormElement} form */
function setUpEditor(form) {
  const [area, path] = [one("[name=text]", HTMLTextAreaElement), one("[name=path]", HTMLInputElement)];
  const [numbers, verdict, toLine] = ["#numbers", "#verdict", "#to-line"].map((it) => one(it, HTMLElement));
  let saved = { path: form.dataset.saved, text: area.value };
  let [mistaken, edits] = [0, 0];
  const draft = () => ({
    path: path.value,
    text: area.value,
    base: path.value === saved.path ? saved.text : null,
    template: form.dataset.template,
  });

  function number() {
    const lines = area.value.split("\n").length;
    // One more leaves room for a scroll bar.
    area.rows = Math.max(lines + 1, 12);
    numbers.replaceChildren(...Array.from({ length: lines }, (_, index) =>
      Object.assign(document.createElement("div"), {
        textContent: String(index + 1),
        className: index + 1 === mistaken ? "mistaken" : "",
      })));
  }

  /** @param {{valid: boolean, message: string, line?: number | null}} outcome */
  function show({ valid, message, line }) {
    verdict.textContent = message;
    verdict.className = `message ${valid ? "is-passed" : "is-failed"}`;
    mistaken = line ?? 0;
    toLine.hidden = !mistaken;
    number();
  }

  /** An answer about text that has changed since is dropped. @param {number} edit */
  async function check(edit) {
    if (edit !== edits) return;
    /** @type {Parameters<typeof show>[0]} */
    const outcome = await ask("POST", "check", draft()).catch((error) => ({ valid: false, message: reason(error) }));
    if (edit === edits) show(outcome);
  }

  /** @param {boolean} runs */
  async function save(runs) {
    const [sent, fields] = [draft(), Object.fromEntries(new FormData(form))];
    await ask("POST", "save", sent);
    saved = sent;
    history.replaceState(null, "", `?${new URLSearchParams({ path: sent.path, token })}`);
    if (!runs) return show({ valid: true, message: `Saved ${sent.path}`, line: mistaken });
    /** @type {{next: string}} */
    const started = await ask("POST", "start", { ...fields, by_hand: "by_hand" in fields });
    location.assign(started.next);
  }

  form.addEventListener("input", () => {
    number();
    setTimeout(check, TYPING_PAUSE_MS, ++edits);
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    edits++;
    save(event.submitter?.getAttribute("value") === "run")
      .catch((error) => show({ valid: false, message: reason(error), line: mistaken }));
  });
  form.addEventListener("keydown", (event) => {
    if (event.key !== "s" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    form.requestSubmit();
  });
  toLine.addEventListener("click", () => {
    const lines = area.value.split("\n").slice(0, mistaken);
    const end = lines.join("\n").length;
    area.focus({ preventScroll: true });
    area.setSelectionRange(end - (lines.at(-1)?.length ?? 0), end);
    numbers.querySelector(".mistaken")?.scrollIntoView({ block: "center" });
  });
  addEventListener("beforeunload", (event) => area.value !== saved.text && event.preventDefault());
  number();
  check(edits);
}

/** Puts new markup into an element, and keeps the reader's place in it. @param {HTMLElement} part @param {string} markup */
function redraw(part, markup) {
  const focusable = () => [...part.querySelectorAll("a, button, [tabindex]")];
  const focused = focusable().findIndex((it) => it === document.activeElement);
  const [id, step] = [document.activeElement?.id, part.querySelector(".chart")?.getAttribute("data-step")];
  part.innerHTML = markup;
  const next = focused < 0 ? null : (id && document.getElementById(id)) || focusable()[id ? 0 : focused];
  if (next instanceof HTMLElement) next.focus({ preventScroll: true });
  if (step) part.querySelector(".chart")?.setAttribute("data-step", step);
  part.querySelector(".log .scroller")?.scrollTo(0, Number.MAX_SAFE_INTEGER);
  document.dispatchEvent(new Event("redrawn"));
}

/** @param {HTMLElement} view */
function setUpLive(view) {
  const trouble = one("#trouble", HTMLElement);
  /** @type {Record<string, string>} */
  const drawn = {};
  let isCutOff = false;

  /** The log stands still while it is being read. @param {HTMLElement} part */
  const isHeld = (part) => part.id === "logs" && (part.matches(":focus-within") || part.querySelector("input")?.value);

  /** @returns {Promise<boolean>} whether the run has ended */
  async function refresh() {
    /** @type {{results: string, ended: boolean, progress: number, parts: Record<string, string>}} */
    const now = await ask("GET", "live");
    if (now.results !== view.dataset.results) location.reload();
    for (const [id, markup] of Object.entries(now.parts)) {
      const part = document.getElementById(id);
      if (part && drawn[id] !== markup && !isHeld(part)) redraw(part, drawn[id] = markup);
    }
    one("#progress", HTMLProgressElement).value = now.progress;
    if (now.ended) document.getElementById("by-hand")?.remove();
    return now.ended;
  }

  async function follow() {
    try {
      const hasEnded = await refresh();
      if (isCutOff) [trouble.textContent, isCutOff] = ["", false];
      if (hasEnded) return;
    } catch (error) {
      [trouble.textContent, isCutOff] = [reason(error), true];
    }
    setTimeout(follow, POLL_MS);
  }

  /** @param {string} method @param {string} path @param {object} [body] */
  async function act(method, path, body) {
    trouble.textContent = "";
    view.ariaBusy = "true";
    await ask(method, path, body).catch((error) => (trouble.textContent = reason(error)));
    view.ariaBusy = null;
  }

  view.addEventListener("click", ({ target }) => {
    if (!(target instanceof HTMLButtonElement)) return;
    if (target.id === "stop") act("POST", "stop");
    if (target.dataset.lift) act("DELETE", `faults/${target.dataset.lift}`);
  });
  view.addEventListener("submit", (event) => {
    event.preventDefault();
    act("POST", "faults", Object.fromEntries(new FormData(one("#fault", HTMLFormElement))));
  });
  view.addEventListener("change", ({ target }) => {
    if (!(target instanceof HTMLSelectElement) || target.name !== "kind") return;
    one("[name=keys]", HTMLInputElement).value = target.selectedOptions[0].dataset.keys ?? "";
    // It is the workload's, and no node's.
    if (target.value === "rate") one("#targets", HTMLSelectElement).value = "";
  });
  follow();
}

/** @param {HTMLFormElement} form */
function setUpQuery(form) {
  const area = one("[name=sql]", HTMLTextAreaElement);
  area.setSelectionRange(area.value.length, area.value.length);
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
}

if (document.getElementById("editor")) setUpEditor(one("#editor", HTMLFormElement));
if (document.getElementById("live")) setUpLive(one("#live", HTMLElement));
if (document.getElementById("query")) setUpQuery(one("#query", HTMLFormElement));
