// The chart of context lengths, and the position in it.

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
  const share = (length) => (log ? Math.log(Math.max(length / floor, 1)) / Math.log(top / floor) : length / top);
  const y = (length) => height * (1 - share(length));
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
  if (departs) byId("plot").append(svg("path", { class: "departure", d: `M${x(departureStep)},0V${height}` }));
  drawPosition();
}

function drawPosition() {
  byId("cursor").style.transform = `translateX(${(chartWidth * step) / Math.max(steps, 1)}px)`;
  byId("step").value = step;
  byId("length").textContent = format(lengths[step]);
  byId("cot-length").textContent = format(promptLength + step);
  byId("position").textContent = `token ${format(step)} of ${format(steps)}`;
}

function seekToPointer({ clientX }) {
  seek((steps * (clientX - byId("chart").getBoundingClientRect().left)) / chartWidth);
}

// A mouse drags across the chart. A finger taps it, since a swipe is meant to scroll the page.
byId("chart").onclick = seekToPointer;
byId("chart").onpointerdown = byId("chart").onpointermove = (event) => {
  if (event.buttons !== 1 || event.pointerType !== "mouse") return;
  byId("chart").setPointerCapture(event.pointerId);
  seekToPointer(event);
};
byId("log").checked = total > 20 * peak;
byId("log").onchange = drawChart;
