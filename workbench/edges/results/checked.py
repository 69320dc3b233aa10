"""A circuit with its checks, and the report that explains them."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, get_args

import numpy as np
import pandas as pd

from workbench.base.lineage import traced
from workbench.edges.results import charts
from workbench.edges.results.charts import MATCHED, against_contrast, against_matched
from workbench.edges.results.checks import VerifiedTop
from workbench.edges.results.circuit import MAX_EDGES, Circuit, EdgeScores, circuit_diagram
from workbench.edges.results.explanation import Explanation
from workbench.options import GradientMethod
from workbench.result import FRAME, Columns, Result, result
from workbench.results.intervals import Estimate
from workbench.show.charts import Figure
from workbench.show.page import Block, Details, Heading, Picture, Table

if TYPE_CHECKING:
    from workbench.models.model import Model

Other = TypeVar("Other")
_REPLACED = {
    "counterfactual": "what its source wrote on the counterfactual prompt",
    "mean": "its source's mean output",
    "zero": "zero",
}


@result("checked-circuit", "Circuit")
class CheckedCircuit(Result):
    """What `find_circuit` returns. `scores` and `circuit` come from the fitting pairs, all else is held out.

    `estimates` has the metric (`clean`, `empty`, their `gap`) and the share of that gap which is left with
    the circuit `kept` or `removed`. `matched kept` and `matched removed` are those of the matched controls,
    and `lead kept` and `lead removed` are by how much the circuit does better. With a contrast, `contrast
    kept`, `contrast lead kept` and their like are for the other task's circuit on this task, `kept on
    contrast` for this circuit on the other task, and `contrast own kept` for the other circuit there.
    `explanation` says what the leading nodes compute.
    """

    scores: EdgeScores
    circuit: Circuit
    estimates: dict[str, Estimate]
    leaders: pd.DataFrame
    ablation: pd.DataFrame
    examples: pd.DataFrame
    behaviour: str = ""  # by an example
    explanation: Explanation | None = None

    _schema = (
        Columns(FRAME, keys="edge", main="score", measures="in_circuit exact"),
        Columns("leaders", keys="edge", main="score", measures="exact"),
        Columns("ablation", main="left", measures="edges matched random"),
        Columns("examples", keys="clean corrupted answer wrong"),
    )

    @property
    def faithfulness(self) -> float:
        """The share of the behaviour that the circuit alone reproduces on held-out pairs."""
        return self.estimates["kept"].value

    @traced
    def applied(
        self, model: "Model", *, replacement: str = "mean", texts: Any = None
    ) -> AbstractContextManager[Any]:
        """Ablate the circuit for the length of a `with` block, as `circuit.applied` does."""
        return self.circuit.applied(model, replacement=replacement, texts=texts)

    def to_frame(self) -> pd.DataFrame:
        """Every edge's score, whether it is in the circuit and, for the leaders, its exact effect."""
        order = self.scores.order()
        frame = self.scores.rows(order).assign(
            in_circuit=np.isin(self.scores.numbers[order], self.circuit.edges)
        )
        return frame.join(self.leaders[["exact", "exact_low", "exact_high"]])

    def plot(self, edges: int = 30) -> Figure:
        """A layered drawing of the circuit's strongest edges."""
        return (self.circuit if len(self.circuit) else self.scores).plot(edges)

    def _headline(self) -> dict[str, Any]:
        return self.circuit._headline() | self.estimates

    def _heading(self) -> str:
        model = self.provenance.get("model")
        return f"The circuit for {self.behaviour} in {model}" if self.behaviour else super()._heading()

    def _caveat(self) -> str:
        found, subject = self.estimates, self._subject()
        if "lead kept" in found and not charts.beats(found["lead kept"]):
            return (
                f"The circuit does not clearly reproduce more of the {subject} than matched controls, which "
                "have other heads. So these results do not show that its heads are the ones that matter."
            )
        return (
            "The circuit carries what differs between the clean and corrupted prompts, on prompts like "
            f"these. It need not be the only one that reproduces the {subject}, and what both prompts need "
            "is not in it."
        )

    def _subject(self) -> str:
        return "behaviour"

    def _pairs(self) -> str:
        """What the pairs that checked the circuit may be called."""
        return "held-out" if self.provenance["options"].get("held_out", True) else "fitting"

    def _control(self) -> str:
        return "matched" if "matched kept" in self.estimates else "random"  # as version 1 of the format has

    def _lines(self) -> list[str]:
        found, options = self.estimates, self.provenance["options"]
        return [
            *self._circuit_lines(),
            *self._explained(),
            f"On {options['pairs']:,} {self._pairs()} pairs, the metric ({options['metric']}) is "
            f"{found['clean']}, against {found['empty']} with every edge replaced.",
        ]

    def _explained(self) -> list[str]:
        """What the two nodes do whose accounts say most."""
        told = self.explanation._told().head(2) if self.explanation else pd.DataFrame()
        return [f"{row.node} {row.sentence}" for row in told.itertuples()]

    def _circuit_lines(self) -> list[str]:
        found, subject, control = self.estimates, self._subject(), self._control()
        matched = control == "matched"
        others = "matched controls" if matched else "as many random edges"
        kept, removed = (
            f": {against_matched(found, test)}" if matched else "" for test in ("kept", "removed")
        )
        contrast = self.provenance["options"].get("contrast")
        return [
            f"A circuit of {len(self.circuit):,} of the {len(self.circuit.graph):,} edges reproduces "
            f"{found['kept']:z.0%} of the {subject} on {self._pairs()} pairs, and {others} reproduce "
            f"{found[f'{control} kept']:z.0%}{kept}.",
            f"Without the circuit, {found['removed']:z.0%} of the {subject} is left, and without {others}, "
            f"{found[f'{control} removed']:z.0%}{removed}.",
            *(against_contrast(found, subject, contrast) if contrast else []),
            f"{MATCHED + ' ' if matched else ''}Brackets are 95% intervals.",
        ]

    def _blocks(self) -> list[Block]:
        options, subject = self.provenance["options"], self._subject()
        size = f"fixed at {options['edges']:,}"
        if options["faithfulness"]:
            size = (
                f"the smallest that reproduced {options['faithfulness']:.0%} of the {subject} on the "
                "fitting pairs"
            )
        return [
            Heading("The circuit"),
            f"The edges were ranked by {options['method']} on {options['fit_pairs']:,} pairs. The size was "
            f"{size}, and edges on no path from the input to the logits were then dropped.",
            self._diagram(),
            *(told._blocks([told._count(), told._caveat()]) if (told := self.explanation) else []),
            Heading("Where its edges lie"),
            Picture(
                charts.draw_layers(self.circuit),
                "Later layers can receive more edges and earlier ones can send more. "
                "The line shows what that alone would give.",
            ),
            Heading("Estimated and exact effects"),
            "The estimate ranked the edge. The exact effect is how far the metric really falls on "
            f"{self._pairs()} pairs when that one edge is ablated, that is, given "
            f"{_REPLACED[options['replacement']]}. " + self._agreement(),
            *(
                []
                if self._only_ranks()
                else [Picture(charts.draw_leaders(self.leaders, self._pairs()), "Lines are 95% intervals.")]
            ),
            Table(self._leader_table()),
            Heading(f"The {subject} left as edges are ablated"),
            Picture(
                charts.draw_ablation(self.ablation, subject, self._control()),
                f"On {self._pairs()} pairs. Edges that support it most go first. 100% is the intact model "
                "and 0% is every edge ablated; below 0%, the model has been pushed the other way. The "
                f"{self._control()} line is the mean of five draws. Bands are 95% intervals over pairs and "
                "draws.",
            ),
            Details("The numbers", [Table(self.ablation)]),
            Heading("What the model saw"),
            Table(self.examples, f"Some {self._pairs()} pairs, with a bar between tokens."),
        ]

    def _diagram(self) -> Picture:
        scores, circuit, total = self.scores, self.circuit, None
        if not len(circuit):
            circuit, total = scores.top(MAX_EDGES, prune=False), len(scores)
        elif circuit.margin is None:  # a result that was saved without them
            margin = np.full(len(scores.graph), np.nan)
            margin[scores.numbers] = scores.margin
            circuit = replace(circuit, margin=margin[circuit.edges])
        notes = {
            row["edge"]: f"Exact, {self._pairs()}: {Estimate.from_row(row, 'exact'):z.3g}"
            for _, row in self.leaders.iterrows()
        }
        accounts = self.explanation._accounts() if self.explanation else None
        remark = "Scores are from the fitting pairs."
        return circuit_diagram(circuit, total=total, notes=notes, remark=remark, accounts=accounts)

    def _only_ranks(self) -> bool:
        return self.provenance["options"]["method"] not in get_args(GradientMethod)

    def _agreement(self) -> str:
        estimate, exact = self.leaders.score, self.leaders.exact
        flipped = int((estimate * exact < 0).sum())
        if self._only_ranks():
            return "These scores rank edges and need not be in the metric's units, so sizes do not compare."
        close = int(((estimate - exact).abs() <= exact.abs() / 4).sum())
        return f"Of {len(exact)} estimates, {close} are within 25% of it and {flipped} have the wrong sign."

    def _leader_table(self) -> pd.DataFrame:
        rows = [
            (
                row["edge"],
                f"{Estimate.from_row(row, 'score', ''):z.3f}",
                f"{Estimate.from_row(row, 'exact'):z.3f}",
            )
            for _, row in self.leaders.iterrows()
        ]
        return pd.DataFrame(rows, columns=["edge", "estimate [95% interval]", "exact effect [95% interval]"])


def circuit_of(given: Any, model: Any = None) -> Any:
    """A result stands in for its circuit, and so do names of a `model`'s edges. Anything else passes."""
    if isinstance(given, CheckedCircuit | VerifiedTop):
        return given.circuit
    return Circuit.from_edges(model, given) if model is not None and names_edges(given) else given


def names_edges(given: Any) -> bool:
    if isinstance(given, list | tuple | set | np.ndarray | pd.Series):
        return len(given) > 0 and all(isinstance(name, str) for name in given)
    return isinstance(given, str) and "->" in given


def scores_of(given: EdgeScores | CheckedCircuit) -> EdgeScores:
    return given.scores if isinstance(given, CheckedCircuit) else given
