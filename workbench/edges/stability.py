"""How often each edge would be selected from another sample of pairs."""

import numpy as np
import pandas as pd

from workbench.edges.finding import CheckedCircuit, scores_of
from workbench.edges.resampling import leaders, reweighted
from workbench.edges.scores import EdgeScores, require_scores
from workbench.errors import WorkbenchError, check_count
from workbench.options import Natural
from workbench.progress import progress
from workbench.result import Result, result
from workbench.results.bootstrap import resample
from workbench.results.columns import Columns
from workbench.show.charts import band, legend
from workbench.show.figures import GREY, INK, Figure, subplots

_STABLE = 0.9
_DRAWS_AT_ONCE = 20


@result("stability", "Stability of the top edges")
class Stability(Result):
    """`chance` is how often an edge would be selected at random.

    `to_frame()` has each edge that was ever selected: its rank and score on all pairs, and its `frequency`.
    """

    table: pd.DataFrame
    chance: float

    _schema = (Columns("table", keys="edge", main="score", measures="rank frequency"),)

    def plot(self) -> Figure:
        n = self.provenance["options"]["n"]
        shown = self.table[self.table["rank"] <= 3 * n]
        figure, axes = subplots()
        band(axes, shown["rank"], shown.frequency, style="o")
        axes.axvline(n + 0.5, color=INK, lw=0.8, ls="--", label=f"top {n:,}")
        axes.axhline(self.chance, color=GREY, lw=0.8, label="chance")
        axes.set(xlabel="rank on all pairs", ylabel="share of resamples that select the edge")
        legend(figure)
        return figure

    def _lines(self) -> list[str]:
        options = self.provenance["options"]
        top = self.table[self.table["rank"] <= options["n"]].frequency
        return [
            f"Of the top {len(top):,} edges, {int((top >= _STABLE).sum()):,} are selected in at least "
            f"{_STABLE:.0%} of {options['draws']} resamples of the pairs, and {int((top < 0.5).sum()):,} in "
            f"fewer than half. Chance is {self.chance:.2%}."
        ]


def stability(
    scores: EdgeScores | CheckedCircuit, *, n: Natural = 100, draws: Natural = 200, seed: Natural = 0
) -> Stability:
    """Resample the pairs with replacement, and count how often each edge is among the top `n`."""
    scores = scores_of(scores)
    require_scores(scores)
    check_count("n", n)
    check_count("draws", draws)
    if scores.per_pair is None or scores.groups is None:
        raise WorkbenchError("Resampling needs each pair's scores. Call wb.attribute with per_pair=True.")
    if not scores.groups.any():
        raise WorkbenchError("These scores rest on one pair or group, which cannot be resampled. Use more.")
    counts = resample(scores.groups.max() + 1, draws, seed)[:, scores.groups]
    selected = np.zeros(len(scores))
    for start in progress(range(0, draws, _DRAWS_AT_ONCE), "Resampling", unit="batch"):
        for sample in reweighted(scores.per_pair, counts[start : start + _DRAWS_AT_ONCE]):
            selected[leaders(sample, n)] += 1
    order = scores.order()
    ranks = np.flatnonzero((selected[order] > 0) | (np.arange(len(order)) < n))
    table = scores.rows(order[ranks]).assign(rank=ranks + 1, frequency=selected[order[ranks]] / draws)
    record = scores.provenance | {
        "options": scores.provenance["options"] | {"n": n, "draws": draws},
        "seed": seed,
    }
    return Stability(provenance=record, notes=scores.notes, table=table, chance=min(n / len(scores), 1))
