"""Timing and memory helpers, and random models and pairs, that the benchmarks share."""

import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
import transformers

import workbench as wb
from workbench.runtime import ranks

SHAPES = {
    "toy": transformers.LlamaConfig(
        vocab_size=2000, hidden_size=64, intermediate_size=128, num_hidden_layers=4, num_attention_heads=8
    ),
    "gpt2": transformers.GPT2Config(),
    "1b": transformers.LlamaConfig(  # TinyLlama's: 1.1 billion weights
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=22, num_key_value_heads=4
    ),
    "7b": transformers.LlamaConfig(),  # Llama-2-7B's
    "70b": transformers.LlamaConfig(  # Llama-2-70B's
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
    ),
}


def random_plain(shape: str, dtype: str = "float32", device: torch.device | None = None) -> Any:
    """A transformers model with seeded random weights, on `device` or the best one. Nothing is downloaded."""
    torch.manual_seed(0)
    with device or ranks.device():
        return transformers.AutoModelForCausalLM.from_config(
            SHAPES[shape], dtype=getattr(torch, dtype)
        ).eval()


def random_pairs(count: int, tokens: int = 32, first: int | None = None) -> Any:
    """Pairs of random token ids that differ in one token: at `first`, or the first of their second half."""
    clean = torch.randint(1000, (count, tokens), generator=torch.Generator().manual_seed(0))
    corrupted = clean.clone()
    corrupted[:, tokens // 2 if first is None else first] += 1000
    return wb.read_pairs([(a, b, 5, 6) for a, b in zip(clean.tolist(), corrupted.tolist(), strict=True)])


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


def recomputing() -> Any:
    """A context in which edge scoring counts all memory as short, and so recomputes its layers."""
    return mock.patch("workbench.edges.engine.sizes.Sizes._is_short", return_value=True)
