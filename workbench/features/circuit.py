"""Find the features that carry a behaviour on some pairs, and check them on others."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, replace
from typing import Any, get_args

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench.edges.attribute import gradient_steps, rule_for
from workbench.edges.engine.batches import PairBatch, PairBatches
from workbench.edges.engine.setup import batches_of, describe, halves, over_pairs, plan_search
from workbench.edges.evaluate import gap_caveats
from workbench.edges.find import CONTROLS, behaviour_of, smallest
from workbench.edges.graph import Graph
from workbench.edges.results.checked import CheckedCircuit, circuit_of
from workbench.edges.results.circuit import Circuit
from workbench.errors import WorkbenchError, check_choice, check_count
from workbench.features import patching
from workbench.features.describe import DESCRIBED, EXAMPLE_CONTEXT, EXAMPLE_TOKENS, WORDS, examples, written
from workbench.features.patching import LOGITS, Nodes, job_facts, keeping, matched, removing, run_plans
from workbench.features.results import FeatureCircuit
from workbench.features.scores import WALK_STEPS, WALKS, Runs, edge_scores, node_scores
from workbench.features.sites import Sites, check_shape, code_bytes, sites_of
from workbench.inputs.windows import TokenizedText, tokenize_corpus
from workbench.models.backward import Backward
from workbench.models.forward import read_points
from workbench.models.metrics import MetricOption, require_direction
from workbench.models.model import Model
from workbench.models.token_batch import TokenBatch
from workbench.options import (
    DEFAULT_METHOD,
    Count,
    DictionarySource,
    FeatureMethod,
    Natural,
    PairOptions,
    PairSource,
    SearchOptions,
    Share,
    Texts,
    Unequal,
    WorkFolder,
)
from workbench.results.intervals import ends, mean_interval, mean_margin, ratio_interval
from workbench.runtime.mapping import Found
from workbench.runtime.memory import MemoryPlan

LINKED_NODES, LINKED_PAIRS = 100, 64  # each node takes a backward pass
# Where a method that integrates takes the edges' gradients, since a clean one may be flat.
_ALONG = (0.25, 0.75)
CHECKED_EDGES, CHECKED_PAIRS = 12, 256


def find_feature_circuit(
    model: Model,
    pairs: PairSource,
    *,
    test: PairSource = None,
    dictionaries: Sequence[DictionarySource] = (),
    n_nodes: Count | None = None,
    faithfulness: Share = SearchOptions.faithfulness,
    method: FeatureMethod = DEFAULT_METHOD,
    steps: Count | None = None,
    metric: MetricOption = "logit-diff",
    texts: Texts = None,
    circuit: Circuit | CheckedCircuit | Iterable[str] | None = None,
    bos: bool | None = None,
    unequal: Unequal = PairOptions.unequal,
    batch_size: Count | None = None,
    seed: Natural = 0,
    checkpoint: WorkFolder = None,
) -> FeatureCircuit:
    """Find the fewest features that reach `faithfulness`, or the top `n_nodes`, and the edges between them.

    Features are the neurons of every MLP or else the atoms of `dictionaries`, each of which also has an error
    node. The checks use `test` or, without it, a random half of `pairs`, beside matched random features.

    `method` is one of `attribute`'s, or integrated gradients through each site in turn: `ig` along a straight
    line, and `guided-ig` along the flattest features first, in 10 `steps`. Each feature's examples come from
    the first 20,000 tokens of `texts`, or from the pairs. With an edge `circuit`, the page says which of its
    nodes hold the features.
    """
    check_choice("method", method, get_args(FeatureMethod))
    require_direction(metric)
    if n_nodes is not None:
        check_count("n_nodes", n_nodes)
    options = SearchOptions.of(locals(), method=DEFAULT_METHOD if method in WALKS else method)
    steps = gradient_steps(
        options.method, WALK_STEPS if steps is None and method in WALKS else steps, metric, ""
    )
    sites, rule = sites_of(model, dictionaries, bos), rule_for(model, method)
    attached = [each.attached for each in sites if each.attached]
    if len(starts := {each.bos for each in attached}) > 1:
        raise WorkbenchError("Some dictionaries were trained with a BOS token, and some without. Set bos=.")
    options = replace(options, encoding=replace(options.encoding, bos=starts.pop() if starts else bos))
    if circuit is not None:
        Graph.of(model.anatomy).require_same((circuit := circuit_of(circuit, model)).graph, "This circuit")
    fit, held_out, notes = halves(model, pairs, test, options.encoding, seed)
    prompts = list(dict.fromkeys(ids for row in (*held_out.rows, *fit.rows) for ids in map(tuple, row.given)))
    for each in attached:
        each.check_length(max(map(len, prompts)))
    context = min([EXAMPLE_CONTEXT, model.context, *(each.window for each in attached if each.window)])
    reading: dict[str, Any] = {"max_tokens": EXAMPLE_TOKENS} | ({} if texts is None else {"context": context})
    text = tokenize_corpus(
        model, list(map(list, prompts)) if texts is None else texts, bos=options.encoding.bos, **reading
    )
    plan_features(model, pairs, test, [each.dictionary for each in attached], options).check()

    fitting, checking = batches_of(fit, metric, options, keep=True), batches_of(held_out, metric, options)
    (score, change, activity), margin = _score(fitting, sites, method, steps, rule)
    ranking = np.argsort(-np.abs(score), kind="stable")[: np.count_nonzero(score)]
    if not len(ranking):
        raise WorkbenchError(
            "No feature that differs between the clean and the corrupted prompts moves the metric. Check "
            "that they differ in the behaviour, and before the last site."
        )
    if n_nodes and n_nodes > len(ranking):
        notes += (f"Only {len(ranking):,} nodes have a score, so the circuit has all of those.",)

    def reaches(size: int) -> bool:
        runs = run_plans(fitting, sites, [keeping(sites, ranking[:size])], f"Trying {size:,} features")
        return runs.share(0).value >= faithfulness

    nodes, rng = ranking[: n_nodes or smallest(reaches, len(ranking))], np.random.default_rng(seed)
    estimates, curve, caveats = _check(checking, sites, ranking, len(nodes), activity, rng)
    edges = _edges(
        _some(fitting, LINKED_PAIRS, rng), sites, nodes[:LINKED_NODES], rule, _ALONG if steps else (1.0,)
    )
    leaders = _check_edges(_some(checking, CHECKED_PAIRS, rng), sites, edges, nodes, activity, rng)
    table = sites.table(nodes).assign(
        score=score[nodes], low=(score - margin)[nodes], high=(score + margin)[nodes], change=change[nodes]
    )
    record = describe(
        checking,
        seed=seed,
        method=method,
        steps=steps,
        fit_pairs=len(fit),
        fit_data=fit.digest,
        faithfulness=None if n_nodes else faithfulness,
        nodes=len(nodes),
        layers=model.shape.layers,
        dictionaries={each.site.name: each.dictionary.digest for each in attached},
        sites=[each.site.name for each in sites[1:]],
        examples=text.digest,
    )
    found = FeatureCircuit(
        provenance=record["provenance"],
        notes=(
            *notes,
            *dict.fromkeys(note for each in attached for note in each.dictionary.caveats),
            *caveats,
        ),
        nodes=table.join(_described(model, sites, nodes[:DESCRIBED], text)).fillna(dict.fromkeys(WORDS, "")),
        edges=edges.drop(columns=["first", "last"]),
        estimates=estimates,
        curve=curve,
        leaders=leaders,
        candidates=int(sum(len(each.lengths) for each in sites)),
        behaviour=behaviour_of(held_out, metric),
    )
    found = found if circuit is None else replace(found, within=found.inside(circuit))
    vars(found)["_dictionaries"] = [each.dictionary for each in attached]
    return found


def plan_features(
    model: Model, pairs: Any, test: Any, dictionaries: Sequence[Any], options: SearchOptions
) -> MemoryPlan:
    """The batches are those of edge scores, with the dictionaries' codes. A wrong shape is refused."""
    for each in dictionaries:
        check_shape(model, each)
    plan = plan_search(model, pairs, test, options, code_bytes(dictionaries))
    count = sum(each.latents for each in dictionaries) or model.shape.layers * model.shape.neurons
    plan.title = f"{model.name}: {count:,} features"
    plan.add("dictionaries", sum(12 * each.latents * each.width for each in dictionaries), model.device)
    plan.add("sums over features", 3 * 6 * 8 * count, model.device)
    return plan


