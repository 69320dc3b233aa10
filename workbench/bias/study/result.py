"""The result of a study."""

from typing import Any

import pandas as pd

from workbench.bias.damage.result import CollateralDamage
from workbench.bias.study.charts import draw_curves, draw_layers
from workbench.bias.study.claims import RULES, judge
from workbench.bias.study.shift_result import CircuitShift
from workbench.bias.study.wording import with_intervals
from workbench.edges.charts import draw_matrix
from workbench.edges.circuit import Circuit
from workbench.edges.graph import Graph
from workbench.edges.scores import EdgeScores
from workbench.result import Result, result
from workbench.results.columns import FRAME, Columns
from workbench.show.figures import Figure
from workbench.show.page import Block, Details, Heading, Picture, Table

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
