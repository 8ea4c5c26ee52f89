// The page: what was run, and then each section.

const text = ({ text }) => html("p", {}, text);

function table({ title, columns, rows, numeric, csv }) {
  const line = (tag, cells) => html("tr", {}, cells.map((cell, column) => html(tag, numeric[column] ? { class: "number" } : {}, cell)));
  const body = html("tbody", {}, rows.map((row) => line("td", row)));
  const element = html("div", { class: "scroll" }, html("table", {}, html("thead", {}, line("th", columns)), body));
  const button = csv ? saveButton("csv", () => title || columns.join(" "), () => csv) : [];
  return title ? [heading(title, button), element] : html("div", { class: "untitled" }, element, button);
}

function allFigures() {
  if (page.csv) return saveButton("csv", () => page.title, () => page.csv);
  return page.has_figures ? html("small", {}, "There are too many figures to hold here as CSV; --csv writes them.") : [];
}

const drawers = { text, streamed: text, table, heat, contexts, chart, graph, attention };
document.title = page.title;
fill(document.querySelector("main"), {}, [
  html("header", {}, html("h1", {}, page.title), allFigures()),
  warningList(page.warnings),
  html("dl", {}, page.about.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)])),
  page.sections.map((section) => html("section", { class: `of-${section.kind}` }, drawers[section.kind](section))),
]);
