"""Faithfulness as a circuit grows."""

import pandas as pd

from workbench.edges.charts import draw_curve
from workbench.result import Result, result
from workbench.results.columns import Columns
from workbench.results.intervals import Estimate
from workbench.show.figures import Figure


@result("faithfulness-curve", "Faithfulness curve")
class FaithfulnessCurve(Result):
    """`estimates` has `cmd` and `cpr` with their intervals, `matched cmd`, and both for random rankings.

    `to_frame()` has a row for each size. `edges` (after pruning), `faithfulness`, `kl` and `left` (with the
    circuit removed) rank by absolute score; `signed`, `matched` and `random` are those rankings'
    faithfulness.
    """

    points: pd.DataFrame
    estimates: dict[str, Estimate]

    _schema = (Columns("points", measures="fraction edges faithfulness kl left signed matched random"),)

    @property
    def cmd(self) -> float:
        """The area between the curve and 1, ranking by absolute score. 0 is best."""
        return self.estimates["cmd"].value

    @property
    def cpr(self) -> float:
        """The area under the curve, ranking by signed score. Higher is better."""
        return self.estimates["cpr"].value

    def plot(self) -> Figure:
        return draw_curve(self.points)

    def _lines(self) -> list[str]:
        found = self.estimates
        lines = [
            f"On {self.provenance['options']['pairs']:,} pairs, CMD is {found['cmd']:.3f} (0 is best) and "
            f"CPR is {found['cpr']:.2f} (higher is better). Brackets are 95% intervals."
        ]
        if "matched cmd" in found:
            lines.append(f"With the heads of each layer permuted, CMD is {found['matched cmd']:.3f}.")
        if "random cmd" in found:
            lines.append(f"Random rankings get {found['random cmd']:.3f} and {found['random cpr']:.2f}.")
        return lines
