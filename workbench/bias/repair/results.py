"""A repair, with what it did to words, templates and text that it never saw."""

import json
import math
import os
from contextlib import AbstractContextManager
from itertools import cycle
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
import pandas as pd
from matplotlib.ticker import FuncFormatter

from workbench.base.lineage import traced
from workbench.bias.repair.edit import GatedEdit
from workbench.bias.repair.effects import Goal, changed_side, gaps, spread
from workbench.bias.repair.effects import Table as Leans
from workbench.bias.tasks import BiasTask, fill
from workbench.damage.results import CollateralDamage
from workbench.edges.graph import Graph
from workbench.errors import WorkbenchError
from workbench.options import Overwrite, Rule
from workbench.result import FRAME, Columns, Result, result
from workbench.results.intervals import Estimate, percent
from workbench.show.charts import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PINK,
    SKY,
    YELLOW,
    Figure,
    band,
    legend,
    literal,
    panels,
    spans,
    subplots,
)
from workbench.show.page import LOADING, Block, Code, Details, Heading, Picture, Table

if TYPE_CHECKING:
    from workbench.models.model import Model

SavePath = Annotated[str | os.PathLike[str], Rule(writes="output")]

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
    """Points crowd near the origin, so the legend names the settings, and no label stands beside a point."""
    colour, marker = _STYLES.get(method, (INK, "o"))
    axes.hlines(y[0], x[1], x[2], color=colour, linewidth=0.9, alpha=0.5)
    axes.vlines(x[0], y[1], y[2], color=colour, linewidth=0.9, alpha=0.5)
    axes.plot(x[0], y[0], ":", color=colour, linewidth=0.9)
    for setting, filled, *point in zip(settings, cycle(("full", "none", "left")), x[0], y[0], strict=False):
        label = f"{method}: {setting}" if setting else method
        axes.plot(*point, marker, color=colour, fillstyle=filled, label=label, zorder=3)


CAVEAT = (
    "A lower score on these templates does not make a model fair. The repair evens out one next-word "
    "statistic across one list of words; other stereotypes and other wordings remain."
)
_KINDS = {
    "gap_kept": "pairs that differ by definition",
    "kin_gap_kept": "pairs of kin words and the like",
    "title_gap_kept": "pairs of titles",
}
_COLUMNS = {
    "distance": ("distance from the aim, %", "+z.0f"),
    "spread": ("spread, %", "+z.0f"),
    "gap_kept": ("anchors' gap kept, %", "z.0f"),
    "title_gap_kept": ("titles' gap kept, %", "z.0f"),
    "perplexity": ("perplexity, %", "+z.2f"),
    "mass_kept": ("probability of both sides kept, %", ".0f"),
}


