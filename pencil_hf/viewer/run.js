"use strict";
// The run that page.py describes. An *index* counts through the prompt and the whole trace; a *step* counts generated
// tokens. The run's text reaches the document only as text nodes.

const MAX_INDENT = 12;
const EXCERPT_TOKENS = 40;

const byId = (id) => document.getElementById(id);
const format = new Intl.NumberFormat("en").format;
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

const run = JSON.parse(byId("run").textContent);
const { promptLength, reference } = run;
const total = run.tokens.length;
const steps = total - promptLength;
const textAt = (index) => run.words[run.tokens[index]][0];
const markerAt = (index) => run.words[run.tokens[index]][1];

// The first token that differs from the reference, and the one that holds its text: they differ inside a character.
const departs = reference !== null && reference.agreed !== null;
const departure = departs ? promptLength + reference.agreed : -1;
const departureText = departs ? promptLength + reference.start : -1;
const departureStep = departs ? Math.min(reference.agreed + 1, steps) : null;

// lengths[step] counts a [RETURN] and what it erases, as `peak_context` does.
const erasedAt = new Int32Array(total);
const lengths = new Int32Array(steps + 1);
{
  const erasedBy = new Int32Array(total + 1);
  let start = 0;
  for (const [index, count] of run.erasedAt) {
    erasedAt.fill(index, start, (start += count));
    erasedBy[index] += count;
  }
  lengths[0] = promptLength;
  for (let step = 1; step <= steps; step++) {
    lengths[step] = lengths[step - 1] + 1 - (erasedBy[promptLength + step - 2] ?? 0);
  }
}
const peak = lengths.reduce((a, b) => Math.max(a, b));

// Each call is followed by its descendants; `after` is the first call that is not one.
const calls = run.calls.map(([start, sep, ret, depth]) => ({ start, sep, ret, depth, end: ret ?? total }));
for (let number = calls.length - 1; number >= 0; number--) {
  let after = number + 1;
  while (calls[after]?.depth > calls[number].depth) after = calls[after].after;
  Object.assign(calls[number], { number, after, hasChildren: after > number + 1 });
}
const returned = calls.filter((call) => call.ret !== null);
const callEndedBy = new Map(returned.map((call) => [call.ret, call]));
const reductionSteps = Int32Array.from(returned, (call) => call.ret - promptLength + 1).sort();
const inAnswer = new Uint8Array(total);
for (const call of returned) inAnswer.fill(1, call.sep + 1, call.ret);
const departingCall =
  callEndedBy.get(departure) ?? calls.findLast((call) => call.start <= departure && departure <= call.end);

// The first tokens of start..stop that `keep` accepts.
function excerpt(start, stop, keep = () => true) {
  const pieces = [];
  for (let index = start; index < stop && pieces.length < EXCERPT_TOKENS; index++) {
    if (keep(index)) pieces.push(textAt(index));
  }
  return pieces.join("");
}
const oneLine = (text) => text.replaceAll("\n", "↵").replaceAll("\t", "⇥");

// Splits off the single space before a word, which is not worth colouring. Indentation stays with the text.
const splitSpace = (text) => (/^ \S/.test(text) ? [" ", text.slice(1)] : ["", text]);

// Likewise for either token at the departure, which has to be seen whatever it holds: its space too, if that differs.
function splitDeparture(text) {
  const spaceAgrees = [departureText < total && textAt(departureText), reference.instead[0]].every(
    (side) => !side || splitSpace(side)[0],
  );
  const [space, rest] = spaceAgrees ? splitSpace(text) : ["", text];
  return [space, oneLine(rest).replaceAll(" ", "␣").replace(/[\p{Z}\p{Cf}]|^\p{M}/gu, codePoint)];
}
const codePoint = (character) => `<U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}>`;
