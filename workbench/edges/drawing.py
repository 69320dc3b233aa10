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
    """Places of up to `limit` leading edges: those that form paths to the logits, if enough of them do."""
    order = by_strength(edges, score, 4 * limit)
    if len(order) <= limit:
        return order
    best = order[:0]
    for count in range(limit, len(order) + 1):
        connected = order[:count][np.isin(edges[order[:count]], graph.prune(edges[order[:count]]))]
        if len(connected) > limit:
            break
        best = connected
    return best if 2 * len(best) >= limit else order[:limit]


def draw_circuit(graph: Graph, edges: Edges, score: np.ndarray | None, limit: int) -> Figure:
    check_count("edges", limit)
    if limit > MAX_EDGES:
        raise WorkbenchError(f"A drawing shows at most {MAX_EDGES} edges. Use to_frame() for more.")
    return draw_sketch(Sketch.of(graph, edges, strongest(graph, edges, score, limit)), score, len(edges))


def draw_sketch(sketch: Sketch, score: np.ndarray | None, total: int) -> Figure:
    graph, nodes, rows = sketch.graph, sketch.nodes, sketch.rows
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
    largest = np.abs(weights).max(initial=0)
    along = np.linspace(0, 1, 40)
    ports = graph.ports[graph.ends(sketch.edges[::-1])[1]]
    for (start, end), port, weight in zip(links, ports, weights, strict=True):
        bottom, top = rows[start] + _HALF_HEIGHT, rows[end] - _HALF_HEIGHT
        axes.plot(
            curve(x[start], x[end] + _PORTS[port], along),
            bottom + (top - bottom) * along,
            color=GREY if score is None else ORANGE if weight < 0 else BLUE,
            lw=0.5 + 4.5 * (abs(weight) / largest) ** 0.7 if largest else 1.3,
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
    among = f"{total:,}" if score is None else "the strongest"
    axes.set_title(
        f"{len(shown)} edges" if len(shown) == total else f"{len(shown)} of {among} edges", size=10
    )
    return figure
