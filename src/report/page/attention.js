// Attention patterns: every head small, and the one that is picked in full.

// `pattern[query][key]` is in thousandths. A pixel of a long prompt shows the largest weight that
// it covers, since a mean would hide the thin lines by which heads are recognised.
function thumbnail(pattern, box) {
  const side = Math.min(pattern.length, box.width);
  const pixelOf = (position) => Math.floor((position * side) / pattern.length);
  const peaks = new Uint16Array(side * side);
  pattern.forEach((weights, query) => weights.forEach((weight, key) => {
    const at = pixelOf(query) * side + pixelOf(key);
    peaks[at] = Math.max(peaks[at], weight);
  }));
  return bitmap(side, side, (row, column) => (column > row ? undefined : channels(peaks[row * side + column], 1000)), box);
}

// A row for each layer, if whole layers are there. Chosen heads stand side by side under their names.
function headGrid(heads, weights, pick) {
  const layers = [...new Set(heads.map(([layer]) => layer))];
  const indices = [...new Set(heads.map(([, head]) => head))];
  const isWhole = heads.length > 4 && heads.length === layers.length * indices.length;
  const columns = isWhole ? indices.length : Math.min(heads.length, 4);
  const side = clamp(Math.floor(460 / columns) - 3, 24, 72);
  const pitch = { x: side + (isWhole ? 3 : 10), y: side + (isWhole ? 3 : 24) };
  const origin = isWhole ? { x: 38, y: 36 } : { x: 2, y: 18 };
  const rows = Math.ceil(heads.length / columns);

  const frames = [];
  const parts = heads.map(([layer, head], index) => {
    const column = isWhole ? indices.indexOf(head) : index % columns;
    const row = isWhole ? layers.indexOf(layer) : Math.floor(index / columns);
    const box = { x: origin.x + pitch.x * column, y: origin.y + pitch.y * row, width: side, height: side };
    const frame = svg("rect", { ...box, class: "head", fill: "#fff", "fill-opacity": 0, stroke: RULE, "data-tip": `head ${layer}.${head}`, click: () => pick(index) });
    frames.push(frame);
    return [thumbnail(weights[index], box), frame, isWhole ? [] : label(`${layer}.${head}`, box.x + side / 2, box.y - 9, "middle")];
  });
  if (isWhole) {
    parts.push(
      label("head", origin.x + (pitch.x * columns) / 2, 7, "middle", { fill: MUTED }),
      turnedLabel("layer", 7, origin.y + (pitch.y * rows) / 2, -90, "middle", { fill: MUTED }),
      indices.map((head, column) => label(String(head), origin.x + pitch.x * column + side / 2, origin.y - 10, "middle")),
      layers.map((layer, row) => label(String(layer), origin.x - 6, origin.y + pitch.y * row + side / 2, "end")));
  }
  return { frames, element: drawing(origin.x + pitch.x * columns, origin.y + pitch.y * rows, parts) };
}

function patternMap(tokens, pattern) {
  const side = clamp(Math.floor(520 / tokens.length), 11, 32);
  const ticks = tokens.map((token, position) => `${position} "${token}"`);
  const weight = (query, key) => (key > query ? undefined : pattern[query][key] / 1000);
  return grid({
    rows: ticks, columns: ticks, down: "query (attends from)", across: "key (attends to)",
    cell: { width: side, height: side }, most: 1, isSigned: false, name: "attention", value: weight,
    text: (query, key) => side >= 26 && weight(query, key) >= 0.1 && weight(query, key).toFixed(2),
    tip: (query, key) => `from ${ticks[query]} to ${ticks[key]}\nattention: ${weight(query, key)}`,
  });
}

// `fields` has each token as the library writes it in CSV.
function patternCsv(fields, [layer, head], pattern) {
  const rows = pattern.flatMap((weights, query) =>
    weights.map((weight, key) => `${layer},${head},${query},${fields[query]},${key},${fields[key]},${weight / 1000}\n`));
  const byteOrderMark = /[^\0-\x7f]/.test(fields.join("")) ? "\ufeff" : "";
  return `${byteOrderMark}layer,head,query,query_token,key,key_token,attention\n${rows.join("")}`;
}

// A view may hold the attention of several prompts, and each needs its own name in the address.
let attentionSections = 0;

function attention({ tokens, csv_tokens: fields, heads, weights }) {
  const key = attentionSections++ ? `head${attentionSections}` : "head";
  const names = heads.map((head) => head.join("."));
  const pick = (index) => choose({ [key]: index ? names[index] : "" });
  const picker = html("select", { "aria-label": "head", autocomplete: "off", change: () => pick(picker.selectedIndex) },
    names.map((name) => html("option", {}, name)));
  const panel = html("div", { class: "scroll" });
  const all = headGrid(heads, weights, pick);
  let picked;
  watchChoices((choices) => {
    picked = Math.max(0, names.indexOf(choices.get(key)));
    picker.selectedIndex = picked;
    panel.replaceChildren(patternMap(tokens, weights[picked]));
    all.frames.forEach((frame, index) => frame.classList.toggle("picked", index === picked));
  });

  const title = () => `Attention of head ${names[picked]}`;
  const buttons = [
    saveButton("svg", title, () => svgFile(panel.firstChild, title())),
    saveButton("csv", title, () => patternCsv(fields, heads[picked], weights[picked])),
  ];
  return [
    heads.length > 1 ? figure("Attention of each head", all.element, "", "Click a head to see it in full.") : [],
    html("figure", { class: "pattern" }, heading(["Attention of head ", picker], buttons), panel,
      html("figcaption", {}, "Each row is one query. This page holds the weights to three decimals.")),
  ];
}
