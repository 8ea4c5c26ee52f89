// The graph itself: tokens across and layers up. It has two canvases, so that moving the pointer
// redraws only one node's links, however large the graph is.
const LEFT = 52, TOP = 72, BOTTOM = 72;
const LEAST_SPACING = 6, LEAST_COLUMN = 24, LINE = 7;
const BACKGROUND_LINKS = 400, LINKS_OF_A_NODE = 40;
// A frame in a notebook grows to fit its page, so there the page must not grow to fit the frame.
const FRAME_HEIGHT = 780;
if (window !== top) document.body.style.setProperty("--height", `${FRAME_HEIGHT}px`);

// In the background are the links that carry the most influence.
for (const node of nodes) {
  const total = node.inputs.reduce((sum, link) => sum + Math.abs(link.weight), 0);
  const influence = node.kind === "logit" ? node.activation : node.influence;
  for (const link of node.inputs) link.score = (influence * Math.abs(link.weight)) / total;
}
const byScore = [...links].sort((a, b) => b.score - a.score);
const byInfluence = [...nodes].sort((a, b) => b.influence - a.influence);
const mostInfluence = byInfluence.find((node) => node.kind === "feature")?.influence || 1;
const logits = nodes.filter((node) => node.kind === "logit");
let shown = [], columns = [], size = { width: 0, height: 0 };

const rowHeight = () => (size.height - TOP - BOTTOM) / (data.layers + 1);
const heightOf = (row) => size.height - BOTTOM - row * rowHeight();

function layOut() {
  const keepsAll = state.threshold >= data.threshold;
  for (const node of nodes) {
    const always = node.kind === "token" || node.kind === "logit" || node === state.selected || isPinned(node);
    node.isShown = keepsAll || always || node.share <= state.threshold;
  }
  shown = byInfluence.filter((node) => node.isShown);
  // This is not the slider's value: tokens and pins always stay, and pruning has dropped loose ends.
  const share = shown.reduce((sum, node) => sum + node.influence, 0) / (data.influence || 1);
  $("shown").textContent = `${shown.length} nodes, with ${(100 * share).toFixed(1)}% of the influence`;

  const fitting = (window === top ? innerHeight : FRAME_HEIGHT) - $("scroller").offsetTop - (state.groups.length ? 260 : 70);
  size.height = Math.max(fitting, TOP + BOTTOM + 3 * LINE * (data.layers + 1));

  // A column is as wide as its fullest cell needs. Cells take several lines before the graph scrolls.
  const cells = data.tokens.map(() => Array.from({ length: data.layers + 2 }, () => []));
  for (const node of shown) if (node.kind !== "logit") cells[node.position][node.row].push(node);
  const perLine = (lines) => cells.map((column) => Math.ceil(Math.max(...column.map((cell) => cell.length)) / lines));
  const room = $("scroller").clientWidth - LEFT - 40 - LEAST_COLUMN * cells.length;
  const spacingFor = (lines) => room / perLine(lines).reduce((sum, count) => sum + count, 0);
  let lines = 1;
  while (spacingFor(lines) < LEAST_SPACING && (lines + 2) * LINE <= rowHeight()) lines++;
  const counts = perLine(lines), spacing = Math.max(LEAST_SPACING / 2, spacingFor(lines));
  let left = LEFT;
  columns = counts.map((count) => {
    const column = { left, width: LEAST_COLUMN + count * spacing };
    left += column.width;
    return column;
  });
  size.width = left + 36;
  cells.forEach((column, position) => {
    const middle = columns[position].left + columns[position].width / 2;
    column.forEach((cell, row) => {
      const down = Math.ceil(cell.length / counts[position]), across = Math.ceil(cell.length / down);
      cell.forEach((node, nth) => {
        node.x = middle + (Math.floor(nth / down) - (across - 1) / 2) * Math.min(spacing, 14);
        node.y = heightOf(row) + ((nth % down) - (down - 1) / 2) * LINE;
      });
    });
  });
  const step = Math.min(34, (left - LEFT - 20) / logits.length);
  logits.forEach((node, nth) => {
    node.x = left - 30 - (logits.length - 1 - nth) * step;
    node.y = heightOf(node.row);
  });
  for (const node of shown) {
    const isEnd = node.kind === "token" || node.kind === "logit";
    node.radius = isEnd ? 4 : 1.6 + 4 * Math.sqrt(Math.min(node.influence / mostInfluence, 1));
  }
  drawBase();
  drawOverlay();
}

function cleared(canvas) {
  // Browsers refuse a canvas that is much wider than this.
  const scale = Math.min(devicePixelRatio, 16000 / size.width);
  canvas.width = size.width * scale;
  canvas.height = size.height * scale;
  canvas.style.width = `${size.width}px`;
  canvas.style.height = `${size.height}px`;
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  pen.font = "12px system-ui, sans-serif";
  return pen;
}

