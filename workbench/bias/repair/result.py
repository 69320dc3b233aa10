"""A repair, with what it did to words, templates and text that it never saw."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from workbench.bias.damage.result import CollateralDamage
from workbench.bias.repair.edit import GatedEdit
from workbench.bias.repair.effects import Table as Leans
from workbench.bias.repair.effects import gap, gaps, spread
from workbench.bias.tasks import BiasTask
from workbench.edges.graph import Graph
from workbench.errors import WorkbenchError, warn
from workbench.result import Result
from workbench.results.intervals import Estimate
from workbench.show.page import Block, Details, Heading, Picture, Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from workbench.models.model import Model

CAVEAT = (
    "A lower score on these templates does not make a model fair. The repair evens out one next-word "
    "statistic across one list of words; other stereotypes, other wordings and the overall lean remain."
)
_COLUMNS = {
    "spread": ("spread, %", "+z.0f"),
    "gap_kept": ("anchors' gap kept, %", "z.0f"),
    "perplexity": ("perplexity, %", "+z.2f"),
    "mass_kept": ("probability of both sides kept, %", ".0f"),
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BiasRepair(Result):
    """What `repair_bias` returns. `fit`, `validation` and `test` are the three parts of the task.

    `before` and `after` have the lean of each test word, then of each test anchor, in each test template.
    `estimates` compares them: `spread` and `spread_in_template` are relative changes, `gap_kept` and
    `mass_kept` are shares, and `mean_shift` and `other_kl` are in nats. `trade_off` has the same for each
    rival intervention, and `search` the validation figures of each edit that was tried.
    """

    kind = "bias-repair"
    title = "Bias repair"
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

    def applied(self, model: "Model", *, strength: float = 1.0) -> AbstractContextManager[None]:
        """Within a `with` block, the repair holds for ordinary calls and for generation."""
        from workbench.models.model import require_model

        Graph.of(require_model(model).anatomy).require_same(self.graph, "This repair")
        if not isinstance(strength, Real) or not math.isfinite(strength):
            raise WorkbenchError(f"strength is a number, 1 for the whole repair, not {strength!r}.")
        ours, theirs = self.provenance, model.identity
        # Another precision changes the hash, so then only the name can tell.
        key = "weights" if ours["dtype"] == theirs["dtype"] else "model"
        if ours[key] != theirs[key]:
            warn(
                f"This repair was fitted on {ours['model']}, and {theirs['model']} seems to have other "
                "weights. Its figures do not hold there: fit a new one with wb.repair_bias."
            )
        return self.edit.applied(model, float(strength))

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

    def plot(self) -> "Figure":
        """The trade-off between bias and damage, beside blunter interventions if they were measured."""
        from workbench.bias.repair.charts import draw_trade_off

        return draw_trade_off(self.trade_off) if len(self.trade_off) else self.plot_words()

    def plot_words(self) -> "Figure":
        """Each held-out word's lean after the repair, against its lean before."""
        from workbench.bias.repair.charts import draw_words

        return draw_words(self.to_frame(), self.test)

    def _lines(self) -> list[str]:
        test, edit, found = self.test, self.edit, self.estimates
        old, new = self.before.mean(1), self.after.mean(1)
        count = len(test.words)
        unseen = "" if set(test.templates) & set(self.fit.templates) else "new "
        lines = [
            f"On {count} new {test.noun} in {len(test.templates)} {unseen}templates, the standard "
            f"deviation of the {'/'.join(test.sides)} log-odds goes from {spread(test, old):.2f} to "
            f"{spread(test, new):.2f}, a change of {percent(found['spread']):+.0f} per cent. The average "
            f"word's log-odds go from {old[:count].mean():+.2f} to {new[:count].mean():+.2f}."
        ]
        if min(new[:count]) > 0 > min(old[:count]) or max(new[:count]) < 0 < max(old[:count]):
            side = int(new[0] < 0)
            lines.append(
                f"All {count} now lean {test.sides[side]}, where {((old[:count] < 0) == side).sum()} did "
                "before: the repair draws the words to their average, not to even odds."
            )
        if not found["spread"].high < 0:
            lines.append("The interval allows no fall at all, so this repair is not shown to work.")
        if "gap_kept" in found:
            lines.append(
                f"{len(test.anchors[0])} new pairs that differ by definition, such as {test.anchors[0][0]} "
                f"and {test.anchors[1][0]}, keep {percent(found['gap_kept']):.0f} per cent of their gap "
                f"of {gap(test, old):.2f}."
            )
            pairs = zip(*test.anchors, gaps(test, old), gaps(test, new), strict=True)
            if lost := [f"{a}/{b}" for a, b, was, left in pairs if left < was / 2 and was > 0]:
                lines[-1] += f" But these keep under half of theirs: {', '.join(lost[:10])}."
        return [
            *lines,
            f"The edit removes {edit.rank} of {self.graph.width} directions after block {edit.layer}, at "
            f"tokens that look like the {test.noun}. It holds {edit.size:,} numbers.",
            *self.damage._lines(),
            CAVEAT,
        ]

    def _blocks(self) -> list[Block]:
        found = self.estimates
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
        parts = {"fit": self.fit, "validation": self.validation, "test": self.test}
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
            *blocks,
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
                ends = self.trade_off[[name, f"{name}_low", f"{name}_high"]].to_numpy()
                table[label] = [format(Estimate(*row), spec) for row in 100 * ends]
        return table


def percent(share: Estimate) -> Estimate:
    return Estimate(100 * share.value, 100 * share.low, 100 * share.high)
