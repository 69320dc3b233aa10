// The data, and which edges a reader's choices select. Edges come strongest first.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const records = (columns) =>
  Object.values(columns)[0].map((_, id) => {
    const record = { id };
    for (const key in columns) record[key] = columns[key][id];
    return record;
  });
const nodes = records(data.nodes);
const edges = records(data.edges);
const scored = "score" in data.edges;
for (const node of nodes) Object.assign(node, { into: [], from: [] });
for (const edge of edges) {
  edge.source = nodes[edge.source];
  edge.target = nodes[edge.target];
  edge.name = `${edge.source.name}->${edge.target.name}${edge.port ? `<${edge.port}>` : ""}`;
  edge.source.from.push(edge);
  edge.target.into.push(edge);
}
const upwards = [...edges].sort((a, b) => a.source.row - b.source.row);
const downwards = [...upwards].reverse();
const named = new Map(nodes.map((node) => [node.name.toLowerCase(), node]));
const rowOf = ({ row }) => nodes.filter((node) => node.row === row);
const [bottom, summit] = [rowOf(nodes[0]), rowOf(nodes.at(-1))];

// The edges among `allowed` that lead away from `start`. One sweep is enough, as every edge climbs.
function reach(start, allowed, order, from, to) {
  const seen = new Set([start].flat());
  const found = new Set();
  for (const edge of order) {
    if (seen.has(edge[from]) && allowed.has(edge)) {
      seen.add(edge[to]);
      found.add(edge);
    }
  }
  return found;
}
const above = (node, allowed) => reach(node, allowed, upwards, "source", "target");
const below = (node, allowed) => reach(node, allowed, downwards, "target", "source");

// How people write parts and edges, and the view's own spelling of each. They apply in this order.
const SPELLINGS = [
  [/[()]|[-<]$/g, ""],
  [/\s*(→|-+>|\sto\s)\s*/g, "->"],
  [/\bmlp[ ._]?(\d+)/g, "m$1"], // MLP 9
  [/\b(?:(?:layer|head|[lah])[ ._]?)?(\d+)(?:[ .,_]*(?:head|h)[ ._]?|\.|, ?)(\d+)/g, "a$1.h$2"], // 10.9, L10H9
  [/\b(?:(?:layer|blocks|l)[ ._]?)?(\d+)[ ._]?mlp\b/g, "m$1"], // L9 MLP
  [/\blayer ?(\d+)/g, "l$1"],
  [/\bmlps?\b/g, "m"],
  [/\bembed(ding)?s?\b/g, "input"],
  [/(\.h\d+)[ ._]?([qkv])\b/g, "$1<$2>"], // 10.9 q
];
const spelled = (query) => SPELLINGS.reduce((text, rule) => text.replace(...rule), query.toLowerCase()).trim();

// The nodes that a word means, and its port. A whole name means that node alone: m1 does not find m10.
function meaning(word) {
  const [, name, port] = word.match(/^(.*?)(?:<?\b([qkv])>?)?$/);
  const exact = named.has(name) || /^(a\d+\.h|m)\d+$/.test(name);
  const fits = (node) =>
    /^l\d+$/.test(name) ? node.band === `layer ${name.slice(1)}` : node.name.toLowerCase().includes(name);
  const found = new Set(exact ? [named.get(name)] : nodes.filter(fits));
  return {
    nodes: name ? [...found] : [],
    sends: (edge) => !port && found.has(edge.source),
    receives: (edge) => (!port || port === edge.port) && found.has(edge.target),
  };
}

// Every word must fit an edge: one of its ends or, with an arrow, both.
function matcher(query) {
  const words = spelled(query).split(/\s+/).filter(Boolean).map((word) => word.split("->").map(meaning));
  if (!words.length) return null;
  const fits = (edge, [first, second, third]) =>
    second ? !third && first.sends(edge) && second.receives(edge) : first.sends(edge) || first.receives(edge);
  return {
    edge: (edge) => words.every((word) => fits(edge, word)),
    nodes: new Set(words.flat().flatMap((end) => end.nodes)),
  };
}

// `shown` are drawn, and `lit` are those of them that fit the isolation and the search. `listed` are the lit
// ones and some that are not drawn: the node's own, the search's other finds, or those on no complete path.
function select({ count, complete, node, query }) {
  const strongest = edges.slice(0, count);
  const whole = complete && below(summit, above(bottom, new Set(strongest)));
  const shown = whole ? strongest.filter((edge) => whole.has(edge)) : strongest;
  const drawn = new Set(shown);
  const match = matcher(query);
  let listed = match ? edges : strongest;
  if (node) {
    const near = new Set([...above(node, drawn), ...below(node, drawn), ...node.into, ...node.from]);
    listed = edges.filter((edge) => near.has(edge));
  }
  if (match) listed = listed.filter(match.edge);
  const present = new Set([...bottom, ...summit, ...(node ? [node] : []), ...ends(shown)]);
  return { shown, drawn, listed, lit: listed.filter((edge) => drawn.has(edge)), match, present };
}

function ends(some) {
  const found = new Set();
  for (const edge of some) found.add(edge.source).add(edge.target);
  return found;
}
