// What every drawing needs: text, the tooltip and downloads.

const range = (count) => Array.from({ length: count }, (_, index) => index);
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));
const greatest = (values) => values.reduce((most, value) => Math.max(most, value), 0);
// The end of a scale, which is 1 if every value is zero.
const largest = (values) => greatest(values.map(Math.abs)) || 1;

// JSON has null for what is not finite.
const number = (value, digits = 4) => (value === null ? "NaN" : String(Number(value.toPrecision(digits))));
const withError = (value, error) => number(value) + (Number.isFinite(error) ? ` ± ${number(error, 2)}` : "");

// A drawing carries all of its own styles, so that it looks the same once it is saved.
const FONT = "Helvetica, Arial, sans-serif";
const INK = "#1b1f24";
const MUTED = "#59636e";
const RULE = "#e3e6ea";

function drawing(width, height, ...parts) {
  const size = { width: Math.ceil(width), height: Math.ceil(height) };
  const style = { "font-family": FONT, "font-size": 12, fill: INK };
  return svg("svg", { ...size, viewBox: `0 0 ${size.width} ${size.height}`, role: "img", ...style }, parts);
}

const shifted = (x, y, ...parts) => svg("g", { transform: `translate(${x} ${y})` }, parts);

// One line of text, whose middle is at the height `y`.
function label(text, x, y, anchor = "start", attributes = {}) {
  const style = "white-space:pre;pointer-events:none";
  return svg("text", { x, y, dy: "0.35em", "text-anchor": anchor, style, ...attributes }, text);
}

function turnedLabel(text, x, y, degrees, anchor, attributes = {}) {
  return label(text, x, y, anchor, { transform: `rotate(${degrees} ${x} ${y})`, ...attributes });
}

const ruler = html("canvas").getContext("2d");
function widthOf(text, size = 12) {
  ruler.font = `${size}px ${FONT}`;
  return ruler.measureText(text).width;
}
const widest = (texts, size) => greatest(texts.map((text) => widthOf(text, size)));

// One long token must not push a drawing off the page. The tooltip has it whole.
function shortened(text) {
  const characters = [...text];
  return characters.length > 36 ? `${characters.slice(0, 35).join("")}…` : text;
}

const tooltip = document.getElementById("tip");
document.addEventListener("mousemove", (event) => {
  tooltip.textContent = event.target.closest?.("[data-tip]")?.dataset.tip ?? "";
  tooltip.hidden = !tooltip.textContent;
  const fitsBelow = event.clientY + 16 + tooltip.offsetHeight < innerHeight;
  tooltip.style.left = `${clamp(event.clientX + 14, 0, innerWidth - tooltip.offsetWidth - 4)}px`;
  tooltip.style.top = `${event.clientY + (fitsBelow ? 16 : -8 - tooltip.offsetHeight)}px`;
});

// A button that saves a file, whose name and text are worked out only when it is pressed.
function saveButton(extension, title, text) {
  const button = html("button", { type: "button", title: `Save as ${extension.toUpperCase()}` }, extension.toUpperCase());
  button.addEventListener("click", () => {
    const words = title().toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? ["figure"];
    const type = extension === "svg" ? "image/svg+xml" : "text/csv";
    const href = URL.createObjectURL(new Blob([text()], { type }));
    html("a", { href, download: `${words.slice(0, 10).join("-")}.${extension}` }).click();
  });
  return button;
}

// A drawing as a file of its own, with its title and with where it came from.
function svgFile(element, title) {
  const copy = element.cloneNode(true);
  for (const node of copy.querySelectorAll("[data-tip]")) node.removeAttribute("data-tip");
  const margin = 12;
  const width = Math.max(element.viewBox.baseVal.width, 1.1 * widthOf(title, 14)) + 2 * margin;
  const height = element.viewBox.baseVal.height + 28 + 2 * margin;
  const file = drawing(width, height,
    svg("title", {}, title),
    svg("desc", {}, [...page.about, ...page.warnings.map((text) => ["warning", text])].map((pair) => pair.join(": ")).join("\n")),
    svg("rect", { width: "100%", height: "100%", fill: "#fff" }),
    label(title, margin, margin + 8, "start", { "font-size": 14, "font-weight": "bold" }),
    shifted(margin, margin + 28, [...copy.childNodes]));
  file.setAttributeNS("http://www.w3.org/XML/1998/namespace", "xml:space", "preserve");
  // XML has no way to write these two characters.
  return new XMLSerializer().serializeToString(file).replace(/[\ufffe\uffff]/g, "\ufffd");
}

const heading = (title, ...buttons) => html("header", {}, html("h2", {}, title), buttons);

// A drawing under its title, with the buttons that save it and its numbers.
function figure(title, element, csv, caption) {
  element.setAttribute("aria-label", title);
  const buttons = [saveButton("svg", () => title, () => svgFile(element, title))];
  if (csv) buttons.push(saveButton("csv", () => title, () => csv));
  return html("figure", {}, heading(title, buttons), html("div", { class: "scroll" }, element),
    caption ? html("figcaption", {}, caption) : []);
}

const page = JSON.parse(document.getElementById("data").textContent);