def _some(batches: PairBatches, count: int, rng: np.random.Generator) -> PairBatches:
    return batches.only(np.sort(rng.permutation(len(batches.metric.pairs))[:count]))


def _score(
    batches: PairBatches, sites: Sites, method: str, steps: int | None, rule: Backward | None
) -> tuple[np.ndarray, np.ndarray]:
    """The means of `node_scores`, and the scores' margins."""

    def work(batch: PairBatch) -> Found:
        found = node_scores(Runs(batch, sites), method, steps, rule).flatten(1)
        return found.sum(1, keepdim=True), found

    facts, count = job_facts(sites, method=method, steps=steps), sites.starts[-1]
    _, moments = over_pairs(
        batches, sites.job, work, "Scoring features", facts.copy, lambda means: means[:count]
    )
    means, margins = moments.result()
    return means.reshape(3, -1).astype(np.float64), margins[:count]


def _check(
    batches: PairBatches,
    sites: Sites,
    ranking: Nodes,
    size: int,
    activity: np.ndarray,
    rng: np.random.Generator,
) -> tuple[dict[str, Any], pd.DataFrame, list[str]]:
    """The circuit kept and removed, and smaller and larger ones kept, each beside its matched controls."""
    sizes = sorted({min(len(ranking), max(1, round(size * factor))) for factor in (0.1, 0.3, 1, 3, 10)})
    sets = {
        n: [
            ranking[:n],
            *(matched(sites, ranking[:n], activity, rng) for _ in range(CONTROLS if n == size else 2)),
        ]
        for n in sizes
    }
    plans = [keeping(sites, nodes) for n in sizes for nodes in sets[n]]
    plans += [removing(sites, nodes) for nodes in sets[size]]
    runs = run_plans(batches, sites, plans, "Checking the features")
    *columns, removed = np.split(np.arange(len(plans)), np.cumsum([len(sets[n]) for n in sizes]))
    estimates = {
        name: mean_interval(getattr(runs, name), runs.groups, batches.metric.bounds)
        for name in ("clean", "corrupted", "empty")
    }
    estimates["covered"] = ratio_interval(runs.clean - runs.empty, runs.clean - runs.corrupted, runs.groups)
    for test, (own, *others) in {"kept": columns[sizes.index(size)], "removed": removed}.items():
        estimates |= {test: runs.share(own), f"matched {test}": runs.share(others)}
        estimates[f"lead {test}"] = runs.lead(test, own, others)
    rows = [
        (n, *astuple(runs.share(own[0])), *astuple(runs.share(own[1:])))
        for n, own in zip(sizes, columns, strict=True)
    ]
    curve = pd.DataFrame(
        rows, columns=["nodes", "kept", "low", "high", "matched", "matched_low", "matched_high"]
    )
    caveats, (ours, *theirs) = gap_caveats(runs, "feature"), (activity[nodes].sum() for nodes in sets[size])
    if np.mean(theirs) < 0.8 * ours:
        caveats.append(
            f"The matched features change only {np.mean(theirs) / ours:.0%} as much between the prompts as "
            "the circuit's, since their sites have no others as active. The lead may overstate how special "
            "it is."
        )
    return estimates, curve, caveats


