"""The edge engine's use of the resumable map: pairs in batches, with a running mean and its interval."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench import ranks
from workbench.edges.batches import Batch, Batches
from workbench.edges.moments import PairMoments
from workbench.edges.sizes import Job
from workbench.mapping import Found, over_rows
from workbench.models.precision import check_precision, is_narrow


def over_pairs(
    batches: Batches,
    job: Job,
    work: Callable[[Batch], Found],
    label: str,
    facts: Callable[[], dict[str, Any]],
    reported: Callable[[Tensor], Tensor] | None = lambda values: values,
) -> tuple[Float[np.ndarray, "pair column"], PairMoments]:
    """What `work` finds, over all pairs and on every rank. `facts()` are what else its numbers depend on.

    A 16-bit model is judged on what is `reported` of the means of the values, unless that is None.
    """
    groups = batches.metric.pairs.factors
    with ranks.together(label):
        table, moments = over_rows(
            len(groups),
            lambda mine: batches.run(job, mine, work),
            label,
            batches.agree(label, facts),
            unit="pair",
            total=lambda: PairMoments(groups),
            share=batches.share,
        )
    batches.metric.require_finite(torch.from_numpy(table))
    if reported is not None and is_narrow(model := batches.metric.pairs.model):

        @torch.no_grad()
        def sample(rows: list[int]) -> Tensor:
            parts = (
                kept if averaged is None else averaged for _, (kept, averaged) in batches.afresh(rows, work)
            )
            return reported(torch.stack([part.sum(0).cpu().double() for part in parts]).sum(0) / len(rows))

        means = moments.result()[0] if moments.used else table.mean(0)
        with ranks.together(label):
            size = float(reported(torch.from_numpy(means)).norm())
            check_precision(model, len(groups), sample, f'the figures of "{label}"', size)
    return table, moments