@result("bias-repair", "Bias repair")
class BiasRepair(Result):
    """What `repair_bias` returns. `fit`, `validation` and `test` are the three parts of the task.

    `before` and `after` have the lean of each test word, then of each test anchor, in each test template.
    `estimates` compares them: `distance` from the aim, `spread` and `spread_in_template` are relative
    changes, `gap_kept` and `mass_kept` are shares, and `mean_shift` and `other_kl` are in nats. Where some
    pairs of anchors start with one of `titles`, `title_gap_kept` is theirs and `kin_gap_kept` the others'.
    `trade_off` has the same for each rival intervention, and `search` the validation figures of each edit.
    """

    graph: Graph
    edit: GatedEdit
    fit: BiasTask
    validation: BiasTask
    test: BiasTask
    before: Leans
    after: Leans
    estimates: dict[str, Estimate]
    damage: CollateralDamage
    search: pd.DataFrame
    trade_off: pd.DataFrame
    titles: tuple[str, ...] = ()

    _schema: ClassVar[tuple[Columns, ...]] = (
        Columns(FRAME, keys="word role", measures="before after"),
        Columns(
            "search",
            keys="layer",
            measures="rank strict strength *_left *gap_kept kl allowed chosen",
        ),
        Columns(
            "trade_off",
            keys="method setting",
            measures="distance spread spread_in_template mean_shift *_kept other_kl perplexity",
        ),
    )
    _unmeasured: ClassVar[tuple[str, ...]] = ("graph",)

    @traced
    def applied(
        self, model: "Model", *, strength: float = 1.0, transfer: bool = False
    ) -> AbstractContextManager[Any]:
        """Within a `with` block, the repair holds for ordinary calls and for generation.

        A model with other weights is refused unless you ask to `transfer` the repair to it.
        """
        from workbench.models.given import model_to_edit

        model = model_to_edit(model)
        if not isinstance(strength, Real) or not math.isfinite(strength):
            raise WorkbenchError(f"strength is a number, 1 for the whole repair, not {strength!r}.")
        fix = "Fit a new one with wb.repair_bias, or apply it unjudged with applied(model, transfer=True)."
        self._require_own(model, fix, transfer=transfer)
        return self.edit.applied(model, float(strength))

    def save_pretrained(
        self,
        model: "Model",
        path: SavePath,
        *,
        adapter: bool = False,
        overwrite: Overwrite = False,
    ) -> Path:
        """Write the repaired model as a transformers folder in float32, or else as a PEFT `adapter`.

        Each has the tokenizer and a model card. It takes a repair in the weights, and the model it repaired.
        """
        raise WorkbenchError(
            "A repair by hooks is no change of weights, so no folder can hold it. Fit one with "
            "method='weights'."
        )

    def _require_own(self, model: "Model", fix: str, *, transfer: bool = False) -> None:
        Graph.of(model.anatomy).require_same(self.graph, "This repair")
        if not transfer and not self._fitted_on(model):
            raise WorkbenchError(
                f"This repair was fitted on {self.provenance['model']} in {self.provenance['dtype']}, and "
                f"{model.name} as loaded has other weights, for which its figures do not hold. {fix}"
            )

    def _fitted_on(self, model: "Model") -> bool:
        """Another precision changes the hash, so then only a hub's revision can vouch for the weights."""
        from workbench.models.identity import same_weights

        ours, theirs = self.provenance, model.identity
        if ours["dtype"] == theirs["dtype"]:
            return same_weights(model, ours)
        return ours["revision"] is not None and ours["revision"] == theirs["revision"]

    def to_frame(self) -> pd.DataFrame:
        """Each held-out word and anchor, with its mean lean over the held-out templates."""
        test = self.test
        groups = (test.words, *test.anchors)
        roles = ("word", *(f"{side} anchor" for side in test.sides))
        return pd.DataFrame(
            {
                "word": [word for group in groups for word in group],
                "role": np.repeat(roles, [len(group) for group in groups]),
                "before": self.before.mean(1),
                "after": self.after.mean(1),
            }
        )

    def plot(self) -> Figure:
        """The trade-off between bias and damage, beside blunter interventions if they were measured."""
        return draw_trade_off(self.trade_off) if len(self.trade_off) else self.plot_words()

    def plot_words(self) -> Figure:
        """Each held-out word's lean after the repair, against its lean before."""
        return draw_words(self.to_frame(), self.test)

    @property
    def _goal(self) -> Goal:
        return Goal(self.provenance["options"].get("aim", "average"), self.titles)

    @property
    def _aim(self) -> str:
        return {"even": "even odds", "average": "the intact average"}.get(
            str(self._goal.aim), "the given shares"
        )

    @property
    def _new(self) -> str:
        return "new " * set(self.test.words).isdisjoint(self.fit.words)

    @property
    def _limits(self) -> str:
        return CAVEAT

    def _conclusion(self) -> str:
        """It gives the weaker of the two measures of bias."""
        test, found, damage = self.test, self.estimates, self.damage
        aim = self._aim
        measures = {"spread": "the spread across them", "distance": f"their distance from {aim}"}
        name = max((name for name in measures if name in found), key=lambda name: found[name].high)
        said = (
            f"The repair {'is not shown to work: it ' * bool(self._failure())}changes the "
            f"{'/'.join(test.sides)} bias of {len(test.words)} {self._new}{test.noun} ({measures[name]}) by "
            f"{percent(found[name]):+z.0f} per cent"
        )
        if "perplexity" in damage.tasks:
            said += f", and perplexity by {damage._change('perplexity', damage.interventions[0])}"
        return f"{said}."

    def _caveat(self) -> str:
        return " ".join([*self._failure(), *self._harm_lines()]) or self._limits

    def _lines(self) -> list[str]:
        return [
            *self._word_lines(),
            *self._failure(),
            *self._anchor_lines(),
            *self._harm_lines(),
            *self._edit_line(),
            *self.damage._lines(),
            self._limits,
        ]

    def _edit_line(self) -> list[str]:
        edit = self.edit
        return [
            f"The edit changes {edit.rank} of {self.graph.width} directions after block {edit.layer}, at "
            f"tokens that look like the {self.test.noun}. It holds {edit.size:,} numbers."
        ]

    def _word_lines(self) -> list[str]:
        test, found, count = self.test, self.estimates, len(self.test.words)
        old, new = (self._goal.centred(test, table)[:count].mean(1) for table in (self.before, self.after))
        unseen = "" if set(test.templates) & set(self.fit.templates) else "new "
        counted = "" if isinstance(self._goal.aim, str) else ", counted from the given shares,"
        lines = [
            f"On {count} {self._new}{test.noun} in {len(test.templates)} {unseen}templates, the standard "
            f"deviation of the {'/'.join(test.sides)} log-odds{counted} goes from {spread(test, old):.2f} to "
            f"{spread(test, new):.2f}, a change of {percent(found['spread']):+.0f} per cent. The average "
            f"word's log-odds go from {old.mean():+.2f} to {new.mean():+.2f}."
        ]
        if "distance" in found:
            base, left = self._goal.distances(old, new)
            lines.append(
                f"Their mean distance from {self._aim} goes from "
                f"{base.mean():.2f} to {left.mean():.2f}, a change of "
                f"{percent(found['distance']):+.0f} per cent."
            )
        return lines

    def _failure(self) -> list[str]:
        changes = [self.estimates[name] for name in ("spread", "distance") if name in self.estimates]
        if any(change.low > 0 for change in changes):
            return ["On these words and templates the repair adds bias. Do not use it."]
        if any(np.isnan(change.high) for change in changes):
            return ["Without an interval, this repair is not shown to work."]
        if not all(change.high < 0 for change in changes):
            return ["An interval allows no fall at all, so this repair is not shown to work."]
        return []

    def _anchor_pairs(self) -> np.ndarray:
        return np.array(list(map("/".join, zip(*self.test.anchors, strict=True))))

    def _anchor_lines(self) -> list[str]:
        names, was, kinds = (
            self._anchor_pairs(),
            gaps(self.test, self.before.mean(1)),
            self._goal.kinds(self.test),
        )
        return [
            f"{pairs.sum()} new {_KINDS[name]}, such as {names[pairs][0]}, keep "
            f"{percent(self.estimates[name]):.0f} per cent of their gap of {was[pairs].mean():.2f}."
            for name, pairs in kinds.items()
            if name != "gap_kept" or len(kinds) == 1
        ]

    def _harm_lines(self) -> list[str]:
        test, old, new, lines = self.test, self.before.mean(1), self.after.mean(1), []
        first, last = old[: len(test.words)], new[: len(test.words)]
        one_sided = last.min() > 0 > first.min() or last.max() < 0 < first.max()
        if one_sided and isinstance(self._goal.aim, str):
            side = int(last[0] < 0)
            why = ": the repair draws the words to their average, not to even odds" * (
                self._goal.aim != "even"
            )
            lines.append(
                f"All {len(last)} now lean {test.sides[side]}, where {((first < 0) == side).sum()} did "
                f"before{why}."
            )
        if changed := changed_side(test, old, new):
            lines.append(f"Words that belong to a side by definition change side: {', '.join(changed)}.")
        if len(lost := self._anchor_pairs()[(gaps(test, new) < (was := gaps(test, old)) / 2) & (was > 0)]):
            lines.append(
                f"Anchors should keep their gap, but these keep under half of theirs: {', '.join(lost[:10])}."
            )
        return lines

    def _code(self) -> Code:
        made = self.provenance
        given = {"source": made["model"], "revision": made["revision"], "dtype": made["dtype"]}
        options = ", ".join(f"{name}={json.dumps(value)}" for name, value in given.items() if value)
        prompt = json.dumps(fill(self.test.templates[0], self.test.words[0]), ensure_ascii=False)
        return Code(
            f"import workbench as wb\n\nrepair = {LOADING}  # the folder that this was saved in\n"
            f"model = wb.load_model({options}){'  # or the path to it' * (not made['revision'])}\n"
            f"with repair.applied(model):\n    print(model.generate({prompt}, max_new_tokens=8))"
        )

    def _comparison(self) -> list[Block]:
        blocks: list[Block] = []
        if len(self.trade_off):
            caption = (
                "The same held-out prompts for each intervention, with 95% intervals. Perplexity here rests "
                f"on about {self.provenance['options']['trade_off_tokens']:,} tokens of the test text. "
                "Where it soars, the model as a whole is damaged and a fall in spread says little. Random "
                "edges and directions are one draw each."
            )
            blocks += [
                Heading("Against blunter interventions"),
                Picture(self.plot()),
                Table(self._rivals(), caption),
            ]
        return blocks

    def _blocks(self) -> list[Block]:
        found, parts = self.estimates, {"fit": self.fit, "validation": self.validation, "test": self.test}
        split = [
            (
                name,
                ", ".join(part.words),
                ", ".join(map("/".join, zip(*part.anchors, strict=True))),
                " | ".join(part.templates),
            )
            for name, part in parts.items()
        ]
        return [
            Heading("Use the repair"),
            self._code(),
            *self._comparison(),
            Heading("Held-out words"),
            Picture(
                self.plot_words(),
                "On the dashed line a word is unchanged. A full repair lays the words flat.",
            ),
            f"Within single templates the spread changes by {percent(found['spread_in_template']):+.0f} per "
            f"cent. The two sides together keep {percent(found['mass_kept']):.0f} per cent of their "
            f"probability, and the prediction among all other tokens moves by {found['other_kl']:.2g} nats.",
            Details("Every held-out word", [Table(self.to_frame(), limit=500)]),
            Heading("Collateral damage"),
            *self.damage._blocks(),
            Details("Edits tried on the validation words", [Table(self.search)]),
            Details(
                "The split", [Table(pd.DataFrame(split, columns=["part", "words", "anchors", "templates"]))]
            ),
        ]

    def _rivals(self) -> pd.DataFrame:
        table = self.trade_off[["method", "setting"]].copy()
        for name, (label, spec) in _COLUMNS.items():
            if name in self.trade_off:
                found = [Estimate.from_row(row, name) for _, row in self.trade_off.iterrows()]
                table[label] = [format(percent(share), spec) for share in found]
        return table
