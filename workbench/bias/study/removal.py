"""Remove each task's top edges from the model as a whole: what bias is left, and what else is lost."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from workbench.bias.damage.result import CollateralDamage
from workbench.bias.damage.suite import DamageSuite
from workbench.bias.study.claims import MATCHED, RANDOM
from workbench.bias.study.halves import Scored
from workbench.bias.study.remaining import bias_change, held_out_bias
from workbench.bias.study.setups import Design, Setup
from workbench.edges.applied import ablated, source_means
from workbench.edges.circuit import Circuit
from workbench.edges.controls import matched, random_rankings
from workbench.models.model import Model
from workbench.results.provenance import provenance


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
