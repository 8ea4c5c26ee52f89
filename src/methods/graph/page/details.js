// The side panel: one node, or with none selected the ablations.

// A neuron whose activation is negative promotes the tokens that its direction suppresses.
function tokensOf(node) {
  const { promotes = [], suppresses = [] } = data.features[node.feature] ?? {};
  return node.activation < 0 ? [suppresses, promotes] : [promotes, suppresses];
}

function nodeRow(node, ...cells) {
  const listeners = { click: () => select(node), mouseenter: () => hover(node), mouseleave: () => hover(null) };
  const [promoted] = tokensOf(node)[0][0] ?? [];
  const hint = promoted === undefined ? [] : html("span", { class: "hint" }, ` ↑${quoted(promoted)}`);
  return html("tr", { class: "node", ...listeners }, html("td", {}, nameOf(node), hint), cells.map((cell) => html("td", {}, cell)));
}

function linkTable(title, some, end) {
  if (!some.length) return [];
  const rows = some.map((link) => nodeRow(link[end], signed(link.weight)));
  return [html("h3", {}, `${title}, strongest first (${some.length})`), html("div", { class: "links", tabindex: 0 }, html("table", {}, rows))];
}

function tokenList(title, tokens) {
  const chips = tokens.map(([token, logit]) => html("span", { class: "token chip", title: figure(logit) }, token));
  return [html("h3", {}, title), html("div", {}, chips)];
}

function contextList(node) {
  const { contexts } = data.features[node.feature];
  const title = node.activation < 0 ? "Top contexts of the opposite sign, where it is positive" : "Top contexts";
  if (!contexts) return [html("h3", {}, "Contexts"), html("p", { class: "hint" }, "Give a corpus to see where it is most active.")];
  const most = Math.max(...contexts.map(({ values, peak }) => Math.abs(values[peak])));
  const line = ({ tokens, values, peak }) => {
    const shade = (value) => `background:rgba(255,160,40,${Math.max(0, value / most).toFixed(2)})`;
    const spans = tokens.map((token, at) => html("span", { class: "token", style: shade(values[at]) }, token));
    return html("div", { class: "context" }, html("b", {}, figure(values[peak])), spans);
  };
  return [html("h3", {}, contexts.length ? title : "It is never active in the corpus"), ...contexts.map(line)];
}

function aboutFeature(node) {
  const [promotes, suppresses] = tokensOf(node);
  const ofTranscoders = data.basis === null ? "" : ` transcoders=${data.basis}`;
  const effect = node.ablation
    ? ["Measured in the model: ", signed(node.ablation.measured), ". Predicted by the graph: ", signed(node.ablation.predicted), "."]
    : [`Only the ${data.ablations.length} most influential features were ablated.`];
  return [
    html("h3", {}, `Effect of ablating it on the logit of ${quoted(firstLogit.label)}`),
    html("p", {}, effect),
    html("code", {}, `--do "scale feature ${node.id} by=0${ofTranscoders}"`),
    ...tokenList("Promotes", promotes),
    ...tokenList("Suppresses", suppresses),
  ];
}

function aboutNode(node) {
  const facts = [`${node.id}, at position ${node.position}`];
  if (node.kind === "feature") facts.push(`activation ${figure(node.activation)}`);
  facts.push(node.kind === "logit" ? `probability ${figure(node.activation)}` : `influence ${figure(node.influence)}`);
  return [
    html("h2", {}, nameOf(node)),
    html("p", { class: "hint" }, facts.join(" · ")),
    html("button", { click: () => togglePin(node) }, isPinned(node) ? "Unpin" : "Pin"),
    html("button", { click: () => select(null) }, "Close"),
    ...(node.kind === "feature" ? aboutFeature(node) : []),
    ...linkTable("Inputs", node.inputs, "source"),
    ...linkTable("Outputs", node.outputs, "target"),
    ...(node.kind === "feature" ? contextList(node) : []),
  ];
}

function scatter() {
  const SIDE = 230, MARGIN = 40;
  const most = 1.08 * Math.max(...data.ablations.flatMap((any) => [Math.abs(any.predicted), Math.abs(any.measured)])) || 1;
  const x = (value) => MARGIN + (SIDE * (1 + value / most)) / 2;
  const y = (value) => (SIDE * (1 - value / most)) / 2;
  const line = (x1, y1, x2, y2) => svg("line", { x1: x(x1), y1: y(y1), x2: x(x2), y2: y(y2), stroke: "#d0d7de" });
  const dot = ({ node, predicted, measured }) =>
    svg("circle", { cx: x(predicted), cy: y(measured), r: 3.5, fill: "#2166ac", opacity: 0.7, click: () => select(nodes[node]) },
      svg("title", {}, nameOf(nodes[node])));
  return svg("svg", { width: SIDE + 2 * MARGIN, height: SIDE + 20, role: "img", "aria-label": "Measured against predicted effects" },
    svg("rect", { x: MARGIN, y: 0.5, width: SIDE, height: SIDE, fill: "none", stroke: "#d0d7de" }),
    line(-most, 0, most, 0), line(0, -most, 0, most), line(-most, -most, most, most),
    data.ablations.map(dot),
    svg("text", { x: x(0), y: SIDE + 16, "text-anchor": "middle" }, `predicted, from −${figure(most)} to ${figure(most)}`),
    svg("text", { transform: `translate(${MARGIN - 8},${y(0)}) rotate(-90)`, "text-anchor": "middle" }, "measured"));
}

function aboutAblations() {
  if (!data.ablations.length) return [html("p", {}, "No feature was ablated, so this graph has not been checked against the model.")];
  const rows = data.ablations.map((any) => nodeRow(nodes[any.node], signed(any.predicted), signed(any.measured)));
  const correlation = data.correlation === null ? "" : ` Their correlation is ${data.correlation.toFixed(2)}, and by rank ${data.rankCorrelation.toFixed(2)}.`;
  return [
    html("h2", {}, "Does the model agree?"),
    html("p", {}, `The change in the logit of ${quoted(firstLogit.label)} when a feature is ablated, as the graph predicts it and as measured in the model.${correlation}`),
    scatter(),
    html("table", {}, html("tr", {}, ["most influential first", "predicted", "measured"].map((name) => html("th", {}, name))), rows),
  ];
}

function showDetails() {
  $("details").replaceChildren(...(state.selected ? aboutNode(state.selected) : aboutAblations()));
  $("details").scrollTop = 0;
}
