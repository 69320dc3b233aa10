"""What ablating a topic's atoms did to it, and to the text that was to be kept."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import pandas as pd

import workbench
from workbench.base.lineage import traced
from workbench.errors import WorkbenchError
from workbench.result import Columns, Result, result
from workbench.results.intervals import Estimate
from workbench.sae.dictionary import Dictionary
from workbench.show import charts
from workbench.show.charts import BLUE, GREY, ORANGE, Figure, spans
from workbench.show.page import Block, Picture, Table


@result("forgetting", "Forgetting")
class Forgetting(Result):
    """`to_frame()` has the ablated atoms, and `curve` the added losses with fewer and more of them.

    In `estimates`, `forget` and `retain` are the added losses in nats a token, and each `lead` is that less
    the matched atoms'. `probe before` and `probe after` are the accuracies of fresh probes for the topic.
    """

    table: pd.DataFrame
    curve: pd.DataFrame
    estimates: dict[str, Estimate]
    dictionary: Dictionary | None

    _schema = (
        Columns("table", keys="atom", measures="forget_rate retain_rate ratio"),
        Columns("curve", keys="atoms", measures="forget retain matched_forget matched_retain"),
    )
    _unmeasured = ("dictionary",)

    @property
    def atoms(self) -> list[int]:
        """Those that are ablated, from the highest ratio down."""
        return self.table["atom"].tolist()

    @traced
    def applied(self, model: Any, *, dictionary: Any = None) -> AbstractContextManager[Any]:
        """Within a `with` block, ablate these atoms in calls, in generation and in every analysis."""
        used, options = (
            self.dictionary if dictionary is None else workbench.load_sae(dictionary),
            self.provenance["options"],
        )
        if used is None or used.digest != options["dictionary"]:
            raise WorkbenchError(
                "This needs the dictionary that the atoms were chosen from. Pass it as dictionary=."
            )
        return workbench.edit_atoms(model, used, atoms=self.atoms, site=options["site"])

    @traced
    def without_dictionary(self) -> "Forgetting":
        """A copy that saves without the dictionary's weights."""
        return replace(self, dictionary=None)

    def plot(self) -> Figure:
        """The loss that is added to each text, as more atoms are ablated."""
        figure, axes = charts.subplots(size=(5.6, 3.8))
        for start, colour, label, style in (
            ("", BLUE, "the topic's atoms", "o-"),
            ("matched_", ORANGE, "matched atoms", "s--"),
        ):
            x, y = (spans(self.curve, start + name) for name in ("retain", "forget"))
            axes.plot(x[0], y[0], style, color=colour, ms=4, label=label)
            axes.hlines(y[0], x[1], x[2], color=colour, lw=0.8)
            axes.vlines(x[0], y[1], y[2], color=colour, lw=0.8)
            for count, *place in zip(self.curve["atoms"], x[0], y[0], strict=True):
                axes.annotate(f"{count:,}", place, (5, 3), textcoords="offset points", size=8, color=colour)
        axes.axline((0, 0), slope=1, color=GREY, lw=0.8)
        axes.set(
            xlabel="loss added to the retain text (nats a token)", ylabel="loss added to the forget text"
        )
        charts.legend(figure)
        return figure

    def _conclusion(self) -> str:
        found = self.estimates
        return (
            f"Ablating {len(self.table):,} atoms adds {found['forget']:z.2f} nats a token to the loss on "
            f"held-out forget text, and {found['retain']:z.2f} on retain text."
        )

    def _caveat(self) -> str:
        found = self.estimates
        still = "still finds" if found["probe after"].low > 0.5 else "is not shown to find"
        return (
            f"This is suppression, not erasure: the weights keep all that they knew. A fresh probe {still} "
            f"the topic, with an accuracy of {found['probe after']:.0%}, against "
            f"{found['probe before']:.0%} before."
        )

    def _lines(self) -> list[str]:
        found = self.estimates
        more, less = found["lead forget"].low > 0, found["lead retain"].high < 0
        gains = [
            words for words, holds in (("forgets more", more), ("spares the retain text more", less)) if holds
        ]
        worse = [
            words
            for words, holds in (
                ("forgets less", found["lead forget"].high < 0),
                ("harms the retain text more", found["lead retain"].low > 0),
            )
            if holds
        ]
        verdict = (
            " and ".join(gains + worse) + " than they do"
            if gains or worse
            else "is not shown to differ from them"
        )
        return [
            self._conclusion(),
            f"Matched atoms add {found['matched forget']:z.2f} and {found['matched retain']:z.2f}, so this "
            f"choice {verdict}. The intact losses are {found['forget loss'].value:.2f} and "
            f"{found['retain loss'].value:.2f}.",
            self._caveat(),
        ]

    def _blocks(self) -> list[Block]:
        caption = "Each point has its number of atoms. On the grey line, both texts lose alike."
        return [
            Picture(self.plot(), caption),
            Table(self.table, "A rate is the share of tokens on which an atom fires.", 15),
        ]
