// The controls, the nodes' buttons, and the state that they change.

const opening = () => ({ count: data.count, complete: false, node: null, query: "" });
let state = opening();
let view, layout, frame, telling;
let link = null; // the state as the page's address has it, or null where the page keeps none

// The slider moves one edge at a time at first, and then by a twentieth.
const steps = new Set([data.count, edges.length]);
for (let count = 1; count < edges.length; count += Math.max(1, Math.floor(count / 20))) steps.add(count);
const stops = [...steps].sort((a, b) => a - b);

function change(changes) {
  Object.assign(state, changes);
  if ("node" in changes || "query" in changes) ui.panel.scrollTop = 0;
  if ("node" in changes) showAccount(state.node);
  frame ??= requestAnimationFrame(redraw);
  clearTimeout(telling);
  telling = setTimeout(tell, 200); // browsers ignore an address that changes at every step of a drag
}

function tell() {
  const { node, count, complete, query } = state;
  const number = count !== data.count && String(count);
  const parts = { node: node?.name, edges: number, complete: complete && "1", search: query };
  const text = String(new URLSearchParams(Object.entries(parts).filter(([, value]) => value)));
  if (link !== null && link !== text) parent.postMessage((link = text), "*");
}

window.onmessage = ({ source, data: text }) => {
  if (source !== parent || typeof text !== "string") return;
  const known = link ?? "";
  link = text;
  if (text === known) return;
  const parts = Object.fromEntries(new URLSearchParams(text));
  change({
    node: named.get(spelled(parts.node ?? "")) ?? null,
    count: scored && /^\d+$/.test(parts.edges) ? Math.min(edges.length, Number(parts.edges)) : data.count,
    complete: parts.complete === "1",
    query: (parts.search ?? "").slice(0, ui.search.maxLength),
  });
};

function redraw() {
  frame = undefined;
  view = select(state);
  const room = ui.stage.getBoundingClientRect();
  layout = arrange(view.present, { width: Math.floor(room.width), height: Math.floor(room.height) });
  Object.assign(ui.sheet.style, { width: `${layout.width}px`, height: `${layout.height}px` });
  ui.stage.style.overflowX = layout.width > room.width ? "auto" : "hidden";
  paintLines(ui.lines, view, layout);
  showNodes();
  showLists(state.node, view);
  showControls();
  if (state.node) {
    const [left, top] = [state.node.x - room.width / 2, state.node.y - room.height / 2];
    const away = (wanted, now, size) => Math.abs(wanted - now) > size / 2 - 30;
    const { scrollLeft, scrollTop } = ui.stage;
    if (away(left, scrollLeft, room.width) || away(top, scrollTop, room.height)) ui.stage.scrollTo(left, top);
  }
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
    const classes = { node, faint: !lit.has(node), found: view.match?.nodes.has(node), explained: node.account };
    button.className = Object.keys(classes).filter((name) => classes[name]).join(" ");
    button.ariaPressed = String(node === state.node);
    button.style.cssText = `left: ${node.x - box.width / 2}px; top: ${node.y - box.height / 2}px; background: ${node.fill}`;
    if (!data.ports.length) button.style.fontSize = `${Math.max(7, Math.min(11, (1.4 * box.width) / text.length))}px`;
    if (!button.isConnected) ui.nodes.append(button);
  }
  oneTabStop(ui.nodes, (state.node ?? nodes[0]).button);
}

