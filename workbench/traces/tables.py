"""From each held-out pair's effects to a trace's estimates, tables and figures."""

from collections.abc import Mapping
from dataclasses import astuple
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd

from workbench.results.intervals import Estimate, across_draws, mean_interval, ratio_interval
from workbench.show.charts import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PALETTE,
    SKY,
    Figure,
    bars,
    dots,
    legend,
    literal,
    name_rows,
    panels,
    spans,
    stacked,
    subplots,
)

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


SHOWN_EDGES = 6
SHOWN_ATOMS = 10
SHOWN_GATES = 20
_MARKS = {
    WHOLE: (INK, "D"),
    "patched": (BLUE, "o"),
    "set": (BLUE, "o"),
    "rest patched": (ORANGE, "^"),
    "random patched": (GREY, "s"),
    "random set": (GREY, "s"),
}


def split_by(table: pd.DataFrame, column: str) -> dict[str, pd.DataFrame]:
    return {str(name): rows for name, rows in table.groupby(column, sort=False)}


def draw_sums(parts: pd.DataFrame, atoms: pd.DataFrame, labels: Mapping[str, str], metric: str) -> Figure:
    """For each edge, bars laid end to end from zero to its exact effect."""
    edges = list(split_by(parts, "edge").items())[:SHOWN_EDGES]
    longest = np.nan_to_num(min(atoms["edge"].value_counts().max(), SHOWN_ATOMS + 1))
    figure, grid = panels(len(edges), 3, (2.3, 2 + 0.2 * longest), (2.5, 0))
    for axes, (edge, table) in zip(grid, edges, strict=True):
        own = atoms[atoms["edge"] == edge]
        steps = [(f"atom {row.atom}", row.effect, BLUE) for row in own.head(SHOWN_ATOMS).itertuples()]
        if (more := len(own) - SHOWN_ATOMS) > 0:
            steps.append((f"{more} more chosen", own["effect"].iloc[SHOWN_ATOMS:].sum(), BLUE))
        for part, colour in (("other atoms", SKY), ("error", ORANGE), ("uncovered", GREY), ("missed", GREY)):
            if (value := look_up(table, part, share=False).value) or part != "uncovered":
                steps.append((labels[part], value, colour))
        names, values, colours = zip(*steps, strict=True)
        ends, whole, at = np.cumsum(values), look_up(table, WHOLE, share=False), np.arange(len(steps))
        bars(axes, stacked([*values, whole]), [*colours, GREEN], left=[0, *ends[:-1], 0])
        axes.vlines(ends, at - 0.35, at + 1.35, color=GREY, linewidth=0.5)
        name_rows(axes, [*names, labels[WHOLE]], f"fall in {metric}", edge)
    return figure


def draw_patches(
    axes: Any, tables: Mapping[str, pd.DataFrame], labels: Mapping[str, str], title: str, metric: str
) -> None:
    """A row for each table, with a mark and an interval for each of its real interventions."""
    shown = dict(list(tables.items())[:SHOWN_EDGES])
    parts = [part for part in _MARKS if part in labels]
    for offset, part in zip(np.linspace(-0.24, 0.24, len(parts)), parts, strict=True):
        found = stacked(look_up(table, part, share=False) for table in shown.values())
        colour, marker = _MARKS[part]
        dots(axes, found, colour, labels[part], marker, shift=offset)
    name_rows(axes, shown, f"fall in {metric}", title)
    legend(axes, 1, loc="upper left", bbox_to_anchor=(1, 1))


def draw_crossings(table: pd.DataFrame, metric: str) -> Figure:
    """Each gate's net crossing rate on its own side, with on to the right, and its effect."""
    shown = table.head(SHOWN_GATES).sort_values(["side", "layer"], kind="stable").reset_index(drop=True)
    figure, (axes, effects) = subplots(
        1, 2, size=(8, 1.8 + 0.2 * len(shown)), sharey=True, width_ratios=(3, 2)
    )
    sign = np.where(shown["turned"] == "on", 1, -1)
    for side, colour in zip(shown["side"].unique(), cycle(PALETTE)):
        own = np.where(shown["side"] == side, 1, np.nan)
        dots(axes, own * sign * spans(shown, "rate", ""), colour, f"side: {literal(side)}")
        dots(effects, own * spans(shown, "effect"), colour)
    if shown["other_sides"].notna().any():
        dots(axes, sign * shown["other_sides"], GREY, "on the other sides", "x")
        legend(figure)
    names = [f"m{row.layer} gate {row.gate}" for row in shown.itertuples()]
    name_rows(axes, names, "share of pairs turned on, less the share turned off")
    name_rows(effects, names, f"fall in {metric}, over all pairs")
    axes.set_xlim(-1.05, 1.05)
    return figure


def printed(table: pd.DataFrame, labels: Mapping[str, str], spec: str = "z.1%") -> pd.DataFrame:
    """The parts in words, with their intervals, and each side's share beside that of all pairs."""
    (_, pooled), *sides = split_by(table, "side").items()
    columns = {
        "part": list(labels.values()),
        "effect": [format(look_up(pooled, part, share=False), "z.2g") for part in labels],
    }
    for title, rows in [("share", pooled), *((f"share ({side})", rows) for side, rows in sides)]:
        columns[title] = ["" if part == WHOLE else format(look_up(rows, part), spec) for part in labels]
    return pd.DataFrame(columns)


def judges(options: dict[str, Any]) -> str:
    """What the pairs that judged a trace may be called."""
    return "held-out" if options.get("held_out", True) else "fitting"


def caption(options: dict[str, Any], text: str, rows: int, shown: int = SHOWN_EDGES) -> str:
    cut = f" The first {shown} of {rows} are shown." if rows > shown else ""
    return f"{judges(options).capitalize()} pairs. {text}{cut}"
