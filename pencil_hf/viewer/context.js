// The live context: what the model sees at the current step.

const CONTEXT_TOKENS = 3000;

function drawContext(limit = CONTEXT_TOKENS) {
  const newest = promptLength + step - 1;
  const shown = [];
  for (let index = newest; index >= 0 && shown.length < limit; index--) {
    if (erasedAt[index] >= newest) shown.push(index);
  }
  byId("earlier").hidden = shown.length === lengths[step];
  byId("earlier").textContent = `Show ${count(lengths[step] - shown.length, "earlier token")}`;

  // A block for each call, and in it a span for each stretch of one kind.
  const stretches = [];
  for (const index of shown.reverse()) {
    const kind = kindOf(index, newest) + (index === newest ? " newest" : "");
    const opensCall = markerAt(index) === "call";
    if (opensCall || kind !== stretches.at(-1)?.kind) stretches.push({ kind, opensCall, text: "" });
    stretches.at(-1).text += textAt(index);
  }
  const blocks = [];
  let depth = 0;
  for (const { kind, opensCall, text } of stretches) {
    const [space, rest] = kind.startsWith("wrong") ? splitDeparture(text) : splitSpace(text);
    blocks.at(-1)?.append(space);
    if (opensCall || !blocks.length) blocks.push(element("div", opensCall ? "block called" : "block"));
    if (opensCall) blocks.at(-1).style.setProperty("--depth", Math.min(depth++, MAX_INDENT));
    blocks.at(-1).append(element("span", kind, rest));
    if (kind.startsWith("wrong") && text.includes("\n")) blocks.at(-1).append("\n");
  }
  byId("blocks").replaceChildren(...blocks);
  byId("context").scrollTop = limit === Infinity ? 0 : byId("context").scrollHeight;
}

function kindOf(index, newest) {
  if (index === departureText) return erasedAt[index] === newest ? "wrong erased" : "wrong";
  if (erasedAt[index] === newest) return "erased";
  if (markerAt(index)) return "marker";
  if (index < promptLength) return "prompt";
  return inAnswer[index] ? "answer" : "thought";
}

byId("earlier").onclick = () => drawContext(Infinity);
