"""The charts of edge results, and what a circuit's controls allow one to say in words."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator, PercentFormatter

from workbench.edges.results.circuit import Circuit
from workbench.results.intervals import Estimate, percent
from workbench.show.charts import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    Figure,
    band,
    count_axis,
    dots,
    heatmap,
    legend,
    name_rows,
    spans,
    stacked,
    subplots,
)

FALL = "fall in the metric when the edge is ablated"


def draw_estimates(estimates: Mapping[str, Estimate], label: str) -> Figure:
    figure, axes = subplots(size=(6, 1.2 + 0.24 * len(estimates)))
    dots(axes, stacked(estimates.values()))
    name_rows(axes, estimates, label)
    return figure


def draw_layers(circuit: Circuit) -> Figure:
    """How many of a circuit's edges leave and enter each layer, beside the graph's own proportions."""
    graph = circuit.graph
    figure, pair = subplots(1, 2, size=(9, 3), sharey=True)
    places = np.arange(-1, graph.layers + 1)
    ends = zip(graph.node_ends(circuit.edges), graph.node_ends(np.arange(len(graph))), strict=True)
    for axes, (ours, every), verb, shown in zip(
        pair, ends, ("leave", "enter"), (slice(-1), slice(1, None)), strict=True
    ):
        found, possible = (
            np.bincount(graph.node_layers[n] + 1, minlength=len(places))[shown] for n in (ours, every)
        )
        axes.bar(places[shown], found, color=BLUE, label="circuit")
        band(axes, places[shown], possible * len(circuit) / len(graph), INK, "by chance")
        step = max(1, graph.layers // 12 + (graph.layers > 14))
        ticks = [
            at
            for at in places[shown]
            if at in (-1, graph.layers) or (at % step == 0 and step - 1 <= at + 1 <= graph.layers + 1 - step)
        ]
        axes.set_xticks(ticks, [{-1: "in", graph.layers: "out"}.get(at, str(at)) for at in ticks])
        axes.set_xlabel(f"layer that the edges {verb}")
    pair[0].set_ylabel("edges")
    pair[0].yaxis.set_major_locator(MaxNLocator(integer=True))
    legend(figure)
    return figure


def draw_leaders(leaders: pd.DataFrame, pairs: str) -> Figure:
    figure, axes = subplots(size=(7.5, 1.1 + 0.24 * len(leaders)))
    dots(axes, spans(leaders, "score", ""), GREY, "estimate (fitting pairs)", "s", shift=-0.16)
    dots(axes, spans(leaders, "exact"), BLUE, f"exact ({pairs} pairs)", shift=0.16)
    name_rows(axes, leaders.edge, FALL)
    legend(figure)
    return figure


def draw_ablation(table: pd.DataFrame, subject: str, control: str) -> Figure:
    figure, axes = subplots()
    axes.axhline(0, color=GREY, lw=0.8)
    band(axes, table.edges, spans(table, "left", ""), BLUE, "top edges")
    band(axes, table.edges, spans(table, control), ORANGE, f"{control} edges", "s--")
    count_axis(axes, table.edges)
    axes.set(xlabel="edges ablated", ylabel=f"{subject} left")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend(figure)
    return figure


def draw_curve(points: pd.DataFrame) -> Figure:
    figure, (left, middle, right) = subplots(1, 3, size=(10.5, 3.4))
    left.axhline(1, color=GREY, lw=0.8)
    for axes, name, *look in (
        (left, "faithfulness", BLUE, "by absolute score"),
        (left, "signed", GREEN, "by signed score", "^-"),
        (left, "matched", ORANGE, "matched control", "s--"),
        (left, "random", GREY, "random", "x:"),
        (middle, "kl"),
        (right, "left"),
    ):
        if name in points:
            band(axes, points.fraction, spans(points, name), *look)
    labels = ("faithfulness", "KL from the intact model (nats)", "share left with the circuit removed")
    for axes, label in zip((left, middle, right), labels, strict=True):
        axes.update_datalim([(points.fraction.min(), 0), (1, 0)], updatey=False)  # all may be undefined
        axes.set(xscale="log", xlabel="share of edges in the circuit", ylabel=label)
        axes.set_xticks([0.001, 0.01, 0.1, 1], ["0.1%", "1%", "10%", "100%"])
    legend(figure)
    return figure


def draw_matrix(table: pd.DataFrame, label: str, *, signed: bool = False) -> Figure:
    """A heat map, with its numbers written in where they fit."""
    rows, columns = table.shape
    figure, axes = subplots(
        size=(min(3.6 + 0.55 * columns, 12), max(3.4, 1.8 + (0.26 if signed else 0.42) * rows))
    )
    top = (np.nanmax(table.abs()) or 1) if signed else 1
    image = heatmap(axes, table, top, signed=signed, spec="z.2f" if columns <= 14 else "", turn=40)
    figure.colorbar(image, label=label)
    return figure


MATCHED = (
    "A matched control is the same circuit after the heads of each layer have traded places at random: it "
    "has the same size, layers, MLP edges and paths, and other heads."
)
LEAST_LEAD = 0.1  # of the behaviour: many pairs can make a lead certain that is too small to matter


def beats(lead: Estimate) -> bool:
    """Whether a paired lead over a control is certain, and large enough to matter."""
    return lead.low > 0 and lead.value >= LEAST_LEAD


def against_matched(found: Mapping[str, Estimate], test: str) -> str:
    """The verdict of `kept` or `removed`, as a clause. The lead is a paired difference."""
    lead = found[f"lead {test}"]
    points = percent(lead)
    if beats(lead):
        return f"a lead of {points:z.0f} points, so this test singles the circuit out"
    if np.isnan(lead.low):
        return "without an interval, this test does not single the circuit out"
    only = "only " if lead.low > 0 else ""
    return f"with a lead of {only}{points:z.0f} points, this test does not single the circuit out"


def against_contrast(found: Mapping[str, Estimate], subject: str, other: str) -> list[str]:
    """Whether each of the two tests tells this circuit from the other task's."""
    kept, removed = (beats(found[f"contrast lead {test}"]) for test in ("kept", "removed"))
    if kept != removed:
        does, fails = ("keeping", "removal") if kept else ("removal", "keeping")
        verdict = f"So {does} tells the two circuits apart, but {fails} is not specific to this {subject}."
    elif kept:
        verdict = "Both tests tell the two circuits apart."
    else:
        verdict = f"So neither test shows that the circuit is specific to this {subject}."
    return [
        f"The circuit of {other} reproduces {found['contrast kept']:z.0%} of the {subject}, and without it "
        f"{found['contrast removed']:z.0%} is left. {verdict}",
        f"On {other}, this circuit reproduces {found['kept on contrast']:z.0%} and its removal leaves "
        f"{found['removed on contrast']:z.0%}; that task's own circuit gives "
        f"{found['contrast own kept']:z.0%} and {found['contrast own removed']:z.0%}.",
    ]
