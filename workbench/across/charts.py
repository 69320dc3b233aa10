"""The figures and the printed tables of both traces."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from workbench.across.tables import WHOLE, look_up
from workbench.show.figures import BLUE, GREY, INK, ORANGE, PALETTE, SKY, Figure, literal, subplots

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
    columns = min(len(edges), 3)
    rows, longest = -(-len(edges) // columns), min(atoms["edge"].value_counts().max(), SHOWN_ATOMS + 1)
    height = rows * (2 + 0.2 * np.nan_to_num(longest))
    figure, grid = subplots(rows, columns, size=(2.5 + 2.3 * columns, height), squeeze=False)
    for axes in grid.flat[len(edges) :]:
        axes.remove()
    for axes, (edge, table) in zip(grid.flat, edges, strict=False):
        own = atoms[atoms["edge"] == edge]
        bars = [(f"atom {row.atom}", row.effect, BLUE) for row in own.head(SHOWN_ATOMS).itertuples()]
        if (more := len(own) - SHOWN_ATOMS) > 0:
            bars.append((f"{more} more chosen", own["effect"].iloc[SHOWN_ATOMS:].sum(), BLUE))
        for part, colour in (("other atoms", SKY), ("error", ORANGE), ("uncovered", GREY), ("missed", GREY)):
            if (value := look_up(table, part, share=False).value) or part != "uncovered":
                bars.append((labels[part], value, colour))
        names, values, colours = zip(*bars, strict=True)
        ends, whole = np.cumsum(values), look_up(table, WHOLE, share=False)
        axes.barh(range(len(bars)), values, left=ends - values, color=colours, height=0.7)
        axes.vlines(ends, np.arange(len(bars)) - 0.35, np.arange(len(bars)) + 1.35, color=GREY, linewidth=0.5)
        axes.barh(len(bars), whole.value, xerr=whole.high - whole.value, color=INK, ecolor=GREY, height=0.7)
        axes.set_yticks(range(len(bars) + 1), [*names, labels[WHOLE]])
        _finish(axes, edge, len(bars) + 1, f"fall in {literal(metric)}")
    return figure


def draw_patches(
    axes: Any, tables: Mapping[str, pd.DataFrame], labels: Mapping[str, str], title: str, metric: str
) -> None:
    """A row for each table, with a mark and an interval for each of its real interventions."""
    shown = dict(list(tables.items())[:SHOWN_EDGES])
    parts = [part for part in _MARKS if part in labels]
    for offset, part in zip(np.linspace(-0.24, 0.24, len(parts)), parts, strict=True):
        found = [look_up(table, part, share=False) for table in shown.values()]
        axes.errorbar(
            [one.value for one in found],
            np.arange(len(found)) + offset,
            xerr=[one.high - one.value for one in found],
            color=_MARKS[part][0],
            fmt=_MARKS[part][1],
            markersize=4.5,
            elinewidth=1,
            label=labels[part],
        )
    axes.set_yticks(range(len(shown)), [literal(name) for name in shown])
    _finish(axes, title, len(shown), f"fall in {literal(metric)}")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8.5)


def draw_crossings(table: pd.DataFrame, metric: str) -> Figure:
    """Each gate's net crossing rate on its own side, with on to the right, and its effect."""
    shown = table.head(SHOWN_GATES).sort_values(["side", "layer"], kind="stable").reset_index(drop=True)
    figure, (axes, effects) = subplots(
        1, 2, size=(8, 1.8 + 0.2 * len(shown)), sharey=True, width_ratios=(3, 2)
    )
    sign = np.where(shown["turned"] == "on", 1, -1)
    for number, (side, rows) in enumerate(split_by(shown, "side").items()):
        spans = np.array([rows["rate"] - rows["low"], rows["high"] - rows["rate"]])
        style = {"fmt": "o", "color": PALETTE[number % len(PALETTE)], "markersize": 4.5, "elinewidth": 1}
        effects.errorbar(rows["effect"], rows.index, xerr=rows["effect_high"] - rows["effect"], **style)
        axes.errorbar(
            sign[rows.index] * rows["rate"],
            rows.index,
            xerr=np.where(sign[rows.index] > 0, spans, spans[::-1]),
            label=f"side: {literal(side)}",
            **style,
        )
    if shown["other_sides"].notna().any():
        others = sign * shown["other_sides"]
        axes.plot(others, shown.index, "x", color=GREY, markersize=4.5, label="on the other sides")
        figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=8.5)
    axes.set_yticks(shown.index, [f"m{row.layer} gate {row.gate}" for row in shown.itertuples()])
    axes.set_xlim(-1.05, 1.05)
    _finish(axes, "", max(len(shown), 1), "share of pairs turned on, less the share turned off")
    _finish(effects, "", max(len(shown), 1), f"fall in {literal(metric)}, over all pairs")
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


def _finish(axes: Any, title: str, rows: int, label: str) -> None:
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.set_title(title, fontsize=10)
    axes.set(xlabel=label, ylim=(rows - 0.5, -0.5))
