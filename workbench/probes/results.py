"""A trained probe, with its accuracy, its controls and, for CARE, its attention."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.ticker import PercentFormatter

import workbench
from workbench.base.lineage import traced
from workbench.errors import WorkbenchError, check_choice
from workbench.result import Columns, Result, result
from workbench.results.intervals import Estimate, percent
from workbench.show import charts
from workbench.show.charts import BLUE, GREY, ORANGE, Figure, spans
from workbench.show.page import Block, Details, Heading, Highlight, Picture, Table

if TYPE_CHECKING:
    from workbench.models.model import Model

_NAMES = {"linear": "linear probe", "care": "CARE probe"}
_CURVES = {
    "accuracy": (BLUE, "probe", "o"),
    "random_model": (ORANGE, "random weights", "s"),
    "shuffled": (GREY, "shuffled labels", "x"),
}


@result("probe", "Probe")
class Probe(Result):
    """`to_frame()` has the held-out balanced accuracy of each site and method, beside both controls.

    The probe itself is that of `site`, which was chosen on a part of the training texts. `groups` and
    `estimates` are its own. A linear one is also a `metric=` for circuits of edges and features: the logit of
    a pair's `label` less the other classes' or, without that column, the second of two `classes` less the
    first.
    """

    table: pd.DataFrame
    groups: pd.DataFrame
    estimates: dict[str, Estimate]
    classes: tuple[str, ...]
    sites: dict[str, str]  # the best, by method
    linear: dict[str, np.ndarray]
    student: dict[str, np.ndarray] | None = None
    faithfulness: pd.DataFrame | None = None
    examples: tuple[dict[str, Any], ...] = ()

    _schema = (
        Columns("table", keys="site method", main="accuracy", measures="shuffled random_model"),
        Columns("groups", keys="group", main="accuracy", measures="texts"),
        Columns("faithfulness", keys="test share", main="accuracy", measures="random"),
    )
    _unmeasured = ("classes", "sites", "linear", "student", "examples")

    @property
    def site(self) -> str:
        """Where the probe reads."""
        return self.sites[self._method]

    @property
    def _method(self) -> str:
        return self.provenance["options"]["method"]

    def accuracy(self, model: "Model", labelled: Any) -> pd.DataFrame:
        """Its accuracy on each group of these texts, under any edits that the model has now."""
        from workbench.models.given import as_model
        from workbench.probes.judging import accuracy_of
        from workbench.runtime.kernels import ordinary_torch

        with ordinary_torch():
            return accuracy_of(as_model(model), self, labelled)

    @traced
    def direction(self, label: object = None) -> Float[np.ndarray, " width"]:
        """The unit vector along which a linear probe favours `label`: by default, the second of two."""
        contrasts, label = (
            self._contrasts,
            self.classes[1] if label is None and len(self.classes) == 2 else str(label),
        )
        check_choice("label", label, self.classes)
        vector = contrasts[self.classes.index(label)]
        return vector / np.linalg.norm(vector)

    @traced
    def applied(self, model: "Model") -> AbstractContextManager[Any]:
        """Project all that a linear probe reads out of its site, after the first token, in a `with` block."""
        return workbench.project_out(model, self.site, self._contrasts, skip=1)

    @property
    def _contrasts(self) -> Float[np.ndarray, "label width"]:
        if self.student is not None:
            raise WorkbenchError("An attention probe has no one direction. Train one with method='linear'.")
        return (self.linear["weight"] - self.linear["weight"].mean(1, keepdims=True)).T

    def _check_weights(self, model: "Model") -> None:
        from workbench.models.identity import same_weights

        if not same_weights(model, self.provenance):
            raise WorkbenchError(
                f"This probe was trained on other weights ({self.provenance['model']}). Train one here."
            )

    def _as_metric(self, pairs: Any) -> Any:
        from workbench.probes.metric import ProbeMetric

        return ProbeMetric(pairs, self)

    def plot(self) -> Figure:
        """Each site's accuracy, beside the controls'."""
        count = self.table["site"].nunique()
        figure, panels = charts.panels(
            len(self.sites), 2, (3.6, 1.1 + 0.3 * count), (1.8, 0.4), sharey=True, sharex=True
        )
        for axes, (method, own) in zip(panels, self.table.groupby("method", sort=False), strict=True):
            for at, (name, look) in enumerate(_CURVES.items()):
                charts.dots(axes, spans(own, name, None if at else ""), *look, shift=0.22 * (at - 1))
            charts.name_rows(axes, own["site"], "held-out balanced accuracy", _NAMES[str(method)], zero=False)
            axes.axvline(1 / len(self.classes), color=GREY, lw=0.8)
            axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
        charts.legend(figure)
        return figure

    def _conclusion(self) -> str:
        found = self.estimates
        return (
            f"A {_NAMES[self._method]} at {self.site} tells {len(self.classes)} classes apart with a "
            f"balanced accuracy of {found['accuracy']:.0%} on held-out texts, against "
            f"{found['shuffled'].value:.0%} with shuffled labels and {found['random_model'].value:.0%} on a "
            "model with random weights."
        )

    def _caveat(self) -> str:
        if not self.estimates["lead shuffled"].low > 0:
            return "It is not shown to beat shuffled labels, so the concept is not shown to be readable."
        if not self.estimates["lead random_model"].low > 0:
            return "It is not shown to beat random weights, so it may read only which words are there."
        return "That a concept can be read does not show that the model uses it."

    def _lines(self) -> list[str]:
        worst = self.groups.loc[self.groups["accuracy"].idxmin()]
        leads = {
            name.removeprefix("lead "): percent(x) for name, x in self.estimates.items() if "lead" in name
        }
        lines = [
            self._conclusion(),
            f"It leads shuffled labels by {leads['shuffled']:z.0f} points and random weights by "
            f"{leads['random_model']:z.0f}. Its worst group, {worst['group']!r}, has an accuracy of "
            f"{Estimate.from_row(worst, 'accuracy', ''):.0%}.",
        ]
        if self.student is not None:
            shown = "so it shows" if leads["deletion"].low > 0 else "so it is not shown to mark"
            lines += [
                f"The best linear probe, at {self.sites['linear']}, has {self.estimates['linear']:.0%}: "
                f"CARE is ahead of it by {leads['linear']:z.0f} points.",
                "Keeping only the tokens with the most attention beats keeping random ones by "
                f"{leads['insertion']:z.0f} points. Deleting them costs {leads['deletion']:z.0f} more, "
                f"{shown} the tokens that the probe needs.",
            ]
        return [*lines, self._caveat()]

    def _draw_faithfulness(self, table: pd.DataFrame) -> Figure:
        figure, panels = charts.panels(2, 2, (3.6, 2.8), sharey=True)
        for axes, (test, own) in zip(panels, table.groupby("test"), strict=True):
            charts.band(axes, own["share"], spans(own, "accuracy", ""), BLUE, "by attention")
            charts.band(axes, own["share"], spans(own, "random"), ORANGE, "random tokens (control)", "s--")
            axes.set_xlabel(f"share of tokens {'deleted' if test == 'deletion' else 'kept'}")
        panels[0].set_ylabel("balanced accuracy")
        charts.legend(figure)
        return figure

    def _blocks(self) -> list[Block]:
        blocks: list[Block] = [
            Picture(self.plot(), "The line marks chance."),
            Table(self.groups, f"By group, at {self.site}."),
        ]
        if self.faithfulness is not None:
            blocks += [
                Heading("Which tokens it reads"),
                "Random held-out texts, shaded by the probe's attention.",
            ]
            for each in self.examples:
                shades = np.divide(each["attention"], max(each["attention"])).tolist()
                blocks.append(Highlight(each["tokens"], shades, f"{each['label']}, read as {each['guess']}"))
            blocks.append(
                Picture(
                    self._draw_faithfulness(self.faithfulness), "The model runs again on each shortened text."
                )
            )
        return [*blocks, Details("Every site", [Table(self.table)])]
