"""Real runs with features replaced by their corrupted values, and the random features to compare with."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.base.hashing import digest
from workbench.edges.engine.batches import PairBatch, PairBatches
from workbench.edges.engine.patching import PatchedRuns
from workbench.edges.engine.setup import over_pairs
from workbench.features.scores import Runs
from workbench.features.sites import Rows, Sites
from workbench.models.forward import run
from workbench.models.points import Enough
from workbench.runtime.kernels import upload
from workbench.runtime.mapping import Found

Nodes = Int[np.ndarray, " node"]
Plan = Bool[np.ndarray, " node"]  # which nodes are replaced
LOGITS = -1  # as the target of an edge
_NEAREST = 5


def removing(sites: Sites, nodes: Nodes) -> Plan:
    return np.isin(np.arange(sites.starts[-1]), nodes)


def keeping(sites: Sites, nodes: Nodes) -> Plan:
    return ~removing(sites, np.append(nodes, 0))


def job_facts(sites: Sites, **more: object) -> dict[str, object]:
    """What saved progress has to agree on."""
    held = [[each.site.name, each.attached and each.attached.dictionary.digest] for each in sites]
    return {"features": held, **more}


@torch.no_grad()
def run_plans(batches: PairBatches, sites: Sites, plans: Sequence[Plan], label: str) -> PatchedRuns:
    """`empty` has every feature and error replaced. The input and all that lies between sites stay clean."""
    plans = [keeping(sites, np.zeros(0, int)), *plans]
    by_site = [np.split(plan, sites.starts[1:-1]) for plan in plans]
    firsts = sites.locate(np.array([plan.argmax() for plan in plans]))[0].tolist()

    def work(batch: PairBatch) -> Found:
        runs = Runs(batch, sites)
        codes = [each.code(rows, batch.tokens) for each, rows in zip(sites, runs.other, strict=True)]
        values = [batch.measure(batch.clean.end), batch.measure(batch.corrupted.end)]
        for parts, first in zip(by_site, firsts, strict=True):

            def change(number: int, rows: Rows, parts: list[Plan] = parts) -> Rows:
                each, (own, error) = sites[number], np.split(parts[number].astype(np.float32), [-1])
                start = runs.other[number] if error[0] else rows
                if (own == error).all():
                    return start
                moved = (codes[number] - each.code(rows, batch.tokens)) * upload(own - error, rows.device)
                return start + each.decode(moved)

            values.append(runs.metric(change, first))
        return torch.stack(values, 1), None

    facts = job_facts(sites, plans=digest([np.packbits(plan).tobytes().hex() for plan in plans]))
    table, _ = over_pairs(batches, sites.job, work, label, facts.copy, lambda means: means[0] - means[1:])
    clean, corrupted, empty = table[:, :3].T.astype(np.float64)
    return PatchedRuns(
        clean, corrupted, empty, table[:, 3:].astype(np.float64), table[:, :0], batches.metric.pairs.factors
    )


@torch.no_grad()
def edge_effects(
    batches: PairBatches, sites: Sites, edges: Int[np.ndarray, "edge 2"]
) -> Float[np.ndarray, "pair edge"]:
    """How far the metric falls when a target alone sees its source corrupted, and the sites between clean."""

    def work(batch: PairBatch) -> Found:
        runs, clean = Runs(batch, sites), batch.measure(batch.clean.end)
        return torch.stack([clean - _patch_edge(runs, edge) for edge in edges], 1), None

    facts = job_facts(sites, edges=edges.tolist())
    return over_pairs(batches, sites.job, work, "Patching the leading edges", facts.copy, None)[0]


def _patch_edge(runs: Runs, edge: Int[np.ndarray, " 2"]) -> Float[Tensor, " batch"]:
    (first, last), (source, target) = runs.sites.locate(edge)
    moved: list[Rows] = []

    def sending(number: int, rows: Rows) -> Rows:
        if number == last:
            moved.append(rows)
            raise Enough
        clean = runs.clean[number]
        return clean - runs.sites[first].share(runs.changes[first], source) if number == first else clean

    if edge[1] == LOGITS:
        return runs.metric(sending, first)
    with suppress(Enough):
        run(runs.tokens, runs.tap(sending))
    each = runs.sites[last]
    shift = each.share(each.change(moved[0], runs.clean[last], runs.tokens), target)
    return runs.metric(lambda number, rows: rows + shift if number == last else rows, last)


def matched(
    sites: Sites, nodes: Nodes, activity: Float[np.ndarray, " node"], rng: np.random.Generator
) -> Nodes:
    """For each feature, another of its site that is about as active. An error has no other, and stays.

    So does a feature whose site has no other left.
    """
    found, (owners, numbers), starts = nodes.copy(), sites.locate(nodes), sites.starts
    for owner in np.unique(owners):
        pool = np.setdiff1d(np.arange(starts[owner], starts[owner + 1] - 1), nodes)
        pool = pool[np.argsort(activity[pool], kind="stable")]
        levels, free = activity[pool].tolist(), pool.tolist()
        own = np.flatnonzero((owners == owner) & (numbers < len(sites[owner].lengths)))
        for at in own[np.argsort(-activity[nodes[own]], kind="stable")][: len(free)]:
            middle = bisect_left(levels, activity[nodes[at]])
            low = max(0, min(middle - _NEAREST // 2, len(free) - _NEAREST))
            chosen = low + int(rng.integers(min(_NEAREST, len(free))))
            found[at], _ = free.pop(chosen), levels.pop(chosen)
    return found
