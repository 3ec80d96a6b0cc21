// Moving through the run. However many events arrive, a frame is drawn once.

let step = departureStep ?? lengths.indexOf(peak);
let playing = null;
let frame = null;
let pending = null; // what the next frame has to draw

function draw({ follow }) {
  drawPosition();
  drawContext();
  if (follow) followRun();
  drawRows();
}

function onFrame(time) {
  frame = null;
  if (playing) {
    playing.step += (Math.max(time - playing.time, 0) / 1000) * byId("speed").value;
    playing.time = time;
    const reached = Math.min(Math.floor(playing.step), steps);
    if (reached !== step) [step, pending] = [reached, { follow: true }];
    setPlaying(step < steps ? playing : null);
  }
  if (pending) draw(pending);
  pending = null;
}

function setPlaying(state) {
  playing = state;
  byId("play").textContent = playing ? "Pause" : "Play";
  if (playing) frame ??= requestAnimationFrame(onFrame);
}

const pause = () => setPlaying(null);

function play() {
  setPlaying({ step: step < steps ? step : 0, time: performance.now() });
  bringIntoView();
}

function seek(target, { follow = true } = {}) {
  pause();
  [step, pending] = [clamp(Math.round(target), 0, steps), { follow }];
  frame ??= requestAnimationFrame(onFrame);
}

// The player and the live context fit one screen together, but on a small one they start below it.
function bringIntoView() {
  const below = byId("context-pane").getBoundingClientRect().bottom - innerHeight;
  if (below > 0) scrollBy(0, below + 4);
}

const isBrowserShortcut = (event) => event.ctrlKey || event.metaKey || event.altKey;

byId("step").max = steps;
byId("step").oninput = ({ target }) => seek(target.valueAsNumber);
byId("play").onclick = () => (playing ? pause() : play());
byId("back").onclick = () => seek(step - 1);
byId("forward").onclick = () => seek(step + 1);
byId("previous").onclick = () => seek(reductionSteps.findLast((other) => other < step) ?? 0);
byId("next").onclick = () => seek(reductionSteps.find((other) => other > step) ?? steps);
// What is being pointed at must not move away.
byId("tree").onpointerdown = byId("context").onpointerdown = pause;

// Space works a control only for someone who tabbed to it. After a click it plays.
let tabbed = false;
addEventListener("pointerdown", () => (tabbed = false));
addEventListener("keyup", ({ key }) => (tabbed ||= key === "Tab"));
document.onkeydown = (event) => {
  if (event.defaultPrevented || isBrowserShortcut(event)) return;
  const { key, target } = event;
  const keepsKey = key === " " ? tabbed && target.matches("button, select, #log") : target.matches("select, .text");
  const [left, right] = event.shiftKey ? ["previous", "next"] : ["back", "forward"];
  const button = { " ": "play", ArrowLeft: left, ArrowRight: right }[key];
  if (!button || keepsKey) return;
  event.preventDefault();
  byId(button).click();
};

// Also the first drawing, which in a notebook's hidden output comes only once it is shown.
const sizes = new ResizeObserver(() => {
  drawChart();
  draw({ follow: true });
});
for (const id of ["chart", "tree"]) sizes.observe(byId(id));
