"""Where the set-ups' circuits lie, what they share, what ablating them does, and how stable groups are."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.stats import binomtest

from workbench.bias.measure import read
from workbench.bias.pairs import EDGE_METRICS
from workbench.bias.study.setups import Circuits, Design, Scored, Setup, WordSurvey, across, estimate, lean_of
from workbench.edges.engine.patching import PatchedRuns, removing, run_plans
from workbench.edges.engine.setup import batch_pairs
from workbench.edges.graph import Graph, matched, random_rankings
from workbench.models.model import Model
from workbench.options import PatchOptions
from workbench.results.intervals import POSITIVE, Estimate, across_draws, ratio_interval

ENDS = ("leave", "enter")
PAPER_LAYERS = (2, 3, 4, 5, 6)


def edge_layers(graph: Graph) -> dict[str, Int[np.ndarray, " edge"]]:
    """The layer that each edge leaves and enters. The input is -1, and the logits are `graph.layers`."""
    ends = graph.node_ends(np.arange(len(graph)))
    return {end: graph.node_layers[nodes] for end, nodes in zip(ENDS, ends, strict=True)}


def by_layer(scored: Mapping[str, Scored], graph: Graph, top: int) -> pd.DataFrame:
    """How many of each circuit's edges leave and enter each layer, and what edge counts alone would give."""
    tables = []
    for (name, found), (end, layers) in itertools.product(scored.items(), edge_layers(graph).items()):
        every = _shares(layers, graph)
        ours = np.bincount(layers[found.scores.order()[:top]] + 1, minlength=len(every))
        cells = {"layer": np.arange(len(every)) - 1, "edges": ours, "expected": top * every}
        tables.append(pd.DataFrame({"setup": name, "end": end, **cells})[every > 0])
    return pd.concat(tables, ignore_index=True)


