"""How much a pass over text holds, and so how many tokens go in a batch. No weights are needed to say."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from workbench.inputs.corpus_tokens import Batch, TokenizedText
from workbench.memory import HOST, MemoryPlan, halving
from workbench.models.model import Model
from workbench.models.points import PATTERN, Site
from workbench.models.sites import AnyModel

T = TypeVar("T")

# Past these sizes a forward pass is no faster.
HOST_TOKENS, GPU_TOKENS = 1024, 16_384


def site_shape(model: Model, site: Site, longest: int) -> tuple[int, ...]:
    """The shape of one token's row, in a window of `longest` tokens."""
    shape = model.shape
    if site.kind in ("mlp.hook_pre", "mlp.hook_pre_linear", "mlp.hook_post"):
        return (shape.neurons,)
    by_head: dict[str | None, tuple[int, ...]] = {
        "attn.hook_q": (shape.heads, shape.d_head),
        "attn.hook_k": (shape.kv_heads, shape.d_head),
        "attn.hook_v": (shape.kv_heads, shape.d_head),
        PATTERN: (shape.heads, longest),
        "attn.hook_z": (shape.heads, shape.d_head),
        "attn.hook_result": (shape.heads, shape.width),
    }
    return by_head.get(site.kind, (shape.width,))[site.head is not None :]


def site_device(model: Model, site: Site) -> torch.device:
    return model.device if site.layer is None else model.placement.layers[site.layer]


def layer_bytes(model: Model, longest: int) -> int:
    """What one token takes while it passes through one layer."""
    shape = model.shape
    numbers = 10 * shape.width + 4 * shape.neurons + 3 * shape.heads * longest
    return numbers * max(4, model.dtype.itemsize)


def tokens_a_batch(model: AnyModel, longest: int, kept: float = 0) -> int:
    """The tokens that fit in a batch, if each also leaves `kept` bytes behind until the batch is done."""
    if not isinstance(model, Model):
        return HOST_TOKENS
    most = GPU_TOKENS if model.device.type == "cuda" else HOST_TOKENS
    return int(np.clip(model.batch_budget() // (layer_bytes(model, longest) + kept), 1, most))


def add_batch(plan: MemoryPlan, model: Model, text: TokenizedText, tokens: int, kept: float = 0) -> None:
    """Plan for batches of `tokens`. A window is never cut, and so it is the least that a batch can be."""
    longest = int(text.lengths.max())
    tokens = min(text.tokens, max(tokens, longest))
    plan.facts.append(f"{text.tokens:,} tokens in windows of up to {longest:,}, {tokens:,} tokens a batch")
    for device in model.placement.devices:
        plan.add("a batch", tokens * (layer_bytes(model, longest) + kept), device)


def over_batches(
    text: TokenizedText, work: Callable[[Batch], T], **options: Any
) -> Iterator[tuple[Batch, T]]:
    """Each of `text.batches(**options)` with `work` of it, in halves where memory runs out.

    `work` may be abandoned and called again, so it must add to no running total.
    """

    def attempt(windows: np.ndarray) -> tuple[Batch, T]:
        batch = text.batch(windows)
        return batch, work(batch)

    for _, found in halving((batch.windows for batch in text.batches(**options)), attempt, unit="window"):
        yield found
        del found  # or it would be held while the next batch runs


def summing_device(device: torch.device) -> torch.device:
    """Where sums in float64 are kept: beside the values, except on MPS, which has no float64."""
    return HOST if device.type == "mps" else device
