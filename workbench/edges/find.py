"""The main job for any behaviour: find a circuit on some pairs, and check it on others."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from workbench.edges.attribute import attribute
from workbench.edges.batches import Batches
from workbench.edges.caveats import gap_caveats, selection_caveats
from workbench.edges.checkpoints import Folder
from workbench.edges.effects import Runs, keeping, removing, run_plans
from workbench.edges.finding import CheckedCircuit
from workbench.edges.graph import Graph
from workbench.edges.scores import EdgeScores, require_scores
from workbench.edges.search import random_rankings, smallest_size
from workbench.edges.setup import describe, own_metric
from workbench.errors import WorkbenchError, check_choice, check_count
from workbench.models.metrics import Metric, MetricOption
from workbench.models.model import Model
from workbench.models.pairs import EncodedPairs, encode_pairs
from workbench.results.intervals import mean_interval, mean_margin

EXACT_EDGES = 20
RANDOM_DRAWS = 5
ABLATION_SIZES = (1, 3, 10, 30, 100, 300, 1000)


def find_circuit(
    model: Model,
    pairs: Any,
    *,
    test: Any = None,
    method: str = "eap-ig",
    steps: int | None = None,
    scores: EdgeScores | None = None,
    faithfulness: float = 0.8,
    n_edges: int | None = None,
    metric: MetricOption | None = None,
    replacement: str = "counterfactual",
    bos: bool = True,
    unequal: str = "align",
    batch_size: int | None = None,
    seed: int = 0,
    checkpoint: Folder = None,
) -> CheckedCircuit:
    """Find the smallest circuit that reaches `faithfulness`, and check it on pairs that did not select it.

    The checks use `test` or, without it, a random half of `pairs`. `n_edges` fixes the size instead of
    searching for it. `scores` reuses a ranking, which then needs `test`. With a `checkpoint` folder, the
    same call goes on from where an interrupted one stopped.
    """
    check_search(method, faithfulness, n_edges)
    if scores is not None and test is None:
        raise WorkbenchError("With scores=, give test= too: pairs that took no part in making those scores.")
    if scores is not None:
        require_scores(scores, whole=True)
    metric = metric or ("logit-diff" if scores is None else own_metric(scores))
    fit, held_out, notes = fit_and_test(model, pairs, test, bos, unequal, seed)
    fitting, checking = (
        Batches(
            Metric(part, metric),
            replacement=replacement,
            size=batch_size,
            keep=part is fit,
            checkpoint=checkpoint,
        )
        for part in (fit, held_out)
    )
    graph = Graph.of(fitting.metric.anatomy)
    intact = run_plans(fitting, [], "Running the pairs")
    direction = np.sign((intact.clean - intact.empty).mean().round(7))
    if not direction:
        raise WorkbenchError(
            "Replacing every edge does not change the metric, so there is nothing to explain. "
            "Check that the clean and corrupted prompts differ in the behaviour."
        )
    if scores is None:
        scores = attribute(
            model,
            fit.sources,
            method=method,
            steps=steps,
            metric=metric,
            replacement=replacement,
            bos=bos,
            unequal=unequal,
            batch_size=batch_size,
            seed=seed,
            checkpoint=checkpoint,
        )
    graph.require_same(scores.graph, "This set of scores")
    size = n_edges or smallest_size(fitting, scores.numbers[scores.order()], faithfulness)
    circuit = scores.top(size)
    del fitting

    leaders = scores.order()[:EXACT_EDGES]
    supporting = np.argsort(-direction * scores.score, kind="stable")[: (direction * scores.score > 0).sum()]
    sizes = [count for count in ABLATION_SIZES if count <= min(len(supporting), max(len(graph) // 5, 10))]
    randoms = random_rankings(graph, RANDOM_DRAWS, seed)
    sections = {
        "kept": keeping(checking, [circuit.edges]),
        "removed": removing(checking, [circuit.edges]),
        "random kept": keeping(checking, [ranking[: len(circuit)] for ranking in randoms]),
        "random removed": removing(checking, [ranking[: len(circuit)] for ranking in randoms]),
        "exact": removing(checking, list(scores.numbers[leaders, None])),
        "top": removing(checking, [supporting[:count] for count in sizes]),
        "random": removing(checking, [ranking[:count] for count in sizes for ranking in randoms]),
    }
    runs = run_plans(
        checking, [plan for plans in sections.values() for plan in plans], "Checking on held-out pairs"
    )
    bounds = np.cumsum([len(plans) for plans in sections.values()])
    columns = dict(zip(sections, np.split(np.arange(bounds[-1]), bounds[:-1]), strict=True))
    exact, half = mean_margin(runs.clean[:, None] - runs.values[:, columns["exact"]], runs.groups)
    means = {"clean": runs.clean, "empty": runs.empty, "gap": runs.clean - runs.empty}
    seen = fit.fingerprints if scores.prompts is None else np.union1d(fit.fingerprints, scores.prompts)
    record = describe(
        checking,
        seed=seed,
        method=scores.provenance["options"]["method"],
        steps=scores.provenance["options"].get("steps"),
        fit_pairs=scores.provenance["options"].get("pairs", len(fit)),
        fit_data=fit.digest,
        faithfulness=None if n_edges else faithfulness,
        edges=size,
    )
    return CheckedCircuit(
        provenance=record["provenance"],
        notes=(*notes, *selection_caveats(checking, replace(scores, prompts=seen)), *gap_caveats(runs)),
        scores=scores,
        circuit=circuit,
        estimates={name: mean_interval(values, runs.groups) for name, values in means.items()}
        | {name: runs.share(columns[name]) for name in ("kept", "removed", "random kept", "random removed")},
        leaders=scores.rows(leaders).assign(exact=exact, exact_low=exact - half, exact_high=exact + half),
        ablation=_ablation(runs, sizes, columns["top"], columns["random"].reshape(-1, RANDOM_DRAWS)),
        examples=held_out.examples(),
    )


def check_search(method: str, faithfulness: float, n_edges: int | None) -> None:
    check_choice("method", method, ("eap", "eap-ig", "learned"))
    if n_edges is not None:
        check_count("n_edges", n_edges)
    if not 0 < faithfulness <= 1:
        raise WorkbenchError(f"faithfulness is a share above 0 and at most 1, not {faithfulness!r}.")


def fit_and_test(
    model: Model, pairs: Any, test: Any, bos: bool, unequal: str, seed: int
) -> tuple[EncodedPairs, EncodedPairs, tuple[str, ...]]:
    """Pairs to fit and pairs to test. Every row is checked before any long work starts."""
    whole = encode_pairs(model, pairs, bos=bos, unequal=unequal)
    fit, held_out = (
        whole.split(seed) if test is None else (whole, encode_pairs(model, test, bos=bos, unequal=unequal))
    )
    notes = list(whole.notes)
    if test is not None:
        notes += [f"Held-out pairs: {note}" for note in held_out.notes if note not in whole.notes]
    stand_ins = {row.corrupted for row in fit.rows} - {row.clean for row in fit.rows}
    if met := sum(row.clean in stand_ins for row in held_out.rows):
        notes.append(
            f"{met} of the {len(held_out)} held-out prompts were the corrupted prompt of a fitting pair, so "
            "they are not wholly new. To keep them apart, swap only within groups, and name the group column."
        )
    return fit, held_out, tuple(notes)


def _ablation(runs: Runs, sizes: list[int], top: np.ndarray, random: np.ndarray) -> pd.DataFrame:
    rows = []
    for size, ours, controls in zip(sizes, top, random, strict=True):
        left, control = runs.share(ours), runs.share(controls)
        rows.append((size, left.value, left.low, left.high, control.value, control.low, control.high))
    return pd.DataFrame(rows, columns=["edges", "left", "low", "high", "random", "random_low", "random_high"])