def _edges(
    batches: PairBatches, sites: Sites, nodes: Nodes, rule: Backward | None, shares: Sequence[float]
) -> pd.DataFrame:
    """Strongest first. `first` and `last` are the numbers of each edge's ends."""
    nodes = np.union1d([0], nodes)

    def work(batch: PairBatch) -> Found:
        runs = Runs(batch, sites)
        return torch.stack([edge_scores(runs, nodes, rule, share) for share in shares]).mean(0).flatten(
            1
        ), None

    facts = job_facts(
        sites, nodes=nodes.tolist(), shares=shares, rule=rule and [rule.secant, dict(rule.shares)]
    )
    table, _ = over_pairs(batches, sites.job, work, "Scoring the edges between them", facts.copy)
    score, half = mean_margin(table, batches.metric.pairs.factors)
    order = np.argsort(-np.abs(score), kind="stable")[: np.count_nonzero(score)]
    (last, first), names = np.divmod(order, len(nodes)), np.append(sites.table(nodes)["node"], "logits")
    columns = {"source": names[first], "target": names[last], "score": score[order]}
    columns |= {"low": (score - half)[order], "high": (score + half)[order]}
    return pd.DataFrame(columns | {"first": nodes[first], "last": np.append(nodes, LOGITS)[last]})


def _check_edges(
    batches: PairBatches,
    sites: Sites,
    edges: pd.DataFrame,
    nodes: Nodes,
    activity: np.ndarray,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """The leading edges that leave a feature, each beside the edge from a matched one to the same target."""
    stand_ins = dict(zip(nodes, matched(sites, nodes, activity, rng), strict=True))
    leaders = edges[edges["first"] > 0].head(CHECKED_EDGES).reset_index(drop=True)
    ours = leaders[["first", "last"]].to_numpy()
    theirs = np.stack([leaders["first"].map(stand_ins), leaders["last"]], 1)
    table = (
        patching.edge_effects(batches, sites, np.concatenate([ours, theirs]))
        if len(ours)
        else np.zeros((2, 0))
    )
    effects, halves_ = (
        np.split(x, 2) for x in mean_margin(table, batches.metric.pairs.factors if len(ours) else None)
    )
    effects[1][(ours == theirs).all(1)] = np.nan
    for name, effect, half in zip(("exact", "matched"), effects, halves_, strict=True):
        leaders = leaders.assign(
            **{name: effect}, **ends(effect, half, batches.metric.fall_bounds, f"{name}_")
        )
    return leaders.drop(columns=["first", "last"])


def _described(model: Model, sites: Sites, nodes: Nodes, text: TokenizedText) -> pd.DataFrame:
    """A row for each of `nodes` that is a feature, under its place among them."""
    owners, numbers = sites.locate(nodes)
    places = {
        each: own
        for owner, each in enumerate(sites)
        if len(own := np.flatnonzero((owners == owner) & (numbers < len(each.lengths))))
    }

    def codes(tokens: TokenBatch) -> Tensor:
        seen = read_points(tokens, [each.site.point for each in places])
        parts = (
            each.code(each.rows(seen[each.site.point]), tokens)[..., numbers[own]]
            for each, own in places.items()
        )
        return torch.cat([part.to(model.device) for part in parts], 2)

    if not places:
        return pd.DataFrame(columns=WORDS, dtype=str)
    rows = [
        row
        for each, own in places.items()
        for row in written(model, each.site, each.units(numbers[own].tolist()))
    ]
    frame = pd.DataFrame(rows, columns=WORDS[:2], index=np.concatenate(list(places.values())))
    return frame.assign(examples=examples(model, text, codes))
