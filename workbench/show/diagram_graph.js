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
for (const edge of edges) {
  edge.source = nodes[edge.source];
  edge.target = nodes[edge.target];
  edge.name = `${edge.source.name}->${edge.target.name}${edge.port ? `<${edge.port}>` : ""}`;
  edge.text = edge.name.toLowerCase();
}
const upwards = [...edges].sort((a, b) => a.source.row - b.source.row);
const downwards = [...upwards].reverse();
const named = new Map(nodes.map((node) => [node.name.toLowerCase(), node]));

// The edges among `allowed` that lead away from `start`. One sweep is enough, as every edge climbs.
function reach(start, allowed, order, from, to) {
  const seen = new Set([start]);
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

// Every word must fit. A node's whole name means that node alone, so that m1 does not find m10.
function matcher(query) {
  const words = query.toLowerCase().replace(/\s*(→|->)\s*/g, "->").split(/\s+/).filter(Boolean);
  if (!words.length) return null;
  const fits = (node, word) => (named.has(word) ? named.get(word) === node : node.name.toLowerCase().includes(word));
  const touches = (edge, word) => {
    const ends = word.split("->");
    const exact = (node, end) => !named.has(end) || named.get(end) === node;
    if (ends.length === 2) return edge.text.includes(word) && exact(edge.source, ends[0]) && exact(edge.target, ends[1]);
    return edge.text.includes(word) && (exact(edge.source, word) || exact(edge.target, word));
  };
  return {
    edge: (edge) => words.every((word) => touches(edge, word)),
    node: (node) => words.some((word) => fits(node, word)),
  };
}

// `shown` are drawn, and `lit` are those of them that fit the isolation and the search. `outside` are listed
// but not drawn: the search's other finds or, with no search, strong edges that lie on no complete path.
function select({ count, complete, node, query }) {
  const strongest = edges.slice(0, count);
  const whole = complete && below(nodes.at(-1), above(nodes[0], new Set(strongest)));
  const shown = whole ? strongest.filter((edge) => whole.has(edge)) : strongest;
  const allowed = new Set(shown);
  const match = matcher(query);
  let lit = shown;
  if (node) {
    const [up, down] = [above(node, allowed), below(node, allowed)];
    lit = lit.filter((edge) => up.has(edge) || down.has(edge));
  }
  if (match) lit = lit.filter(match.edge);
  const wanted = match ? edges.filter(match.edge) : node ? [] : strongest;
  const outside = wanted.filter((edge) => !allowed.has(edge));
  const present = new Set([nodes[0], nodes.at(-1), ...(node ? [node] : []), ...ends(shown)]);
  return { shown, lit, outside, match, present };
}

function ends(some) {
  const found = new Set();
  for (const edge of some) found.add(edge.source).add(edge.target);
  return found;
}
