"""What the checks of edges give: an evaluation, a curve, a verified top k and a breakdown."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from workbench.base.lineage import traced
from workbench.edges.graph import Graph
from workbench.edges.results.charts import (
    FALL,
    MATCHED,
    against_matched,
    draw_curve,
    draw_estimates,
    draw_matrix,
)
from workbench.edges.results.circuit import Circuit, circuit_diagram
from workbench.errors import check_count
from workbench.options import Natural
from workbench.result import FRAME, Columns, Result, result
from workbench.results.intervals import Estimate
from workbench.show.charts import BLUE, GREEN, GREY, INK, Figure, dots, legend, name_rows, spans, subplots
from workbench.show.page import Block, Picture, Table

_ALONE = "There is no control: pass controls=5"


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
        places = f" by {options['by']}" if "by" in options else ""
        return f"{options['edges']:,} edges {'kept' if options['mode'] == 'keep' else 'removed'}{places}"

    def _caveat(self) -> str:
        return "" if {"matched kept", "matched removed", "random"} & set(self.estimates) else f"{_ALONE}."

    def _lines(self) -> list[str]:
        found, test = self.estimates, "removed" if "left" in self.estimates else "kept"
        control = f". {_ALONE}"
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

    def _conclusion(self) -> str:
        found = self.estimates
        controls = [
            f", against {found[f'{c} cmd']:.1%} for {c} controls"
            for c in ("matched", "random")
            if f"{c} cmd" in found
        ]
        return (
            f"Averaged over all sizes, circuits of the top edges miss the model's behaviour by "
            f"{found['cmd']:.1%}{''.join(controls[:1])}."
        )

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


@result("verified-top", "Verified top edges")
class VerifiedTop(Result):
    """`unexamined` has a row for each random group of the other edges, with the effect that the scores
    `missed`. `cost` is the share of exhaustive patching's (edge, pair) runs that the halving took.

    `to_frame()` has exact effects, largest first. The data allow each edge any rank from `best_rank` to
    `worst_rank`.
    """

    graph: Graph
    table: pd.DataFrame
    unexamined: pd.DataFrame
    cost: float
    prompts: np.ndarray | None = None  # hashes of the prompts that selected the edges

    _schema = (
        Columns(
            "table",
            keys="edge",
            main="score",
            measures="best_rank worst_rank estimate estimated_rank held_out",
        ),
        Columns("unexamined", main="missed", measures="edges effect predicted"),
    )
    _unmeasured = ("graph", "prompts")

    @property
    def circuit(self) -> Circuit:
        """These edges, unpruned."""
        return Circuit(
            provenance=self.provenance,
            graph=self.graph,
            edges=self.graph.index(self.table.edge),
            score=self.table.score.to_numpy(),
            margin=(self.table.high - self.table.score).to_numpy(),
            prompts=self.prompts,
        )

    def plot(self) -> Figure:
        table = self.table[:60]
        figure, (left, right) = subplots(
            1, 2, size=(9, 1.2 + 0.24 * len(table)), sharey=True, width_ratios=(2, 1)
        )
        dots(left, spans(table, "score", ""), BLUE, "exact effect", shift=-0.15 * ("held_out" in table))
        if "held_out" in table:
            dots(left, spans(table, "held_out"), GREEN, "held out", "s", shift=0.15)
        name_rows(left, table.edge, FALL)
        dots(right, [np.arange(len(table)) + 1, table.best_rank, table.worst_rank], INK)
        name_rows(right, table.edge, "ranks that the data allow", zero=False)
        right.axvline(len(self.table) + 0.5, color=GREY, lw=0.8, ls="--")
        legend(figure)
        return figure

    def _headline(self) -> dict[str, Any]:
        return {"edges": len(self.table)} | super()._headline()

    def _conclusion(self) -> str:
        row = self.table.iloc[0]
        effect = f"{Estimate.from_row(row, 'score', '')} on the pairs that chose it"
        if "held_out" in row:
            effect = f"{Estimate.from_row(row, 'held_out')} on held-out pairs"
        return f"The strongest edge that was verified, {row['edge']}, has an exact effect of {effect}."

    def _lines(self) -> list[str]:
        table, options, rest = self.table, self.provenance["options"], self.unexamined
        k = len(table)
        # A gap is a place that no edge above could fall below, and no edge below could rise above.
        gaps = [at for at in range(1, k) if table.worst_rank[:at].max() <= at < table.best_rank[at:].min()]
        ties = [f"{a + 1}-{b}" for a, b in zip([0, *gaps], [*gaps, k], strict=True) if b - a > 1]
        lines = [
            f"The top {k} of {options['candidates']:,} candidates by exact effect, for {self.cost:.0%} of "
            f"the runs of patching them all. {int((table.estimated_rank <= k).sum())} were in "
            f"{options['ranked_by']}'s top {k}.",
            f"{int((table.worst_rank <= k).sum())} are in the top {k} beyond the 95% margin of each "
            "comparison. "
            + (
                f"The data cannot fully order ranks {', '.join(ties)}."
                if ties
                else "The data separate all ranks."
            ),
        ]
        if len(rest):
            last = abs(table.score.iloc[-1])
            hidden = int(((rest.low > last) | (rest.high < -last)).sum())
            verdict = "These pairs cannot tell whether a stronger edge lies there."
            if hidden:
                verdict = f"In {hidden} groups it is clearly more, so a stronger edge may lie there."
            elif ((rest.low > -last) & (rest.high < last)).all():
                verdict = "In every group it is clearly less, so a stronger edge is unlikely to lie there."
            lines.append(
                f"The other {rest.edges.sum():,} edges were patched in {len(rest)} random groups. The "
                f"largest effect that the scores missed is {rest.missed.abs().max():.2g}, against "
                f"{last:.2g} for rank {k}. {verdict}"
            )
        return lines

    def _blocks(self) -> list[Block]:
        return [
            Picture(
                self.plot(),
                "Lines are 95% intervals. Comparisons of ranks are not corrected for their number.",
            ),
            Table(self.table),
            circuit_diagram(self.circuit, remark="Scores are exact effects."),
            Table(
                self.unexamined,
                "Random groups of the other edges. Effects of opposite sign can cancel in a group.",
            ),
        ]


@result("breakdown", "Attribution breakdown")
class Breakdown(Result):
    """What `breakdown` returns.

    A pair that lacks a place counts as 0 there, so the places sum to the score.

    `to_frame()` has what was scored, its place if it has one, and score, low and high; in the model's order.
    """

    table: pd.DataFrame
    templates: tuple[str, ...] = ()  # that were given for the spans
    prompts: np.ndarray | None = None  # hashes of the prompts that were scored
    graph: Graph | None = None

    _schema = (Columns("table", keys="node edge neuron position span", titled="neuron", main="score"),)
    _unmeasured = ("templates", "prompts", "graph")

    @traced
    def top(self, n: Natural) -> "Breakdown":
        """The `n` rows with the largest absolute score. By place, they are a circuit to `evaluate`."""
        check_count("n", n)
        chosen = self.provenance | {"selection": {"top": int(n), "by": "absolute"}}
        return replace(self, provenance=chosen, table=self._largest(n).sort_index().reset_index(drop=True))

    def plot(self, rows: int = 20) -> Figure:
        """The `rows` largest items: as a heat map over places, or with their intervals."""
        item, *place = self._schema[0].key_columns(self.table)
        if not place:
            top = {
                row[item]: Estimate.from_row(row, "score", "") for _, row in self._largest(rows).iterrows()
            }
            return draw_estimates(top, "score")
        grid = self.table.pivot_table("score", item, place[0], sort=place[0] == "position")
        return draw_matrix(
            grid[grid.index.isin(grid.abs().sum(axis=1).nlargest(rows).index)], "score", signed=True
        )

    def _largest(self, rows: int) -> pd.DataFrame:
        return self.table.loc[self.table.score.abs().nlargest(rows).index]

    def _strongest(self) -> str:
        best = self._largest(1).iloc[0]
        place = " at ".join(str(best[key]) for key in self._schema[0].key_columns(self.table))
        return f"{place}: {Estimate.from_row(best, 'score', '')}"

    def _conclusion(self) -> str:
        return f"The largest estimated effect is that of {self._strongest()}."

    def _lines(self) -> list[str]:
        options = self.provenance["options"]
        return [
            f"Estimates by {options['by']}, from {options['method']} on {options['pairs']:,} pairs. "
            f"The largest is {self._strongest()}."
        ]

    def _blocks(self) -> list[Block]:
        return [Picture(self.plot()), Table(self._largest(20), "The largest scores, with 95% intervals.")]
