"""Where the set-ups' circuits lie, and how much they share."""

import itertools
from collections.abc import Mapping

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from workbench.bias.study.halves import Circuits, Scored, across, columns, estimate
from workbench.edges.graph import Graph

ENDS = ("leave", "enter")
PAPER_LAYERS = (2, 3, 4, 5, 6)


def edge_layers(graph: Graph) -> dict[str, Int[np.ndarray, " edge"]]:
    """The layer that each edge leaves and enters. The input is -1, and the logits are `graph.layers`."""
    ends = graph.node_ends(np.arange(len(graph)))
    return {end: graph.node_layers[nodes] for end, nodes in zip(ENDS, ends, strict=True)}


def by_layer(scored: Mapping[str, Scored], graph: Graph, top: int) -> pd.DataFrame:
    """How many of each circuit's edges leave and enter each layer, and what edge counts alone would give."""
    tables = []
    for (name, found), (end, layers) in itertools.product(scored.items(), edge_layers(graph).items()):
        every = _shares(layers, graph)
        ours = np.bincount(layers[found.scores.order()[:top]] + 1, minlength=len(every))
        cells = {"layer": np.arange(len(every)) - 1, "edges": ours, "expected": top * every}
        tables.append(pd.DataFrame({"setup": name, "end": end, **cells})[every > 0])
    return pd.concat(tables, ignore_index=True)


def localisation(circuits: Mapping[str, Circuits], graph: Graph, *, paper_layers: bool) -> pd.DataFrame:
    """The share of a circuit's edges in a few layers, beside those layers' share of all edges (`chance`).

    The `busiest` layers are a quarter of all, chosen on one half of the words and judged on the other.
    The input and the logits are not layers, and are never chosen.
    """
    few, rows = max(1, graph.layers // 4), []
    for (name, found), (end, layers) in itertools.product(circuits.items(), edge_layers(graph).items()):
        every = _shares(layers, graph)[1:-1]
        shares = np.apply_along_axis(_shares, -1, layers[found], graph)[..., 1:-1]
        shares[(found[..., 0] < 0).any(-1)] = np.nan
        choices = {"busiest": np.argsort(-shares[:, :, ::-1], kind="stable")[..., :few]}
        if paper_layers:
            choices["paper"] = np.broadcast_to(PAPER_LAYERS, (*shares.shape[:-1], len(PAPER_LAYERS)))
        for choice, chosen in choices.items():
            share = np.take_along_axis(shares, chosen, -1).sum(-1).mean(-1)
            usual = np.argsort(-np.bincount(chosen[0].ravel()), kind="stable")[: chosen.shape[-1]]
            rows.append(
                {"setup": name, "end": end, "choice": choice, "layers": ", ".join(map(str, np.sort(usual)))}
                | columns(estimate(share), "share", "")
                | {"chance": every[chosen[0]].sum(-1).mean()}
            )
    return pd.DataFrame(rows)


def overlaps(circuits: Mapping[str, Circuits], graph: Graph, top: int) -> pd.DataFrame:
    """The Jaccard overlap of each two set-ups on disjoint halves. A set-up with itself is its ceiling."""
    rows = [
        {"first": first, "second": second}
        | columns(estimate(across(circuits[first], circuits[second])), "jaccard", "")
        for first, second in itertools.combinations_with_replacement(circuits, 2)
    ]
    table = pd.DataFrame(rows)
    own = table[table["first"] == table["second"]].set_index("first").jaccard
    ceiling = np.sqrt(table["first"].map(own) * table["second"].map(own))
    return table.assign(ceiling=ceiling, chance=chance_overlap(graph, top))


def chance_overlap(graph: Graph, top: int) -> float:
    """The Jaccard index of two random sets of `top` edges that share as many as expected."""
    return top / (2 * len(graph) - top)


def _shares(layers: Int[np.ndarray, " edge"], graph: Graph) -> Float[np.ndarray, " layer"]:
    return np.bincount(layers + 1, minlength=graph.layers + 2) / len(layers)
