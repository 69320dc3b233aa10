"""The outcome of running a model with a circuit kept or removed."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from workbench.result import Result
from workbench.results.intervals import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Evaluation(Result):
    """Means over pairs, as floats. `estimates` has the same figures with their 95% intervals.

    After a removal the share is under `left`, so that no table takes it for the circuit's faithfulness.
    With controls, `random` is the same share for as many random edges.
    """

    kind = "evaluation"
    title = "Circuit evaluation"
    estimates: dict[str, Estimate]

    @property
    def clean(self) -> float:
        """The intact model's metric."""
        return self.estimates["clean"].value

    @property
    def corrupted(self) -> float:
        """The intact model's metric on the corrupted prompts."""
        return self.estimates["corrupted"].value

    @property
    def empty(self) -> float:
        """The metric with every edge replaced. Under the counterfactual, this is `corrupted`."""
        return self.estimates["empty"].value

    @property
    def value(self) -> float:
        """The metric with the circuit kept, or removed."""
        return self.estimates["value"].value

    @property
    def faithfulness(self) -> float:
        """(value - empty) / (clean - empty): the share of the behaviour that is still there."""
        return self._share().value

    def to_frame(self) -> pd.DataFrame:
        rows = [(name, e.value, e.low, e.high) for name, e in self.estimates.items()]
        return pd.DataFrame(rows, columns=["quantity", "value", "low", "high"])

    def plot(self) -> "Figure":
        from workbench.edges.charts import draw_estimates

        labels = {"clean": "intact model", "value": self._patch(), "empty": "all edges replaced"}
        shown = {label: self.estimates[name] for name, label in labels.items()}
        return draw_estimates(shown, self.provenance["options"]["metric"])

    def _share(self) -> Estimate:
        return self.estimates.get("left") or self.estimates["faithfulness"]

    def _patch(self) -> str:
        options = self.provenance["options"]
        return f"{options['edges']:,} edges {'kept' if options['mode'] == 'keep' else 'removed'}"

    def _lines(self) -> list[str]:
        found = self.estimates
        control = "Pass controls=5 to set it against random edges."
        if "random" in found:
            control = f"With as many random edges, {found['random']:z.0%} is left."
        return [
            f"With {self._patch()}, the metric is {found['value']}. It is {found['clean']} intact, "
            f"and {found['empty']} with all edges replaced.",
            f"That leaves {self._share():.0%} of the behaviour. {control}",
            "Brackets are 95% intervals.",
        ]
