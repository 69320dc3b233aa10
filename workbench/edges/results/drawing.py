"""A layered drawing of a circuit: input at the bottom, logits at the top, one row a stage."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch

from workbench.edges.graph import Edges, Graph, largest
from workbench.errors import WorkbenchError, check_count
from workbench.show.charts import BLUE, GREY, INK, ORANGE, Figure, literal, subplots

COLUMNS = 9
_WORK = 30_000_000  # comparisons for crossings in one round, which keeps a layout under a second
_CAREFUL = 80  # past this many links, keeping clear of them all is hopeless


def curve(start: np.ndarray, end: np.ndarray, along: np.ndarray) -> np.ndarray:
    """The sideways position of an edge, which leaves and arrives upright, `along` (0 to 1) its way."""
    return start + (end - start) * along**2 * (3 - 2 * along)


def place(rows: Int[np.ndarray, " node"], links: Int[np.ndarray, "link 2"]) -> Float[np.ndarray, " node"]:
    """A column for each node, so that links are upright, cross little and keep clear of other nodes.

    Nodes move one at a time to their best column, from a few seeded starts: fewer in a larger drawing.
    """
    columns = max(COLUMNS, int(np.bincount(rows).max()))
    rng = np.random.default_rng(0)
    work = len(rows) * columns * len(links) ** 2 * (rows.max() + 1)
    crossings = work <= _WORK
    best, best_cost = np.zeros(len(rows)), np.inf
    for _ in range(int(np.clip(_WORK // max(work, 1), 1, 6))):
        x = np.zeros(len(rows))
        for row in np.unique(rows):
            x[rows == row] = rng.permutation(columns)[: (rows == row).sum()]
        for _ in range(4):
            before = x
            for node in rng.permutation(len(rows)):
                options = np.tile(x, (columns, 1))
                taken = (rows == rows[node]) & (options == np.arange(columns)[:, None])
                options[taken] = x[node]  # whoever has that column swaps with the node
                options[:, node] = np.arange(columns)
                x = options[_cost(options, rows, links, crossings=crossings).argmin()]
            if (x == before).all():
                break
        if (cost := _cost(x[None], rows, links, crossings=crossings)[0]) < best_cost:
            best, best_cost = x, cost
    return best


def extend(
    x: Float[np.ndarray, " node"], rows: Int[np.ndarray, " node"], links: Int[np.ndarray, "link 2"]
) -> Float[np.ndarray, " node"]:
    """Give a column to each node whose `x` is NaN, in the order of `links`, and move none that has one.

    So a drawing can gain edges without its nodes changing places. It stays as narrow as its fullest row.
    """
    x = x.copy()
    width = max(COLUMNS, int(np.bincount(rows).max()), int(np.nanmax(x) - np.nanmin(x)) + 1)
    columns = np.nanmin(x) - (width - 1 - np.nanmax(x) + np.nanmin(x)) // 2 + np.arange(width)
    nodes, first = np.unique(links, return_index=True)
    for node, link in zip(nodes[first.argsort()], np.sort(first) // 2, strict=True):
        if not np.isnan(x[node]):
            continue
        free = columns[~np.isin(columns, x[rows == rows[node]])]
        cost = 0.1 * np.abs(free - columns.mean()) + 0.5 * (
            free[:, None] == x[abs(rows - rows[node]) < 4]
        ).sum(1)
        x[node] = 0
        if link < _CAREFUL:
            known = np.flatnonzero(~np.isnan(x))
            drawn = links[: link + 1][np.isin(links[: link + 1], known).all(1)]
            options = np.where(known == node, free[:, None], x[known])
            levels = np.unique(rows[known], return_inverse=True)[1]
            cost += _cost(options, levels, np.searchsorted(known, drawn), crossings=False)
        x[node] = free[cost.argmin()]
    return x


def _cost(
    x: Float[np.ndarray, "option node"], rows: np.ndarray, links: np.ndarray, *, crossings: bool
) -> Float[np.ndarray, " option"]:
    start, end = links.T
    levels = np.arange(rows.max() + 1)

    def path(offset: float) -> Float[np.ndarray, "option link level"]:
        along = (levels + offset - rows[start, None]) / (rows[end] - rows[start])[:, None]
        return curve(x[:, start, None], x[:, end, None], along.clip(0, 1))

    below, above = path(-0.35), path(0.35)  # where a link enters and leaves each row's boxes
    passes = (rows[start, None] < rows) & (rows < rows[end, None])
    clearance = np.abs((below + above)[:, :, rows] / 2 - x[:, None]) - np.abs(above - below)[:, :, rows] / 2
    overlaps = ((0.6 - clearance).clip(0, 0.6) * passes).sum((1, 2))
    sideways = np.abs(x[:, start] - x[:, end])
    cost = 12 * overlaps + (0.1 * sideways + 0.3 * sideways**2 / (rows[end] - rows[start])).sum(1)
    if crossings:
        first, second = np.triu_indices(len(links), 1)
        present = (rows[start, None] <= levels) & (levels < rows[end, None])
        pair, level = np.nonzero(present[first] & present[second])
        centre = path(0)
        low, high = (centre[:, first[pair], at] - centre[:, second[pair], at] for at in (level, level + 1))
        together = np.abs(low) + np.abs(high) < 0.4  # two links that would read as one
        cost += 0.6 * (low * high < 0).sum(1) + 0.5 * together.sum(1)
    return cost


SIGNS = ("supports the behaviour", "opposes it")
FILLS = {"a": "#e3f0fa", "m": "#e4f4ec", "i": "#fff3d6", "l": "#fff3d6"}  # by a node's first letter
_OPTIMISED = 50  # the edges that the layout is searched for; the nodes of weaker ones are fitted in


def by_strength(edges: Edges, score: np.ndarray | None, n: int) -> Int[np.ndarray, " n"]:
    """Places of the `n` edges with the largest absolute scores or, with no scores, of the first `n`."""
    return np.arange(min(n, len(edges))) if score is None else largest(np.abs(score), n)


def arrange(
    graph: Graph, edges: Edges
) -> tuple[Int[np.ndarray, " node"], Int[np.ndarray, " node"], Int[np.ndarray, "edge 2"]]:
    """The nodes to draw, the row of each, and each edge's two places among them."""
    ends = np.stack(graph.node_ends(edges), 1)
    nodes = np.union1d([0, len(graph.nodes) - 1], ends).astype(int)
    is_mlp = (nodes % (graph.heads + 1) == 0) & (nodes > 0) & (not graph.parallel)
    rows = np.unique(2 * graph.node_layers[nodes] + is_mlp, return_inverse=True)[1]
    return nodes, rows, np.searchsorted(nodes, ends)


