"""Timing and memory helpers that the benchmarks share."""

import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch


def seconds(work: Callable[[], Any], repeats: int = 3, warm_up: bool = True) -> float:
    """The median time of `work`, waiting for any accelerator to finish."""
    times = []
    for _ in range(repeats + warm_up):
        start = time.perf_counter()
        work()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_up:])


def forward_seconds(
    plain: Any, rows: Sequence[Sequence[int]], batch_size: int = 64, repeats: int = 3
) -> float:
    """F: one no-gradient pass of a plain transformers model, without its unembedding, over `rows`.

    Rows are batched by length, so F includes no time spent on padding.
    """
    by_length: dict[int, list[Sequence[int]]] = {}
    for row in rows:
        by_length.setdefault(len(row), []).append(row)
    batches = [
        batch
        for same in by_length.values()
        for batch in torch.tensor(same, device=plain.device).split(batch_size)
    ]

    @torch.no_grad()
    def work() -> None:
        for batch in batches:
            plain.base_model(batch, use_cache=False)

    return seconds(work, repeats)


def peak_gigabytes() -> float:
    """The most memory that this process has held."""
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )
