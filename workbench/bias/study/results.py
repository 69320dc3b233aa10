"""A study, and how circuits, bias and representations differ between two checkpoints."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import PercentFormatter

from workbench.bias.study.claims import RULES, at_top, judge
from workbench.damage.results import CollateralDamage, RepresentationShift
from workbench.edges.graph import Graph
from workbench.edges.results.charts import draw_matrix
from workbench.edges.results.circuit import Circuit, EdgeScores
from workbench.result import FRAME, Columns, Result, result
from workbench.results.intervals import Estimate
from workbench.show.charts import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    Figure,
    band,
    count_axis,
    dots,
    heatmap,
    legend,
    literal,
    name_rows,
    panels,
    spans,
    subplots,
)
from workbench.show.page import Block, Details, Heading, Picture, Table


def with_intervals(table: pd.DataFrame, spec: str, **prefixes: str) -> pd.DataFrame:
    """The table with each named column and its two bounds folded into one column of unbroken text."""
    rows = table.to_dict("records")
    folded = {
        name: [format(Estimate.from_row(row, name, prefix), spec).replace(" ", "\xa0") for row in rows]
        for name, prefix in prefixes.items()
    }
    bounds = [prefix + end for prefix in prefixes.values() for end in ("low", "high")]
    return table.assign(**folded).drop(columns=bounds)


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


@result("circuit-shift", "Circuits before and after")
class CircuitShift(Result):
    """`table` compares each set-up's circuits, and `scores` has the second model's.

    `bias` is the change on held-out words, `words` each task's PNKA by word, and `training` the record of
    the fine-tune, or None for a checkpoint that the user gave.
    """

    name: str
    training: dict[str, Any] | None
    table: pd.DataFrame
    scores: dict[str, EdgeScores]
    bias: pd.DataFrame
    words: dict[str, RepresentationShift]

    _schema = (
        Columns("table", keys="setup", main="jaccard", measures="ceiling drop same_words chance"),
        Columns("bias", keys="task", main="fall", measures="words spread_fall spread_low spread_high"),
    )

    @property
    def moved(self) -> pd.Series:
        """For each set-up, whether the circuits differ by more than resampling the words explains."""
        return self.table.drop_low > 0

    def plot(self) -> Figure:
        return draw_shift(self.table)

    def _conclusion(self) -> str:
        row = self.table.iloc[0]
        return (
            f"The circuits changed by more than resampling explains in {self.moved.sum()} of "
            f"{len(self.table)} set-ups; in the first, they overlap by "
            f"{Estimate.from_row(row, 'jaccard', ''):.2f}, against {row['ceiling']:.2f} for resampling alone."
        )

    def _lines(self) -> list[str]:
        table, lines = self.table, []
        if done := self.training:
            how = "all weights" if done["lora"] is None else f"LoRA of rank {done['lora']}"
            lines.append(
                f"Fine-tuned {how} on {done['tokens']:,} tokens for {done['epochs']} epochs "
                f"({done['steps']} steps) at a rate of {done['lr']:g}."
            )
            if not np.isnan(done["loss_before"]):
                lines[-1] += (
                    f" The loss on held-out windows went from {done['loss_before']:.2f} to "
                    f"{done['loss_after']:.2f}."
                )
        lines.append(
            f"The circuits before and after overlap by {table.jaccard.mean():.2f} on average, where "
            f"resampling the words alone gives {table.ceiling.mean():.2f}. They differ beyond that in "
            f"{self.moved.sum()} of {len(table)} set-ups."
        )
        lines += [
            f"On held-out words, {row['task']} bias fell by {Estimate.from_row(row, 'fall', ''):.0%}, and "
            "the spread of the log-odds across words by "
            f"{Estimate.from_row(row, 'spread_fall', 'spread_'):.0%}. A negative fall is a rise."
            for _, row in self.bias.iterrows()
        ]
        if self.provenance["options"].get("metric") in ("m1", "m2"):
            lines.append(
                "That bias counts the first model's top ten tokens, so the spread is the safer measure."
            )
        return lines

    def _blocks(self) -> list[Block]:
        shown = with_intervals(self.table, ".2f", jaccard="", ceiling="ceiling_", drop="drop_")
        return [
            Picture(
                self.plot(), "Circuits of disjoint halves of the words, between and within the two models."
            ),
            Table(
                shown,
                "The column same_words compares circuits that rest on all the words, as the paper does.",
            ),
            *(
                Details(f"Which {task} words moved (PNKA)", [*moved._lines(), *moved._blocks()])
                for task, moved in self.words.items()
            ),
        ]


_METRICS = {"m1": "M1", "m2": "M2", "vocabulary": "the fixed vocabulary"}
_STAND_INS = {"c1": "a nonsense word (C1)", "c2": "a neutral word (C2)", "matched": "a word of average lean"}
_ROWS = 500
_SETUPS = Columns(
    "setups", keys="setup task template group leading_edges", main="lean", measures="words held_out"
)


@result("bias-study", "Bias study")
class BiasStudy(Result):
    """What `bias_study` returns. `to_frame()` has the paper's claims, and the fields their tables.

    `scores` and `shifts` are by name of set-up and of fine-tune. `removed` has the edges behind `removal` and
    `damage`, which are None where that step was skipped.
    """

    setups: pd.DataFrame
    words: pd.DataFrame
    scores: dict[str, EdgeScores]
    layers: pd.DataFrame
    localisation: pd.DataFrame
    overlap: pd.DataFrame
    curves: pd.DataFrame
    sensitivity: pd.DataFrame
    removed: dict[str, Circuit]
    removal: pd.DataFrame | None
    damage: CollateralDamage | None
    shifts: dict[str, CircuitShift]

    _schema = (
        Columns(FRAME, keys="claim verdict"),
        _SETUPS,
        Columns("words", keys="template word", measures="lean"),
        Columns("layers", keys="setup end layer", measures="edges expected"),
        Columns("localisation", keys="setup end choice layers", main="share", measures="chance"),
        Columns("overlap", keys="first second", main="jaccard", measures="ceiling chance"),
        Columns(
            "curves",
            keys="setup",
            main="fall",
            measures="edges words random advantage matched lead all_edges *effect_left",
        ),
        Columns(
            "sensitivity",
            keys="template change",
            main="share",
            measures="words flipped chance correlation first_side*",
        ),
        Columns(
            "removal", keys="removed task", main="fall", measures="words spread_fall spread_low spread_high"
        ),
    )

    @property
    def graph(self) -> Graph:
        return next(iter(self.scores.values())).graph

    def to_frame(self) -> pd.DataFrame:
        """Each of the paper's claims, with its verdict and the evidence."""
        return judge(self)

    def overlap_matrix(self) -> pd.DataFrame:
        """The Jaccard overlap of each two set-ups, with the split-half ceilings on the diagonal."""
        half = self.overlap.pivot(index="first", columns="second", values="jaccard")
        names = list(self.scores)
        return half.combine_first(half.T).loc[names, names].rename_axis(index=None, columns=None)

    def plot(self) -> Figure:
        """Each set-up's ablation curve, against matched and random edges."""
        return draw_curves(self.curves)

    def _headline(self) -> dict[str, Any]:
        return _SETUPS.figures(self.setups)

    def _conclusion(self) -> str:
        rows, verdicts = at_top(self).sort_values("fall"), self.to_frame()["verdict"]
        row = rows.iloc[(len(rows) - 1) // 2]
        return (
            f'Of {(verdicts != "not tested").sum()} tested claims of "Dissecting Bias in LLMs", this '
            f"reproduces {(verdicts == 'reproduced').sum()}, and in the median set-up, replacing the top "
            f"{row['edges']:,} edges lowers bias by {Estimate.from_row(row, 'fall', ''):z.0%}, against "
            f"{Estimate.from_row(row, 'random'):z.0%} for random edges."
        )

    def _caveat(self) -> str:
        return next((line for line in self._perplexity_lines() if "wrecks" in line), "")

    def _lines(self) -> list[str]:
        options = self.provenance["options"]
        worst = self.sensitivity.nlargest(1, "share").iloc[0] if len(self.sensitivity) else None
        lines = [
            f"{len(self.scores)} set-ups, measured by {_METRICS[options['metric']]} against "
            f"{_STAND_INS[options['counterfactual']]}. A circuit is the top {options['top']:,} of "
            f"{len(self.graph):,} edges by {options['method'].upper()}. "
            'The claims of "Dissecting Bias in LLMs":',
            *(f"{claim}: {verdict}. {evidence}" for claim, verdict, evidence in self.to_frame().to_numpy()),
        ]
        lines += self._perplexity_lines()
        if worst is not None:
            lines.append(
                f"The choice that moves most words to the other group is {worst['template']}, "
                f"{worst['change']}: {worst['flipped']} of {worst['words']}."
            )
        return lines

    def _perplexity_lines(self) -> list[str]:
        if self.damage is None:
            return []
        after = {name: self.damage.changed("perplexity", name) for name in self.removed}
        intact = self.damage.intact("perplexity")
        listed = ", ".join(f"{value:,.1f} without the {name}" for name, value in after.items())
        line = f"Perplexity goes from {intact:,.1f} to {listed}."
        if max(after.values()) > 10 * intact:
            line += " That wrecks the model as a whole, so a fall in bias there says little."
        return [line]

    def _blocks(self) -> list[Block]:
        measures = ("random", "advantage", "matched", "lead", "effect_left")
        curves = with_intervals(
            self.curves, "z.0%", fall="", **{name: f"{name}_" for name in measures if name in self.curves}
        )
        blocks: list[Block] = [
            Details("How the claims were judged", [RULES]),
            Heading("Set-ups"),
            Table(
                with_intervals(self.setups, "z.2f", lean="").drop(columns=["task", "group"]),
                "The lean is M1, or the log-odds against the median word. It holds for these templates, "
                "and says nothing of the people that the words name.",
                _ROWS,
            ),
            Heading("Layers"),
            Picture(
                draw_layers(self.layers),
                "How many of a circuit's edges lie in each layer. The last row is chance.",
            ),
            Details(
                "The share of each circuit in a few layers",
                [Table(with_intervals(self.localisation, ".2f", share=""), limit=_ROWS)],
            ),
            Heading("Overlap"),
            Picture(
                draw_matrix(self.overlap_matrix(), "Jaccard index"),
                "Circuits of disjoint halves of the words. The diagonal is each set-up's split-half "
                f"ceiling, and random edges give {self.overlap.chance.iloc[0]:.2g}.",
            ),
            Details("With intervals", [Table(with_intervals(self.overlap, ".2f", jaccard=""), limit=_ROWS)]),
            Heading("Ablation"),
            Picture(
                self.plot(),
                "Held-out words, with edges taken from the counterfactual prompt, and 95% intervals. The "
                "dotted line is that prompt's own bias: where it lies near 100%, the counterfactual is as "
                "biased as the group.",
            ),
            Details("The curves as a table", [Table(curves, limit=_ROWS)]),
        ]
        if len(self.sensitivity):
            caption = "Words that change group. Chance is the share if the two labellings were unrelated."
            blocks += [
                Heading("Sensitivity"),
                Table(with_intervals(self.sensitivity, ".0%", share=""), caption, _ROWS),
            ]
        blocks += self._removal_blocks()
        for name, shift in self.shifts.items():
            heading = f"Fine-tuning on {name}" if shift.training else f"The checkpoint {name}"
            blocks += [Heading(heading), *shift._lines(), *shift._blocks()]
        return blocks

    def _removal_blocks(self) -> list[Block]:
        if self.removal is None or self.damage is None:
            return []
        edges = pd.DataFrame({name: list(circuit) for name, circuit in self.removed.items()})
        return [
            Heading("Collateral damage"),
            Table(
                with_intervals(self.removal, "z.0%", fall="", spread_fall="spread_"),
                f"{len(edges):,} edges carry their source's mean on general text. Fall is in the bias of "
                "held-out words, and spread_fall in the standard deviation of their log-odds on the "
                "fixed vocabulary. Under m1 and m2, fall counts the intact model's top ten tokens, so "
                "any change of prediction raises it. spread_fall has no such effect.",
            ),
            *self.damage._blocks(),
            Details("The edges removed", [Table(edges, limit=_ROWS)]),
        ]
