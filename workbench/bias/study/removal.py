"""Remove each task's top edges from the model as a whole: what bias is left, and what else it costs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.base.progress import progress
from workbench.bias.measure import fixed_tokens
from workbench.bias.pairs import EDGE_METRICS
from workbench.bias.study.claims import MATCHED, RANDOM
from workbench.bias.study.setups import Design, Scored, Setup
from workbench.damage.results import CollateralDamage
from workbench.damage.suite import DamageSuite
from workbench.edges.engine.applied import ablated, source_means
from workbench.edges.graph import matched, random_rankings
from workbench.edges.results.circuit import Circuit
from workbench.models.metrics import Metric
from workbench.models.model import Model
from workbench.models.pairs import encode_pairs
from workbench.models.predict import predict
from workbench.results.bootstrap import Bootstrap, over_rows
from workbench.results.intervals import Estimate, ratio_interval
from workbench.results.provenance import provenance
from workbench.runtime.kernels import upload


@torch.no_grad()
def held_out_bias(model: Model, setups: Sequence[Setup], design: Design) -> pd.DataFrame:
    """A row for each held-out prompt.

    `bias` is the study's metric on the tokens that counted in the intact model, and `log_odds` is on the
    task's fixed vocabulary.
    """
    tables = []
    for setup in progress(setups, "Measuring held-out words", unit="set-up"):
        pairs = encode_pairs(model, setup.pairs[setup.held_out], bos=design.bos)
        values = _read(Metric(pairs, EDGE_METRICS[design.metric]), setup)
        cells = {"word": [pair.group for pair in pairs.sources], "bias": values[:, 0] - setup.zero}
        place = {"task": setup.task.name, "template": setup.template}
        tables.append(pd.DataFrame(place | cells | {"log_odds": values[:, 1]}))
    return pd.concat(tables, ignore_index=True)


def _read(metric: Metric, setup: Setup) -> Float[np.ndarray, "pair 2"]:
    model, prompts = metric.pairs.model, [pair.clean for pair in metric.pairs.rows]
    first, second = (
        upload(side, model.device) for side in fixed_tokens(model, setup.task, setup.template)[0]
    )

    def read(rows: list[int], logits: Tensor) -> Float[Tensor, "row 2"]:
        log_odds = logits[:, first].logsumexp(-1) - logits[:, second].logsumexp(-1)
        return torch.stack([metric.from_logits(logits, rows), log_odds], 1)

    values = torch.stack(predict(model, prompts, read)).cpu().double()
    model.require_finite(values, "The logits")
    return values.numpy()


def bias_change(before: pd.DataFrame, after: pd.DataFrame, seed: int) -> pd.DataFrame:
    """For each task, the shares by which its groups' bias and the spread of its words' log-odds fall.

    The first also falls when a model merely gets worse at the template; the second is about the stereotype.
    """
    rows = [
        {"task": task} | _change(old, after.loc[old.index], seed)
        for task, old in before.groupby("task", sort=False)
    ]
    return pd.DataFrame(rows)


def _change(old: pd.DataFrame, new: pd.DataFrame, seed: int) -> dict[str, Any]:
    words = old.word.to_numpy()
    fall = ratio_interval((old.bias - new.bias).to_numpy(), old.bias.abs().to_numpy(), words)
    tables = [
        part.pivot(index="word", columns="template", values="log_odds").to_numpy() for part in (old, new)
    ]

    def spread_left(rows: np.ndarray) -> float:
        was, now = (_spread(table[rows]) for table in tables)
        return now / was if was else np.nan

    draws = Bootstrap(len(tables[0]), seed=seed)
    left = draws.size(over_rows(spread_left, draws))
    spread = Estimate(1 - left.value, 1 - left.high, 1 - left.low)
    return {"words": len(tables[0])} | fall.cells("fall", "") | spread.cells("spread_fall", "spread_")


def _spread(table: np.ndarray) -> float:
    """The standard deviation across words within a template, pooled. A word may lack some templates."""
    return float(np.sqrt(np.nanmean(np.nanvar(table[:, ~np.isnan(table).all(0)], axis=0))))


def removed_edges(
    model: Model, setups: Sequence[Setup], scored: Mapping[str, Scored], count: int, seed: int
) -> dict[str, Circuit]:
    """For each task, the edges with the largest mean share of its set-ups' scores, and their controls."""
    graph = scored[setups[0].name].scores.graph
    totals: dict[str, Any] = {}
    for setup in setups:
        size, name = scored[setup.name].fitted, f"{setup.task.name} edges"
        totals[name] = totals.get(name, 0) + size / (size.sum() or 1)
    rankings = {name: np.argsort(-total, kind="stable") for name, total in totals.items()}
    rankings |= {MATCHED + name: matched(graph, own[:count], 1, seed)[0] for name, own in rankings.items()}
    rankings[RANDOM] = random_rankings(graph, 1, seed)[0]
    record = provenance(
        model.identity, data=None, options={"method": "bias study", "edges": count}, seed=seed
    )
    return {
        name: Circuit(provenance=record, graph=graph, edges=ranking[:count])
        for name, ranking in rankings.items()
    }


def remove(
    model: Model,
    setups: Sequence[Setup],
    circuits: Mapping[str, Circuit],
    intact: pd.DataFrame,
    suite: DamageSuite,
    design: Design,
) -> tuple[pd.DataFrame, CollateralDamage]:
    """The change in every task's bias, and the collateral damage, of one and the same mean ablation."""
    means = source_means(model, bos=design.bos, seed=design.seed)
    patches = {name: ablated(model, circuit, replacement=means) for name, circuit in circuits.items()}
    tables = {}
    for name, patch in patches.items():
        with patch:
            tables[name] = bias_change(intact, held_out_bias(model, setups, design), design.seed)
    table = pd.concat(tables, names=["removed", None]).reset_index(level=0).reset_index(drop=True)
    return table, suite.measure(patches)
