"""From each held-out pair's effects to estimates: in the metric's units, and as shares of the whole."""

from collections.abc import Mapping
from dataclasses import astuple

import numpy as np
import pandas as pd

from workbench.results.intervals import Estimate, across_draws, mean_interval, ratio_interval

# For each part, a value a pair. A random control has a column for each draw.
Parts = dict[str, np.ndarray]
WHOLE = "whole"
COLUMNS = ["part", "effect", "low", "high", "share", "share_low", "share_high"]


def mean_of(values: np.ndarray, groups: np.ndarray) -> Estimate:
    if values.ndim == 1:
        return mean_interval(values, groups)
    return across_draws([mean_interval(draw, groups) for draw in values.T])


def share_of(values: np.ndarray, whole: np.ndarray, groups: np.ndarray) -> Estimate:
    if values.ndim == 1:
        return ratio_interval(values, whole, groups)
    return across_draws([ratio_interval(draw, whole, groups) for draw in values.T])


def part_table(parts: Parts, groups: np.ndarray, sides: np.ndarray, pooled: str) -> pd.DataFrame:
    """A row for each part: on all pairs and then, if they have several sides, on each."""
    subsets = [(pooled, np.ones(len(sides), dtype=bool))]
    if len(names := np.unique(sides)) > 1:
        subsets += [(str(name), sides == name) for name in names]
    rows = [
        (
            side,
            name,
            *astuple(mean_of(values[kept], groups[kept])),
            *astuple(share_of(values[kept], parts[WHOLE][kept], groups[kept])),
        )
        for side, kept in subsets
        for name, values in parts.items()
    ]
    return pd.DataFrame(rows, columns=["side", *COLUMNS])


def by_edge(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    stacked = pd.concat(tables, names=["edge"]).reset_index("edge")
    return stacked.reset_index(drop=True)


def pooled_shares(edges: Mapping[str, Parts], groups: np.ndarray) -> dict[str, Estimate]:
    """Each part's share of the edges' summed effects. Edges that oppose the behaviour are turned round."""
    signs = {edge: -1 if parts[WHOLE].mean() < 0 else 1 for edge, parts in edges.items()}
    names = next(iter(edges.values()))
    sums = {name: np.sum([signs[edge] * edges[edge][name] for edge in edges], axis=0) for name in names}
    return {name: share_of(sums[name], sums[WHOLE], groups) for name in names if name != WHOLE}


def edge_caveats(edges: Mapping[str, Parts], groups: np.ndarray) -> list[str]:
    caveats = []
    for edge, parts in edges.items():
        effect = mean_interval(parts[WHOLE], groups)
        if effect.low <= 0 <= effect.high:
            caveats.append(
                f"The effect of {edge} is {effect}, which these pairs cannot tell from zero, so shares of it "
                "mean little."
            )
        elif abs(missed := parts["missed"].mean()) > 0.1 * abs(effect.value):
            caveats.append(
                f"The linear split misses {abs(missed / effect.value):.0%} of the effect of {edge}. "
                "Raise steps."
            )
    return caveats


def look_up(table: pd.DataFrame, part: str, *, share: bool = True) -> Estimate:
    """The first row for a part, which is that of all sides together."""
    row = table[table["part"] == part].iloc[0]
    return Estimate(*map(float, row[COLUMNS[4:] if share else COLUMNS[1:4]]))
