"""The figures and the printed tables of both traces."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd

from workbench.across.tables import WHOLE, look_up
from workbench.show.charts import bars, dots, legend, name_rows, panels, spans, stacked
from workbench.show.figures import BLUE, GREEN, GREY, INK, ORANGE, PALETTE, SKY, Figure, literal, subplots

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
