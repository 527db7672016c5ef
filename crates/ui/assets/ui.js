// @ts-check
// The server renders every page. This script adds what happens within one: checks while typing, and the live view.

const token = new URLSearchParams(location.search).get("token") ?? "";
const TYPING_PAUSE_MS = 250;
const POLL_MS = 500;

/**
 * Returns the element that matches the selector, which must exist and be of this kind.
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} kind
 * @returns {T}
 */
function requireElement(selector, kind) {
  const found = document.querySelector(selector);
  if (found instanceof kind) return found;
  throw new Error(`the page has no ${selector}`);
}

/**
 * Calls an action of the server's API. If the server refuses, this throws an error with the server's message.
 * @template T
 * @param {string} method
 * @param {string} path
 * @param {object} [body]
 * @returns {Promise<T>}
 */
async function callApi(method, path, body) {
  const request = { method, headers: { Authorization: `Bearer ${token}` }, body: body && JSON.stringify(body) };
  const answer = await fetch(`/api/${path}`, request).catch(() => {
    throw new Error("faultload ui does not answer; is it still running?");
  });
  if (answer.ok) return answer.json();
  throw new Error(answer.status === 400 ? (await answer.json()).error : await answer.text());
}

/** @param {unknown} error */
function errorMessage(error) {
  return error instanceof Error ? error.message : String(error);
}

