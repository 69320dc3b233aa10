"""Faithfulness as a circuit grows."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from workbench.result import Result
from workbench.results.intervals import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FaithfulnessCurve(Result):
    """`estimates` has `cmd` and `cpr` with their intervals, `matched cmd`, and both for random rankings."""

    kind = "faithfulness-curve"
    title = "Faithfulness curve"
    points: pd.DataFrame
    estimates: dict[str, Estimate]

    @property
    def cmd(self) -> float:
        """The area between the curve and 1, ranking by absolute score. 0 is best."""
        return self.estimates["cmd"].value

    @property
    def cpr(self) -> float:
        """The area under the curve, ranking by signed score. Higher is better."""
        return self.estimates["cpr"].value

    def to_frame(self) -> pd.DataFrame:
        """A row for each size. `edges` (after pruning), `faithfulness`, `kl` and `left` (with the circuit
        removed) rank by absolute score; `signed`, `matched` and `random` are those rankings' faithfulness.
        """
        return self.points.copy()

    def plot(self) -> "Figure":
        from workbench.edges.charts import draw_curve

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
