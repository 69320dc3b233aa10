"""The outcome of running a model with a circuit kept or removed."""

import pandas as pd

from workbench.edges.charts import draw_estimates
from workbench.edges.verdicts import MATCHED, against_matched
from workbench.result import Result, result
from workbench.results.columns import FRAME, Columns
from workbench.results.intervals import Estimate
from workbench.show.figures import Figure


@result("evaluation", "Circuit evaluation")
class Evaluation(Result):
    """Means over pairs, as floats. `estimates` has the same figures with their 95% intervals.

    After a removal the share is under `left`, so that no table takes it for the circuit's faithfulness.
    `matched kept` or `matched removed` is the same share for the matched controls, and `lead kept` or
    `lead removed` is by how much the circuit does better than they do.
    """

    estimates: dict[str, Estimate]

    _schema = (Columns(FRAME, keys="quantity", main="value"),)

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
        return pd.DataFrame([{"quantity": name} | e.cells("value", "") for name, e in self.estimates.items()])

    def plot(self) -> Figure:
        labels = {"clean": "intact model", "value": self._patch(), "empty": "all edges replaced"}
        shown = {label: self.estimates[name] for name, label in labels.items()}
        return draw_estimates(shown, self.provenance["options"]["metric"])

    def _share(self) -> Estimate:
        return self.estimates.get("left") or self.estimates["faithfulness"]

    def _patch(self) -> str:
        options = self.provenance["options"]
        return f"{options['edges']:,} edges {'kept' if options['mode'] == 'keep' else 'removed'}"

    def _lines(self) -> list[str]:
        found, test = self.estimates, "removed" if "left" in self.estimates else "kept"
        control = ". There is no control: pass controls=5"
        if f"matched {test}" in found:
            share = found[f"matched {test}"]
            control = f", and matched controls leave {share:z.0%}: {against_matched(found, test)}"
        elif "random" in found:  # in version 1 of the format
            control = f", and as many random edges leave {found['random']:z.0%}"
        return [
            f"With {self._patch()}, {self._share():z.0%} of the behaviour is left{control}.",
            f"The metric is then {found['value']}. It is {found['clean']} intact, and {found['empty']} with "
            "all edges replaced.",
            f"{MATCHED + ' ' if f'matched {test}' in found else ''}Brackets are 95% intervals.",
        ]
