"""The one long loop: a map over rows that the ranks share, that saves its progress, and that resumes.

Work goes in rounds. In a round no rank talks to another or waits for its device. At its end the ranks swap
what they found and each adds it up in the same order, so all hold the same bits, and that is what is saved.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import safetensors.numpy
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.base.progress import progress
from workbench.runtime import ranks
from workbench.runtime.checkpoints import Arrays, Checkpoint

# For a batch: values to keep for each row, and any that only go into the total.
Found = tuple[Float[Tensor, "batch column"], Any]
Work = Callable[[list[int]], Iterator[tuple[list[int], Found]]]

_MOST_HELD = 1 << 25  # numbers, before a round ends so that they can leave the device


class Total(Protocol):
    def add(self, rows: list[int], values: Any) -> None: ...

    def state(self) -> Arrays:
        """All that has been added, for `absorb` in another process or a later one."""

    def absorb(self, state: Arrays) -> None: ...


T = TypeVar("T", bound=Total)


def agreed(
    label: str,
    folder: Path | None,
    facts: Callable[[], dict[str, Any]],
    own: Callable[[], dict[str, Any]] = dict,
) -> Checkpoint:
    """Check that every rank has the job that `facts` describe, and name the file for that job's progress.

    `own` are further facts, which may differ between ranks.
    """
    if ranks.world() == 1 and folder is None:
        return Checkpoint(None, {})
    ranks.same_job(label, **(shared := facts()), checkpoint=folder is not None)
    return Checkpoint(folder, shared | (own() if folder else {}))


def map_rows(
    count: int,
    work: Work,
    label: str,
    checkpoint: Checkpoint,
    *,
    unit: str,
    total: Callable[[], T] | None = None,
    share: Callable[[np.ndarray], Sequence[int]] = lambda rows: ranks.shard(rows.tolist()),
) -> tuple[Float[np.ndarray, "row column"], T]:
    """The table and the total of `count` rows, on every rank. `work` yields a rank's `share` in batches."""
    whole = _Whole(count, total)
    with ranks.together(label):
        if saved := checkpoint.read():
            whole.absorb(saved)
        mine = list(share(np.flatnonzero(~whole.done)))
        results = work(mine)
        with progress(None, label, total=len(mine), unit=unit) as bar:
            while not whole.done.all():
                for part in _swap(_round(results, total and total(), checkpoint.due, bar), label):
                    whole.absorb(part)
                if checkpoint.wanted and (whole.done.all() or ranks.broadcast(checkpoint.due(), label)):
                    checkpoint.write(whole.state())
    return whole.table, whole.total


class _Whole:
    def __init__(self, count: int, total: Callable[[], Total] | None) -> None:
        self.done, self.table = np.zeros(count, dtype=bool), np.empty((0, 0))
        self.total: Any = total and total()

    def absorb(self, part: Arrays) -> None:
        if not self.done.any():
            self.table = np.empty((len(self.done), part["table"].shape[1]), part["table"].dtype)
        self.table[part["rows"]], self.done[part["rows"]] = part["table"], True
        if self.total is not None:
            self.total.absorb(part)

    def state(self) -> Arrays:
        table = self.table if self.done.all() else self.table[self.done]
        return {"rows": np.flatnonzero(self.done), "table": table} | (
            self.total.state() if self.total else {}
        )


def _round(
    results: Iterator[tuple[list[int], Found]], total: Any, due: Callable[[], bool], bar: Any
) -> Arrays:
    rows: list[int] = []
    tables = []
    for batch, (kept, summed) in results:
        rows += batch
        tables.append(kept)
        if summed is not None:
            total.add(batch, summed)
        del summed  # or it would live on beside the next batch
        bar.update(len(batch))
        if due() or len(rows) * kept.shape[1] > _MOST_HELD:
            break
    if not rows:
        return {}
    return {"rows": np.array(rows), "table": torch.cat(tables).cpu().numpy()} | (
        total.state() if total else {}
    )


def _swap(mine: Arrays, label: str) -> list[Arrays]:
    """The part of each rank that had any work."""
    if ranks.world() == 1:
        return [mine]
    parts = ranks.gather_bytes(safetensors.numpy.save(mine) if mine else b"", label)
    return [safetensors.numpy.load(part) for part in parts if part]