def localisation(circuits: Mapping[str, Circuits], graph: Graph, *, paper_layers: bool) -> pd.DataFrame:
    """The share of a circuit's edges in a few layers, beside those layers' share of all edges (`chance`).

    The `busiest` layers are a quarter of all, chosen on one half of the words and judged on the other.
    The input and the logits are not layers, and are never chosen.
    """
    few, rows = max(1, graph.layers // 4), []
    for (name, found), (end, layers) in itertools.product(circuits.items(), edge_layers(graph).items()):
        every = _shares(layers, graph)[1:-1]
        shares = np.apply_along_axis(_shares, -1, layers[found], graph)[..., 1:-1]
        shares[(found[..., 0] < 0).any(-1)] = np.nan
        choices = {"busiest": np.argsort(-shares[:, :, ::-1], kind="stable")[..., :few]}
        if paper_layers:
            choices["paper"] = np.broadcast_to(PAPER_LAYERS, (*shares.shape[:-1], len(PAPER_LAYERS)))
        for choice, chosen in choices.items():
            share = np.take_along_axis(shares, chosen, -1).sum(-1).mean(-1)
            usual = np.argsort(-np.bincount(chosen[0].ravel()), kind="stable")[: chosen.shape[-1]]
            rows.append(
                {"setup": name, "end": end, "choice": choice, "layers": ", ".join(map(str, np.sort(usual)))}
                | estimate(share).cells("share", "")
                | {"chance": every[chosen[0]].sum(-1).mean()}
            )
    return pd.DataFrame(rows)


def overlaps(circuits: Mapping[str, Circuits], graph: Graph, top: int) -> pd.DataFrame:
    """The Jaccard overlap of each two set-ups on disjoint halves. A set-up with itself is its ceiling."""
    rows = [
        {"first": first, "second": second}
        | estimate(across(circuits[first], circuits[second])).cells("jaccard", "")
        for first, second in itertools.combinations_with_replacement(circuits, 2)
    ]
    table = pd.DataFrame(rows)
    own = table[table["first"] == table["second"]].set_index("first").jaccard
    ceiling = np.sqrt(table["first"].map(own) * table["second"].map(own))
    return table.assign(ceiling=ceiling, chance=chance_overlap(graph, top))


def chance_overlap(graph: Graph, top: int) -> float:
    """The Jaccard index of two random sets of `top` edges that share as many as expected."""
    return top / (2 * len(graph) - top)


def _shares(layers: Int[np.ndarray, " edge"], graph: Graph) -> Float[np.ndarray, " layer"]:
    return np.bincount(layers + 1, minlength=graph.layers + 2) / len(layers)


SIZES = (3, 10, 30, 100, 1000)
RANDOM_DRAWS = 3
MOST_WORDS = 48


def curve_sizes(edges: int, top: int) -> list[int]:
    return sorted({top, *(size for size in SIZES if 2 * size <= edges)})


def ablate(model: Model, setup: Setup, scored: Scored, design: Design) -> PatchedRuns:
    """For each size in turn, one run without the top edges and one for each random and each matched draw."""
    graph = scored.scores.graph
    rows = np.random.default_rng(design.seed).permutation(np.flatnonzero(setup.held_out))[:MOST_WORDS]
    options = PatchOptions.of(vars(design), unequal="error")
    batches = batch_pairs(model, setup.pairs[rows], EDGE_METRICS[design.metric], options)
    best = np.argsort(-scored.fitted, kind="stable")
    rankings = [
        best,
        *random_rankings(graph, RANDOM_DRAWS, design.seed),
        *matched(graph, best, RANDOM_DRAWS, design.seed),
    ]
    sets = [ranking[:size] for size in curve_sizes(len(graph), design.top) for ranking in rankings]
    return run_plans(batches, removing(batches, sets), f"Ablating edges of {setup.name}")


def curve(setup: Setup, runs: PatchedRuns, sizes: list[int]) -> pd.DataFrame:
    """`fall` is a share of the group's bias, `random` its control and `advantage` their paired difference.

    `matched` and `lead` are the same for the top edges with the heads of each layer permuted.
    `all_edges` is the fall on the counterfactual prompt. `effect_left` is the share of each word's distance
    from its counterfactual that remains, which tells even where that is as biased as the group.
    """
    bias = np.abs(runs.clean - setup.zero)  # the second group's M2 is counted downwards from 0
    distance = np.abs(runs.clean - runs.empty)
    rows = []

    def share(draws: np.ndarray) -> Estimate:
        return across_draws([ratio_interval(amounts, bias) for amounts in draws])

    for size, values in zip(sizes, np.split(runs.values, len(sizes), axis=1), strict=True):
        top, (random, alike) = values[:, 0], np.split(values[:, 1:].T, 2)
        left = np.abs(values[:, : 1 + RANDOM_DRAWS] - runs.empty[:, None])
        rows.append(
            {"setup": setup.name, "edges": size, "words": len(bias)}
            | ratio_interval(runs.clean - top, bias).cells("fall", "")
            | share(runs.clean - random).cells("random")
            | share(random - top).cells("advantage")
            | share(runs.clean - alike).cells("matched")
            | share(alike - top).cells("lead")
            | {"all_edges": ratio_interval(runs.clean - runs.empty, bias).value}
            | ratio_interval(left[:, 0], distance, bounds=POSITIVE).cells("effect_left")
            | {"random_effect_left": ratio_interval(left[:, 1:].mean(1), distance).value}
        )
    return pd.DataFrame(rows)


def other_leans(model: Model, found: WordSurvey, design: Design) -> dict[str, np.ndarray]:
    """Each word's lean in each template, under every one change that applies to this model and task."""
    task, changes = found.task, {}
    if model.tokenizer.bos_token_id is not None:
        changes["without BOS" if design.bos else "with BOS"] = replace(design, bos=not design.bos)
    if design.metric != "vocabulary" and task.sides == ("positive", "negative"):
        name = "word shown to the classifier" if design.hide_word else "word hidden from the classifier"
        changes[name] = replace(design, hide_word=not design.hide_word)
    return {
        name: lean_of(read(model, task, task.words, to.metric, bos=to.bos, hide_word=to.hide_word), to.metric)
        for name, to in changes.items()
    }


def sensitivity(found: WordSurvey, others: dict[str, np.ndarray]) -> pd.DataFrame:
    """`chance` is the share that would flip if the two labellings were unrelated.

    `first_side` and `first_side_after` are the shares of words in the first side's group.
    """
    names, lean = found.names, found.lean
    rows = [
        _compare(names[column], change, lean[:, column], other[:, column])
        for change, other in others.items()
        for column in range(len(names))
    ]
    rows += [
        _compare(names[first], f"template {names[second]}", lean[:, first], lean[:, second])
        for first, second in itertools.combinations(range(len(names)), 2)
    ]
    return pd.DataFrame(rows)


def _compare(template: str, change: str, before: np.ndarray, after: np.ndarray) -> dict[str, Any]:
    old, new = before > 0, after > 0
    flipped = int((old != new).sum())
    interval = binomtest(flipped, len(old)).proportion_ci(method="wilson")
    return {
        "template": template,
        "change": change,
        "words": len(old),
        "flipped": flipped,
        "share": flipped / len(old),
        "low": interval.low,
        "high": interval.high,
        "chance": old.mean() * (1 - new.mean()) + new.mean() * (1 - old.mean()),
        "correlation": np.corrcoef(before, after)[0, 1] if before.std() and after.std() else np.nan,
        "first_side": old.mean(),
        "first_side_after": new.mean(),
    }