@dataclass(frozen=True)
class Sketch:
    """Some of a circuit's edges, strongest first, with a row and a column `x` for each of their nodes."""

    graph: Graph
    places: Int[np.ndarray, " edge"]  # in the circuit
    edges: Edges
    nodes: Int[np.ndarray, " node"]
    rows: Int[np.ndarray, " node"]
    links: Int[np.ndarray, "edge 2"]
    x: Float[np.ndarray, " node"]

    @classmethod
    def of(cls, graph: Graph, edges: Edges, places: Int[np.ndarray, " edge"]) -> "Sketch":
        first = places[:_OPTIMISED]
        nodes, rows, links = arrange(graph, edges[first])
        x = place(rows, np.unique(links, axis=0))
        return cls(graph, first, edges[first], nodes, rows, links, x).grown(edges, places)

    def grown(self, edges: Edges, places: Int[np.ndarray, " edge"]) -> "Sketch":
        """The sketch of `edges[places]`, which include this one's. Its nodes keep their columns."""
        nodes, rows, links = arrange(self.graph, edges[places])
        x = np.full(len(nodes), np.nan)
        x[np.searchsorted(nodes, self.nodes)] = self.x
        return Sketch(self.graph, places, edges[places], nodes, rows, links, extend(x, rows, links))

    def table(self) -> pd.DataFrame:
        """What a drawing and the view both need of each node."""
        graph = self.graph
        names, layers = graph.nodes[self.nodes], graph.node_layers[self.nodes]
        return pd.DataFrame(
            {
                "name": names,
                "row": self.rows,
                "column": self.x,
                "band": [f"layer {layer}" if 0 <= layer < graph.layers else "" for layer in layers],
                "fill": [FILLS[name[0]] for name in names],
            }
        )


MAX_EDGES = 300
_HALF_WIDTH, _HALF_HEIGHT = 0.36, 0.24
_PORTS = {"<q>": -0.24, "<k>": 0.0, "<v>": 0.24, "": 0.0}
_DASHES = (0, (3, 1.5))  # for negative scores, so that the sign does not rest on colour alone


def strongest(graph: Graph, edges: Edges, score: np.ndarray | None, limit: int) -> np.ndarray:
    """Places of up to `limit` edges, strongest first: the leaders, and weaker ones that complete their paths.

    No leader is left out for a weaker one. If paths would take over half of the room, there are only leaders.
    """
    order = by_strength(edges, score, 100 * limit)
    if len(order) <= limit:
        return order
    sources, destinations = graph.node_ends(edges[order])
    usable = np.isin(edges[order], graph.prune(edges[order]))
    chosen = np.zeros(len(order), dtype=bool)
    for rank in range(limit + 1):
        more = chosen.copy()
        more[rank] = True
        for near, far in ((sources, destinations), (destinations, sources)):
            links = usable & (far == near[rank])
            while links.any() and not more[links].any():
                more[links.argmax()] = True
                links = usable & (far == near[links.argmax()])
        if more.sum() > limit:
            break
        chosen = more
    return order[chosen] if 2 * rank >= limit else order[:limit]


