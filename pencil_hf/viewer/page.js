"use strict";
// Plays the run that page.py describes. An *index* counts through the prompt and the whole trace; a *step* counts
// generated tokens. The run's text reaches the document only as text nodes.

const ROW_HEIGHT = 24;
const MAX_INDENT = 12;
const LABEL_TOKENS = 40;
const LEAD_IN_TOKENS = 6;
const CONTEXT_TOKENS = 3000;

const byId = (id) => document.getElementById(id);
const format = new Intl.NumberFormat("en").format;
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

// ---- The run

const run = JSON.parse(byId("run").textContent);
const { promptLength, reference } = run;
const total = run.tokens.length;
const steps = total - promptLength;
const textAt = (index) => run.words[run.tokens[index]][0];
const markerAt = (index) => run.words[run.tokens[index]][1];
const departure = reference && reference.agreed !== null ? promptLength + reference.agreed : -1;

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
const reductionSteps = Int32Array.from(returned, (call) => call.ret - promptLength + 1).sort();
const inAnswer = new Uint8Array(total);
for (const call of returned) inAnswer.fill(1, call.sep + 1, call.ret);
const departingCall = calls.findLast((call) => call.start <= departure && departure <= call.end);

// The first tokens of start..stop that `keep` accepts.
function excerpt(start, stop, keep = () => true) {
  const pieces = [];
  for (let index = start; index < stop && pieces.length < LABEL_TOKENS; index++) {
    if (keep(index)) pieces.push(textAt(index));
  }
  return pieces.join("");
}
const oneLine = (text) => text.replaceAll("\n", "↵").replaceAll("\t", " ");

// ---- The chart

