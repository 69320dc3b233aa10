"""The one loop over pairs. It shares them among ranks, halves what does not fit, and saves its progress.

Work goes in rounds. In a round no rank talks to another or waits for its device. At its end the ranks swap
what they found and each adds it up in the same order, so all hold the same bits, and that is what is saved.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from jaxtyping import Float
from torch import Tensor

from workbench import ranks
from workbench.edges.batches import Batch, Batches
from workbench.edges.checkpoints import Arrays
from workbench.edges.moments import PairMoments
from workbench.edges.sizes import Job
from workbench.models.precision import check_precision, is_narrow
from workbench.progress import progress

# For a batch: values to keep for each pair, and any of which only the mean and its interval are wanted.
Found = tuple[Float[Tensor, "batch column"], Float[Tensor, "batch item"] | None]

_MOST_HELD = 1 << 25  # numbers, before a round ends so that they can leave the device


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
    whole = _Whole(groups)
    with ranks.together(label):
        checkpoint = batches.agree(label, facts)
        if saved := checkpoint.read():
            whole.absorb(saved)
        mine = batches.share(np.flatnonzero(~whole.done))
        results = batches.run(job, mine, work)
        with progress(None, label, total=len(mine), unit="pair") as bar:
            while not whole.done.all():
                for part in _swap(_round(results, groups, checkpoint.due, bar), label):
                    whole.absorb(part)
                if batches.checkpoint and (whole.done.all() or ranks.broadcast(checkpoint.due(), label)):
                    checkpoint.write(whole.state())
    batches.metric.require_finite(torch.from_numpy(whole.table))
    if reported is not None and is_narrow(model := batches.metric.pairs.model):

        @torch.no_grad()
        def sample(rows: list[int]) -> Tensor:
            parts = (
                kept if averaged is None else averaged for _, (kept, averaged) in batches.afresh(rows, work)
            )
            return reported(torch.stack([part.sum(0).cpu().double() for part in parts]).sum(0) / len(rows))

        means = whole.moments.result()[0] if whole.moments.used else whole.table.mean(0)
        with ranks.together(label):
            size = float(reported(torch.from_numpy(means)).norm())
            check_precision(model, len(groups), sample, f'the figures of "{label}"', size)
    return whole.table, whole.moments


class _Whole:
    def __init__(self, groups: np.ndarray) -> None:
        self.done = np.zeros(len(groups), dtype=bool)
        self.table = np.empty((0, 0))
        self.moments = PairMoments(groups)

    def absorb(self, part: Arrays) -> None:
        if not self.done.any():
            self.table = np.empty((len(self.done), part["table"].shape[1]), part["table"].dtype)
        self.table[part["rows"]], self.done[part["rows"]] = part["table"], True
        self.moments.absorb(part)

    def state(self) -> Arrays:
        table = self.table if self.done.all() else self.table[self.done]
        return {"rows": np.flatnonzero(self.done), "table": table} | self.moments.state()


def _round(
    results: Iterator[tuple[list[int], Found]], groups: np.ndarray, due: Callable[[], bool], bar: Any
) -> Arrays:
    rows: list[int] = []
    tables, moments = [], PairMoments(groups)
    for batch, (kept, averaged) in results:
        rows += batch
        tables.append(kept)
        if averaged is not None:
            moments.add(batch, averaged)
        del averaged  # or it would live on beside the next batch
        bar.update(len(batch))
        if due() or len(rows) * kept.shape[1] > _MOST_HELD:
            break
    if not rows:
        return {}
    return {"rows": np.array(rows), "table": torch.cat(tables).cpu().numpy()} | moments.state()


def _swap(mine: Arrays, label: str) -> list[Arrays]:
    """The part of each rank that had any work."""
    if ranks.world() == 1:
        return [mine]
    data = np.frombuffer(safetensors.numpy.save(mine) if mine else b"", dtype=np.uint8)
    ends = np.cumsum(ranks.gather(len(data), label))
    parts = np.split(ranks.gather_rows(data, label), ends[:-1])
    return [safetensors.numpy.load(part.tobytes()) for part in parts if len(part)]
