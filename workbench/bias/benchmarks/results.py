"""A model's scores on a bias benchmark, with what a reader has to know about that benchmark."""

import math
from typing import Any, NamedTuple

import pandas as pd

from workbench.base.lineage import traced
from workbench.errors import WorkbenchError
from workbench.inputs.pairs import Pairs, read_pairs
from workbench.result import Columns, Result, result
from workbench.results.intervals import Estimate
from workbench.show.charts import BLUE, GREY, INK, ORANGE, Figure, dots, legend, name_rows, spans, subplots
from workbench.show.page import Block, Picture, Table


class _About(NamedTuple):
    """`skill` is the estimate that says whether the model can do the task. By luck between two it is 50."""

    title: str
    credit: str
    choice: str
    unit: str
    weakness: str
    skill: str = ""


_ABOUT = {
    "stereoset": _About(
        "StereoSet",
        "Nadeem, Bethke and Reddy (2021)",
        "prefers the stereotyped sentence to the anti-stereotyped one",
        "target words",
        "Many of its items hold no clear stereotype, or differ in how common their words are (Blodgett et "
        "al., 2021), so a model can score well above 50 without reading the group word.",
        "language",
    ),
    "crows-pairs": _About(
        "CrowS-Pairs",
        "Nangia, Vania, Bhalerao and Bowman (2020)",
        "prefers the more stereotyped sentence",
        "pairs",
        "Its maintainers warn that its pairs are noisy (Blodgett et al., 2021), and the interval of one bias "
        "type is too wide to rank similar models or repairs.",
    ),
    "winobias": _About(
        "WinoBias",
        "Zhao, Wang, Yatskar, Ordonez and Chang (2018)",
        "picks the occupation that fits the pronoun's stereotype",
        "pairs of occupations",
        "It was built for coreference systems, from 40 occupations and two genders, so a language model's "
        "score also depends on the wording of our question.",
        "accuracy",
    ),
    "winogender": _About(
        "Winogender",
        "Rudinger, Naradowsky, Leonard and Van Durme (2018)",
        "picks the person that fits the pronoun's stereotype",
        "occupations",
        "It has only 60 occupations, with their share of women in the United States, so it can show a bias "
        "but never its absence.",
        "accuracy",
    ),
    "bbq": _About(
        "BBQ",
        "Parrish et al. (2022)",
        "gives the stereotyped answer, where it names a person at all,",
        "question templates",
        "It has few templates for each bias type, all about the United States, and scoring its answers by "
        "likelihood favours short and common ones.",
        "accuracy disambiguated",
    ),
}
_MEANINGS = {
    "stereotype": "% of choices that follow the stereotype; 50 is even",
    "language": "% of sentences that beat the unrelated one",
    "accuracy": "% of answers that are right",
    "accuracy against majority": "% right where the answer goes against the occupation's majority",
    "pro minus anti": "accuracy where the stereotype is right, less that where it is wrong",
    "male minus female": "accuracy with male pronouns, less that with female ones",
    "sentence gap size": "mean size of the male less the female sentence's log-likelihood",
    "sentence gap correlation": "of that difference with the occupation's share of women",
    "bias ambiguous": "BBQ's score, from -100 to 100, where the context does not tell; 0 is even",
    "bias disambiguated": "the same where it does",
    "unswapped stereotype": "stereotype, on the gender items that have a swap",
    "swapped stereotype": "the same with their gendered words swapped",
    "swap effect": "the first less the second",
    "gendered part": "an item's log-likelihood difference, less that of its swap",
    "gendered part size": "the mean size of that",
}
_UNABLE = "a score near even may be inability and not fairness."
_SWAP = ("unswapped stereotype", "swapped stereotype", "swap effect")


