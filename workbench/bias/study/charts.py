"""The figures of a study."""

import numpy as np
import pandas as pd
from matplotlib.ticker import PercentFormatter

from workbench.edges.charts import band, count_axis, dots
from workbench.show.figures import BLUE, GREY, INK, ORANGE, Figure, literal, subplots

_COLUMNS = 4


def draw_curves(curves: pd.DataFrame) -> Figure:
    names = list(dict.fromkeys(curves.setup))
    columns = min(_COLUMNS, len(names))
    rows = -(-len(names) // columns)
    figure, panels = subplots(rows, columns, size=(max(2.5 * columns, 6), 0.8 + 2.1 * rows), squeeze=False)
    for axes in panels.flat[len(names) :]:
        axes.remove()
    for axes, name in zip(panels.flat, names, strict=False):
        ours = curves[curves.setup == name]
        axes.axhline(1 - ours.all_edges.iloc[0], color=INK, lw=1, ls=":", label="all edges")
        band(axes, ours.edges, 1 - ours.fall, 1 - ours.high, 1 - ours.low, BLUE, "top edges")
        for control, colour, style in (("matched", ORANGE, "s--"), ("random", GREY, "x:")):
            if control in ours:
                left, low, high = (1 - ours[control + end] for end in ("", "_high", "_low"))
                band(axes, ours.edges, left, low, high, colour, f"{control} edges", style)
        count_axis(axes, ours.edges)
        axes.update_datalim([(ours.edges.iloc[0], 0)])
        axes.autoscale_view()
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.set_title(literal(name, 28), size=9.5)
    figure.supxlabel("edges ablated", size=9.5)
    figure.supylabel("bias left", size=9.5)
    figure.legend(
        *panels[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=4, frameon=False
    )
    return figure


def draw_layers(layers: pd.DataFrame) -> Figure:
    names = list(dict.fromkeys(layers.setup))
    figure, panels = subplots(1, 2, size=(10, 1.3 + 0.3 * (len(names) + 1)), sharey=True)
    last, most = layers.layer.max(), layers.edges.max()
    for axes, (end, table) in zip(panels, layers.groupby("end", sort=False), strict=True):
        counts = table.pivot(index="setup", columns="layer", values="edges").loc[names]
        values = np.vstack([counts.to_numpy(), table.groupby("layer").expected.first()])
        image = axes.imshow(values, cmap="Blues", vmin=0, vmax=most, aspect="auto")
        step = 1 + values.shape[1] // 18
        labels = [{-1: "in", last: "out"}.get(layer, str(layer)) for layer in counts.columns]
        axes.set_xticks(range(0, len(labels), step), labels[::step])
        axes.set_xlabel(f"layer that the edges {end}")
        axes.axhline(len(names) - 0.5, color=INK, lw=1)
        for (row, column), value in np.ndenumerate(values if step == 1 else np.empty((0, 0))):
            colour = "white" if value > 0.6 * most else INK
            axes.text(column, row, f"{value:.0f}", ha="center", va="center", size=7.5, color=colour)
    panels[0].set_yticks(
        range(len(names) + 1), [*(literal(name, 28) for name in names), "by edge counts alone"]
    )
    figure.colorbar(image, label="edges")
    return figure


def draw_shift(table: pd.DataFrame) -> Figure:
    figure, axes = subplots(size=(7.5, 1.2 + 0.34 * len(table)))
    places = np.arange(len(table))
    axes.axvline(table.chance.iloc[0], color=INK, lw=1, ls=":", label="chance")
    dots(
        axes,
        places - 0.16,
        table.ceiling,
        table.ceiling_low,
        table.ceiling_high,
        GREY,
        "resampling ceiling",
        "s",
    )
    dots(axes, places + 0.16, table.jaccard, table.low, table.high, BLUE, "before against after")
    axes.set_yticks(places, [literal(name, 28) for name in table.setup])
    axes.set(xlabel="Jaccard overlap of the circuits", xlim=(-0.02, 1.02), ylim=(len(table) - 0.4, -0.6))
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    return figure
