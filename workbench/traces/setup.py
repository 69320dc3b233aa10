"""What both traces rest on: the edges, the two halves of the pairs, passes over them, and controls."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.edges.engine.batches import PairBatch, PairBatches
from workbench.edges.engine.setup import batches_of, describe, halves, over_pairs, own_metric
from workbench.edges.engine.sizes import EdgeJob
from workbench.edges.evaluate import selection_caveats
from workbench.edges.graph import Graph
from workbench.edges.results.checked import CheckedCircuit, circuit_of
from workbench.edges.results.checks import VerifiedTop
from workbench.edges.results.circuit import Circuit
from workbench.errors import WorkbenchError, check_count
from workbench.models.answers import answer_text
from workbench.models.metrics import MetricOption
from workbench.models.model import Model
from workbench.options import PatchOptions
from workbench.runtime import ranks
from workbench.runtime.mapping import Found
from workbench.traces.routes import Route
from workbench.traces.tables import Parts, part_table

# Values under an owner, such as an edge, and a name. A step's first axis is the batch's pairs.
Key = tuple[str, str]
Step = Callable[[PairBatch], dict[Key, Tensor]]
Values = dict[Key, np.ndarray]


@torch.no_grad()
def _run(batches: PairBatches, label: str, step: Step, record: dict[str, Any], *, each: bool) -> Values:
    shapes: dict[Key, list[int]] = {}

    def work(batch: PairBatch) -> Found:
        found = step(batch)
        shapes.update({key: list(value.shape[1:]) for key, value in found.items()})
        device = batch.tokens.ids.device
        flat = torch.cat([value[..., None].flatten(1).to(device) for value in found.values()], 1)
        return (flat, None) if each else (flat.sum(1, keepdim=True), flat)

    facts = record["options"] | {"seed": record["seed"]}
    table, moments = over_pairs(batches, EdgeJob("gradients"), work, label, facts.copy)
    flat = (table if each else moments.result()[0]).astype(np.float64)
    layout = max(ranks.gather(list(shapes.items()), label), key=len)  # a process may have had no pairs
    columns = np.split(flat, np.cumsum([math.prod(shape) for _, shape in layout])[:-1], axis=-1)
    return {
        (owner, name): values.reshape((*flat.shape[:-1], *shape))
        for ((owner, name), shape), values in zip(layout, columns, strict=True)
    }


NEAREST = 10


@dataclass(frozen=True)
class Selection:
    """`size` is the length of what a random set writes, as a share of what the chosen set writes."""

    chosen: Int[np.ndarray, " member"]
    random: Int[np.ndarray, "draw member"]
    size: float

    @property
    def sets(self) -> Int[np.ndarray, "set member"]:
        """The chosen set, and then the random ones."""
        return np.vstack([self.chosen, self.random])


def with_controls(
    chosen: Int[np.ndarray, " member"],
    energy: Float[np.ndarray, " candidate"],
    draws: int,
    rng: np.random.Generator,
    layers: Int[np.ndarray, " candidate"] | None = None,
) -> Selection:
    """Stand a random candidate in for each chosen one, from the nearest in `energy` on a log scale.

    `energy` is the mean squared length of the change that a candidate writes. No set holds a candidate twice.
    Stand-ins come from the same layer, and have some energy, for as long as any such are left.
    """
    logs = np.log(np.maximum(energy, 1e-300))
    sets = np.zeros((draws, len(chosen)), dtype=np.int64)
    free = np.setdiff1d(np.arange(len(energy)), chosen)
    for place, member in enumerate(chosen):
        unfit = 2 * (energy[free] == 0) + (layers is not None and layers[free] != layers[member])
        order = np.lexsort((np.abs(logs[free] - logs[member]), unfit))[: NEAREST + place]
        for drawn in sets:
            left = order[~np.isin(free[order], drawn[:place])][:NEAREST]
            drawn[place] = free[rng.choice(left[unfit[left] == unfit[left[0]]])]
    own = energy[chosen].sum()
    return Selection(chosen, sets, float(np.sqrt(energy[sets].sum(1).mean() / own)) if own else np.nan)


EdgeChoice = str | Iterable[str] | Circuit | CheckedCircuit | VerifiedTop

MAX_EDGES = 50
MAX_SIDES = 8
POOLED = "all"


@dataclass(frozen=True)
class Chosen:
    """The edges to trace, and the circuit that they came from."""

    routes: list[Route]
    circuit: Circuit | None
    notes: tuple[str, ...] = ()


def choose_edges(
    model: Model, edges: EdgeChoice, top: int, objection: Callable[[Route], str | None] = lambda _: None
) -> Chosen:
    """All named edges, or a circuit's `top` strongest. `objection` says why an edge cannot be traced."""
    check_count("n_edges", top)
    graph = Graph.of(model.anatomy)
    circuit = circuit_of(edges)
    if isinstance(circuit, Circuit):
        _check_size(min(top, len(circuit)))
        return _strongest(graph, circuit, top, objection)
    if not isinstance(circuit, Iterable):
        raise WorkbenchError(
            f"edges takes an edge's name, a list of names or a circuit, not a {type(edges).__name__}. "
            "From scores, take scores.top(n)."
        )
    numbers = Circuit.unique(graph.index(circuit))
    _check_size(len(numbers))
    routes = [Route.of(graph, int(number)) for number in numbers]
    for route in routes:
        if reason := objection(route):
            raise WorkbenchError(reason)
    return Chosen(routes, None)