function svg(tag, attributes, text = "") {
  const node = document.createElementNS(byId("plot").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

function roundTicks(most, count) {
  const power = 10 ** Math.max(Math.floor(Math.log10(most / count)), 0);
  const gap = [1, 2, 5, 10].map((factor) => factor * power).find((gap) => most / gap <= count);
  return Array.from({ length: Math.floor(most / gap) + 1 }, (_, tick) => tick * gap);
}

let chartWidth = 0;

function drawChart() {
  const { width, height } = byId("chart").getBoundingClientRect();
  if (!width) return;
  chartWidth = width;
  const log = byId("log").checked;
  const top = Math.max(total, 2);
  const floor = 10 ** Math.floor(Math.log10(Math.max(lengths.reduce((a, b) => Math.min(a, b)) - 1, 1)));
  const x = (step) => (width * step) / Math.max(steps, 1);
  const y = (length) => height * (1 - (log ? Math.log(Math.max(length / floor, 1)) / Math.log(top / floor) : length / top));
  const point = (step, length) => `${x(step).toFixed(1)},${y(length).toFixed(1)}`;

  // The longest and the shortest context of each few pixels, so that no peak is lost.
  const pencil = [point(0, lengths[0])];
  const cot = [...pencil];
  const stride = Math.max(Math.ceil((2 * steps) / width), 1);
  for (let first = 1; first <= steps; first += stride) {
    const last = Math.min(first + stride - 1, steps);
    let [low, high] = [first, first];
    for (let step = first; step <= last; step++) {
      if (lengths[step] < lengths[low]) low = step;
      if (lengths[step] > lengths[high]) high = step;
    }
    for (const step of [Math.min(low, high), Math.max(low, high)]) pencil.push(point(step, lengths[step]));
    cot.push(point(last, promptLength + last));
  }
  pencil.push(point(steps, lengths[steps]));

  const decades = Array.from({ length: Math.floor(Math.log10(top / floor)) + 1 }, (_, power) => floor * 10 ** power);
  byId("plot").replaceChildren(
    ...(log ? decades : roundTicks(top, 4)).flatMap((length) => [
      svg("path", { class: "grid", d: `M0,${Math.round(y(length)) + 0.5}H${width}` }),
      svg("text", { x: -8, y: y(length) + 4, "text-anchor": "end" }, format(length)),
    ]),
    ...roundTicks(steps, Math.max(width / 110, 2)).map((step) =>
      svg("text", { x: x(step), y: height + 15, "text-anchor": "middle" }, format(step)),
    ),
    svg("path", { class: "pencil area", d: `M0,${height}L${pencil.join("L")}V${height}` }),
    svg("path", { class: "cot", d: `M${cot.join("L")}` }),
    svg("path", { class: "pencil", d: `M${pencil.join("L")}` }),
  );
  if (departure >= 0) byId("plot").append(svg("path", { class: "departure", d: `M${x(departureStep())},0V${height}` }));
  drawPosition();
}

function drawPosition() {
  byId("cursor").style.transform = `translateX(${(chartWidth * step) / Math.max(steps, 1)}px)`;
  byId("step").value = step;
  byId("length").textContent = format(lengths[step]);
  byId("cot-length").textContent = format(promptLength + step);
  byId("position").textContent = `token ${format(step)} of ${format(steps)}`;
}

// ---- The live context

function drawContext(limit = CONTEXT_TOKENS) {
  const newest = promptLength + step - 1;
  const shown = [];
  for (let index = newest; index >= 0 && shown.length < limit; index--) {
    if (erasedAt[index] >= newest) shown.push(index);
  }
  const content = document.createDocumentFragment();
  if (shown.length < lengths[step]) {
    const more = element("button", "", `Show ${format(lengths[step] - shown.length)} earlier tokens`);
    content.append(Object.assign(more, { id: "earlier", onclick: () => drawContext(Infinity) }));
  }

  // A block for each call, and in it a span for each stretch of one kind.
  const stretches = [];
  for (const index of shown.reverse()) {
    const kind = kindOf(index, newest) + (index === newest ? " newest" : "");
    const opensCall = markerAt(index) === "call";
    if (opensCall || kind !== stretches.at(-1)?.kind) stretches.push({ kind, opensCall, text: "" });
    stretches.at(-1).text += textAt(index);
  }
  let block = null;
  let depth = 0;
  for (const { kind, opensCall, text } of stretches) {
    const space = text.startsWith(" ") ? " " : "";
    if (opensCall || !block) block = content.appendChild(element("div", opensCall ? "block called" : "block"));
    else block.append(space);
    if (opensCall) block.style.setProperty("--depth", Math.min(depth++, MAX_INDENT));
    block.append(element("span", kind, text.slice(space.length)));
  }
  byId("context").replaceChildren(content);
  byId("context").scrollTop = limit === Infinity ? 0 : byId("context").scrollHeight;
}

function kindOf(index, newest) {
  if (index === departure) return erasedAt[index] === newest ? "wrong erased" : "wrong";
  if (erasedAt[index] === newest) return "erased";
  if (markerAt(index)) return "marker";
  if (index < promptLength) return "prompt";
  return inAnswer[index] ? "answer" : "thought";
}

// ---- The call tree. Only the rows in sight are in the document.

const toggled = new Map();
let rows = [];
let current = null;

const isOpen = (call) => call.start < promptLength + step && promptLength + step - 1 <= call.end;
const isExpanded = (call) => toggled.get(call) ?? isOpen(call);

function listRows() {
  rows = [];
  current = null;
  for (let call = calls[0]; call; call = calls[isExpanded(call) ? call.number + 1 : call.after]) {
    rows.push(call);
    // A tail call starts in the answer of its sibling, which is the one still at work.
    if (isOpen(call) && (!current || call.depth > current.depth)) current = call;
  }
  byId("rows").style.height = `${rows.length * ROW_HEIGHT}px`;
}

function followCurrentRow() {
  const tree = byId("tree");
  const row = current ? rows.indexOf(current) : rows.findLastIndex((call) => call.start < promptLength + step);
  const offset = row * ROW_HEIGHT - tree.scrollTop;
  if (offset < 0 || offset > tree.clientHeight - ROW_HEIGHT) tree.scrollTop += offset - tree.clientHeight * 0.6;
}

function drawRows() {
  const first = Math.floor(byId("tree").scrollTop / ROW_HEIGHT);
  const inSight = rows.slice(first, first + Math.ceil(byId("tree").clientHeight / ROW_HEIGHT) + 1);
  const depths = inSight.map((call) => call.depth);
  const margin = Math.min(...depths, Math.max(...depths, MAX_INDENT) - MAX_INDENT);
  byId("rows").replaceChildren(...inSight.map((call, place) => drawRow(call, first + place, call.depth - margin)));
}

function drawRow(call, place, indent) {
  let stop = call.start + 1;
  while (stop < Math.min(total, call.start + LABEL_TOKENS) && !markerAt(stop)) stop++;
  const answer = call.ret === null ? "" : excerpt(call.sep + 1, call.ret, (index) => erasedAt[index] > call.ret);
  const toggle = element("span", "toggle", call.hasChildren ? (isExpanded(call) ? "▾" : "▸") : "");
  const label = element("span", "label", oneLine(excerpt(call.start + 1, stop).trim()) || textAt(call.start).trim());
  const result = element("span", "result", call.ret === null ? "no return" : `→ ${oneLine(answer.trim())}`);
  const size = element("span", "size", format(Math.min(call.end + 1, total) - call.start));
  const row = element("div", "row", toggle, label, result, size);
  row.classList.toggle("open", isOpen(call));
  row.classList.toggle("current", call === current);
  row.classList.toggle("future", call.start >= promptLength + step);
  row.classList.toggle("departs", call === departingCall);
  row.style.cssText = `top: ${place * ROW_HEIGHT}px; --depth: ${Math.min(indent, MAX_INDENT)}`;
  row.title = `${label.textContent}\n${result.textContent}\n${size.textContent} tokens`;
  row.onclick = ({ target }) => {
    if (target === toggle && call.hasChildren) {
      toggled.set(call, !isExpanded(call));
      listRows();
      drawRows();
    } else {
      seek((target === result ? call.end + 1 : stop) - promptLength);
    }
  };
  return row;
}

// ---- The comparison with the solver

const departureStep = () => Math.min(reference.agreed + 1, steps);

function drawComparison() {
  byId("comparison").hidden = false;
  if (departure < 0) {
    byId("verdict").textContent = "✓ Every token is the solver's.";
    return;
  }
  byId("comparison").classList.add("departs");
  byId("verdict").textContent =
    departure < total
      ? `Departs from the solver at token ${format(departureStep())}`
      : `Agrees with the solver, but stops after token ${format(steps)}`;
  const leadIn = oneLine(excerpt(Math.max(departure - LEAD_IN_TOKENS, 0), departure));
  const show = (id, first, rest) => byId(id).append("…", leadIn, element("b", "", oneLine(first ?? " (ends)")), rest);
  show("ours", departure < total ? textAt(departure) : null, oneLine(excerpt(departure + 1, total)));
  show("theirs", reference.instead[0], oneLine(reference.instead.slice(1).join("")));
  byId("versions").hidden = byId("jump").hidden = false;
  byId("jump").onclick = () => seek(departureStep());
}

// ---- Moving through the run. However many events arrive, a frame is drawn once.

let step = departure >= 0 ? departureStep() : lengths.indexOf(peak);
let frame = null;
let playing = null;

function draw() {
  drawPosition();
  drawContext();
  listRows();
  followCurrentRow();
  drawRows();
}

function onFrame(time) {
  frame = null;
  const before = step;
  if (playing) {
    playing.step += (Math.max(time - playing.time, 0) / 1000) * byId("speed").value;
    playing.time = time;
    step = Math.min(Math.floor(playing.step), steps);
    setPlaying(step < steps ? playing : null);
  }
  if (!playing || step !== before) draw();
}

function setPlaying(state) {
  playing = state;
  byId("play").textContent = playing ? "Pause" : "Play";
  if (playing) frame ??= requestAnimationFrame(onFrame);
}

function seek(target) {
  setPlaying(null);
  step = clamp(Math.round(target), 0, steps);
  frame ??= requestAnimationFrame(onFrame);
}

const togglePlay = () => setPlaying(playing ? null : { step: step < steps ? step : 0, time: performance.now() });

byId("play").onclick = togglePlay;
byId("back").onclick = () => seek(step - 1);
byId("forward").onclick = () => seek(step + 1);
byId("previous").onclick = () => seek(reductionSteps.findLast((other) => other < step) ?? 0);
byId("next").onclick = () => seek(reductionSteps.find((other) => other > step) ?? steps);
byId("step").oninput = ({ target }) => seek(target.valueAsNumber);
byId("log").onchange = drawChart;
byId("tree").onscroll = drawRows;
byId("chart").onpointerdown = byId("chart").onpointermove = (event) => {
  if (event.buttons !== 1) return;
  byId("chart").setPointerCapture(event.pointerId);
  seek((steps * (event.clientX - byId("chart").getBoundingClientRect().left)) / chartWidth);
};
document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("select")) return;
  if (event.key === " " && event.target.matches("button, #log")) return;
  const [left, right] = event.shiftKey ? ["previous", "next"] : ["back", "forward"];
  const button = { " ": "play", ArrowLeft: left, ArrowRight: right }[event.key];
  if (!button) return;
  event.preventDefault();
  byId(button).click();
};

byId("generated").textContent = format(steps);
byId("reductions").textContent = format(returned.length);
byId("peak").textContent = format(peak);
byId("saving").textContent = `${format((total / Math.max(peak, 1)).toFixed(total < 100 * peak ? 1 : 0))}×`;
byId("cot-peak").textContent = format(total);
byId("call-count").textContent = `${format(calls.length)} ${calls.length === 1 ? "call" : "calls"}`;
byId("step").max = steps;
byId("log").checked = total > 20 * peak;
if (reference) drawComparison();

// Also the first drawing, which in a notebook's hidden output comes only once it is shown.
const sizes = new ResizeObserver(() => {
  drawChart();
  draw();
});
for (const id of ["chart", "tree"]) sizes.observe(byId(id));
