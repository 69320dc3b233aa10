"""A hook-free forward pass over the anatomy, which can continue from a prefix that has already run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.models.anatomy import Anatomy, Block, Norm, wide

Heads = Float[Tensor, "batch position head d_head"]
Stream = Float[Tensor, "batch position width"]


@dataclass(frozen=True)
class Prefix:
    """Keys and values of the tokens that come before a span, one entry a layer."""

    keys: list[Float[Tensor, "batch kv_head position d_head"]]
    values: list[Float[Tensor, "batch kv_head position d_head"]]
    lengths: Int[Tensor, " batch"]


@dataclass(frozen=True)
class Span:
    """A batch of token runs, padded on the right, and all that attention needs to know of their places."""

    anatomy: Anatomy
    tokens: Int[Tensor, "batch position"]
    lengths: Int[Tensor, " batch"]
    positions: Int[Tensor, "batch position"]
    prefix: Prefix | None
    rotation: tuple[Tensor, Tensor] | None
    _hidden: dict[int | None, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, anatomy: Anatomy, rows: Sequence[Sequence[int]], prefix: Prefix | None = None) -> "Span":
        gain = anatomy.blocks[0].attn_norm.gain
        tokens, lengths = pad(rows, gain.device)
        # Padding repeats the last real position, so that it never runs past the model's context.
        positions = torch.arange(tokens.shape[1], device=gain.device).minimum(
            (lengths[:, None] - 1).clamp(min=0)
        )
        if prefix is not None:
            positions = positions + prefix.lengths[:, None]
        rotation = None if anatomy.rotary is None else anatomy.rotary(gain, positions)
        return cls(anatomy, tokens, lengths, positions, prefix, rotation)

    @property
    def real(self) -> Bool[Tensor, "batch position"]:
        return torch.arange(self.tokens.shape[1], device=self.tokens.device) < self.lengths[:, None]

    def embed(self) -> Stream:
        return self.anatomy.embed(self.tokens, self.positions)

    def last(self, stream: Stream) -> Float[Tensor, "batch width"]:
        return stream[torch.arange(len(stream), device=stream.device), self.lengths - 1]

    def project(self, block: Block, stream: Stream) -> tuple[Heads, Heads, Heads]:
        """Queries, keys and values, before any per-head norm or rotation."""
        normed = block.attn_norm(stream).to(block.q.weight.dtype)
        q, k, v = (
            part(normed).unflatten(-1, (-1, self.anatomy.d_head)) for part in (block.q, block.k, block.v)
        )
        return q, k, v

    def per_query_head(self, x: Tensor, dim: Literal[1, 2] = 2) -> Tensor:
        """Keys or values with one copy for each query head that shares them."""
        copies = self.anatomy.heads // x.shape[dim]
        return x if copies == 1 else x.repeat_interleave(copies, dim)

    def position(self, x: Heads, norm: Norm | None) -> Float[Tensor, "batch head position d_head"]:
        """Queries or keys as attention compares them."""
        dtype = x.dtype
        if norm is not None:
            x = norm(x)
        if self.rotation is not None:
            cos, sin = (part[:, :, None] for part in self.rotation)
            size = cos.shape[-1]
            first, second = x[..., :size].chunk(2, -1)
            turned = x[..., :size] * cos + torch.cat([-second, first], -1) * sin
            x = turned if size == x.shape[-1] else torch.cat([turned, x[..., size:]], -1)
        return x.to(dtype).transpose(1, 2)

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
        block = self.anatomy.blocks[layer]
        keys = self.per_query_head(self.position(k, block.k_norm), 1)
        values = self.per_query_head(v.transpose(1, 2), 1)
        if self.prefix is not None:
            keys = torch.cat([self.per_query_head(self.prefix.keys[layer], 1), keys], 2)
            values = torch.cat([self.per_query_head(self.prefix.values[layer], 1), values], 2)
        scores = wide(self.position(q, block.q_norm)) @ wide(keys).mT * block.score_scale
        if block.score_cap is not None:
            scores = block.score_cap * torch.tanh(scores / block.score_cap)
        pattern = scores.masked_fill(self._unseen(block.window), -torch.inf).softmax(-1)
        return (pattern.to(values.dtype) @ values).transpose(1, 2)

    def _unseen(self, window: int | None) -> Bool[Tensor, "batch 1 query key"]:
        if window not in self._hidden:
            places = self.positions
            order = torch.arange(places.shape[1], device=places.device)
            unseen = (order > order[:, None]).expand(len(places), -1, -1)
            if self.prefix is not None:
                before = torch.arange(self.prefix.keys[0].shape[2], device=places.device).expand(
                    len(places), -1
                )
                padding = (before >= self.prefix.lengths[:, None])[:, None].expand(-1, len(order), -1)
                unseen, places = torch.cat([padding, unseen], -1), torch.cat([before, places], -1)
            if window is not None:
                unseen = unseen | (self.positions[:, :, None] - places[:, None] >= window)
            self._hidden[window] = unseen[:, None]
        return self._hidden[window]


@dataclass(frozen=True)
class Trace:
    """What one run wrote to the residual stream. `streams[layer]` enters that layer; the last one leaves."""

    streams: list[Stream]
    z: list[Heads]
    mlp: list[Stream]


def pad(
    rows: Sequence[Sequence[int]], device: torch.device
) -> tuple[Int[Tensor, "batch position"], Int[Tensor, " batch"]]:
    """Token ids padded on the right with zeros, and each row's length."""
    longest = max(map(len, rows))
    tokens = torch.tensor([[*row, *[0] * (longest - len(row))] for row in rows], device=device)
    return tokens, torch.tensor([len(row) for row in rows], device=device)


