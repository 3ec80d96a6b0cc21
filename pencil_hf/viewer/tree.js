// The call tree. It unfolds to follow the run, but holds still when the run is moved from the tree itself.
// Only the rows in sight are in the document. They are changed in place, since a replaced row would lose its click.

const ROW_HEIGHT = 24;

const tree = byId("tree");
const toggled = new Map();
let followed = 0; // the step whose open calls are unfolded
let rows = []; // the calls that are not folded away
let current = null; // the call that the run is in
let focused = null; // the call that keys act on

const isOpenAt = (call, step) => call.start < promptLength + step && promptLength + step - 1 <= call.end;
const isExpanded = (call) => call.hasChildren && (toggled.get(call) ?? isOpenAt(call, followed));

// A call's label is its text up to the next marker.
function labelEnd(call) {
  let stop = call.start + 1;
  while (stop < Math.min(total, call.start + EXCERPT_TOKENS) && !markerAt(stop)) stop++;
  return stop;
}

function listRows() {
  rows = [];
  for (let call = calls[0]; call; call = calls[isExpanded(call) ? call.number + 1 : call.after]) rows.push(call);
  byId("rows").style.height = `${rows.length * ROW_HEIGHT}px`;
}

function followRun() {
  followed = step;
  listRows();
  // A tail call is already open at the [RETURN] of the call that made it.
  const returning = callEndedBy.get(promptLength + step - 1);
  current = rows.includes(returning) ? returning : rows.findLast((call) => isOpenAt(call, step));
  focused = current ?? rows.findLast((call) => call.start < promptLength + step) ?? rows[0];
  const offset = rows.indexOf(focused) * ROW_HEIGHT - tree.scrollTop;
  if (offset < 0 || offset > tree.clientHeight - ROW_HEIGHT) tree.scrollTop += offset - tree.clientHeight * 0.6;
}

function drawRows() {
  const first = Math.floor(tree.scrollTop / ROW_HEIGHT);
  const inSight = rows.slice(first, first + Math.ceil(tree.clientHeight / ROW_HEIGHT) + 1);
  const depths = inSight.map((call) => call.depth);
  const margin = Math.min(...depths, Math.max(...depths, MAX_INDENT) - MAX_INDENT);
  const { children } = byId("rows");
  while (children.length > inSight.length) byId("rows").lastChild.remove();
  while (children.length < inSight.length) byId("rows").append(newRow());
  inSight.forEach((call, place) => drawRow(children[place], call, first + place, call.depth - margin));
  tree.setAttribute("aria-activedescendant", inSight.includes(focused) ? `call-${focused.number}` : "");
}

function newRow() {
  const row = element("div", "row", ...["toggle", "label", "result", "size"].map((name) => element("span", name)));
  const [toggle, , result] = row.children;
  toggle.ariaHidden = true;
  row.role = "treeitem";
  row.onclick = ({ target }) => {
    focused = row.call;
    if (target === toggle && focused.hasChildren) fold(focused, !isExpanded(focused));
    else goTo(focused, target === result);
    drawRows();
  };
  return row;
}

function drawRow(row, call, place, indent) {
  const [toggle, label, result, size] = row.children;
  const answer = call.ret === null ? "" : excerpt(call.sep + 1, call.ret, (index) => erasedAt[index] > call.ret);
  toggle.textContent = call.hasChildren ? (isExpanded(call) ? "▾" : "▸") : "";
  label.textContent = oneLine(excerpt(call.start + 1, labelEnd(call)).trim()) || textAt(call.start).trim();
  result.textContent = call.ret === null ? "no return" : `→ ${oneLine(answer.trim())}`;
  size.textContent = format(Math.min(call.end + 1, total) - call.start);
  row.classList.toggle("open", isOpenAt(call, step));
  row.classList.toggle("current", call === current);
  row.classList.toggle("focused", call === focused);
  row.classList.toggle("future", call.start >= promptLength + step);
  row.classList.toggle("departs", call === departingCall);
  row.style.cssText = `top: ${place * ROW_HEIGHT}px; --depth: ${Math.min(indent, MAX_INDENT)}`;
  Object.assign(row, {
    call,
    id: `call-${call.number}`,
    title: `${label.textContent}\n${result.textContent}\n${size.textContent} tokens`,
    ariaLevel: call.depth + 1,
    ariaSelected: call === current,
    ariaExpanded: call.hasChildren ? isExpanded(call) : null,
  });
}

function fold(call, expanded) {
  toggled.set(call, expanded);
  listRows();
}

function goTo(call, toItsEnd) {
  current = call;
  seek((toItsEnd ? call.end + 1 : labelEnd(call)) - promptLength, { follow: false });
}

function focusRow(place) {
  place = clamp(place, 0, rows.length - 1);
  focused = rows[place];
  tree.scrollTop = clamp(tree.scrollTop, (place + 1) * ROW_HEIGHT - tree.clientHeight, place * ROW_HEIGHT);
}

const rowsInAPage = () => Math.floor(tree.clientHeight / ROW_HEIGHT);
const TREE_KEYS = {
  ArrowUp: (place) => focusRow(place - 1),
  ArrowDown: (place) => focusRow(place + 1),
  PageUp: (place) => focusRow(place - rowsInAPage()),
  PageDown: (place) => focusRow(place + rowsInAPage()),
  Home: () => focusRow(0),
  End: () => focusRow(Infinity),
  ArrowRight(place) {
    if (isExpanded(focused)) focusRow(place + 1);
    else fold(focused, true);
  },
  ArrowLeft(place) {
    if (isExpanded(focused)) fold(focused, false);
    else if (focused.depth) focusRow(rows.findLastIndex((call, other) => other < place && call.depth < focused.depth));
  },
  Enter: (_, shifted) => goTo(focused, shifted),
};

tree.onscroll = drawRows;
tree.onkeydown = (event) => {
  if (!focused || !(event.key in TREE_KEYS) || isBrowserShortcut(event)) return;
  if (event.shiftKey && event.key !== "Enter") return; // Shift and an arrow move by a reduction, here as elsewhere
  event.preventDefault();
  pause();
  TREE_KEYS[event.key](rows.indexOf(focused), event.shiftKey);
  drawRows();
};
