"""The figures of a study."""

import pandas as pd
from matplotlib.ticker import PercentFormatter

from workbench.show.charts import band, count_axis, dots, heatmap, legend, name_rows, panels, spans
from workbench.show.figures import BLUE, GREY, INK, ORANGE, Figure, literal, subplots


def draw_curves(curves: pd.DataFrame) -> Figure:
    names = list(dict.fromkeys(curves.setup))
    figure, grid = panels(len(names), 4, (max(2.5, 6 / len(names)), 2.1), (0, 0.8))
    for axes, name in zip(grid, names, strict=True):
        ours = curves[curves.setup == name]
        axes.axhline(1 - ours.all_edges.iloc[0], color=INK, lw=1, ls=":", label="all edges")
        band(axes, ours.edges, 1 - spans(ours, "fall", ""), BLUE, "top edges")
        for control, colour, style in (("matched", ORANGE, "s--"), ("random", GREY, "x:")):
            if control in ours:
                band(axes, ours.edges, 1 - spans(ours, control), colour, f"{control} edges", style)
        count_axis(axes, ours.edges)
        axes.update_datalim([(ours.edges.iloc[0], 0)])
        axes.autoscale_view()
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.set_title(literal(name, 28), size=9.5)
    figure.supxlabel("edges ablated", size=9.5)
    figure.supylabel("bias left", size=9.5)
    legend(figure)
    return figure


def draw_layers(layers: pd.DataFrame) -> Figure:
    names = list(dict.fromkeys(layers.setup))
    figure, pair = subplots(1, 2, size=(10, 1.3 + 0.3 * (len(names) + 1)), sharey=True)
    last, most = layers.layer.max(), layers.edges.max()
    for axes, (end, table) in zip(pair, layers.groupby("end", sort=False), strict=True):
        counts = table.pivot(index="setup", columns="layer", values="edges").loc[names]
        counts = pd.concat(
            [counts, table.groupby("layer").expected.first().to_frame("by edge counts alone").T]
        )
        counts = counts.rename(columns={-1: "in", last: "out"})
        image = heatmap(axes, counts, most, spec=".0f" if counts.shape[1] < 18 else "")
        axes.set_xlabel(f"layer that the edges {end}")
        axes.axhline(len(names) - 0.5, color=INK, lw=1)
    figure.colorbar(image, label="edges")
    return figure


def draw_shift(table: pd.DataFrame) -> Figure:
    figure, axes = subplots(size=(7.5, 1.2 + 0.34 * len(table)))
    axes.axvline(table.chance.iloc[0], color=INK, lw=1, ls=":", label="chance")
    dots(axes, spans(table, "ceiling"), GREY, "resampling ceiling", "s", shift=-0.16)
    dots(axes, spans(table, "jaccard", ""), BLUE, "before against after", shift=0.16)
    name_rows(axes, table.setup, "Jaccard overlap of the circuits", zero=False, limit=28)
    axes.set_xlim(-0.02, 1.02)
    legend(figure)
    return figure
