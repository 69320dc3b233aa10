"""Figures for gates results. Bands and bars are 95% intervals."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import pandas as pd
from matplotlib.ticker import MaxNLocator

from workbench.show.charts import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PALETTE,
    PINK,
    Figure,
    band,
    bars,
    legend,
    literal,
    name_rows,
    spans,
    subplots,
)

Tables = Mapping[str, pd.DataFrame]

_KL = "KL from the clean run (nats)"
_EDIT_LABELS = {
    ("dose", "mean"): "removed",
    ("dose", "random"): "control",
    ("direction", "shuffled"): "to shuffled",
    ("direction", "random"): "to random",
    ("direction", "other layer"): "to other layer's",
    ("magnitude", "norm only"): "norm only",
    ("magnitude", "constant"): "constant amount",
    ("noise", "mean"): "noise along it",
    ("noise", "random"): "noise, random",
}


def layer_figure(tables: Tables) -> Figure:
    layers = tables["layers"]
    figure, (parts, ranks, removal) = subplots(1, 3, size=(10, 3.7))
    _curve(parts, layers, "median_carried", "carried mean", BLUE)
    _curve(parts, layers, "median_norm_bias", "norm's bias", GREEN)
    _curve(parts, layers, "median_bias", "gate's bias", ORANGE)
    if "twin" in tables:
        _curve(parts, tables["twin"], "median_resting", "twin, all parts", GREY, "--")
    _curve(ranks, layers, "spearman", "measured", BLUE)
    _curve(ranks, layers, "spearman_null", "tautology", PINK, "--")
    _curve(ranks, layers, "spearman_random_max", "best random", GREY, "--")
    _curve(removal, layers, "release", "mean removed", BLUE)
    _curve(removal, layers, "release_control", "control", GREY, "--")
    _finish(parts, "layer", "median part of the resting value")
    _finish(ranks, "layer", "Spearman of resting value with duty")
    _finish(removal, "layer", "change in duty")
    return figure


def edit_figure(tables: Tables) -> Figure:
    groups = tables["edits"].groupby("layer")
    figure, rows = subplots(len(groups), 3, size=(10, 3.6 * len(groups)), squeeze=False)
    for (layer, edits), (dose, duty, kl) in zip(groups, rows, strict=True):
        doses = edits[edits["test"] == "dose"]
        _curve(dose, doses[doses["edit"] == "mean"], "duty_change", "along the mean", BLUE, x="size")
        _curve(dose, doses[doses["edit"] == "random"], "duty_change", "control", GREY, "--", x="size")
        if "twin-edits" in tables:
            twin = tables["twin-edits"]
            twin = twin[(twin["layer"] == layer) & (twin["edit"] == "mean")]
            _curve(dose, twin, "duty_change", "twin", ORANGE, ":", x="size")
        _finish(dose, "dose (1 is unchanged)", f"change in duty, layer {layer}")
        dose.set_xticks(doses["size"].unique())
        panel = edits.drop_duplicates(["test", "edit"]).set_index(["test", "edit"]).loc[list(_EDIT_LABELS)]
        colours = [GREY if edit == "random" and test != "direction" else BLUE for test, edit in _EDIT_LABELS]
        for axis, name, label in ((duty, "duty_change", "change in duty"), (kl, "kl", _KL)):
            bars(axis, spans(panel, name), colours)
            name_rows(axis, _EDIT_LABELS.values(), label)
        kl.tick_params(labelleft=False)
    return figure


def writer_figure(tables: Tables) -> Figure:
    writers = tables["writers"]
    figure, (kinds, top) = subplots(1, 2, size=(10, 3.7))
    shares = writers.pivot_table("share", "layer", "kind", "sum", fill_value=0).reset_index()
    colours = {"mlp": BLUE, "head": ORANGE, "attention bias": PINK, "embedding": GREEN}
    for kind, colour in colours.items():
        if kind in shares:
            _curve(kinds, shares, kind, kind, colour)
    _finish(kinds, "layer", "share of the mean entering the layer")
    layer = tables["edits"]["layer"].iloc[0] if "edits" in tables else shares["layer"].iloc[len(shares) // 2]
    there = writers[writers["layer"] == layer]
    largest = there.loc[there["share"].abs().nlargest(10).index]
    bars(top, spans(largest, "share"), list(largest["kind"].map(colours)))
    name_rows(top, largest["writer"], f"share of the mean entering layer {layer}")
    return figure


def shift_figure(tables: Tables) -> Figure:
    figure, axes = subplots(1, 2, size=(10, 3.4))
    labels = {"cosine": "cosine between the two means", "typical_shift": "median |change| in resting value"}
    for axis, (name, label) in zip(axes, labels.items(), strict=True):
        _curve(axis, tables["shift"], name, "measured", BLUE)
        _curve(axis, tables["shift"], f"{name}_chance", "chance", GREY, "--")
        _finish(axis, "layer", label)
    return figure


def scan_figure(models: Mapping[str, pd.DataFrame]) -> Figure:
    """`models` holds each model's layer table, with a `depth` column from 0 to 1."""
    figure, axes = subplots(1, 3, size=(10, 3.7))
    labels = {
        "median_carried": "median carried part",
        "held_off": "share of gates resting below zero",
        "release": "change in duty on removal\n(dashed: control)",
    }
    for (name, layers), colour in zip(models.items(), cycle(PALETTE)):
        for axis, column in zip(axes, labels, strict=True):
            _curve(axis, layers, column, literal(name.rpartition("/")[2]), colour, x="depth")
        axes[2].plot(layers["depth"], layers["release_control"], "--", color=colour, linewidth=0.8)
    for axis, label, level in zip(axes, labels.values(), (0, 0.5, 0), strict=True):
        axis.axhline(level, color=GREY, linewidth=0.6)
        axis.set(xlabel="depth in the stack", ylabel=label)
    lines = axes[0].lines[: len(models)]  # by hand, since two models may end in one name
    names = [str(line.get_label()) for line in lines]
    figure.legend(lines, names, loc="outside upper center", ncols=4, frameon=False, fontsize=9)
    return figure


def _curve(
    axis: Any, table: pd.DataFrame, name: str, label: str, colour: str, style: str = "-", x: str = "layer"
) -> None:
    band(axis, table[x], spans(table, name), colour, label, f"o{style}")


def _finish(axis: Any, x: str, y: str) -> None:
    axis.set(xlabel=x, ylabel=y)
    axis.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    legend(axis, 2)


FIGURES = {"layers": layer_figure, "edits": edit_figure, "writers": writer_figure, "shift": shift_figure}