def run(span: Span) -> Trace:
    anatomy = span.anatomy
    trace = Trace([span.embed()], [], [])
    for layer, block in enumerate(anatomy.blocks):
        stream = trace.streams[-1]
        written, z = block.attn_out(span.attend(layer, *span.project(block, stream)))
        middle = stream + written
        trace.z.append(z)
        trace.mlp.append(block.mlp(stream if anatomy.parallel else middle))
        trace.streams.append(middle + trace.mlp[-1])
    return trace


def run_prefix(anatomy: Anatomy, rows: Sequence[Sequence[int]]) -> Prefix | None:
    """Run each distinct prefix once, with no work spent on padding outside attention."""
    if not any(rows):
        return None
    distinct = {row: index for index, row in enumerate(dict.fromkeys(map(tuple, rows)))}
    span = Span.of(anatomy, list(distinct))
    device, (batch, longest) = span.tokens.device, span.tokens.shape
    owner = torch.tensor([distinct[tuple(row)] for row in rows], device=device)
    real = torch.tensor(
        [i * longest + j for i, row in enumerate(distinct) for j in range(len(row))], device=device
    )

    def spread(x: Tensor) -> Tensor:
        return (
            x.new_zeros(batch * longest, *x.shape[1:]).index_copy_(0, real, x).unflatten(0, (batch, longest))
        )

    prefix = Prefix([], [], span.lengths[owner])
    stream = span.embed().flatten(0, 1)[real]
    for layer, block in enumerate(anatomy.blocks):
        q, k, v = map(spread, span.project(block, stream))
        prefix.keys.append(span.position(k, block.k_norm)[owner])
        prefix.values.append(v.transpose(1, 2)[owner])
        if layer + 1 < anatomy.layers:
            middle = stream + block.attn_out(span.attend(layer, q, k, v).flatten(0, 1)[real])[0]
            stream = middle + block.mlp(stream if anatomy.parallel else middle)
    return prefix


@torch.no_grad()
def final_streams(
    anatomy: Anatomy, rows: Sequence[Sequence[int]], tokens: int = 1024
) -> Float[Tensor, "row width"]:
    """The residual stream at each prompt's last token, running about `tokens` tokens at a time."""
    order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
    size = max(1, tokens // len(rows[order[-1]]))
    parts = []
    for start in range(0, len(order), size):
        span = Span.of(anatomy, [rows[index] for index in order[start : start + size]])
        parts.append(span.last(run(span).streams[-1]))
    streams = torch.cat(parts)
    return streams[torch.tensor(order, device=streams.device).argsort()]