/** @param {HTMLFormElement} form */
function setUpEditor(form) {
  const area = requireElement("[name=text]", HTMLTextAreaElement);
  const path = requireElement("[name=path]", HTMLInputElement);
  const numbers = requireElement("#numbers", HTMLElement);
  const verdict = requireElement("#verdict", HTMLElement);
  const toLine = requireElement("#to-line", HTMLElement);
  let saved = { path: form.dataset.saved, text: area.value };
  /** The number of the line that has a mistake, or 0 if none has. */
  let errorLine = 0;
  /** The count of edits so far, by which a check can tell that its text is out of date. */
  let edits = 0;
  const draft = () => ({
    path: path.value,
    text: area.value,
    base: path.value === saved.path ? saved.text : null,
    template: form.dataset.template,
  });

  function drawLineNumbers() {
    const lines = area.value.split("\n").length;
    // The extra row leaves room for a scroll bar.
    area.rows = Math.max(lines + 1, 12);
    numbers.replaceChildren(...Array.from({ length: lines }, (_, index) =>
      Object.assign(document.createElement("div"), {
        textContent: String(index + 1),
        className: index + 1 === errorLine ? "error-line" : "",
      })));
  }

  /** @param {{valid: boolean, message: string, line?: number | null}} outcome */
  function show({ valid, message, line }) {
    verdict.textContent = message;
    verdict.className = `message ${valid ? "is-passed" : "is-failed"}`;
    errorLine = line ?? 0;
    toLine.hidden = !errorLine;
    drawLineNumbers();
  }

  /** Has the server check the text after this edit, unless the text has changed again. @param {number} edit */
  async function check(edit) {
    if (edit !== edits) return;
    /** @type {Parameters<typeof show>[0]} */
    const outcome = await callApi("POST", "check", draft())
      .catch((error) => ({ valid: false, message: errorMessage(error) }));
    if (edit === edits) show(outcome);
  }

  /** @param {string | null | undefined} action the value of the button that was pressed */
  async function save(action) {
    const sent = draft();
    const fields = Object.fromEntries(new FormData(form));
    await callApi("POST", "save", sent);
    saved = sent;
    history.replaceState(null, "", `?${new URLSearchParams({ path: sent.path, token })}`);
    if (action !== "run" && action !== "search") {
      return show({ valid: true, message: `Saved ${sent.path}`, line: errorLine });
    }
    const search = action === "search" ? { search_time: fields.time } : {};
    /** @type {{next: string}} */
    const started = await callApi("POST", "start", { ...fields, ...search, by_hand: "by_hand" in fields });
    location.assign(started.next);
  }

  form.addEventListener("input", () => {
    drawLineNumbers();
    setTimeout(check, TYPING_PAUSE_MS, ++edits);
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    edits++;
    save(event.submitter?.getAttribute("value"))
      .catch((error) => show({ valid: false, message: errorMessage(error), line: errorLine }));
  });
  form.addEventListener("keydown", (event) => {
    if (event.key !== "s" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    form.requestSubmit();
  });
  toLine.addEventListener("click", () => {
    const lines = area.value.split("\n").slice(0, errorLine);
    const end = lines.join("\n").length;
    area.focus({ preventScroll: true });
    area.setSelectionRange(end - (lines.at(-1)?.length ?? 0), end);
    numbers.querySelector(".error-line")?.scrollIntoView({ block: "center" });
  });
  addEventListener("beforeunload", (event) => area.value !== saved.text && event.preventDefault());
  drawLineNumbers();
  check(edits);
}

/**
 * Replaces an element's content, and keeps the keyboard focus and the chart's cursor where they were.
 * @param {HTMLElement} part @param {string} markup
 */
function redraw(part, markup) {
  const focusable = () => [...part.querySelectorAll("a, button, [tabindex]")];
  const focused = focusable().findIndex((element) => element === document.activeElement);
  const id = document.activeElement?.id;
  const step = part.querySelector(".chart")?.getAttribute("data-step");
  part.innerHTML = markup;
  const next = focused < 0 ? null : (id && document.getElementById(id)) || focusable()[id ? 0 : focused];
  if (next instanceof HTMLElement) next.focus({ preventScroll: true });
  if (step) part.querySelector(".chart")?.setAttribute("data-step", step);
  part.querySelector(".log .scroller")?.scrollTo(0, Number.MAX_SAFE_INTEGER);
  document.dispatchEvent(new Event("redrawn"));
}

/** @param {HTMLElement} view */
function setUpLive(view) {
  const trouble = requireElement("#trouble", HTMLElement);
  /** @type {Record<string, string>} */
  const drawn = {};
  let isDisconnected = false;

  /** Tells whether a part is the log and is being read, so that it must not change. @param {HTMLElement} part */
  const isBeingRead = (part) =>
    part.id === "logs" && (part.matches(":focus-within") || part.querySelector("input")?.value);

  /** @returns {Promise<boolean>} whether the run has ended */
  async function refresh() {
    /** @type {{results: string, ended: boolean, progress: number, parts: Record<string, string>}} */
    const update = await callApi("GET", "live");
    if (update.results !== view.dataset.results) location.reload();
    for (const [id, markup] of Object.entries(update.parts)) {
      const part = document.getElementById(id);
      if (part && drawn[id] !== markup && !isBeingRead(part)) {
        drawn[id] = markup;
        redraw(part, markup);
      }
    }
    requireElement("#progress", HTMLProgressElement).value = update.progress;
    if (update.ended) document.getElementById("by-hand")?.remove();
    return update.ended;
  }

  async function follow() {
    try {
      const hasEnded = await refresh();
      if (isDisconnected) trouble.textContent = "";
      isDisconnected = false;
      if (hasEnded) return;
    } catch (error) {
      trouble.textContent = errorMessage(error);
      isDisconnected = true;
    }
    setTimeout(follow, POLL_MS);
  }

  /** @param {string} method @param {string} path @param {object} [body] */
  async function sendAction(method, path, body) {
    trouble.textContent = "";
    view.ariaBusy = "true";
    await callApi(method, path, body).catch((error) => (trouble.textContent = errorMessage(error)));
    view.ariaBusy = null;
  }

  view.addEventListener("click", ({ target }) => {
    if (!(target instanceof HTMLButtonElement)) return;
    if (target.id === "stop") sendAction("POST", "stop");
    if (target.dataset.lift) sendAction("DELETE", `faults/${target.dataset.lift}`);
  });
  view.addEventListener("submit", (event) => {
    event.preventDefault();
    sendAction("POST", "faults", Object.fromEntries(new FormData(requireElement("#fault", HTMLFormElement))));
  });
  view.addEventListener("change", ({ target }) => {
    if (!(target instanceof HTMLSelectElement) || target.name !== "kind") return;
    requireElement("[name=keys]", HTMLInputElement).value = target.selectedOptions[0].dataset.keys ?? "";
    // A rate fault applies to the workload, and not to a node.
    if (target.value === "rate") requireElement("#targets", HTMLSelectElement).value = "";
  });
  follow();
}

/** @param {HTMLFormElement} form */
function setUpQuery(form) {
  const area = requireElement("[name=sql]", HTMLTextAreaElement);
  area.setSelectionRange(area.value.length, area.value.length);
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
}

if (document.getElementById("editor")) setUpEditor(requireElement("#editor", HTMLFormElement));
if (document.getElementById("live")) setUpLive(requireElement("#live", HTMLElement));
if (document.getElementById("query")) setUpQuery(requireElement("#query", HTMLFormElement));
