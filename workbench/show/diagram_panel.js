// The panel and the tooltip: what the view says of nodes and edges. Text enters the page only as text nodes.

const LISTED = 60; // rows of a list that is not a node's own
const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((element) => [element.id, element]));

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

function showAccount(node) {
  const { lines = [], attention = [], position } = node?.account ?? {};
  ui.chosen.hidden = ui.account.hidden = !node;
  ui.title.textContent = node?.name;
  const jump = (section, noun) => {
    const onclick = () => (ui.panel.scrollTop = section.offsetTop - ui.chosen.offsetHeight);
    return make("button", { type: "button", tabIndex: -1, onclick }, plural(node[section.id], noun));
  };
  if (node) ui.degree.replaceChildren(jump(ui.inputs, "input"), jump(ui.outputs, "output"));
  ui.unexplained.hidden = lines.length > 0 || !node?.band || !data.ports.length;
  ui.sentence.textContent = lines[0];
  ui.details.replaceChildren(...lines.slice(1).map((line) => make("li", { dir: "auto" }, line)));
  ui.attention.hidden = !attention.length;
  ui.position.textContent = position && ` from ${position}`;
  const bar = (share, kind) => {
    const length = make("i", { role: "img", ariaLabel: kind, style: `--share: ${share ?? 0}` });
    return make("div", { className: kind }, length, share?.toFixed(2) ?? "n/a");
  };
  const pair = ([place, clean, corrupted]) => [
    make("dt", { dir: "auto" }, place),
    make("dd", {}, bar(clean, "clean"), bar(corrupted, "corrupted")),
  ];
  ui.shares.replaceChildren(...attention.flatMap(pair));
}

// The lists, by their elements' ids, each with its heading, its edges and a word on what it leaves out.
function lists(node, { listed, drawn, match }) {
  const own = (noun, held, total) => {
    const some = match ? held.filter(match.edge) : held;
    const counts = [plural(total, noun), `${whole(held.filter((edge) => drawn.has(edge)).length)} drawn`];
    if (match) counts.push(`${whole(some.length)} found`);
    const limit = `The view holds ${whole(edges.length)} of the ${whole(data.total)} edges.`;
    const rest = total > held.length ? `Not listed: ${whole(total - held.length)}. ${limit}` : "";
    return total > 0 && [counts.join(", "), some, rest];
  };
  const others = listed.filter((edge) => edge.source !== node && edge.target !== node);
  const rest = others.length > LISTED ? `And ${whole(others.length - LISTED)} more. Search to find one.` : "";
  const heading = node ? `${whole(others.length)} more drawn on its paths` : "";
  return {
    inputs: node && own("input", node.into, node.inputs),
    outputs: node && own("output", node.from, node.outputs),
    others: others.length > 0 && [heading, others.slice(0, LISTED), rest],
  };
}

function showLists(node, view) {
  const groups = Object.entries(lists(node, view));
  const all = groups.flatMap(([, group]) => (group ? group[1] : []));
  const low = Math.min(0, ...all.map((edge) => edge.low ?? edge.score));
  const high = Math.max(0, ...all.map((edge) => edge.high ?? edge.score));
  const place = (value) => `${(100 * (value - low)) / (high - low || 1)}%`;
  for (const edge of all) {
    edge.row ??= make("button", { type: "button", edge }, make("bdi", {}, edge.name));
    if (scored && edge.row.children.length === 1) {
      edge.row.append(make("b", {}, figure(edge.score, 2)), make("span", { className: "range" }, make("i", {})));
    }
    edge.row.className = `row${edge.score < 0 ? " negative" : ""}${view.drawn.has(edge) ? "" : " outside"}`;
    const marks = { zero: 0, score: edge.score, low: edge.low ?? edge.score, high: edge.high ?? edge.score };
    if (scored) for (const name in marks) edge.row.style.setProperty(`--${name}`, place(marks[name]));
  }
  const focused = document.activeElement;
  for (const [id, group] of groups) {
    const [heading, some, rest] = group || ["", [], ""];
    const [above, rows, below] = ui[id].children;
    [above.textContent, below.textContent, ui[id].hidden] = [heading, rest, !group];
    if (some.length !== rows.children.length || some.some((edge, at) => edge.row !== rows.children[at])) {
      rows.replaceChildren(...some.map((edge) => edge.row));
    }
  }
  if (focused.edge && focused.isConnected) focused.focus({ preventScroll: true });
  for (const [id] of groups) oneTabStop(ui[id].children[1]);
  ui.undrawn.hidden = all.every((edge) => view.drawn.has(edge));
}

// Tab enters a group once; the arrow keys move within it.
function oneTabStop(group, otherwise = group.firstChild) {
  const stop = group.contains(document.activeElement) ? document.activeElement : otherwise;
  for (const button of group.children) button.tabIndex = button === stop ? 0 : -1;
}

// The tooltip's lines.
function describe({ edge, node }, { drawn }) {
  if (edge) {
    if (!scored) return [edge.name];
    const lines = [edge.name, `Score ${figure(edge.score)}, rank ${whole(edge.id + 1)}`];
    const zero = edge.low <= 0 && edge.high >= 0 ? ", which includes 0" : "";
    lines.push(edge.low == null ? "No interval" : `95% interval [${figure(edge.low)}, ${figure(edge.high)}]${zero}`);
    return [...lines, edge.note, !drawn.has(edge) && "Not drawn. Click to draw it."].filter(Boolean);
  }
  const side = (word, held, total) => {
    const count = held.filter((edge) => drawn.has(edge)).length;
    const which = held.length < total ? "the strongest listed" : "the strongest";
    const strongest = scored && held.length ? `, ${which} ${figure(held[0].score)}` : "";
    return `${plural(total, "edge")} ${word}${count < total ? ` (${whole(count)} drawn)` : ""}${strongest}`;
  };
  return [node.name, side("in", node.into, node.inputs), side("out", node.from, node.outputs)];
}
