// The controls, the nodes' buttons, the list and the tooltip. Text enters the page only as textContent.

const LISTED = 60;
const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((element) => [element.id, element]));
const opening = () => ({ count: data.count, complete: false, node: null, query: "" });
let state = opening();
let view, layout, frame;

// The slider moves one edge at a time at first, and then by a twentieth.
const steps = new Set([data.count, edges.length]);
for (let count = 1; count < edges.length; count += Math.max(1, Math.floor(count / 20))) steps.add(count);
const stops = [...steps].sort((a, b) => a - b);

const whole = (count) => count.toLocaleString("en");
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
function figure(value, digits = 3) {
  const size = Math.abs(value);
  const text = size && size < 0.001 ? size.toExponential(digits - 1) : size.toPrecision(digits);
  return (value < 0 ? "−" : "") + text;
}
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function change(changes) {
  Object.assign(state, changes);
  frame ??= requestAnimationFrame(redraw);
}

function redraw() {
  frame = undefined;
  view = select(state);
  const room = ui.stage.getBoundingClientRect();
  layout = arrange(view.present, { width: Math.floor(room.width), height: Math.floor(room.height) });
  Object.assign(ui.sheet.style, { width: `${layout.width}px`, height: `${layout.height}px` });
  ui.stage.style.overflowX = layout.width > room.width ? "auto" : "hidden";
  paintLines(ui.lines, view, layout);
  showNodes();
  showList();
  showControls();
  const focused = document.querySelector(".node:focus-visible, .row:focus-visible");
  if (focused) pointAtElement(focused);
  else point(null);
}

function showNodes() {
  const { box, roomy } = layout;
  const font = Math.min(12, box.height - 3, roomy ? box.width / 4.6 : box.width / 1.8);
  ui.nodes.style.cssText = `--width: ${box.width}px; --height: ${box.height}px; --font: ${font}px`;
  const lit = view.lit.length < view.shown.length ? ends(view.lit) : view.present;
  for (const node of nodes) {
    if (!view.present.has(node)) {
      node.button?.remove();
      continue;
    }
    const button = (node.button ??= make("button", { type: "button", ariaLabel: node.name, dir: "auto", node }));
    const text = roomy ? node.name : node.short;
    if (button.textContent !== text) button.textContent = text;
    button.className = `node${lit.has(node) ? "" : " faint"}${view.match?.node(node) ? " found" : ""}`;
    button.ariaPressed = String(node === state.node);
    button.style.cssText = `left: ${node.x - box.width / 2}px; top: ${node.y - box.height / 2}px; background: ${node.fill}`;
    if (!button.isConnected) ui.nodes.append(button);
  }
  oneTabStop(ui.nodes, (state.node ?? nodes[0]).button);
}

function showList() {
  const outside = new Set(view.outside);
  const all = [...view.lit, ...outside].sort((a, b) => a.id - b.id);
  const listed = all.slice(0, LISTED);
  const low = Math.min(0, ...listed.map((edge) => edge.low ?? edge.score));
  const high = Math.max(0, ...listed.map((edge) => edge.high ?? edge.score));
  const place = (value) => `${(100 * (value - low)) / (high - low || 1)}%`;
  const rows = listed.map((edge) => {
    edge.row ??= make("button", { type: "button", edge }, make("bdi", {}, edge.name));
    if (scored && edge.row.children.length === 1) {
      edge.row.append(make("b", {}, figure(edge.score, 2)), make("span", { className: "range" }, make("i", {})));
    }
    edge.row.className = `row${edge.score < 0 ? " negative" : ""}${outside.has(edge) ? " outside" : ""}`;
    const marks = { zero: 0, score: edge.score, low: edge.low ?? edge.score, high: edge.high ?? edge.score };
    if (scored) for (const name in marks) edge.row.style.setProperty(`--${name}`, place(marks[name]));
    return edge.row;
  });
  const focused = document.activeElement;
  if (rows.length !== ui.list.children.length || rows.some((row, at) => row !== ui.list.children[at])) {
    ui.list.replaceChildren(...rows);
    if (rows.includes(focused)) focused.focus();
  }
  oneTabStop(ui.list, rows[0]);
  ui.more.textContent = all.length > LISTED ? `And ${whole(all.length - LISTED)} more. Search to find one.` : "";
}

function showControls() {
  const { shown, lit, outside, match } = view;
  const parts = [`Showing ${whole(shown.length)} of ${plural(data.total, "edge")}.`];
  if (shown.length < state.count) parts.push(`Hidden, as on no complete path: ${whole(state.count - shown.length)}.`);
  if (state.count === edges.length && edges.length < data.total) parts.push(`The view holds the first ${whole(edges.length)}.`);
  if (match) parts.push(`The search finds ${whole(lit.length)}${state.node ? ` on paths through ${state.node.name}` : ""}.`);
  else if (state.node) parts.push(`Paths through ${state.node.name} use ${whole(lit.length)}.`);
  if (match && outside.length) parts.push(`Found but not drawn: ${whole(outside.length)}.`);
  ui.status.textContent = parts.join(" ");
  ui.count.value = stops.findLastIndex((stop) => stop <= Math.max(1, state.count));
  ui.count.ariaValueText = plural(state.count, "edge");
  ui.complete.checked = state.complete;
  if (ui.search.value !== state.query) ui.search.value = state.query;
  if (scored && state.count && document.activeElement !== ui.threshold) {
    ui.threshold.value = Math.abs(edges[state.count - 1].score);
  }
}

