"""What a destination reads, split among the nodes that wrote it. Each norm's divisor is that of the run.

The parts are the sources in the graph's order, then the biases, then the rest: what edits add, and what
clipping takes away. A cut edge carries none of its source, so what it does carry is among the rest.
"""

import copy
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from workbench.edges.engine.batches import PairBatch
from workbench.edges.engine.patching import wiring_for
from workbench.edges.graph import Graph
from workbench.models import points as at
from workbench.models.anatomy import Norm, wide
from workbench.models.forward import Trace, trace
from workbench.models.token_batch import TokenBatch
from workbench.runtime.kernels import upload

Parts = Float[Tensor, "*rows part size"]
END = (at.OUTSIDE, at.LOGITS_INPUT)


def _parts(
    tokens: TokenBatch,
    run: Trace,
    layer: int,
    destination: int,
    read: Callable[[Parts], Parts],
    rows: Callable[[Tensor], Tensor] = lambda x: x,
) -> Parts:
    """`read`, which is linear, of each source's write before `layer` and of the biases, at some `rows`."""
    anatomy, first = tokens.anatomy, rows(run.streams[0])[..., None, :]
    found, biases = [read(first)], torch.zeros_like(first)
    for block, z, mlp in zip(anatomy.blocks[:layer], run.z, run.mlp, strict=False):
        found += [read(wide(block.head_outputs(rows(z)))), read(rows(mlp)[..., None, :])]
        biases += block.from_heads(z.new_zeros(z.shape[-2:])).to(biases.device)
    parts = torch.cat([*found, read(biases)], -2)
    if tokens.edits.cuts is not None:
        stage = Graph.of(anatomy).stages[2 * layer]
        edges = stage.start + destination * stage.sources + np.arange(stage.sources)
        for held, spared in tokens.edits.cuts.left(edges, tokens.place):
            cut = upload(np.flatnonzero(held), parts.device)
            parts[..., cut, :] *= rows(spared).to(parts.device)[..., None, None]
    return parts


def unit_gain(norm: Norm, x: Float[Tensor, "*rows width"]) -> Float[Tensor, "*rows width"]:
    """What a norm does to a part of its input, but for its divisor."""
    x = x.to(norm.gain.device)
    return (x - x.mean(-1, keepdim=True) if norm.centred else x) * norm.gain


class Direct:
    """The metric before any soft cap, as a linear function of the last stream. `run` has seen `END`."""

    def __init__(self, batch: PairBatch, run: Trace) -> None:
        self._batch, self._run, self._norm = batch, run, batch.tokens.anatomy.final_norm
        uncapped = copy.copy(batch.metric)
        uncapped.anatomy = replace(uncapped.anatomy, logit_cap=None)
        with torch.enable_grad():
            end = run.end.detach().requires_grad_()
            values = uncapped(end, batch.rows)
            (self._slope,) = torch.autograd.grad(values.sum(), end)
        self.value = values.detach()
        factor = self._norm.standardise(batch.tokens.read(run.seen[END]))[1]
        direction = self._slope * self._norm.gain * factor
        self._direction = direction - direction.mean(-1, keepdim=True) * self._norm.centred

    def slope(self) -> Float[Tensor, "batch position width"]:
        """What each write is multiplied by. It is zero but at the read-out."""
        tokens = self._batch.tokens
        places = tokens.read(torch.arange(tokens.ids.numel(), device=tokens.ids.device).view_as(tokens.ids))
        flat = self._direction.new_zeros(tokens.ids.numel(), tokens.anatomy.width)
        return flat.index_copy(0, places, self._direction).unflatten(0, tokens.ids.shape)

    def effects(self) -> Float[Tensor, "batch part"]:
        """Each part's direct effect. A last column has what is not linear in the final norm's output."""
        batch, tokens = self._batch, self._batch.tokens

        def read(x: Parts) -> Parts:
            return x.to(self._direction) @ self._direction[..., None]

        parts = _parts(tokens, self._run, tokens.anatomy.layers, 0, read, tokens.read)[..., 0]
        if self._norm.bias is not None:
            parts[:, -1] += self._slope @ self._norm.bias
        rest = (self._slope * self._run.end).sum(1) - parts.sum(1)
        parts = torch.cat([parts, rest[:, None]], 1)
        counts = [batch.metric.readouts[row] for row in batch.rows]
        pairs = torch.stack([own.sum(0) for own in parts.split(counts)])
        return torch.cat([pairs, (self.value - pairs.sum(1))[:, None]], 1)


def qk_parts(tokens: TokenBatch, run: Trace, layer: int, head: int) -> tuple[Parts, Parts]:
    """A head's queries and keys in parts, whose products add up to its attention scores before any soft cap.

    The prompts are whole, and `run` has seen this layer's `ATTENDING` points.
    """
    anatomy, block, inputs = tokens.anatomy, tokens.anatomy.blocks[layer], None
    if tokens.edits.cuts is not None:  # each head reads a stream of its own, with a divisor of its own
        wiring = wiring_for(tokens, Graph.of(anatomy), opened={2 * layer})
        inputs = trace(tokens, watch=[(layer, at.HEAD_INPUTS)], wiring=wiring).seen[layer, at.HEAD_INPUTS]

    def side(port: int) -> Parts:
        linear, norm = ((block.q, block.q_norm), (block.k, block.k_norm))[port]
        owner = head * linear.weight.shape[1] // (anatomy.heads * anatomy.d_head)
        columns = slice(owner * anatomy.d_head, (owner + 1) * anatomy.d_head)
        weight, destination = wide(linear.weight[:, columns]), port * anatomy.heads + head
        factor = block.attn_norm.standardise(run.streams[layer] if inputs is None else inputs[destination])[1]
        parts = _parts(tokens, run, layer, destination, lambda x: unit_gain(block.attn_norm, x) @ weight)
        parts *= factor[..., None]
        if block.attn_norm.bias is not None:
            parts[:, :, -1] += block.attn_norm.bias @ weight
        if linear.bias is not None:
            parts[:, :, -1] += linear.bias[columns]
        whole = wide(tokens.per_query_head(run.seen[layer, at.ATTENDING[port]]))
        parts = torch.cat([parts, whole[:, :, head, None] - parts.sum(2, keepdim=True)], 2)
        if norm is not None and len(norm.gain) > anatomy.d_head:  # it spans the heads
            parts *= norm.standardise(whole.flatten(2))[1][..., None] * norm.gain[columns]
        elif norm is not None:
            parts *= norm.standardise(whole[:, :, head])[1][..., None] * norm.gain
        return rearrange(tokens.position(parts, None, block.rotary), "batch part at d -> batch at part d")

    return side(0) * block.score_scale, side(1)


def qk_terms(
    queries: Parts, keys: Parts, weights: Float[Tensor, "batch query key"]
) -> Float[Tensor, "batch query_part key_part"]:
    """The weighted sum of attention scores by both sides' parts. A last row and column have the sums."""
    queries, keys = (torch.cat([x, x.sum(2, keepdim=True)], 2) for x in (queries, keys))
    mixed = einsum(weights, keys, "batch query key, batch key j d -> batch query j d")
    return einsum(queries, mixed, "batch query i d, batch query j d -> batch i j")
