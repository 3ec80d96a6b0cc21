// What is said above the player: the counts, what erasing saved, and the comparison with the reference.

const LEAD_IN_TOKENS = 6;

const count = (number, noun) => `${format(number)} ${noun}${number === 1 ? "" : "s"}`;

function describeSaving() {
  if (!returned.length) return `Nothing is erased, so the context grows to ${count(total, "token")}.`;
  const times = format((total / peak).toFixed(total < 10 * peak ? 1 : 0));
  return (
    `Erasing kept the context within ${count(peak, "token")}. ` +
    `Chain of thought would hold all ${format(total)}${times === "1" ? "" : `: ${times} times as many`}.`
  );
}

function drawComparison() {
  byId("comparison").hidden = false;
  if (!departs) {
    byId("verdict").textContent = "✓ What the model wrote matches the reference trace, token for token.";
    return;
  }
  byId("comparison").classList.add("departs");
  byId("verdict").textContent =
    departure < total
      ? `Departs from the reference trace at token ${format(departureStep)}`
      : `Agrees with the reference trace, but stops after token ${format(steps)}`;

  const stop = Math.min(departureText + Math.max(reference.instead.length, LEAD_IN_TOKENS), total);
  const ours = Array.from({ length: stop - departureText }, (_, offset) => textAt(departureText + offset));
  const leadIn = oneLine(excerpt(Math.max(departureText - LEAD_IN_TOKENS, 0), departureText));
  for (const [id, [first, ...rest]] of [["ours", ours], ["theirs", reference.instead]]) {
    const [space, marked] = first === undefined ? [" ", "(ends)"] : splitDeparture(first);
    byId(id).append("…", element("bdi", "", leadIn), space, element("b", "", marked), oneLine(rest.join("")));
  }
  byId("versions").hidden = byId("jump").hidden = false;
  byId("jump").onclick = () => {
    seek(departureStep);
    bringIntoView();
  };
}

byId("saving").textContent = describeSaving();
byId("generated").textContent = format(steps);
byId("reductions").textContent = format(returned.length);
byId("peak").textContent = format(peak);
byId("cot-peak").textContent = format(total);
byId("call-count").textContent = count(calls.length, "call");
// Wrapping would break up aligned columns.
byId("answer").classList.toggle("aligned", /\S {2,}\S.*\n/.test(byId("answer").textContent));
if (reference) drawComparison();