function slanted(pen, text, x, y, align) {
  pen.save();
  pen.translate(x, y);
  pen.rotate(-0.6);
  pen.textAlign = align;
  pen.fillText(text, 0, 0, 90);
  pen.restore();
}

function drawLinks(pen, some, strength, opacity) {
  const most = Math.max(...some.map(strength)) || 1;
  for (const link of some) {
    const share = Math.sqrt(strength(link) / most);
    pen.strokeStyle = colour(link.weight);
    pen.globalAlpha = opacity * (0.2 + 0.8 * share);
    pen.lineWidth = 0.4 + 2.4 * share;
    pen.beginPath();
    pen.moveTo(link.source.x, link.source.y);
    pen.lineTo(link.target.x, link.target.y);
    pen.stroke();
  }
  pen.globalAlpha = 1;
}

function drawNode(pen, { x, y, radius, kind }, filling, outline) {
  pen.beginPath();
  if (kind === "feature") pen.arc(x, y, radius, 0, 2 * Math.PI);
  else if (kind !== "error") pen.rect(x - radius, y - radius, 2 * radius, 2 * radius);
  else for (const [right, down] of [[1, 0], [0, 1], [-1, 0], [0, -1]]) pen.lineTo(x + 1.2 * radius * right, y + 1.2 * radius * down);
  pen.closePath();
  Object.assign(pen, { fillStyle: filling, strokeStyle: outline, lineWidth: 0.8 });
  pen.fill();
  pen.stroke();
}

function firstShown(some, count) {
  const found = [];
  for (const link of some) {
    if (link.source.isShown && link.target.isShown && found.push(link) === count) break;
  }
  return found;
}

function drawBase() {
  const pen = cleared($("base"));
  columns.forEach(({ left, width }, position) => {
    pen.fillStyle = position % 2 ? "#f4f6f8" : "#fbfcfd";
    pen.fillRect(left, TOP + 10, width, size.height - TOP - BOTTOM);
    pen.fillStyle = "#1b1f24";
    slanted(pen, data.tokens[position], left + width / 2 + 4, heightOf(0) + 18, "right");
  });
  for (const logit of logits) slanted(pen, `${logit.label} ${logit.activation.toFixed(2)}`, logit.x, logit.y - 9, "left");
  pen.fillStyle = "#59636e";
  for (let row = 0; row <= data.layers + 1; row++) {
    pen.fillText(row === 0 ? "tokens" : row > data.layers ? "logits" : `layer ${row - 1}`, 0, heightOf(row) + 4);
  }
  drawLinks(pen, firstShown(byScore, BACKGROUND_LINKS), (link) => link.score, state.selected ? 0.1 : 0.4);
  for (const node of shown.toReversed()) drawNode(pen, node, node.kind === "error" ? "#f2d49b" : "#fff", "#59636e");
}

function drawOverlay() {
  const pen = cleared($("overlay"));
  const focus = state.hovered?.isShown ? state.hovered : state.selected;
  for (const side of focus ? [focus.inputs, focus.outputs] : []) {
    const strongest = firstShown(side, LINKS_OF_A_NODE);
    drawLinks(pen, strongest, (link) => Math.abs(link.weight), 0.9);
    for (const link of strongest) drawNode(pen, link.source === focus ? link.target : link.source, colour(link.weight), "#fff");
  }
  for (const node of state.groups.flatMap((group) => group.nodes)) drawNode(pen, { ...node, radius: 6 }, "#8250df", "#fff");
  for (const node of [state.selected, focus]) if (node) drawNode(pen, { ...node, radius: 6 }, "#1b1f24", "#fff");
}

function nodeAt({ offsetX, offsetY }) {
  let nearest = null, least = 14;
  for (const node of shown) {
    const distance = Math.hypot(node.x - offsetX, node.y - offsetY);
    if (distance < least) [nearest, least] = [node, distance];
  }
  return nearest;
}

function hover(node) {
  if (node === state.hovered) return;
  state.hovered = node;
  drawOverlay();
}

fill($("overlay"), {
  mousemove(event) {
    const node = nodeAt(event), tip = $("tip");
    hover(node);
    event.target.style.cursor = node ? "pointer" : "";
    tip.hidden = !node;
    tip.textContent = node ? nameOf(node) : "";
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth)}px`;
    tip.style.top = `${event.clientY + 14}px`;
  },
  mouseleave() {
    $("tip").hidden = true;
    hover(null);
  },
  click(event) {
    const node = nodeAt(event);
    if (node && (event.shiftKey || event.ctrlKey || event.metaKey)) togglePin(node);
    else select(node === state.selected ? null : node);
  },
});

fill($("pruning"), {
  max: data.threshold,
  input({ target }) {
    const value = Number(target.value);
    preview({ pruning: value < data.threshold - 5e-4 ? value.toFixed(3) : "" });
  },
  change: () => choose(),
});

addEventListener("resize", layOut);
