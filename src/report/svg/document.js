"use strict";
// As much of a browser as the drawings need. `data` is the page's JSON.

const escaped = (text) => String(text).replace(/[&<>"]/g, (mark) => `&#${mark.charCodeAt(0)};`);

// Helvetica's widths from the space to the tilde, in thousandths of the font's size.
const WIDTHS = [
  278, 278, 355, 556, 556, 889, 667, 191, 333, 333, 389, 584, 278, 333, 278, 278, ...Array(10).fill(556),
  278, 278, 584, 584, 584, 556, 1015, 667, 667, 722, 722, 667, 611, 778, 722, 278, 500, 667, 556, 833, 722, 778,
  667, 778, 722, 667, 611, 722, 667, 944, 667, 667, 611, 278, 278, 278, 469, 556, 333, 556, 556, 500, 556, 556,
  278, 556, 556, 222, 222, 500, 222, 833, 556, 556, 556, 556, 333, 500, 278, 556, 500, 722, 500, 500, 500, 334, 260, 334, 584,
];
// Any other letter is guessed at. From the CJK blocks on, they are square.
const letterWidth = (code) => WIDTHS[code - 32] ?? (code < 0x2e80 ? 650 : 1000);

class Element {
  attributes = {};
  childNodes = [];
  classList = { toggle() {} };
  constructor(tag) { this.tag = tag; }
  setAttribute(name, value) { if (name !== "data-tip") this.attributes[name] = value; }
  setAttributeNS(_, name, value) { this.setAttribute(name, value); }
  append(child) { this.childNodes.push(child); }
  replaceChildren(...children) { this.childNodes = children; }
  get firstChild() { return this.childNodes[0]; }
  get viewBox() { return { baseVal: this.attributes }; }
  addEventListener() {}
  // A copy is made only to remove the tooltips, which were never set.
  cloneNode() { return this; }
  querySelectorAll() { return []; }
  getContext() {
    return {
      measureText(text) {
        const width = [...String(text)].reduce((sum, letter) => sum + letterWidth(letter.codePointAt(0)), 0);
        return { width: (width * parseFloat(this.font)) / 1000 };
      },
    };
  }
  toString() {
    const attributes = Object.entries(this.attributes).map(([name, value]) => ` ${name}="${escaped(value)}"`);
    const children = this.childNodes.map((child) => (child instanceof Element ? String(child) : escaped(child)));
    return `<${this.tag}${attributes.join("")}>${children.join("")}</${this.tag}>`;
  }
}

const document = {
  createElement: (tag) => new Element(tag),
  createElementNS: (_, tag) => new Element(tag),
  getElementById: () => ({ textContent: data }),
  addEventListener() {},
};
class XMLSerializer { serializeToString(element) { return element.toString(); } }
// The reader has chosen nothing, and the page is as if in a frame, where it leaves the history alone.
class URLSearchParams { get() { return null; } }
const [location, window, top] = [{ hash: "" }, {}, {}];
