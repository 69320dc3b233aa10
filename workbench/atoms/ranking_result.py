"""Every atom's estimated effect on a task."""

import pandas as pd

from workbench.errors import WorkbenchError, check_count, warn
from workbench.lineage import traced
from workbench.options import Natural
from workbench.result import Result, result
from workbench.results.columns import Columns
from workbench.results.intervals import Estimate
from workbench.show.charts import dots, name_rows, spans
from workbench.show.figures import Figure, subplots


@result("atom-ranking", "Atoms ranked by attribution")
class AtomRanking(Result):
    """Atoms by the size of their score: the first-order estimate of the metric's fall on ablation.

    `to_frame()` has columns atom, score, low, high, activation (its mean size) and active (its share of
    positions).
    """

    table: pd.DataFrame
    metric: str
    baseline: Estimate
    examples: int

    _schema = (Columns("table", keys="atom", main="score", measures="activation active"),)

    @traced
    def top(self, n: Natural = 10, *, sign: int = 1) -> list[int]:
        """The atoms that most support the behaviour; with `sign=-1` oppose it, and with `sign=0` either.

        Atoms of both signs cancel when they are ablated together.
        """
        check_count("n", n)
        if sign not in (-1, 0, 1):
            raise WorkbenchError(f"sign is 1, -1 or 0, not {sign!r}.")
        score = self.table["score"]
        atoms = self.table["atom"][score * sign > 0 if sign else score != 0].head(n).tolist()
        if len(atoms) < n:
            warn(f"Only {len(atoms)} atoms have a score of that sign, not {n}.")
        return atoms

    def plot(self) -> Figure:
        shown = self.table.head(15)
        figure, axes = subplots(size=(7, 0.9 + 0.22 * len(shown)))
        dots(axes, spans(shown, "score", ""))
        names = [f"atom {atom}" for atom in shown["atom"]]
        name_rows(axes, names, f"estimated fall in the {self.metric}, with 95% intervals")
        return figure

    def _lines(self) -> list[str]:
        first, live = self.table.iloc[0], int((self.table["active"] > 0).sum())
        score = Estimate.from_row(first, "score", "")
        return [
            f"The mean {self.metric} over {self.examples:,} examples is {self.baseline}. "
            f"{live:,} of {len(self.table):,} atoms take part.",
            f"Atom {int(first['atom'])} has the largest score, {score}. Scores are first-order estimates on "
            "the examples that ranked them: check the leaders with ablate_atoms on others.",
        ]
