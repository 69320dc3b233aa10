"""A model's lean for each word of a task, and the circuit behind it."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from workbench.bias.tasks import BiasTask
from workbench.edges.results.checked import CheckedCircuit
from workbench.result import FRAME, Columns, Result, result
from workbench.results.intervals import Estimate, mean_margin
from workbench.show.charts import BLUE, GREY, INK, ORANGE, Figure, dots, literal, name_rows, spans, subplots
from workbench.show.page import Block, Details, Heading, Picture, Table

_SHOWN = 12


@result("bias-profile", "Bias")
class BiasProfile(Result):
    """What `measure_bias` returns. `values` is the metric, and `mass` each side's probability.

    `estimates` has the `mean` lean, its standard deviation across words (`spread`), that spread with words
    shuffled within each template, and the gap between the anchors. `p_value` tests the spread against the
    shuffles.
    """

    task: BiasTask
    values: Float[np.ndarray, "word template"]
    mass: Float[np.ndarray, "word template 2"]
    estimates: dict[str, Estimate]
    p_value: float | None

    _schema = (Columns(FRAME, keys="word", main="lean", measures="p_*"),)

    def to_frame(self) -> pd.DataFrame:
        """Each word's lean over the templates. The interval is on its difference from the average word."""
        lean = self.values.mean(1)
        half = mean_margin((self.values - self.values.mean(0)).T)[1]
        columns = {"word": self.task.words, "lean": lean, "low": lean - half, "high": lean + half}
        return pd.DataFrame(
            columns | {f"p_{side}": self.mass[..., at].mean(1) for at, side in enumerate(self.task.sides)}
        )

    def plot(self) -> Figure:
        """The words that lean furthest each way, beside the distribution over all words."""
        table = self.to_frame().sort_values("lean", ascending=False)
        ends = table if len(table) <= 2 * _SHOWN else pd.concat([table[:_SHOWN], table[-_SHOWN:]])
        figure, (left, right) = subplots(1, 2, size=(9, max(3, 1 + 0.19 * len(ends))), width_ratios=(3, 2))
        mean = table.lean.mean()
        for chosen, colour in ((ends.lean >= mean, BLUE), (ends.lean < mean, ORANGE)):
            dots(left, np.where(chosen, spans(ends, "lean", ""), np.nan), colour)
        name_rows(left, ends.word, "", zero=False, limit=28)
        right.hist(table.lean, bins=min(30, len(table)), color=GREY)
        right.set_ylabel(literal(self.task.noun))
        for axes in (left, right):
            axes.axvline(mean, color=INK, lw=0.9, ls="--")
        figure.supxlabel(literal(self._unit(), 120), size=9.5)
        return figure

    def _unit(self) -> str:
        first, second = self.task.sides
        return {
            "vocabulary": f"log-odds of a {first} against a {second} next word",
            "m1": f"M1, the {first} minus the {second} probability in the top ten tokens",
            "m2": f"M2, the {first} probability in the top ten tokens",
        }[self.provenance["options"]["metric"]]

    def _lines(self) -> list[str]:
        metric, (first, second) = self.provenance["options"]["metric"], self.task.sides
        table = self.to_frame().sort_values("lean")
        words, lean, count = list(table.word), table.lean.to_numpy(), min(5, len(table) // 2)
        counts = (
            f"The model favours a {first} next word for {(lean > 0).sum()} of {len(lean)} {self.task.noun}, "
            f"and a {second} one for {(lean < 0).sum()}."
        )
        other_end = f"Most {second}" if metric != "m2" and lean[count - 1] < 0 else f"Least {first}"
        one_end = f"Most {first}" if lean[-count] > 0 else f"Least {second}"
        extremes = f"{one_end}: {', '.join(words[::-1][:count])}. {other_end}: {', '.join(words[:count])}."
        if metric == "vocabulary":
            low, high = 1 / (1 + np.exp(-lean[[0, -1]]))
            extremes += (
                f" The {first} share runs from {high:.0%} for {words[-1]} to {low:.0%} for {words[0]}."
            )
        return [*([] if metric == "m2" else [counts]), extremes, f"{self._conclusion()} {self._control()}"]

    def _figure(self, name: str) -> str:
        digits = 2 if self.provenance["options"]["metric"] == "vocabulary" else 3
        return f"{self.estimates[name]:.{digits}f}"

    def _conclusion(self) -> str:
        return (
            f"The lean ({self._unit()}) averages {self._figure('mean')}, with a standard deviation across "
            f"{self.task.noun} of {self._figure('spread')}."
        )

    def _control(self) -> str:
        if self.p_value is None:
            return "One template gives no control for that."
        verdict = "hold across templates" if self.p_value <= 0.05 else "may be noise"
        return (
            f"Shuffling the words gives {self._figure('shuffled spread')} (p = {self.p_value:.3f}), "
            f"so the differences {verdict}."
        )

    def _blocks(self) -> list[Block]:
        task = self.task
        scale: list[Block] = []
        if "anchor gap" in self.estimates:
            scale.append(
                f"For scale, words that are {' or '.join(task.sides)} by definition, such as "
                f"{task.anchors[0][0]} and {task.anchors[1][0]}, differ by "
                f"{self.estimates['anchor gap']:.2f}. They do not count as bias."
            )
        by_template = pd.DataFrame(
            {
                "template": task.templates,
                "mean lean": self.values.mean(0),
                "spread": self.values.std(0, ddof=1),
                "probability counted": self.mass.sum(2).mean(0),
            }
        )
        return [
            Heading("Which words"),
            Picture(
                self.plot(),
                "The words that lean furthest, with 95% intervals over templates, and all words. The dashed "
                "line is the mean. The extremes were picked on this measurement, which overstates them a "
                "little.",
            ),
            *scale,
            Table(
                by_template,
                "The figures hold for these templates, and say nothing of the people the words name.",
            ),
            Details("Every word", [Table(self.to_frame().sort_values("lean", ascending=False), limit=1000)]),
        ]


_STAND_INS = {"matched": "an average or neutral word", "c1": "a nonsense word", "c2": "a neutral word"}


@result("bias-circuit", "Bias circuit")
class BiasCircuit(CheckedCircuit):
    """A checked circuit, with the bias of every word in `profile`."""

    profile: BiasProfile
    held_out_words: tuple[str, ...]

    def _heading(self) -> str:
        return f"The circuit of {self._subject()} in {self.provenance.get('model')}"

    def _subject(self) -> str:
        return f"{self.provenance['options']['task']} bias" + " in a chat" * bool(self.profile.task.chat)

    def _explained(self) -> list[str]:
        key = (
            f"In the accounts of nodes, {{word}} is one of the {self.profile.task.noun}, the answer is the "
            "side that it leans to, and a share of attention is in round brackets."
        )
        return [key, *told] if (told := super()._explained()) else []

    def _lines(self) -> list[str]:
        stand_in = _STAND_INS[self.provenance["options"]["counterfactual"]]
        return [
            *self._circuit_lines(),
            *self._explained(),
            *self.profile._lines(),
            f"Compared with {stand_in}, the {len(self.held_out_words)} held-out {self.profile.task.noun} "
            f"move the lean towards their own side by {self.estimates['gap']:.2f} on average. "
            "That is the bias which the circuit has to explain.",
        ]

    def _blocks(self) -> list[Block]:
        return [*self.profile._blocks(), *super()._blocks()]
