"use strict";
// What every page needs: elements, its warnings, and the reader's choices.

// Strings only ever become text nodes and plain attributes, so no token can become markup.
// A function becomes a listener.
function fill(element, attributes, children = []) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) element.append(child);
  return element;
}
const SVG = "http://www.w3.org/2000/svg";
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);

function warningList(warnings) {
  const style = "margin:8px 0;padding:6px 12px;max-width:none;background:#fff8c5;border-left:4px solid #d4a72c;overflow-wrap:anywhere";
  return warnings.map((warning) => html("p", { class: "warning", style }, html("b", {}, "Warning: "), warning));
}

// All that the reader has chosen is in the address, after the `#`. A control only asks for a change
// with `choose`, and is then set by the same watcher that draws. So Back, Forward, a reload and a
// link cannot leave the two at odds. Controls need `autocomplete="off"`, or the browser sets them too.
const addressed = () => new URLSearchParams(location.hash.slice(1));
const watchers = [];
let choices = addressed();

function watchChoices(watcher) {
  watchers.push(watcher);
  watcher(choices);
}

function showChoices(next) {
  if (String(next) === String(choices)) return;
  choices = next;
  for (const watcher of watchers) watcher(choices);
}

// Shows some choices without making them a step in the history, as while a slider is dragged.
// The empty text stands for a default.
function preview(changes) {
  const next = new URLSearchParams(choices);
  for (const [name, value] of Object.entries(changes)) {
    if (value === "") next.delete(name);
    else next.set(name, value);
  }
  showChoices(next);
}

// Shows some choices, and makes them and any that are being previewed one step in the history.
function choose(changes = {}) {
  preview(changes);
  // A frame in a notebook has no address of its own, and must leave the notebook's history alone.
  if (window === top && String(choices) !== String(addressed())) history.pushState(null, "", `#${choices}`);
}

if (window === top) addEventListener("popstate", () => showChoices(addressed()));

