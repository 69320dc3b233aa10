"""Attention of queries to keys, with heads before positions. The pattern is formed only where it must be."""

from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from workbench.models.anatomy import Block, wide

Queries = Float[Tensor, "batch head query d_head"]
Keys = Float[Tensor, "batch kv_head key d_head"]
Weights = Float[Tensor, "batch head query key"]
# Added to the scores. None if the queries are the last keys, and each sees its window up to itself.
Mask = Float[Tensor, "batch 1 query key"] | None

QUERIES_AT_ONCE = 128
_GPU_QUERIES_AT_ONCE = 2048  # under a sliding window


def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch fuses attention there, in the backward pass too."""
    return device.type == "cpu" or (device.type != "mps" and dtype.itemsize <= 4)


def attention(block: Block, q: Queries, k: Keys, v: Keys, mask: Mask) -> Queries:
    """`mix(weights_of(...), v)`, in memory that is linear in the length, in the backward pass too.

    No fused kernel of torch's has a soft cap, sinks or a window, and a CPU's hardly skips the keys that come
    later. So there the queries go in slices, each with only the keys that it can see.
    """
    plain = block.score_cap is not None or block.sinks is not None or not has_kernel(q.device, q.dtype)
    count, keys, on_cpu = q.shape[2], k.shape[2], q.device.type == "cpu"
    reach = min(keys, block.window or keys) if mask is None else keys
    size = QUERIES_AT_ONCE if plain or on_cpu else _GPU_QUERIES_AT_ONCE if reach < keys else count
    part = partial(_plain if plain else _fused, block)
    if count <= size:
        return part(q, k, v, mask)
    if plain:  # the backward pass forms each slice of the pattern again
        part = partial(checkpoint, part, use_reentrant=False, preserve_rng_state=False)
    parts, last = [], _causal(block, q, size, min(keys, size + reach))
    for start, some in zip(range(0, count, size), q.split(size, 2), strict=True):
        stop = start + some.shape[2]
        seen = slice(max(0, keys - count + start - reach), keys - count + stop)
        own = last[start - stop :, seen.start - seen.stop :] if mask is None else mask[:, :, start:stop, seen]
        own = own if plain or on_cpu else own.clone()  # a GPU's kernels need it aligned
        parts.append(part(some, k[:, :, seen], v[:, :, seen], own).transpose(1, 2))
    return torch.cat(parts, 1).transpose(1, 2)


def _fused(block: Block, q: Queries, k: Keys, v: Keys, mask: Mask) -> Queries:
    count, keys = q.shape[2], k.shape[2]
    if mask is None and keys > min(block.window or keys, count if q.device.type == "cpu" else 2 * count):
        mask = _causal(block, q, count, keys)
    # A GPU's fastest kernel takes no mask, and pairs the first query with the first key.
    if before := keys - count if mask is None else 0:
        q = F.pad(q, (0, 0, before, 0))
    kernel = partial(
        F.scaled_dot_product_attention, attn_mask=mask, is_causal=mask is None, scale=block.score_scale
    )
    # One query head of each group at a time: `enable_gqa` would rule out some kernels on a GPU.
    parts = [kernel(each, k, v)[:, :, before:] for each in q.unflatten(1, (k.shape[1], -1)).unbind(2)]
    if len(parts) == 1 and not before:
        return parts[0]
    # The copy has positions before heads, as the kernels' own output has.
    return torch.stack([part.transpose(1, 2) for part in parts], 3).flatten(2, 3).transpose(1, 2)


def _plain(block: Block, q: Queries, k: Keys, v: Keys, mask: Mask) -> Queries:
    return mix(weights_of(block, q, k, mask), v)


def _causal(block: Block, like: Tensor, queries: int, keys: int) -> Float[Tensor, "query key"]:
    later = like.new_full((queries, keys), -torch.inf).triu_(1 + keys - queries)
    if block.window is None or block.window >= keys:
        return later
    return later.add_(torch.full_like(later, -torch.inf).tril_(keys - queries - block.window))


def weights_of(block: Block, q: Queries, k: Keys, mask: Mask) -> Weights:
    """The pattern, in float32 or wider."""
    scores = _by_group(wide(q), wide(k).mT) * block.score_scale
    if block.score_cap is not None:
        scores = block.score_cap * torch.tanh(scores / block.score_cap)
    scores = scores + (_causal(block, scores, *scores.shape[2:]) if mask is None else mask)
    if block.sinks is None:
        return block.softmax(scores)
    sinks = block.sinks.to(scores)[:, None, None].expand(*scores.shape[:3], 1)
    return block.softmax(torch.cat([scores, sinks], -1))[..., :-1]


def mix(weights: Weights, v: Keys) -> Queries:
    return _by_group(weights.to(v.dtype), v)


def _by_group(x: Tensor, shared: Tensor) -> Tensor:
    """Each query head's product with what its group shares, which is not copied for it."""
    return (x.reshape(*shared.shape[:2], -1, x.shape[3]) @ shared).view(*x.shape[:3], -1)
