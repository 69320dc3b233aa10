"""Run many patches over all pairs, sharing the clean and corrupted runs between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.edges.batches import Batch, Batches
from workbench.edges.graph import Edges, Graph
from workbench.edges.patching import patched
from workbench.edges.plans import Plan
from workbench.edges.sharing import over_pairs
from workbench.edges.sizes import Job
from workbench.mapping import Found
from workbench.models.metrics import kl_divergence
from workbench.progress import progress
from workbench.results.intervals import Estimate, across_draws, ratio_interval

Columns = int | Sequence[int] | np.ndarray


@dataclass(frozen=True)
class Runs:
    """Each pair's metric: intact, on the corrupted prompt, with all edges replaced, and under each plan."""

    clean: Float[np.ndarray, " pair"]
    corrupted: Float[np.ndarray, " pair"]
    empty: Float[np.ndarray, " pair"]
    values: Float[np.ndarray, "pair plan"]
    kl: Float[np.ndarray, "pair plan"]  # from the intact model, if it was asked for
    groups: np.ndarray  # the pairs' `factors`

    def share(self, plans: Columns) -> Estimate:
        """How much of the gap between the empty and the intact model a plan keeps, or several on average."""
        return self._shares([self.values[:, n] - self.empty for n in np.atleast_1d(plans)])

    def lead(self, test: str, ours: Columns, controls: Columns) -> Estimate:
        """How much more of that gap a circuit keeps than its controls, or its removal takes away."""
        sign, own = (1 if test == "kept" else -1), self.values[:, ours].reshape(-1)
        return self._shares([sign * (own - self.values[:, n]) for n in np.atleast_1d(controls)])

    def _shares(self, amounts: list[np.ndarray]) -> Estimate:
        shares = [ratio_interval(amount, self.clean - self.empty, self.groups) for amount in amounts]
        return shares[0] if len(shares) == 1 else across_draws(shares)


@torch.no_grad()
def run_plans(
    batches: Batches, plans: Sequence[Plan], label: str, *, kl: bool = False, reports: str | None = "shares"
) -> Runs:
    """`reports` is what will be made of the runs: `shares` of the gap, `effects` alone, or nothing."""
    metric = batches.metric

    def work(batch: Batch) -> Found:
        traces = batch.clean, batch.corrupted, batch.replacement
        values, divergences = [batch.measure(trace.end) for trace in traces], []
        for plan in progress(plans, "This batch", unit="run"):
            end = patched(batch, plan)
            values.append(batch.measure(end))
            if kl:
                divergences.append(kl_divergence(batch.clean_logits, metric.anatomy.logits(end)))
        return torch.stack(values + divergences, 1), None

    def facts() -> dict[str, Any]:
        return {"edges": [plan.digest for plan in plans], "kl": kl}

    def falls(means: Tensor) -> Tensor:
        return means[0] - means[2 if reports == "shares" else 3 : 3 + len(plans)]

    table, _ = over_pairs(batches, Job(), work, label, facts, falls if reports else None)
    columns = table.astype(np.float64)
    clean, corrupted, empty = columns[:, :3].T
    by_plan, by_kl = np.split(columns[:, 3:], [len(plans)], axis=1)
    return Runs(clean, corrupted, empty, by_plan, by_kl, metric.pairs.factors)


def run_sections(
    batches: Batches, sections: Mapping[str, Sequence[Plan]], label: str
) -> tuple[Runs, dict[str, np.ndarray]]:
    """`run_plans` for named lists of plans, with each name's columns."""
    runs = run_plans(batches, [plan for plans in sections.values() for plan in plans], label)
    bounds = np.cumsum([len(plans) for plans in sections.values()])
    return runs, dict(zip(sections, np.split(np.arange(bounds[-1]), bounds[:-1]), strict=True))


def keeping(batches: Batches, edge_sets: Sequence[Edges]) -> list[Plan]:
    graph = Graph.of(batches.metric.anatomy)
    return [Plan.keeping(graph, edges, batches.metric.pairs.model.device) for edges in edge_sets]


def removing(batches: Batches, edge_sets: Sequence[Edges]) -> list[Plan]:
    graph = Graph.of(batches.metric.anatomy)
    return [Plan.removing(graph, edges, batches.metric.pairs.model.device) for edges in edge_sets]


def exact_effects(batches: Batches, edges: Edges) -> Float[np.ndarray, "pair edge"]:
    """How far the metric falls for each pair when each edge alone is replaced."""
    runs = run_plans(batches, removing(batches, list(edges[:, None])), "Patching edges", reports="effects")
    return runs.clean[:, None] - runs.values
