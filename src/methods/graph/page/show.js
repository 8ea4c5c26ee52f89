// The whole page, from the reader's choices.

let before = null;
watchChoices((choices) => {
  const pruning = Number.parseFloat(choices.get("pruning"));
  const pins = pinsIn(choices);
  const hasNewPins = !before || pins !== pinsIn(before);
  const hasNewNode = !before || choices.get("node") !== before.get("node");
  before = choices;
  state.threshold = pruning >= 0 ? Math.min(pruning, data.threshold) : data.threshold;
  state.selected = byId.get(choices.get("node")) ?? null;
  state.groups = groupsOf(pins);

  $("pruning").value = state.threshold;
  showFound(choices.get("find") ?? "");
  // A panel that is drawn again loses its ticks and how far it was scrolled.
  if (hasNewPins) showPins();
  if (hasNewPins || hasNewNode) showDetails();
  layOut();
});
// If the graph is too wide to be seen at once, the prediction is what matters most.
$("scroller").scrollLeft = size.width;