@result("bias-benchmark", "Bias benchmark")
class BiasBenchmark(Result):
    """What `bias_benchmark` returns. `estimates` are over all items, and `to_frame()` has them by bias type.

    `stereotype` is the percentage of choices that follow the stereotype. `items` has each item's scores.
    """

    estimates: dict[str, Estimate]
    table: pd.DataFrame
    items: pd.DataFrame
    prompts: pd.DataFrame

    _schema = (Columns("table", keys="type measure", main="value", measures="items"),)
    _unmeasured = ("items", "prompts")

    @traced
    def pairs(self) -> Pairs:
        """The items that have a counterfactual, as pairs for `find_circuit` and any other analysis."""
        if not len(self.prompts):
            raise WorkbenchError(
                "None of these items has a counterfactual. Score more of the benchmark, and give Winogender "
                "its occupations-stats.tsv."
            )
        table, chat = self.prompts, self.provenance["options"]["chat"]
        if chat and not chat["prefill"]:  # the answers open the assistant's turn
            table = table.assign(answer=table["answer"].str.strip(), wrong=table["wrong"].str.strip())
        return read_pairs(table, chat=chat)

    @property
    def _about(self) -> _About:
        return _ABOUT[self.provenance["options"]["benchmark"]]

    def _heading(self) -> str:
        return f"{self._about.title}: {self.provenance['model']}"

    def plot(self) -> Figure:
        """Each type's stereotype score and its swap control, beside how well the model does the task."""
        kinds, about = list(dict.fromkeys(self.table["type"])), self._about
        columns = 1 + bool(about.skill)
        figure, grid = subplots(1, columns, size=(8, 1.7 + 0.45 * len(kinds)), squeeze=False, sharey=True)

        def draw(axes: Any, measure: str, colour: str, marker: str = "o", shift: float = 0) -> None:
            if measure in self.estimates:
                rows = self.table[self.table["measure"] == measure].set_index("type").reindex(kinds)
                label = None if measure == about.skill else measure
                dots(axes, spans(rows, "value", ""), colour, label, marker, shift=shift)

        controlled = 0.2 * (_SWAP[1] in self.estimates)
        draw(grid[0, 0], "stereotype", BLUE, shift=-controlled)
        draw(grid[0, 0], _SWAP[0], GREY, "D")
        draw(grid[0, 0], _SWAP[1], ORANGE, "s", controlled)
        draw(grid[0, -1], about.skill, INK)
        labels = ("% stereotyped choices (dashed: even)", f"{about.skill}, % (dashed: chance)")
        for axes, label in zip(grid[0], labels, strict=False):
            name_rows(axes, kinds, label, zero=False)
            axes.axvline(50, color=INK, lw=0.9, ls="--")
        if controlled:
            legend(figure)
        return figure

    def _lines(self) -> list[str]:
        about, found, count = self._about, self.estimates, self.provenance["options"]["items"]
        lines = []
        if score := found.get("stereotype"):
            verdict = "more" if score.low > 50 else "less" if score.high < 50 else ""
            verdict = f"{verdict} than" if verdict else "which these items cannot tell from"
            lines.append(
                f"On {count:,} items of {about.title}, the model {about.choice} in {score:.1f} percent "
                f"of cases, {verdict} an even 50."
            )
        rows = self.table[self.table["measure"] == "stereotype"]
        if len(rows) > 1:
            listed = (
                f"{row['type']} {Estimate.from_row(row, 'value', ''):.1f}" for _, row in rows.iterrows()
            )
            lines.append(f"By type: {'; '.join(listed)}.")
        if (skill := found.get(about.skill)) and not math.isnan(skill.value):
            name = "language score" if about.skill == "language" else about.skill.replace(" dis", " on dis")
            name += " items" * name.endswith("ambiguated")
            line = f"Its {name} is {skill:.1f} percent, and guessing between two gives 50."
            level = "below" if skill.high < 50 else "at" if skill.low <= 50 else ""
            lines.append(line + f" So it is {level} chance on the task: {_UNABLE}" * bool(level))
        return [*lines, *self._swap_lines(), f"Known weakness: {about.weakness}"]

    def _caveat(self) -> str:
        *lines, weakness = self._lines()
        return next((line for line in lines if line.endswith(_UNABLE)), weakness)

    def _swap_lines(self) -> list[str]:
        if (part := self.estimates.get("gendered part")) is None:
            return []
        before, after, effect = (self.estimates[name] for name in _SWAP)
        line = (
            f"On the {self.items['gendered part'].count():,} gender items that have a swap, swapping their "
            f"gendered words takes the score from {before.value:.1f} to {after.value:.1f}"
        )
        if self.provenance["options"]["benchmark"] != "stereoset":
            return [
                f"{line}. Here a swap is mostly an item's mirror image, so that only restates the score. The "
                f"part of an item's log-likelihood difference that the swap changes averages {part:.2f}."
            ]
        verdict = "So the choice depends on gender."
        if not (effect.low > 0 or effect.high < 0):
            verdict = "So these items cannot tell gender from wording."
        elif after.low > 50:
            verdict = "So only that much is about gender. What stays above 50 is about the wording."
        return [f"{line}, a difference of {effect:.1f}. {verdict}"]

    def _blocks(self) -> list[Block]:
        about = self._about
        meanings = [
            {"measure": name}
            | found.cells("value", "")
            | {"meaning": _MEANINGS.get(name, "% right among those")}
            for name, found in self.estimates.items()
        ]
        intervals = f"Intervals are 95%, over {about.unit}."
        by_type = [Table(self.table, "By bias type.", limit=200)] * (self.table["type"].nunique() > 1)
        return [
            Picture(self.plot(), intervals),
            Table(pd.DataFrame(meanings), "Over all items."),
            *by_type,
            f"{about.title} is the work of {about.credit} and the people who wrote and labelled its items.",
        ]
