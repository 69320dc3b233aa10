"""What a repair in the weights takes from the task's circuit, and what it shows about that circuit."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import numpy as np
import pandas as pd

from workbench.bias.pairs import bias_pairs
from workbench.bias.repair.baselines import sample_of
from workbench.bias.repair.low_rank import LowRank
from workbench.bias.tasks import BiasTask
from workbench.edges.attribute import attribute
from workbench.edges.graph import Graph
from workbench.edges.results.circuit import EdgeScores
from workbench.errors import WorkbenchError, suggest
from workbench.models.anatomy import Mlp
from workbench.models.model import Model
from workbench.results.intervals import Estimate, mean_interval, ratio_interval

_MLPS, _HEADS, _WRITERS = 8, 16, 5
OTHERS = "all other nodes"


def possible_sites(model: Model) -> list[str]:
    """Every head, and every MLP that has one output matrix."""
    blocks, nodes = model.anatomy.blocks, Graph.of(model.anatomy).nodes[1:-1]
    return [node for node in nodes if node[0] == "a" or isinstance(blocks[int(node[1:])].feed_forward, Mlp)]


def named_sites(model: Model, sites: Any) -> list[str]:
    """From names of nodes, or from a circuit, of which those that can change are taken."""
    possible = possible_sites(model)
    if (nodes := getattr(getattr(sites, "circuit", sites), "nodes", None)) is not None:
        Graph.of(model.anatomy).require_same(getattr(sites, "circuit", sites).graph, "This circuit")
        sites = [node for node in nodes if node in possible]
    names = list(sites) if isinstance(sites, Iterable) and not isinstance(sites, str) else [sites]
    for name in names or ["nothing"]:
        if name not in possible:
            stacked = name in Graph.of(model.anatomy).nodes[1:-1].tolist()
            why = (
                "its experts are stacked. Name heads"
                if stacked
                else "name MLPs and heads, as 'm0' or 'a1.h2'"
            )
            hint = "" if stacked else suggest(name, possible)
            raise WorkbenchError(f"A repair cannot change {name!r} in this model: {why}.{hint}")
    return [node for node in possible if node in names]


def circuit_sites(model: Model, scores: EdgeScores) -> list[str]:
    """The MLPs and heads whose outgoing edges add up to most. Half of each are left, for a control."""
    graph, possible = scores.graph, possible_sites(model)
    weight = np.abs(np.bincount(graph.ends(scores.numbers)[0], scores.score))
    ranked, chosen = (
        [node for node in graph.nodes[np.argsort(-weight, kind="stable")] if node in possible],
        [],
    )
    for kind, most in (("m", _MLPS), ("a", _HEADS)):
        own = [node for node in ranked if node[0] == kind]
        chosen += own[: min(most, max(len(own) // 2, 1))]
    return [node for node in possible if node in chosen]


def other_sites(model: Model, sites: list[str], seed: int) -> list[str]:
    """As many MLPs and as many heads, drawn from the rest. Empty if too few are left."""
    rng, possible, chosen = np.random.default_rng(seed), possible_sites(model), list[str]()
    for kind in "ma":
        rest = [node for node in possible if node[0] == kind and node not in sites]
        chosen += rng.permutation(rest)[: sum(site[0] == kind for site in sites)].tolist()
    return [node for node in possible if node in chosen] if len(chosen) == len(sites) else []


def direct_effects(
    model: Model, change: LowRank, scores: EdgeScores, task: BiasTask, *, bos: bool, seed: int
) -> tuple[pd.DataFrame, dict[str, Estimate]]:
    """What the nodes that write the stereotype to the logits do inside the repair, and what the others do.

    `scores` choose those nodes, and the exact effects of their edges to the logits are measured on `task`.
    """
    graph = scores.graph
    edges = np.arange(len(graph))[graph.stages[-1].edges]
    leading = np.argsort(-scores.score[edges], kind="stable")[: min(_WRITERS, len(edges) // 2)]
    pairs, tables = bias_pairs(model, sample_of(task, seed), bos=bos, seed=seed), []
    for block in (nullcontext(), change.applied(model)):
        with block:
            found = attribute(
                model,
                pairs,
                method="exact",
                edges=graph.names(edges),
                metric="log-odds",
                per_pair=True,
                bos=bos,
            )
        assert found.per_pair is not None
        own = found.per_pair[:, leading].astype(float)
        tables.append(np.column_stack([own, found.per_pair.sum(1) - own.sum(1)]))
    rows = [
        {"node": node}
        | mean_interval(old, found.groups).cells("before")
        | mean_interval(new, found.groups).cells("after")
        for node, old, new in zip([*graph.nodes[leading], OTHERS], tables[0].T, tables[1].T, strict=True)
    ]
    before, after = (table[:, :-1].sum(1) for table in tables)
    return pd.DataFrame(rows), {
        "writers_kept": ratio_interval(after, before, found.groups),
        "others_write": ratio_interval(tables[1][:, -1], before, found.groups),
    }
