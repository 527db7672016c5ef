// @ts-check
// Lets the reader read values off charts, filter logs and copy commands. A report is complete without this script.

/**
 * Returns the event's target or its nearest ancestor that matches the selector.
 * @param {Event} event @param {string} selector @returns {HTMLElement | null}
 */
function closestTo(event, selector) {
  return event.target instanceof Element ? event.target.closest(selector) : null;
}

/** @param {ParentNode} parent @param {string} selector @returns {HTMLElement[]} */
function findAll(parent, selector) {
  return [...parent.querySelectorAll(selector)].filter((found) => found instanceof HTMLElement);
}

/**
 * Puts a chart's cursor on a step of its time axis, and shows each plot's values there.
 * @param {HTMLElement} chart @param {number} wanted
 */
function moveCursor(chart, wanted) {
  const step = Math.max(0, Math.min(wanted, Number(chart.dataset.steps) - 1));
  chart.dataset.step = String(step);
  chart.style.setProperty("--cursor", `${Math.min(100, 100 * (step + 0.5) * Number(chart.dataset.width))}%`);
  for (const output of findAll(chart, "output")) {
    output.textContent = JSON.parse(output.dataset.readings ?? "[]")[step] ?? "";
  }
}

/** @param {HTMLElement} chart */
function hideCursor(chart) {
  delete chart.dataset.step;
  for (const output of findAll(chart, "output")) output.textContent = "";
}

/** Scrolls the log to the time of the cursor. @param {HTMLElement} chart */
function showLog(chart) {
  const log = chart.closest("section")?.querySelector(".log .scroller");
  if (!(log instanceof HTMLElement) || !chart.dataset.step) return;
  const seconds = Number(chart.dataset.step) * Number(chart.dataset.seconds);
  const lines = findAll(log, "li:not([hidden])");
  const first = lines.find((line) => Number(line.querySelector("time")?.textContent) >= seconds) ?? lines.at(-1);
  log.scrollTop = first?.offsetTop ?? 0;
  log.scrollIntoView({ block: "nearest" });
}

/** Copies the code beside a button, or selects it if the browser denies the clipboard. @param {HTMLElement} button */
async function copy(button) {
  const code = button.parentElement?.querySelector("code");
  if (!code) return;
  try {
    await navigator.clipboard.writeText(code.textContent ?? "");
    button.textContent = "Copied";
  } catch {
    getSelection()?.selectAllChildren(code);
    button.textContent = "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

/**
 * Scrolls each log to its first line during a fault. The lines before it only show the nodes starting up.
 * @param {ParentNode} parent
 */
function showFirstFault(parent) {
  for (const log of findAll(parent, ".log .scroller")) {
    const [first] = findAll(log, ".during");
    if (first && !log.scrollTop) log.scrollTop = first.offsetTop - first.offsetHeight;
  }
}

/** Expands the run's section that the address links to. */
function openLinkedRun() {
  const run = document.getElementById(location.hash.slice(1));
  if (run instanceof HTMLDetailsElement) run.open = true;
}

const CHART = ".chart[data-steps]";

document.addEventListener("pointermove", (event) => {
  const chart = closestTo(event, CHART);
  findAll(document, ".chart[data-step]:not(:focus)").filter((other) => other !== chart).forEach(hideCursor);
  const axis = chart?.querySelector(".axis")?.getBoundingClientRect();
  if (!chart || !axis) return;
  moveCursor(chart, Math.floor((event.clientX - axis.left) / axis.width / Number(chart.dataset.width)));
});

document.addEventListener("keydown", (event) => {
  const chart = closestTo(event, CHART);
  if (!chart || event.altKey || event.ctrlKey || event.metaKey) return;
  const step = Number(chart.dataset.step ?? -1);
  const stride = event.shiftKey ? 10 : 1;
  /** @type {Record<string, () => void>} */
  const actions = {
    ArrowLeft: () => moveCursor(chart, step - stride),
    ArrowRight: () => moveCursor(chart, step + stride),
    Home: () => moveCursor(chart, 0),
    End: () => moveCursor(chart, Infinity),
    Enter: () => showLog(chart),
    Escape: () => hideCursor(chart),
  };
  if (event.key in actions) {
    actions[event.key]();
    event.preventDefault();
  }
});

document.addEventListener("click", (event) => {
  const button = closestTo(event, "[data-copy]");
  const chart = closestTo(event, CHART);
  if (button) copy(button);
  if (chart) showLog(chart);
});

document.addEventListener("input", (event) => {
  const field = closestTo(event, "[data-filter]");
  const log = closestTo(event, ".log");
  if (!(field instanceof HTMLInputElement) || !log) return;
  const wanted = field.value.toLowerCase();
  for (const line of findAll(log, "li")) line.hidden = !line.textContent?.toLowerCase().includes(wanted);
});

// The live page sends this event after it has replaced a chart and copied the old chart's step to the new one.
document.addEventListener("redrawn", () => {
  for (const chart of findAll(document, ".chart[data-step]")) moveCursor(chart, Number(chart.dataset.step));
});

document.addEventListener("toggle", ({ target }) => target instanceof Element && showFirstFault(target), true);
showFirstFault(document);

addEventListener("hashchange", openLinkedRun);
openLinkedRun();
