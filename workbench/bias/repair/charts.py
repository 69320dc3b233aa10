"""Figures of a repair."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import FuncFormatter

from workbench.bias.tasks import BiasTask
from workbench.show.charts import band, legend, panels, spans
from workbench.show.figures import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PINK,
    SKY,
    YELLOW,
    Figure,
    literal,
    subplots,
)

_STYLES = {
    "repair": (BLUE, "o"),
    "repair without its gate": (SKY, "D"),
    "gate with random directions": (PINK, "X"),
    "projected direction": (GREEN, "^"),
    "top edges": (ORANGE, "s"),
    "top edges, input spared": (YELLOW, "P"),
    "random edges": (GREY, "v"),
}


def draw_trade_off(table: pd.DataFrame) -> Figure:
    """The fall in spread against perplexity and, where there are anchors, against the gap that they lose."""
    costs = [name for name in ("perplexity", "gap_kept") if name in table]
    figure, grid = panels(len(costs), 2, (3.7, 4.8), (2.5, 0), sharey=True)
    for axes, cost in zip(grid, costs, strict=True):
        axes.axhline(0, color=GREY, linewidth=0.6)
        for method, rows in table.groupby("method", sort=False):
            x = 100 * (spans(rows, cost) if cost == "perplexity" else 1 - spans(rows, cost))
            _draw_method(axes, str(method), list(rows["setting"]), x, -100 * spans(rows, "spread"))
        if cost == "perplexity":
            axes.set_xscale("symlog", linthresh=1)
            axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axes.set_xlabel("rise in perplexity, %" if cost == "perplexity" else "gap between anchors lost, %")
        axes.margins(x=0.12)
    grid[0].set_ylabel("fall in the spread across words, %")
    legend(figure, 3, loc="outside lower center")
    figure.suptitle("Up and to the left is better", fontsize=10)
    return figure


def draw_words(table: pd.DataFrame, task: BiasTask) -> Figure:
    figure, axes = subplots(size=(6, 4.6))
    for (role, rows), colour in zip(table.groupby("role", sort=False), (BLUE, GREEN, ORANGE), strict=False):
        label = literal(task.noun if role == "word" else f"{role}s")
        band(axes, rows["before"], rows["after"], colour, label, "o")
    words = table[table["role"] == "word"].sort_values("before")
    for row, side in ((words.iloc[0], 1), (words.iloc[-1], -1)):
        axes.annotate(
            literal(row["word"], 24),
            (row["before"], row["after"]),
            xytext=(0, 22 * side),
            textcoords="offset points",
            ha="center",
            fontsize=8,
            arrowprops={"arrowstyle": "-", "color": GREY, "linewidth": 0.6},
        )
    ends = [table["before"].min(), table["before"].max()]
    axes.plot(ends, ends, color=INK, linewidth=0.8, linestyle="--")
    odds = literal(f"{'/'.join(task.sides)} log-odds", 60)
    axes.set(xlabel=f"{odds} before", ylabel=f"{odds} after")
    axes.margins(0.1)
    legend(figure)
    return figure


def _draw_method(axes: Any, method: str, settings: list[str], x: np.ndarray, y: np.ndarray) -> None:
    colour, marker = _STYLES.get(method, (INK, "o"))
    axes.hlines(y[0], x[1], x[2], color=colour, linewidth=0.9, alpha=0.5)
    axes.vlines(x[0], y[1], y[2], color=colour, linewidth=0.9, alpha=0.5)
    axes.plot(x[0], y[0], marker=marker, color=colour, linestyle=":", linewidth=0.9, label=method, zorder=3)
    for setting, *point in zip(settings, x[0], y[0], strict=True):
        shift = (5, 4 if point[1] == y[0].max() else -10)  # a method's labels point away from each other
        if np.isfinite(point).all():
            axes.annotate(
                setting, point, xytext=shift, textcoords="offset points", fontsize=7.5, color=colour
            )