function showControls() {
  const { shown, lit, listed, match } = view;
  const parts = [`Showing ${whole(shown.length)} of ${plural(data.total, "edge")}.`];
  if (shown.length < state.count) parts.push(`Hidden, as on no complete path: ${whole(state.count - shown.length)}.`);
  const cut = edges.length < data.total && (match || state.count === edges.length);
  if (cut) parts.push(`The view holds the first ${whole(edges.length)}.`);
  const within = state.node ? ` on paths through ${state.node.name}` : "";
  if (match) parts.push(`The search finds ${whole(listed.length)}${within}.`);
  else if (state.node) parts.push(`Paths through ${state.node.name} use ${whole(lit.length)} of those drawn.`);
  if (match && lit.length < listed.length) parts.push(`Of these, drawn: ${whole(lit.length)}.`);
  if (sought()) parts.push(`Enter chooses ${sought().name}.`);
  ui.status.textContent = parts.join(" ");
  const example = [...ends(lit)].find((node) => node.name.includes(".h")) ?? lit[0]?.source;
  ui.search.placeholder = example ? `Search, as in ${example.name}` : "Search";
  ui.count.value = stops.findLastIndex((stop) => stop <= Math.max(1, state.count));
  ui.count.ariaValueText = plural(state.count, "edge");
  ui.complete.checked = state.complete;
  if (ui.search.value !== state.query) ui.search.value = state.query;
  if (scored && state.count && document.activeElement !== ui.threshold) {
    ui.threshold.value = Math.abs(edges[state.count - 1].score);
  }
}

const sought = () => named.get(spelled(state.query));

// Show the tooltip of `item`, which has an edge or a node, beside a point. Null hides it.
function point(item, x, y) {
  if (!layout) return;
  ui.tip.hidden = !item;
  const touches = (edge) => edge === item.edge || edge.source === item.node || edge.target === item.node;
  const isolated = item?.node && item.node === state.node; // whose paths should stay unveiled
  paintMarks(ui.marks, item && !isolated ? view.lit.filter(touches) : [], layout);
  if (!item) return;
  ui.tip.replaceChildren(...describe(item, view).map((line) => make("div", { dir: "auto" }, line)));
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

// Leave the node and the search. The panel's rows are about to go, so the focus returns to the node.
function clear() {
  if (ui.panel.contains(document.activeElement)) state.node?.button?.focus({ preventScroll: true });
  change({ node: null, query: "" });
}

function pointedAt({ target, clientX, clientY }) {
  const { left, top } = ui.sheet.getBoundingClientRect();
  const edge = !target.node && edgeAt(clientX - left, clientY - top, view.lit, layout);
  point(target.node ? target : edge ? { edge } : null, clientX, clientY);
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
  const node = event.key === "Enter" && sought();
  if (!node) return;
  const strongest = edges.find((edge) => edge.source === node || edge.target === node);
  if (strongest && !ends(select(state).shown).has(node)) reveal(strongest);
  change({ node, query: "" });
};
ui.reset.onclick = () => change(opening());
ui.close.onclick = clear;
ui.sheet.onpointermove = pointedAt;
ui.sheet.onclick = (event) => {
  const { node } = event.target;
  if (node) change({ node: node === state.node ? null : node, query: "" });
  else pointedAt(event); // a finger does not hover
};
ui.list.onclick = ({ target }) => {
  const edge = target.closest(".row")?.edge;
  if (edge && !view.drawn.has(edge)) reveal(edge);
};
ui.list.onpointerover = ({ target }) => (target.closest(".row") ? pointAtElement(target.closest(".row")) : point(null));
ui.sheet.onpointerleave = ui.list.onpointerleave = window.onblur = () => point(null);
for (const group of [ui.nodes, ...document.querySelectorAll(".rows")]) {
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
    const rows = [...ui.list.querySelectorAll(".row")];
    const step = { ArrowUp: -1, ArrowDown: 1 }[key];
    (target.node ? neighbour(target.node, key) : rows[rows.indexOf(target) + step])?.focus();
  };
}
document.onkeydown = ({ key }) => {
  if (key === "Escape") clear();
};

for (const element of document.querySelectorAll(".scored")) element.hidden = !scored;
const intervals = edges.some((edge) => edge.low != null);
ui.columns.textContent = scored ? `Scores${intervals ? ", with 95% intervals" : " (no intervals)"}` : "Edges";
ui.explained.hidden = !nodes.some((node) => node.account);
document.querySelector("main").hidden = false;
// The first drawing waits until the frame has a size. A frame that is unfolded learns its size last.
window.onresize = () => innerWidth && change({});
new ResizeObserver(() => innerWidth && redraw()).observe(ui.stage, { box: "border-box" });
