// Checks the layout, contrast, labels and colours of the open page, and lists what is wrong in `globalThis.problems`.

const problems = [];
const pixel = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });

/** Paints CSS colours over one another, and returns the result as linear red, green and blue. */
function painted(colours) {
  for (const colour of colours) {
    pixel.fillStyle = colour;
    pixel.fillRect(0, 0, 1, 1);
  }
  const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
  return [...pixel.getImageData(0, 0, 1, 1).data].slice(0, 3).map((value) => linear(value / 255));
}

const multiply = (matrix, vector) => matrix.map((row) => row.reduce((sum, factor, index) => sum + factor * vector[index], 0));
const xyz = (rgb) => multiply([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]], rgb);

/** Converts linear RGB to CIELAB, in which distance approximates the perceived difference. */
function lab(rgb) {
  const white = xyz([1, 1, 1]);
  const [x, y, z] = xyz(rgb).map((value, index) => value / white[index]).map((ratio) =>
    ratio > 0.008856 ? Math.cbrt(ratio) : 7.787 * ratio + 16 / 116
  );
  return [116 * y - 16, 500 * (x - y), 200 * (y - z)];
}

if (document.documentElement.scrollWidth > innerWidth) problems.push("the page is wider than the screen");

// WCAG asks for a contrast of 4.5 to 1 between text and its background.
for (const element of document.querySelectorAll("body *:not(script, option)")) {
  const hasText = [...element.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim());
  if (!hasText || !element.checkVisibility()) continue;
  const behind = [];
  for (let box = element; box; box = box.parentElement) behind.unshift(getComputedStyle(box).backgroundColor);
  const luminance = (colours) => xyz(painted(colours))[1];
  const ratio = (luminance(behind) + 0.05) / (luminance([...behind, getComputedStyle(element).color]) + 0.05);
  const contrast = Math.max(ratio, 1 / ratio);
  if (contrast < 4.5) problems.push(`"${element.textContent.slice(0, 30)}" has a contrast of ${contrast.toFixed(1)}`);
}

for (const control of document.querySelectorAll("a, button, input:not([type=hidden]), select, textarea, [tabindex]")) {
  const words = control.ariaLabel ?? control.labels?.[0]?.textContent ?? control.textContent;
  if (!words.trim() || control.tabIndex < 0) problems.push(`${control.outerHTML.slice(0, 80)} has no name or no focus`);
}

// A legend's colours must differ for readers with colour blindness too. These matrices simulate it, by the model of
// Machado, Oliveira and Fernandes (2009) at full severity.
const COLOUR_VISIONS = {
  "full colour": [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
  protanopia: [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
  deuteranopia: [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
  tritanopia: [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
};
for (const legend of document.querySelectorAll(".legend")) {
  const paper = getComputedStyle(document.documentElement).backgroundColor;
  const keys = [...legend.querySelectorAll(".swatch:not(.down)")];
  for (const [vision, matrix] of Object.entries(COLOUR_VISIONS)) {
    const seen = keys.map((key) => {
      const rgb = multiply(matrix, painted([paper, getComputedStyle(key).backgroundColor]));
      return lab(rgb.map((value) => Math.min(1, Math.max(0, value))));
    });
    seen.forEach((one, first) =>
      seen.slice(0, first).forEach((other, second) => {
        const distance = Math.hypot(...one.map((value, index) => value - other[index]));
        const pair = `${keys[first].className} and ${keys[second].className}`;
        if (distance < 20) problems.push(`with ${vision}, ${pair} are just ${distance.toFixed(0)} apart`);
      })
    );
  }
}

globalThis.problems = [...new Set(problems)];
