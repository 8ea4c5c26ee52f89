// Pinned nodes and their groups, as a small graph of their own.

function changePins(groups) {
  const saved = groups.filter((group) => group.nodes.length).map((group) => [group.name, ...group.nodes.map((node) => node.id)]);
  choose({ pins: saved.length ? JSON.stringify(saved) : "" });
}

// An address that holds nothing but the list is one that an earlier release's page made.
const pinsIn = (choices) => choices.get("pins") ?? [...choices.keys()].find((key) => key.startsWith("[")) ?? "[]";

// An address may have been mistyped, or be that of another graph.
function groupsOf(pins) {
  try {
    const groups = JSON.parse(pins).map(([name, ...ids]) => ({ name: String(name), nodes: [...new Set(ids)].flatMap((id) => byId.get(id) ?? []) }));
    return groups.filter((group) => group.nodes.length);
  } catch {
    return [];
  }
}

const without = (dropped) =>
  state.groups.map((group) => ({ ...group, nodes: group.nodes.filter((node) => !dropped.includes(node)) }));
const alone = (node) => ({ name: nameOf(node), nodes: [node] });

function togglePin(node) {
  changePins(isPinned(node) ? without([node]) : [...state.groups, alone(node)]);
}

// The weight between two groups is the sum of the kept links between their nodes.
function weightBetween(source, target) {
  const into = target.nodes.flatMap((node) => node.inputs);
  return into.reduce((sum, link) => sum + (source.nodes.includes(link.source) ? link.weight : 0), 0);
}

const BOX = { width: 176, height: 24 };
const STEP = { across: 68, down: 38 };
const BEND = 14;

// Pins are chosen here, where no layout library runs, and nearly every pair of them has a link. So the
// boxes stand on a staircase, which needs no search: each has a row and a column to itself. A link
// leaves its source along the row and turns into its target's column, so it meets no other box, and
// its weight stands at a corner that no other link has. Links to later boxes go up on the left. Groups
// can also have links to earlier ones, which go down on the right.
function drawGroups() {
  const levelOf = (group) => group.nodes.reduce((sum, node) => sum + node.row, 0) / group.nodes.length;
  const groups = state.groups.toSorted((a, b) => levelOf(b) - levelOf(a) || a.nodes[0].position - b.nodes[0].position);
  const left = (nth) => 1 + nth * STEP.across;
  const middle = (nth) => 1 + BOX.height / 2 + nth * STEP.down;
  const pairs = groups.flatMap((source, from) => groups.map((target, to) => ({ from, to, weight: from === to ? 0 : weightBetween(source, target) })));
  const linked = pairs.filter(({ weight }) => weight !== 0);
  const most = linked.reduce((most, { weight }) => Math.max(most, Math.abs(weight)), 0);

  const link = ({ from, to, weight }) => {
    const way = Math.sign(to - from);
    const start = left(from) + (way > 0 ? BOX.width : 0);
    const x = left(to) + (way > 0 ? BOX.width - 8 : 8), y = middle(from);
    const end = middle(to) - (way * BOX.height) / 2;
    const bend = `Q${x} ${y} ${x} ${y + way * BEND}`;
    return svg("g", { class: "link", fill: "none" },
      svg("title", {}, `${groups[from].name} → ${groups[to].name}: ${figure(weight)}`),
      svg("path", { class: "route", d: `M${start} ${y}H${x - way * BEND}${bend}V${end}`, stroke: "#8c959f" }),
      svg("path", { d: `M${x} ${end}l-4 ${-7 * way}h8z`, fill: "#8c959f" }),
      svg("path", { d: `M${x - way * BEND} ${y}${bend}`, stroke: colour(weight), "stroke-width": 1.5 + (4 * Math.abs(weight)) / most }),
      svg("text", { x: x - way * 9, y: y + way * 13 + 4, "text-anchor": way > 0 ? "end" : "start", fill: colour(weight) }, brief(weight)));
  };
  const box = (group, nth) => {
    const name = [...group.name], count = group.nodes.length > 1 ? ` (${group.nodes.length})` : "";
    const label = (name.length > 22 ? `${name.slice(0, 21).join("")}…` : group.name) + count;
    return svg("g", { class: "box", click: () => select(group.nodes[(group.nodes.indexOf(state.selected) + 1) % group.nodes.length]) },
      svg("title", {}, group.nodes.map(nameOf).join("\n")),
      svg("rect", { x: left(nth), y: middle(nth) - BOX.height / 2, ...BOX, rx: 5, fill: "#f3eefc", stroke: "#8250df" }),
      // An inner drawing cuts off a name of very wide letters.
      svg("svg", { x: left(nth), y: middle(nth) - BOX.height / 2, ...BOX }, svg("text", { x: 8, y: 16 }, label)));
  };
  const last = groups.length - 1;
  return svg("svg", { width: left(last) + BOX.width + 2, height: middle(last) + BOX.height }, linked.map(link), groups.map(box));
}

// A weight in at most seven characters, which fit between two columns.
const brief = (weight) => (figure(weight).length > 7 ? weight.toExponential(Math.abs(weight) < 1e-9 ? 0 : 1) : figure(weight));

function showPins() {
  if (!state.groups.length) return $("pins").replaceChildren();
  const ticks = state.groups.map(() => html("input", { type: "checkbox", autocomplete: "off" }));
  const ticked = () => state.groups.filter((_, nth) => ticks[nth].checked).flatMap((group) => group.nodes);
  const name = html("input", { placeholder: "Name of a group", "aria-label": "Name of a group" });
  const button = (label, groups) => html("button", { click: () => changePins(groups(ticked())) }, label);
  $("pins").replaceChildren(
    html("h2", {}, "Pinned"),
    html("p", {}, state.groups.map((group, nth) => html("label", {}, ticks[nth], group.name))),
    html("p", {}, name,
      button("Group the ticked", (some) => [...without(some), { name: name.value.trim() || "group", nodes: some }]),
      button("Ungroup", (some) => [...without(some), ...some.map(alone)]),
      button("Unpin", without)),
    html("div", { class: "scroll" }, drawGroups()),
    html("p", { class: "hint" }, "A link leaves the side of its source, and turns at its weight toward its target."),
  );
}