def draw_circuit(graph: Graph, edges: Edges, score: np.ndarray | None, limit: int) -> Figure:
    check_count("edges", limit)
    if limit > MAX_EDGES:
        raise WorkbenchError(f"A drawing shows at most {MAX_EDGES} edges. Use to_frame() for more.")
    sketch = Sketch.of(graph, edges, strongest(graph, edges, score, limit))
    figure = draw_layered(
        sketch.table(),
        sketch.links,
        None if score is None else score[sketch.places],
        graph.ports[graph.ends(sketch.edges)[1]],
    )
    figure.axes[0].set_title(_title(edges, score, sketch.places), size=10)
    return figure


def draw_layered(
    nodes: pd.DataFrame,
    links: Int[np.ndarray, "edge 2"],
    score: Float[np.ndarray, " edge"] | None,
    ports: Sequence[str] | np.ndarray = (),
    signs: tuple[str, str] = SIGNS,
) -> Figure:
    """`nodes` has the columns of a `Diagram`'s, and `links` come strongest first."""
    rows, x = nodes["row"].to_numpy(), nodes["column"].to_numpy()
    links, ports = links[::-1], ports[::-1] if len(ports) else [""] * len(links)  # the strongest on top
    x = x - (x.min() + x.max()) / 2
    reach = max(x.max(), 3) + 0.6

    figure, axes = subplots(
        size=(0.9 + 1.6 * reach, 0.9 + np.clip(11 / (rows.max() + 1), 0.3, 0.43) * (rows.max() + 1))
    )
    for number, band in enumerate(filter(None, nodes.sort_values("row")["band"].unique())):
        low, high = rows[nodes["band"] == band].min() - 0.5, rows[nodes["band"] == band].max() + 0.5
        axes.axhspan(low, high, color="#f5f6f8" if number % 2 == 0 else "white", lw=0, zorder=0)
        axes.text(
            -reach - 0.1,
            (low + high) / 2,
            band,
            ha="right",
            va="center",
            size=8.5,
            color="#57606a",
        )
    weights = np.zeros(len(links)) if score is None else score[::-1]
    shares = (np.abs(weights) / (np.abs(weights).max(initial=0) or 1)) ** 0.7
    widths = 0.5 + 4.5 * shares / max(1, shares.sum() / 10) ** 0.5  # thinner where many edges are strong
    along = np.linspace(0, 1, 40)
    for (start, end), port, weight, width in zip(links, ports, weights, widths, strict=True):
        bottom, top = rows[start] + _HALF_HEIGHT, rows[end] - _HALF_HEIGHT
        axes.plot(
            curve(x[start], x[end] + _PORTS[port], along),
            bottom + (top - bottom) * along,
            color=GREY if score is None else ORANGE if weight < 0 else BLUE,
            lw=width if shares.any() else 1.3,
            ls=_DASHES if weight < 0 else "-",
            alpha=0.7,
            solid_capstyle="butt",
        )
    for end, port in sorted({(end, port) for (_, end), port in zip(links, ports, strict=True) if port}):
        circle = {"boxstyle": "circle,pad=0.12", "fc": "white", "ec": GREY, "lw": 0.5}
        axes.text(
            x[end] + _PORTS[port],
            rows[end] - _HALF_HEIGHT - 0.07,
            port[1],
            size=6.5,
            ha="center",
            va="center",
            bbox=circle,
            zorder=5,
        )
    for name, fill, column, row in zip(nodes["name"], nodes["fill"], x, rows, strict=True):
        corner = (column - _HALF_WIDTH, row - _HALF_HEIGHT)
        style: dict[str, Any] = {"fc": fill, "ec": INK, "lw": 0.6, "zorder": 3}
        axes.add_patch(
            FancyBboxPatch(
                corner, 2 * _HALF_WIDTH, 2 * _HALF_HEIGHT, "round,pad=0,rounding_size=0.06", **style
            )
        )
        size = 8.5 if len(name) < 8 else 60 / min(len(name), 12)
        axes.text(
            column, row + 0.02, literal(name, 12), ha="center", va="center", size=size, color=INK, zorder=4
        )
    axes.set(xlim=(-reach, reach), ylim=(-0.5, rows.max() + 0.5))
    axes.axis("off")
    if score is not None:
        sign_legend(figure, signs)
    return figure


def sign_legend(figure: Figure, signs: tuple[str, str] = SIGNS) -> None:
    keys = [Line2D([], [], color=c, ls=ls, lw=2, alpha=0.7) for c, ls in ((BLUE, "-"), (ORANGE, _DASHES))]
    figure.legend(keys, signs, loc="outside lower center", ncols=2, frameon=False, fontsize=9)


def _title(edges: Edges, score: np.ndarray | None, shown: np.ndarray) -> str:
    if len(shown) == len(edges):
        return f"{len(shown)} edge{'' if len(shown) == 1 else 's'}"
    if score is None:
        return f"{len(shown)} of {len(edges):,} edges"
    leaders = int((by_strength(edges, score, len(shown)) == shown).sum())
    rest = f", and {len(shown) - leaders} more to complete their paths" if leaders < len(shown) else ""
    return f"The {leaders} strongest edges{rest}"
