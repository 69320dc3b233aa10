"""Shuffled batches from more rows than fit in memory, resumable at any batch."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

BUFFER_BYTES = 256 * 2**20
RUN = 8  # neighbouring rows that come off the disk together


def shuffled_batches(
    take: Callable[[np.ndarray], Tensor],
    count: int,
    row_bytes: int,
    *,
    batch_size: int,
    seed: int,
    start: int,
    epochs: int | None,
) -> Iterator[Tensor]:
    """Each epoch deals short runs of rows from all over the store into buffers, and shuffles each buffer."""
    held: list[Tensor] = []
    lacking = batch_size
    for rows in _buffers(count, row_bytes, seed, start * batch_size, epochs):
        buffer = take(rows)
        while len(buffer):
            held.append(buffer[:lacking].clone())  # a view would keep the whole buffer alive
            buffer, lacking = buffer[lacking:], lacking - len(held[-1])
            if not lacking:
                yield held[0] if len(held) == 1 else torch.cat(held)
                held, lacking = [], batch_size
        del buffer
    if held:
        yield torch.cat(held)


def _buffers(count: int, row_bytes: int, seed: int, passed: int, epochs: int | None) -> Iterator[np.ndarray]:
    first, passed = divmod(passed, count)
    runs_a_buffer = max(1, BUFFER_BYTES // (RUN * row_bytes))
    for epoch in itertools.count(first) if epochs is None else range(first, epochs):
        runs = np.random.default_rng([seed, epoch]).permutation(-(-count // RUN))
        for number, dealt in enumerate(np.array_split(runs, -(-len(runs) // runs_a_buffer))):
            rows = (dealt[:, None] * RUN + np.arange(RUN)).ravel()
            rows = rows[rows < count]
            if passed < len(rows):
                yield np.random.default_rng([seed, epoch, number + 1]).permutation(rows)[passed:]
            passed = max(0, passed - len(rows))
