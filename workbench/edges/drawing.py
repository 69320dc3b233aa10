"""A layered drawing of a circuit: input at the bottom, logits at the top, one row a stage."""

from typing import Any

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch

from workbench.edges.graph import Edges, Graph
from workbench.edges.layout import curve
from workbench.edges.sketch import FILLS, SIGNS, Sketch, by_strength
from workbench.errors import WorkbenchError, check_count
from workbench.show.figures import BLUE, GREY, INK, ORANGE, Figure, subplots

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
    nodes, rows = sketch.nodes, sketch.rows
    shown, links = sketch.places[::-1], sketch.links[::-1]  # the strongest last, so on top
    x = sketch.x - (sketch.x.min() + sketch.x.max()) / 2
    reach = max(x.max(), 3) + 0.6

    figure, axes = subplots(
        size=(0.9 + 1.6 * reach, 0.9 + np.clip(11 / (rows.max() + 1), 0.3, 0.43) * (rows.max() + 1))
    )
    layers = graph.node_layers[nodes]
    for number, layer in enumerate(np.unique(layers[1:-1])):
        low, high = rows[layers == layer].min() - 0.5, rows[layers == layer].max() + 0.5
        axes.axhspan(low, high, color="#f5f6f8" if number % 2 == 0 else "white", lw=0, zorder=0)
        axes.text(
            -reach - 0.1,
            (low + high) / 2,
            f"layer {layer}",
            ha="right",
            va="center",
            size=8.5,
            color="#57606a",
        )
    weights = np.zeros(len(shown)) if score is None else score[shown]
    shares = (np.abs(weights) / (np.abs(weights).max(initial=0) or 1)) ** 0.7
    widths = 0.5 + 4.5 * shares / max(1, shares.sum() / 10) ** 0.5  # thinner where many edges are strong
    along = np.linspace(0, 1, 40)
    ports = graph.ports[graph.ends(sketch.edges[::-1])[1]]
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
    for name, column, row in zip(graph.nodes[nodes], x, rows, strict=True):
        corner = (column - _HALF_WIDTH, row - _HALF_HEIGHT)
        style: dict[str, Any] = {"fc": FILLS[name[0]], "ec": INK, "lw": 0.6, "zorder": 3}
        axes.add_patch(
            FancyBboxPatch(
                corner, 2 * _HALF_WIDTH, 2 * _HALF_HEIGHT, "round,pad=0,rounding_size=0.06", **style
            )
        )
        axes.text(column, row + 0.02, name, ha="center", va="center", size=8.5, color=INK, zorder=4)
    axes.set(xlim=(-reach, reach), ylim=(-0.5, rows.max() + 0.5))
    axes.axis("off")
    if score is not None:
        keys = [Line2D([], [], color=c, ls=ls, lw=2, alpha=0.7) for c, ls in ((BLUE, "-"), (ORANGE, _DASHES))]
        figure.legend(
            keys,
            SIGNS,
            loc="outside lower center",
            ncols=2,
            frameon=False,
            fontsize=9,
        )
    axes.set_title(_title(edges, score, sketch.places), size=10)
    return figure


def _title(edges: Edges, score: np.ndarray | None, shown: np.ndarray) -> str:
    if len(shown) == len(edges):
        return f"{len(shown)} edge{'' if len(shown) == 1 else 's'}"
    if score is None:
        return f"{len(shown)} of {len(edges):,} edges"
    leaders = int((by_strength(edges, score, len(shown)) == shown).sum())
    rest = f", and {len(shown) - leaders} more to complete their paths" if leaders < len(shown) else ""
    return f"The {leaders} strongest edges{rest}"