function describe({ edge, node }) {
  if (edge) {
    if (!scored) return [edge.name];
    const lines = [edge.name, `Score ${figure(edge.score)}, rank ${whole(edge.id + 1)}`];
    if (edge.low == null) lines.push("No interval");
    else lines.push(`95% interval [${figure(edge.low)}, ${figure(edge.high)}]${edge.low <= 0 && edge.high >= 0 ? ", which includes 0" : ""}`);
    return [...lines, edge.note, view.outside.includes(edge) && "Not drawn. Click to draw it."].filter(Boolean);
  }
  const side = (end, word) => {
    const some = view.shown.filter((edge) => edge[end] === node);
    return `${plural(some.length, "edge")} ${word}` + (scored && some.length ? `, the strongest ${figure(some[0].score)}` : "");
  };
  return [node.name, side("target", "in"), side("source", "out")];
}

// Show the tooltip of `item`, which has an edge or a node, beside a point. Null hides it.
function point(item, x, y) {
  if (!layout) return;
  ui.tip.hidden = !item;
  const touches = (edge) => edge === item.edge || edge.source === item.node || edge.target === item.node;
  const isolated = item?.node && item.node === state.node; // whose paths should stay unveiled
  paintMarks(ui.marks, item && !isolated ? view.lit.filter(touches) : [], layout);
  if (!item) return;
  ui.tip.replaceChildren(...describe(item).map((line) => make("div", { dir: "auto" }, line)));
  const { width, height } = ui.tip.getBoundingClientRect();
  const left = Math.max(0, Math.min(x + 14, innerWidth - width - 6));
  ui.tip.style.translate = `${left}px ${y + 14 + height < innerHeight ? y + 14 : y - 18 - height}px`;
}

function pointAtElement(element) {
  const { left, right, bottom } = element.getBoundingClientRect();
  point(element, (element.edge ? left : right) - 8, bottom - 10);
}

// Lower the threshold just enough to draw an edge.
function reveal(edge) {
  change({ count: Math.max(state.count, edge.id + 1) });
  if (!select(state).shown.includes(edge)) change({ complete: false });
}

// Tab enters a group once; the arrow keys move within it.
function oneTabStop(group, otherwise) {
  const stop = group.contains(document.activeElement) ? document.activeElement : otherwise;
  for (const button of group.children) button.tabIndex = button === stop ? 0 : -1;
}

function neighbour(node, key) {
  const [right, up] = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] }[key];
  const ahead = (other) => (up ? up * (other.row - node.row) : other.row === node.row && right * (other.x - node.x)) > 0;
  const distance = (other) => 1e5 * Math.abs(other.row - node.row) + Math.abs(other.x - node.x);
  return [...view.present].filter(ahead).sort((a, b) => distance(a) - distance(b))[0]?.button;
}

ui.count.max = stops.length - 1;
ui.count.oninput = () => change({ count: stops[ui.count.value] });
ui.threshold.oninput = () => {
  const least = Math.abs(ui.threshold.valueAsNumber);
  if (!Number.isNaN(least)) change({ count: edges.filter((edge) => Math.abs(edge.score) >= least).length });
};
ui.threshold.onkeydown = (event) => {
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key]; // to the next score, not by 1.0
  if (!step) return;
  event.preventDefault();
  change({ count: Math.max(1, Math.min(edges.length, state.count + step)) });
  ui.threshold.value = Math.abs(edges[state.count - 1].score);
};
ui.complete.onchange = () => change({ complete: ui.complete.checked });
ui.search.oninput = () => change({ query: ui.search.value });
ui.search.onkeydown = (event) => {
  const node = event.key === "Enter" && named.get(state.query.trim().toLowerCase());
  if (!node) return;
  const strongest = edges.find((edge) => edge.source === node || edge.target === node);
  if (strongest && !ends(select(state).shown).has(node)) reveal(strongest);
  change({ node, query: "" });
};
ui.reset.onclick = () => change(opening());
ui.sheet.onclick = ({ target }) => change({ node: target.node && target.node !== state.node ? target.node : null });
ui.sheet.onpointermove = ({ target, clientX, clientY }) => {
  const { left, top } = ui.sheet.getBoundingClientRect();
  const edge = !target.node && edgeAt(clientX - left, clientY - top, view.lit, layout);
  point(target.node ? target : edge ? { edge } : null, clientX, clientY);
};
ui.list.onclick = ({ target }) => {
  const edge = target.closest(".row")?.edge;
  if (edge && !view.shown.includes(edge)) reveal(edge);
};
ui.list.onpointerover = ({ target }) => (target.closest(".row") ? pointAtElement(target.closest(".row")) : point(null));
ui.sheet.onpointerleave = ui.list.onpointerleave = window.onblur = () => point(null);
for (const group of [ui.nodes, ui.list]) {
  group.addEventListener("focusin", ({ target }) => {
    oneTabStop(group);
    target.setAttribute("aria-describedby", "tip");
    if (target.node || target.edge) pointAtElement(target);
  });
  group.addEventListener("focusout", () => point(null));
  group.onkeydown = (event) => {
    const { key, target } = event;
    if (!key.startsWith("Arrow")) return;
    event.preventDefault();
    const rows = { ArrowUp: target.previousElementSibling, ArrowDown: target.nextElementSibling };
    (target.node ? neighbour(target.node, key) : rows[key])?.focus();
  };
}
document.onkeydown = ({ key }) => {
  if (key === "Escape") change({ node: null, query: "" });
};

for (const element of document.querySelectorAll(".scored")) element.hidden = !scored;
const intervals = edges.some((edge) => edge.low != null);
document.querySelector("h2").textContent = scored ? `Scores${intervals ? ", with 95% intervals" : " (no intervals)"}` : "Edges";
document.querySelector("main").hidden = false;
// The first drawing waits until the frame has a size.
new ResizeObserver(() => innerWidth && redraw()).observe(ui.stage, { box: "border-box" });
