"""Influence and pruning on a graph that is held as batches of rows. No matrix of all nodes is ever formed.

Every edge leads to a higher number, and the targets of one batch have no edge between them.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

Values = Float[np.ndarray, " node"]
Mask = Bool[np.ndarray, " node"]


class Rows(NamedTuple):
    """The edges into some targets, from the only sources that can reach them."""

    targets: Int[np.ndarray, " target"]
    sources: Int[np.ndarray, " source"]
    weights: Float[np.ndarray, "target source"]

    @property
    def shares(self) -> Float[np.ndarray, "target source"]:
        """Each edge's share of its target's absolute input."""
        sizes = np.abs(self.weights)
        return np.divide(sizes, sizes.sum(1, keepdims=True).clip(1e-30), out=sizes)

    def among(self, kept: Mask) -> "Rows":
        rows, columns = kept[self.targets], kept[self.sources]
        return Rows(self.targets[rows], self.sources[columns], self.weights[np.ix_(rows, columns)])


def _downwards(graph: Iterable[Rows]) -> list[Rows]:
    return sorted((rows for rows in graph if len(rows.targets)), key=lambda rows: -rows.targets[0])


def influence(graph: Iterable[Rows], start: Values) -> Values:
    """w + wN + wN^2 + ..., for the weights w in `start` and the shares N. One sweep gives it exactly."""
    total = start.copy()
    for rows in _downwards(graph):
        total[rows.sources] += total[rows.targets].astype(rows.weights.dtype) @ rows.shares
    return total


def effects(graph: Iterable[Rows], activations: Values, logit: int) -> Values:
    """How far one logit falls without each node, by all paths, while every active feature stays linear."""
    total = np.zeros(len(activations))
    for rows in _downwards(graph):
        own = rows.targets
        slopes = own == logit if own[0] >= logit else total[own] / activations[own]
        total[rows.sources] += slopes.astype(rows.weights.dtype) @ rows.weights
    return total


def leading(scores: np.ndarray, share: float) -> np.ndarray:
    """Which are among the fewest largest scores that hold this share of their sum."""
    if share >= 1 or not scores.any():
        return scores > 0
    ordered = np.sort(scores)[::-1]
    sums = ordered.cumsum(dtype=np.float64)
    return scores >= ordered[sums.searchsorted(share * sums[-1])]


def prune(
    graph: list[Rows], start: Values, kinds: np.ndarray, kept: Mask, edge_share: float
) -> tuple[Mask, pd.DataFrame]:
    """The edges among `kept` that hold `edge_share` of their influence, strongest first, and the nodes left.

    Tokens and logits stay. An error needs an output, and a feature an input as well.
    """
    graph = [rows.among(kept) for rows in graph]
    total = influence(graph, start)
    scores = [rows.shares * total[rows.targets, None].astype(np.float32) for rows in graph]
    flat = np.concatenate([part.ravel() for part in scores])
    least, parts = flat[leading(flat, edge_share)].min(initial=np.inf), []
    for rows, part in zip(graph, scores, strict=True):
        row, column = (part >= least).nonzero()
        ends = {"source": rows.sources.astype(np.int32)[column], "target": rows.targets.astype(np.int32)[row]}
        parts.append(
            pd.DataFrame(ends | {"weight": rows.weights[row, column], "influence": part[row, column]})
        )
    edges, fixed = pd.concat(parts), np.isin(kinds, ("token", "logit"))
    while True:
        sends, receives = (np.bincount(edges[end], minlength=len(kept)) > 0 for end in ("source", "target"))
        kept = fixed | (sends & (receives | (kinds == "error")))
        if (stays := kept[edges["source"]] & kept[edges["target"]]).all():
            return kept, edges.sort_values("influence", ascending=False, kind="stable", ignore_index=True)
        edges = edges[stays]
