"""Charts of edge results."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from workbench.edges.circuit import Circuit
from workbench.results.intervals import Estimate
from workbench.show.figures import BLUE, DIVERGING, GREEN, GREY, INK, ORANGE, Figure, literal, subplots


def draw_estimates(estimates: Mapping[str, Estimate], label: str) -> Figure:
    figure, axes = subplots(size=(6, 1.2 + 0.24 * len(estimates)))
    value, low, high = np.array([(e.value, e.low, e.high) for e in estimates.values()]).T
    axes.axvline(0, color=GREY, lw=0.8)
    dots(axes, np.arange(len(value)), value, low, high, BLUE)
    axes.set_yticks(range(len(value)), list(estimates))
    axes.set(xlabel=literal(label), ylim=(len(value) - 0.5, -0.5))
    return figure


def draw_layers(circuit: Circuit) -> Figure:
    """How many of a circuit's edges leave and enter each layer, beside the graph's own proportions."""
    graph = circuit.graph
    figure, panels = subplots(1, 2, size=(9, 3), sharey=True)
    places = np.arange(-1, graph.layers + 1)
    ends = zip(graph.node_ends(circuit.edges), graph.node_ends(np.arange(len(graph))), strict=True)
    for axes, (ours, every), verb, shown in zip(
        panels, ends, ("leave", "enter"), (slice(-1), slice(1, None)), strict=True
    ):
        found, possible = (
            np.bincount(graph.node_layers[n] + 1, minlength=len(places))[shown] for n in (ours, every)
        )
        axes.bar(places[shown], found, color=BLUE, label="circuit")
        axes.plot(
            places[shown], possible * len(circuit) / len(graph), ".-", color=INK, lw=1, label="by chance"
        )
        step = max(1, graph.layers // 12 + (graph.layers > 14))
        ticks = [
            at
            for at in places[shown]
            if at in (-1, graph.layers) or (at % step == 0 and step - 1 <= at + 1 <= graph.layers + 1 - step)
        ]
        axes.set_xticks(ticks, [{-1: "in", graph.layers: "out"}.get(at, str(at)) for at in ticks])
        axes.set_xlabel(f"layer that the edges {verb}")
    panels[0].set_ylabel("edges")
    panels[0].yaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False)
    return figure


def draw_leaders(leaders: pd.DataFrame, pairs: str) -> Figure:
    figure, axes = subplots(size=(7.5, 1.1 + 0.24 * len(leaders)))
    places = np.arange(len(leaders))
    axes.axvline(0, color=GREY, lw=0.8)
    dots(axes, places - 0.16, leaders.score, leaders.low, leaders.high, GREY, "estimate (fitting pairs)", "s")
    dots(
        axes,
        places + 0.16,
        leaders.exact,
        leaders.exact_low,
        leaders.exact_high,
        BLUE,
        f"exact ({pairs} pairs)",
    )
    axes.set_yticks(places, leaders.edge)
    axes.set(xlabel="fall in the metric when the edge is ablated", ylim=(len(leaders) - 0.4, -0.6))
    axes.grid(axis="y", color="#eef0f2")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def draw_ablation(table: pd.DataFrame, subject: str, control: str) -> Figure:
    figure, axes = subplots()
    axes.axhline(0, color=GREY, lw=0.8)
    band(axes, table.edges, table.left, table.low, table.high, BLUE, "top edges")
    value, low, high = (table[control + end] for end in ("", "_low", "_high"))
    band(axes, table.edges, value, low, high, ORANGE, f"{control} edges", "s--")
    count_axis(axes, table.edges)
    axes.set(xlabel="edges ablated", ylabel=f"{subject} left")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)
    return figure


def dots(
    axes: Any,
    places: Any,
    value: Any,
    low: Any,
    high: Any,
    colour: str,
    label: str | None = None,
    marker: str = "o",
) -> None:
    axes.hlines(places, low, high, color=colour, lw=1.3)
    axes.plot(value, places, marker, color=colour, ms=4.5, label=label)


def band(
    axes: Any, x: Any, value: Any, low: Any, high: Any, colour: str, label: str, style: str = "o-"
) -> None:
    x, value, low, high = (np.asarray(column, dtype=float) for column in (x, value, low, high))
    axes.fill_between(x, low, high, color=colour, alpha=0.18, lw=0)
    axes.plot(x, value, style, color=colour, ms=4, label=label)


def count_axis(axes: Any, counts: Any) -> None:
    """A logarithmic axis with a plain number at each count."""
    counts = [count for count in counts if count > 0]
    if counts:
        axes.set_xscale("log")
        axes.set_xticks(counts, [f"{count:,}" for count in counts])
        axes.xaxis.set_minor_locator(NullLocator())


def draw_curve(points: pd.DataFrame) -> Figure:
    figure, (left, middle, right) = subplots(1, 3, size=(10.5, 3.4))

    def line(axes: Any, name: str, colour: str, label: str, style: str = "o-") -> None:
        if name in points:
            band(
                axes,
                points.fraction,
                points[name],
                points[f"{name}_low"],
                points[f"{name}_high"],
                colour,
                label,
                style,
            )

    left.axhline(1, color=GREY, lw=0.8)
    line(left, "faithfulness", BLUE, "by absolute score")
    line(left, "signed", GREEN, "by signed score", "^-")
    line(left, "matched", ORANGE, "matched control", "s--")
    line(left, "random", GREY, "random", "x:")
    line(middle, "kl", BLUE, "")
    line(right, "left", BLUE, "")
    labels = ("faithfulness", "KL from the intact model (nats)", "share left with the circuit removed")
    for axes, label in zip((left, middle, right), labels, strict=True):
        axes.update_datalim([(points.fraction.min(), 0), (1, 0)], updatey=False)  # all may be undefined
        axes.set(xscale="log", xlabel="share of edges in the circuit", ylabel=label)
        axes.set_xticks([0.001, 0.01, 0.1, 1], ["0.1%", "1%", "10%", "100%"])
    figure.legend(loc="outside upper left", ncols=4, frameon=False)
    return figure


def draw_matrix(table: pd.DataFrame, label: str, *, signed: bool = False) -> Figure:
    """A heat map, with its numbers written in where they fit."""
    rows, columns = table.shape
    values = table.to_numpy(dtype=float)
    figure, axes = subplots(
        size=(min(3.6 + 0.55 * columns, 12), max(3.4, 1.8 + (0.26 if signed else 0.42) * rows))
    )
    top = (np.nanmax(np.abs(values)) or 1) if signed else 1
    image = axes.imshow(
        values, cmap=DIVERGING if signed else "Blues", vmin=-top if signed else 0, vmax=top, aspect="auto"
    )
    step = 1 + columns // 30
    axes.set_xticks(
        range(0, columns, step),
        [literal(name, 24) for name in table.columns[::step]],
        rotation=40,
        ha="right",
    )
    axes.set_yticks(range(rows), [literal(name, 28) for name in table.index])
    if columns <= 14:
        for (row, column), value in np.ndenumerate(values):
            text = "" if np.isnan(value) else f"{value:z.2f}"
            axes.text(
                column,
                row,
                text,
                ha="center",
                va="center",
                size=8,
                color="white" if abs(value) > 0.6 * top else INK,
            )
    figure.colorbar(image, label=label)
    return figure
