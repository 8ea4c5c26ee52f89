// Finding a node by its id, such as 8_430_10, or by its label, such as 8.430 or a token.

// A token's spaces count, unless nothing then has that label. The most influential match comes first.
function nodesNamed(text) {
  if (byId.has(text.trim())) return [byId.get(text.trim())];
  const exact = byInfluence.filter((node) => node.label === text);
  return exact.length || !text.trim() ? exact : byInfluence.filter((node) => node.label.trim() === text.trim());
}

function showFound(text) {
  if ($("find").value !== text) $("find").value = text;
  const found = nodesNamed(text);
  const button = (node) => html("button", { title: nameOf(node), click: () => choose({ node: node.id }) }, node.id);
  const message = found.length ? [`${found.length} nodes have that name: `, ...found.map(button)] : [`Pruning kept no node named ${quoted(text)}.`];
  $("found").replaceChildren(...(text && found.length !== 1 ? message : []));
}

fill($("find"), {
  input: ({ target }) => preview({ find: target.value, node: nodesNamed(target.value)[0]?.id ?? "" }),
  change: () => choose(),
});

