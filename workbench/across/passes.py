"""Passes over the pairs for steps that give several named values a pair, on the edge engine's loop."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench import ranks
from workbench.edges.batches import Batch, Batches
from workbench.edges.sharing import over_pairs
from workbench.edges.sizes import Job
from workbench.mapping import Found

# Values under an owner, such as an edge, and a name. A step's first axis is the batch's pairs.
Key = tuple[str, str]
Step = Callable[[Batch], dict[Key, Tensor]]
Values = dict[Key, np.ndarray]


def mean_over_pairs(batches: Batches, label: str, step: Step, record: dict[str, Any]) -> Values:
    """The mean of each value. `record` is the provenance, on which all processes have to agree."""
    return _run(batches, label, step, record, each=False)


def for_each_pair(batches: Batches, label: str, step: Step, record: dict[str, Any]) -> Values:
    """Each value for all pairs, in their order."""
    return _run(batches, label, step, record, each=True)


@torch.no_grad()
def _run(batches: Batches, label: str, step: Step, record: dict[str, Any], *, each: bool) -> Values:
    shapes: dict[Key, list[int]] = {}

    def work(batch: Batch) -> Found:
        found = step(batch)
        shapes.update({key: list(value.shape[1:]) for key, value in found.items()})
        device = batch.tokens.ids.device
        flat = torch.cat([value[..., None].flatten(1).to(device) for value in found.values()], 1)
        return (flat, None) if each else (flat.sum(1, keepdim=True), flat)

    facts = record["options"] | {"seed": record["seed"]}
    table, moments = over_pairs(batches, Job("gradients"), work, label, facts.copy)
    flat = (table if each else moments.result()[0]).astype(np.float64)
    layout = max(ranks.gather(list(shapes.items()), label), key=len)  # a process may have had no pairs
    columns = np.split(flat, np.cumsum([math.prod(shape) for _, shape in layout])[:-1], axis=-1)
    return {
        (owner, name): values.reshape((*flat.shape[:-1], *shape))
        for ((owner, name), shape), values in zip(layout, columns, strict=True)
    }
