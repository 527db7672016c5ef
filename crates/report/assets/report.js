// @ts-check
// A report is whole without this. It adds reading values off charts, filtering logs and copying commands.

/** @param {Event} event @param {string} selector @returns {HTMLElement | null} */
function within(event, selector) {
  return event.target instanceof Element ? event.target.closest(selector) : null;
}

/** @param {ParentNode} parent @param {string} selector @returns {HTMLElement[]} */
function all(parent, selector) {
  return [...parent.querySelectorAll(selector)].filter((found) => found instanceof HTMLElement);
}

/** Puts a chart's cursor on a step, and shows what each plot reads there. @param {HTMLElement} chart @param {number} wanted */
function point(chart, wanted) {
  const step = Math.max(0, Math.min(wanted, Number(chart.dataset.steps) - 1));
  chart.dataset.step = String(step);
  chart.style.setProperty("--cursor", `${Math.min(100, 100 * (step + 0.5) * Number(chart.dataset.width))}%`);
  for (const output of all(chart, "output")) {
    output.textContent = JSON.parse(output.dataset.readings ?? "[]")[step] ?? "";
  }
}

/** @param {HTMLElement} chart */
function leave(chart) {
  delete chart.dataset.step;
  all(chart, "output").forEach((output) => (output.textContent = ""));
}

/** Scrolls the log to the time of the cursor. @param {HTMLElement} chart */
function showLog(chart) {
  const log = chart.closest("section")?.querySelector(".log .scroller");
  if (!(log instanceof HTMLElement) || !chart.dataset.step) return;
  const seconds = Number(chart.dataset.step) * Number(chart.dataset.seconds);
  const lines = all(log, "li:not([hidden])");
  const first = lines.find((line) => Number(line.querySelector("time")?.textContent) >= seconds) ?? lines.at(-1);
  log.scrollTop = first?.offsetTop ?? 0;
  log.scrollIntoView({ block: "nearest" });
}

/** @param {HTMLElement} button */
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

/** A log begins with its nodes starting up, which is seldom what the reader came for. @param {ParentNode} parent */
function showFirstFault(parent) {
  for (const log of all(parent, ".log .scroller")) {
    const [first] = all(log, ".during");
    if (first && !log.scrollTop) log.scrollTop = first.offsetTop - first.offsetHeight;
  }
}

function openLinkedRun() {
  const run = document.getElementById(location.hash.slice(1));
  if (run instanceof HTMLDetailsElement) run.open = true;
}

const CHART = ".chart[data-steps]";

document.addEventListener("pointermove", (event) => {
  const chart = within(event, CHART);
  all(document, ".chart[data-step]:not(:focus)").filter((other) => other !== chart).forEach(leave);
  const axis = chart?.querySelector(".axis")?.getBoundingClientRect();
  if (chart && axis) point(chart, Math.floor((event.clientX - axis.left) / axis.width / Number(chart.dataset.width)));
});

document.addEventListener("keydown", (event) => {
  const chart = within(event, CHART);
  if (!chart || event.altKey || event.ctrlKey || event.metaKey) return;
  const [step, stride] = [Number(chart.dataset.step ?? -1), event.shiftKey ? 10 : 1];
  /** @type {Record<string, () => void>} */
  const actions = {
    ArrowLeft: () => point(chart, step - stride),
    ArrowRight: () => point(chart, step + stride),
    Home: () => point(chart, 0),
    End: () => point(chart, Infinity),
    Enter: () => showLog(chart),
    Escape: () => leave(chart),
  };
  if (event.key in actions) {
    actions[event.key]();
    event.preventDefault();
  }
});

document.addEventListener("click", (event) => {
  const [button, chart] = [within(event, "[data-copy]"), within(event, CHART)];
  if (button) copy(button);
  if (chart) showLog(chart);
});

document.addEventListener("input", (event) => {
  const [field, log] = [within(event, "[data-filter]"), within(event, ".log")];
  if (!(field instanceof HTMLInputElement) || !log) return;
  const wanted = field.value.toLowerCase();
  all(log, "li").forEach((line) => (line.hidden = !line.textContent?.toLowerCase().includes(wanted)));
});

// For a page that draws a chart anew, and has put the old one's step on it.
document.addEventListener("redrawn", () => {
  all(document, ".chart[data-step]").forEach((chart) => point(chart, Number(chart.dataset.step)));
});

document.addEventListener("toggle", ({ target }) => target instanceof Element && showFirstFault(target), true);
showFirstFault(document);

addEventListener("hashchange", openLinkedRun);
openLinkedRun();
