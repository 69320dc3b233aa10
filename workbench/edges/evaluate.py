"""Check a circuit by really patching the model."""

from collections.abc import Iterable
from typing import Literal, get_args

from workbench.edges.caveats import gap_caveats, selection_caveats
from workbench.edges.circuit import Circuit
from workbench.edges.controls import matched
from workbench.edges.effects import keeping, removing, run_plans
from workbench.edges.evaluation import Evaluation
from workbench.edges.finding import CheckedCircuit, circuit_of
from workbench.edges.graph import Graph
from workbench.edges.setup import batch_pairs, describe, own_metric
from workbench.errors import WorkbenchError, check_choice, check_count, warn
from workbench.models.metrics import MetricOption
from workbench.models.model import Model
from workbench.options import (
    Count,
    Natural,
    PairOptions,
    PairSource,
    PatchOptions,
    Replacement,
    Unequal,
    WorkFolder,
)
from workbench.results.intervals import mean_interval

Mode = Literal["keep", "remove"]


def evaluate(
    model: Model,
    pairs: PairSource,
    circuit: Circuit | CheckedCircuit | Iterable[str],
    *,
    mode: Mode = "keep",
    controls: Natural = 5,
    replacement: Replacement = PatchOptions.replacement,
    metric: MetricOption | None = None,
    bos: bool | None = None,
    unequal: Unequal = PairOptions.unequal,
    batch_size: Count | None = None,
    seed: Natural = 0,
    checkpoint: WorkFolder = None,
) -> Evaluation:
    """Run the model with only the circuit's edges (`mode="keep"`), or without them (`"remove"`).

    A replaced edge carries its source's output on the corrupted prompt (`counterfactual`), its `mean` over
    these pairs, or `zero`. Pairs that selected the circuit are left out, unless no others remain. `metric`
    defaults to the built-in one that scored it, or else to `logit-diff`. `controls` is how many matched
    circuits, with the heads of each layer permuted, are treated in the same way; each costs as much as the
    circuit.
    """
    check_choice("mode", mode, get_args(Mode))
    check_count("controls", controls, least=0)
    check_count("seed", seed, least=0)
    circuit = circuit_of(circuit, model)
    if not isinstance(circuit, Circuit):
        raise WorkbenchError(
            f"Expected a circuit, not a {type(circuit).__name__}. Use scores.top(n) or names of edges."
        )
    batches = batch_pairs(
        model, pairs, metric or own_metric(circuit), PatchOptions.of(locals()), circuit.prompts
    )
    Graph.of(batches.metric.anatomy).require_same(circuit.graph, "This circuit")
    others = matched(circuit.graph, circuit.edges, controls, seed)
    plans = (keeping if mode == "keep" else removing)(batches, [circuit.edges, *others])
    runs = run_plans(batches, plans, "Evaluating")
    caveats = selection_caveats(batches, circuit) + gap_caveats(runs)
    if mode == "keep" and not circuit.connected:
        caveats.append(
            "The circuit does not connect the input to the logits, so it cannot carry the behaviour."
        )
        warn(caveats[-1])
    record = describe(batches, seed=seed, mode=mode, edges=len(circuit), controls=controls)
    means = {
        "clean": runs.clean,
        "corrupted": runs.corrupted,
        "empty": runs.empty,
        "value": runs.values[:, 0],
    }
    estimates = {
        name: mean_interval(values, runs.groups, batches.metric.bounds) for name, values in means.items()
    }
    estimates["faithfulness" if mode == "keep" else "left"] = runs.share(0)
    if controls:
        test, columns = "kept" if mode == "keep" else "removed", range(1, 1 + controls)
        estimates |= {f"matched {test}": runs.share(columns), f"lead {test}": runs.lead(test, 0, columns)}
    return Evaluation(
        provenance=record["provenance"],
        notes=(*record["notes"], *caveats),
        estimates=estimates,
    )
