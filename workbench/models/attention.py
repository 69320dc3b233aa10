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
# Added to the scores. None if the queries are the last of the keys, and each sees those up to itself.
Mask = Float[Tensor, "batch 1 query key"] | None

QUERIES_AT_ONCE = 128


def attention(block: Block, q: Queries, k: Keys, v: Keys, mask: Mask) -> Queries:
    """`mix(weights_of(...), v)`, in memory that is linear in the length, in the backward pass too.

    No fused kernel of torch's has a soft cap or sinks, and a CPU's hardly skips the keys that come later. So
    there the queries go in slices, each with only the keys up to its end.
    """
    plain, count, keys = block.score_cap is not None or block.sinks is not None, q.shape[2], k.shape[2]
    size = QUERIES_AT_ONCE if plain or q.device.type == "cpu" else count
    part = partial(_plain if plain else _fused, block)
    if count <= size:
        return part(q, k, v, mask)
    if plain:  # the backward pass forms each slice of the pattern again
        part = partial(checkpoint, part, use_reentrant=False, preserve_rng_state=False)
    parts, last = [], _causal(q, size, keys)
    for start, some in zip(range(0, count, size), q.split(size, 2), strict=True):
        stop = start + some.shape[2]
        seen = keys - count + stop
        own = last[start - stop :, -seen:] if mask is None else mask[:, :, start:stop, :seen]
        parts.append(part(some, k[:, :, :seen], v[:, :, :seen], own).transpose(1, 2))
    return torch.cat(parts, 1).transpose(1, 2)


def _fused(block: Block, q: Queries, k: Keys, v: Keys, mask: Mask) -> Queries:
    before = k.shape[2] - q.shape[2] if mask is None else 0
    if before > (0 if q.device.type == "cpu" else q.shape[2]):
        before, mask = 0, _causal(q, q.shape[2], k.shape[2])
    elif before:  # a GPU's fastest kernel takes no mask, and pairs the first query with the first key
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


def _causal(like: Tensor, queries: int, keys: int) -> Float[Tensor, "query key"]:
    return like.new_full((queries, keys), -torch.inf).triu_(1 + keys - queries)


def weights_of(block: Block, q: Queries, k: Keys, mask: Mask) -> Weights:
    """The pattern, in float32 or wider."""
    scores = _by_group(wide(q), wide(k).mT) * block.score_scale
    if block.score_cap is not None:
        scores = block.score_cap * torch.tanh(scores / block.score_cap)
    scores = scores + (_causal(scores, *scores.shape[2:]) if mask is None else mask)
    if block.sinks is None:
        return block.softmax(scores)
    sinks = block.sinks.to(scores)[:, None, None].expand(*scores.shape[:3], 1)
    return block.softmax(torch.cat([scores, sinks], -1))[..., :-1]


def mix(weights: Weights, v: Keys) -> Queries:
    return _by_group(weights.to(v.dtype), v)


def _by_group(x: Tensor, shared: Tensor) -> Tensor:
    """Each query head's product with what its group shares, which is not copied for it."""
    return (x.reshape(*shared.shape[:2], -1, x.shape[3]) @ shared).view(*x.shape[:3], -1)