def _check_size(count: int) -> None:
    if not 1 <= count <= MAX_EDGES:
        raise WorkbenchError(
            f"A trace takes 1 to {MAX_EDGES} edges, not {count:,}. Change edges= or n_edges=."
        )


def _strongest(graph: Graph, circuit: Circuit, top: int, objection: Callable[[Route], str | None]) -> Chosen:
    graph.require_same(circuit.graph, "This circuit")
    strength = np.zeros(len(circuit)) if circuit.score is None else np.abs(circuit.score)
    routes: list[Route] = []
    passed_over: list[Route] = []
    for number in circuit.edges[np.argsort(-strength, kind="stable")]:
        route = Route.of(graph, int(number))
        (passed_over if objection(route) else routes).append(route)
        if len(routes) == top:
            break
    if not routes:
        raise WorkbenchError(f"No edge of this circuit can be traced. {objection(passed_over[0])}")
    notes = []
    if passed_over:
        notes.append(
            f"The dictionary's site is not on the way of {len(passed_over):,} of the circuit's first "
            f"{len(passed_over) + len(routes):,} edges, such as {passed_over[0].name}. They were passed over."
        )
    if circuit.score is None and len(routes) + len(passed_over) < len(circuit):
        notes.append(f"The circuit has no scores, so these are its first {top} edges, not its strongest.")
    return Chosen(routes, circuit, tuple(notes))


class Halves:
    """Pairs that choose, and pairs that judge. `*_sides` has each pair's side, or `POOLED` for all."""

    def __init__(
        self,
        model: Model,
        pairs: Any,
        test: Any,
        chosen: Chosen,
        metric: MetricOption | None,
        options: PatchOptions,
        seed: int,
    ) -> None:
        check_count("seed", seed, 0)
        metric = metric or ("logit-diff" if chosen.circuit is None else own_metric(chosen.circuit))
        earlier = None if chosen.circuit is None else chosen.circuit.prompts
        fit, held_out, notes = halves(model, pairs, test, options.encoding, seed, earlier)
        self.fit, self.test = (batches_of(part, metric, options, probes=False) for part in (fit, held_out))
        self.groups, self.notes = held_out.factors, [*notes, *chosen.notes]
        self._chosen, self._seed = chosen, seed

        sides = np.array([str(row.source.extra.get("side", POOLED)) for row in (*fit.rows, *held_out.rows)])
        readings = [(row.answer, row.wrong) for row in (*fit.rows, *held_out.rows)]
        mirrored = set(readings) == set(readings[: len(fit)]) == {readings[0], readings[0][::-1]}
        if set(sides) == {POOLED} and mirrored and len(set(readings)) == 2:
            sides = np.array(
                [
                    f"answer {'/'.join(repr(answer_text(model, each)) for each in own[:3])}"
                    for own, _ in readings
                ]
            )
        if (count := len(set(sides))) > MAX_SIDES:
            self.notes.append(f"The column 'side' has {count} values, over {MAX_SIDES}, so it was ignored.")
            sides = np.full(len(sides), POOLED)
        self.fit_sides, self.test_sides = np.split(sides, [len(fit)])

        if chosen.circuit is not None:
            self.notes += selection_caveats(self.test, chosen.circuit)
        if len(set(held_out.groups)) < 2:
            self.notes.append("The test rests on one pair or group, so nothing has an interval. Use more.")

    def mean_over_fit(self, label: str, step: Step, record: dict[str, Any]) -> Values:
        """The mean of each value. `record` is the provenance, on which all processes have to agree."""
        return _run(self.fit, label, step, record, each=False)

    def for_each_test(self, label: str, step: Step, record: dict[str, Any]) -> Values:
        """Each value for all the test pairs, in their order."""
        return _run(self.test, label, step, record, each=True)

    def table(self, parts: Parts) -> pd.DataFrame:
        return part_table(parts, self.groups, self.test_sides, POOLED)

    def provenance(self, **options: Any) -> dict[str, Any]:
        fit, names = self.fit.metric.pairs, [route.name for route in self._chosen.routes]
        options |= {"edges": names, "fit_pairs": len(fit), "fit_data": fit.digest}
        return describe(self.test, seed=self._seed, **options)["provenance"]
