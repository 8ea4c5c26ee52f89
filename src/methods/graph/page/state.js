// The graph, what the reader has chosen, and what every part of the page needs.
const [data, numberedLinks] = JSON.parse(document.getElementById("data").textContent);
const nodes = data.nodes;
for (const node of nodes) Object.assign(node, { inputs: [], outputs: [] });
for (const ablation of data.ablations) nodes[ablation.node].ablation = ablation;
const byId = new Map(nodes.map((node) => [node.id, node]));
const firstLogit = nodes.find((node) => node.kind === "logit");

// Each node's links are strongest first.
const links = numberedLinks.map(([source, target, weight]) => ({ source: nodes[source], target: nodes[target], weight }));
links.sort((a, b) => Math.abs(b.weight) - Math.abs(a.weight));
for (const link of links) {
  link.source.outputs.push(link);
  link.target.inputs.push(link);
}

// But for `hovered`, this follows the address. `groups` has an entry for each box among the pins:
// its name, and its nodes.
const state = { threshold: data.threshold, selected: null, hovered: null, groups: [] };
const isPinned = (node) => state.groups.some((group) => group.nodes.includes(node));

const $ = (id) => document.getElementById(id);

const figure = (value) => (value === null ? "NaN" : String(Number(value.toPrecision(3))));
const signed = (value) => html("span", { class: value < 0 ? "down" : "up" }, (value > 0 ? "+" : "") + figure(value));
const colour = (weight) => (weight < 0 ? "#b2182b" : "#2166ac");
const quoted = (token) => `“${token}”`;

function nameOf(node) {
  if (node.kind === "token") return `token ${quoted(node.label)}`;
  if (node.kind === "logit") return `logit ${quoted(node.label)}`;
  return `${node.label} at ${quoted(data.tokens[node.position])}`;
}

const select = (node) => choose({ node: node?.id ?? "", find: "" });

fill($("warnings"), {}, warningList(data.warnings));
$("title").textContent = `${data.tokens.join("")} → ${quoted(firstLogit.label)}`;
$("scores").textContent = [
  data.title,
  data.basis === null ? "its own neurons" : `transcoders ${data.basis}`,
  ...(data.basis === null ? [] : ["replacement", "completeness"]).map((score) => `${score} ${figure(data.scores[score])}`),
  ...(data.scores.coverage < 1 ? [`coverage ${figure(data.scores.coverage)}`] : []),
  `${data.active.toLocaleString("en")} active features`,
].join(" · ");
