// Where things go, and the lines. They are painted on a canvas: thousands of elements would be slow.

const COLOURS = { positive: "#0072B2", negative: "#D55E00", plain: "#6e7781", ghost: "#e9ecf0", band: "#f6f8fa" };
const GUTTER = 58; // for the names of the bands
const NARROW = 640; // as in the style sheet: rows stay tall enough for a finger, and scroll
const MANY = 300; // past this many edges, the weak ones are hairlines

// Give each node a centre. Empty rows and unused outer columns close up, and nodes shrink to fit.
function arrange(present, stage) {
  const shown = [...present];
  const rows = [...new Set(shown.map((node) => node.row))].sort((a, b) => a - b);
  const columns = [...new Set(shown.map((node) => node.column))].sort((a, b) => a - b);
  const column = (value) => (data.ports.length ? value : columns.indexOf(value)); // features' names need the room
  const [first, last] = [column(columns[0]), column(columns.at(-1))];
  const across = Math.max(16, Math.min(96, (stage.width - GUTTER - 8) / (last - first + 1)));
  const down = Math.max(innerWidth > NARROW ? 12 : 28, Math.min(96, (stage.height - 8) / rows.length));
  const width = Math.max(stage.width, Math.floor(GUTTER + 8 + across * (last - first + 1)));
  const height = Math.max(stage.height, Math.floor(8 + down * rows.length));
  const level = new Map(rows.map((row, at) => [row, height / 2 + ((rows.length - 1) / 2 - at) * down]));
  const bands = new Map();
  for (const node of shown) {
    node.x = (width + GUTTER - 8) / 2 + (column(node.column) - (first + last) / 2) * across;
    node.y = level.get(node.row);
    const [top, bottom] = bands.get(node.band) ?? [Infinity, 0];
    if (node.band) bands.set(node.band, [Math.min(top, node.y - down / 2), Math.max(bottom, node.y + down / 2)]);
  }
  const box = { width: Math.min(58, across - 2), height: Math.min(22, Math.max(11, down * 0.62)) };
  const roomy = box.width >= (data.ports.length ? 38 : 56);
  return { width, height, bands, box, roomy, ports: box.width >= 44 && down >= 26 };
}

function anchors(edge, { box }) {
  const port = edge.port ? data.ports.indexOf(edge.port) - (data.ports.length - 1) / 2 : 0;
  const x1 = edge.target.x + (port * box.width) / (data.ports.length || 1);
  return [edge.source.x, edge.source.y - box.height / 2, x1, edge.target.y + box.height / 2];
}

const strength = (edge) => (scored ? (Math.abs(edge.score) / (Math.abs(edges[0].score) || 1)) ** 0.6 : 0.1);
const colour = (edge) => COLOURS[scored ? (edge.score < 0 ? "negative" : "positive") : "plain"];

function stroke(pen, edge, layout, style, width, alpha, dashed = edge.score < 0) {
  const [x0, y0, x1, y1] = anchors(edge, layout);
  pen.strokeStyle = style;
  pen.lineWidth = width;
  pen.globalAlpha = alpha;
  pen.setLineDash(dashed ? [5 + width, 3 + width / 2] : []);
  pen.beginPath();
  pen.moveTo(x0, y0);
  pen.bezierCurveTo(x0, (2 * y0 + y1) / 3, x1, (y0 + 2 * y1) / 3, x1, y1);
  pen.stroke();
}

function wipe(canvas, { width, height }) {
  const size = [Math.round(width * devicePixelRatio), Math.round(height * devicePixelRatio)];
  if (canvas.width !== size[0] || canvas.height !== size[1]) [canvas.width, canvas.height] = size;
  const pen = canvas.getContext("2d");
  pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  pen.clearRect(0, 0, width + 1, height + 1);
  pen.globalAlpha = 1;
  pen.textBaseline = "middle";
  return pen;
}

function paintLines(canvas, { shown, lit }, layout) {
  const pen = wipe(canvas, layout);
  pen.font = "11px system-ui, sans-serif";
  pen.textAlign = "left";
  [...layout.bands].sort((a, b) => a[1][0] - b[1][0]).forEach(([name, [top, bottom]], at) => {
    pen.fillStyle = COLOURS.band;
    if (at % 2 === 0) pen.fillRect(0, top, layout.width, bottom - top);
    pen.fillStyle = "#57606a";
    pen.fillText(name, 10, (top + bottom) / 2, GUTTER - 12);
  });
  const hairline = 1 / devicePixelRatio; // which browsers paint many times faster than any wider line
  if (lit.length < shown.length) {
    for (const edge of shown.slice(0, MANY)) stroke(pen, edge, layout, COLOURS.ghost, hairline, 1, false);
  }
  const crowding = Math.min(1, Math.sqrt(40 / lit.length));
  const weight = lit.slice(0, MANY / 3).reduce((sum, edge) => sum + strength(edge), 0);
  const widest = 5.5 / Math.sqrt(Math.max(1, weight / 10)); // thinner where many edges are strong
  for (let at = lit.length - 1; at >= 0; at--) {
    const share = strength(lit[at]);
    const thin = lit.length > MANY && at >= MANY / 3;
    const alpha = Math.min(0.85, thin ? 0.9 * crowding : 0.7 * crowding + share * Math.max(crowding, 1 - at / 100));
    stroke(pen, lit[at], layout, colour(lit[at]), thin ? hairline : 0.8 + widest * share, alpha);
  }
  if (layout.ports) paintPorts(pen, lit, layout);
}

function paintPorts(pen, some, layout) {
  Object.assign(pen, { globalAlpha: 1, lineWidth: 1, strokeStyle: "#8a8f98", textAlign: "center" });
  pen.font = "9px system-ui, sans-serif";
  pen.setLineDash([]);
  for (const edge of new Map(some.map((edge) => [edge.target.id + edge.port, edge])).values()) {
    if (!edge.port) continue;
    const [, , x, y] = anchors(edge, layout);
    pen.beginPath();
    pen.arc(x, y + 5.5, 5.5, 0, 2 * Math.PI);
    pen.fillStyle = "#fff";
    pen.fill();
    pen.stroke();
    pen.fillStyle = "#1f2328";
    pen.fillText(edge.port, x, y + 5.5);
  }
}

// Bring some edges forward, over a veil, without repainting the others.
function paintMarks(canvas, some, layout) {
  const pen = wipe(canvas, layout);
  if (!some.length) return;
  pen.fillStyle = "#ffffffa6";
  pen.fillRect(GUTTER, 0, layout.width, layout.height);
  const least = some.length > 40 ? 1 : 1.8;
  for (const edge of some.slice(0, MANY).reverse()) stroke(pen, edge, layout, colour(edge), least + 5.5 * strength(edge), 1);
  if (layout.ports) paintPorts(pen, some, layout);
}

// The edge under the pointer. Where several are, width counts, and so the strongest usually wins.
function edgeAt(x, y, some, layout) {
  let [best, least] = [null, 5];
  for (const edge of some) {
    const [x0, y0, x1, y1] = anchors(edge, layout);
    const t = (y - y0) / (y1 - y0);
    if (!(t >= 0 && t <= 1)) continue;
    const slope = ((x1 - x0) * 6 * t * (1 - t)) / (y1 - y0);
    const away = Math.abs(x0 + (x1 - x0) * t * t * (3 - 2 * t) - x) / Math.hypot(1, slope) - 3 * strength(edge);
    if (away < least) [best, least] = [edge, away];
  }
  return best;
}
