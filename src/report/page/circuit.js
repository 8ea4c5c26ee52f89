// A circuit, with the input at the bottom. The library has laid it out.

const NODE_HEIGHT = 22;
// The room beneath a head for the letters of its inputs.
const PORTS = 10;

function graph({ diagram: { node_width: nodeWidth, nodes, edges, left_out: leftOut }, csv }) {
  if (!nodes.length) return [];
  const members = nodes.filter((node) => node.is_member);
  const most = largest([...members, ...edges].map(({ change }) => change));
  const strongest = largest(edges.map(({ change }) => change));
  const tip = (member) => `${member.name}\n${member.change === null ? "not measured" : `change: ${number(member.change)}`}`;
  const port = (input) => ({ q: -16, v: 16 })[input] ?? 0;

  const topRow = greatest(nodes.map(({ row }) => row));
  const width = greatest([...nodes.map(({ x }) => x + nodeWidth / 2), ...edges.flatMap(({ via }) => via)]) + 8;
  // The wider the drawing, the further an edge may have to go across between two rows.
  const pitch = NODE_HEIGHT + PORTS + (edges.length ? clamp(width / 30, 32, 70) : 0);
  const above = (row) => 2 + pitch * (topRow - row);
  const below = (row) => above(row) + NODE_HEIGHT + PORTS;

  for (const edge of edges) {
    const from = nodes[edge.from];
    const to = nodes[edge.to];
    const stops = [from.x, ...edge.via, to.x + port(edge.input)];
    const steps = stops.slice(1).map((x, step) => {
      const row = from.row + step + 1;
      const middle = (above(row - 1) + below(row)) / 2;
      const end = row < to.row ? above(row) : below(row) - (edge.input ? 0 : PORTS);
      return `C${stops[step]} ${middle} ${x} ${middle} ${x} ${below(row)}V${end}`;
    });
    const share = Math.abs(edge.change) / strongest;
    edge.element = svg("path", {
      d: `M${from.x} ${above(from.row)}${steps.join("")}`,
      class: "edge", fill: "none", stroke: edge.change ? `rgb(${edge.change < 0 ? RED : BLUE})` : "#999",
      "stroke-width": 0.8 + 5 * share, opacity: 0.35 + 0.5 * Math.sqrt(share), "data-tip": tip(edge),
    });
  }

  const boxes = nodes.map((node, index) => {
    const { x, change } = node;
    const y = above(node.row);
    const inputs = new Set(edges.filter((edge) => edge.to === index && edge.input).map((edge) => edge.input));
    const fadeOthers = (isFaded) => () => {
      for (const { element, from, to } of edges) element.classList.toggle("faded", isFaded && from !== index && to !== index);
    };
    return svg("g", { class: "node", "data-tip": node.is_member ? tip(node) : node.name, mouseenter: fadeOthers(true), mouseleave: fadeOthers(false) },
      svg("rect", { x: x - nodeWidth / 2, y, width: nodeWidth, height: NODE_HEIGHT, rx: 6, fill: colour(change, most), stroke: MUTED }),
      label(node.text, x, y + NODE_HEIGHT / 2, "middle", { fill: inkOn(change, most) }),
      [...inputs].map((input) => label(input, x + port(input), y + NODE_HEIGHT + 4, "middle", { "font-size": 10 })));
  });

  const bar = members.length ? shifted(0, below(0) + 4, colourBar(most, true, "change in the metric when it is patched")) : [];
  // The strongest edges are drawn last, and so lie on top.
  const element = drawing(Math.max(width + 2, BAR.width), below(0) + (members.length ? BAR.height + 4 : 0),
    shifted(2, 0, edges.map((edge) => edge.element).reverse(), boxes), bar);
  const caption = [
    "Red means that the metric falls when that part is patched, and blue that it rises.",
    [...members, ...edges].some(({ change }) => change === null) ? "What is grey was not measured." : [],
    edges.length ? `The widest edge stands for ${number(strongest, 3)}, and q, k and v mark where one enters a head. Point at a node to pick out its edges.` : [],
    leftOut ? `Only the ${edges.length} strongest of the ${edges.length + leftOut} edges are drawn.` : [],
  ];
  return figure(members.length && edges.length ? "The circuit, with its strongest edges" : "The circuit", element, csv, caption.flat().join(" "));
}

