"""A hook-free forward pass over the anatomy, which can continue from a prefix that has already run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.kernels import upload
from workbench.memory import halving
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
    _hidden: dict[tuple[int | None, torch.device], Tensor] = field(default_factory=dict)
    _turns: dict[torch.device, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @classmethod
    def of(cls, anatomy: Anatomy, rows: Sequence[Sequence[int]], prefix: Prefix | None = None) -> "Span":
        anatomy.require_unedited()
        gain = anatomy.final_norm.gain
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
        return real_tokens(self.tokens, self.lengths).bool()

    def embed(self) -> Stream:
        return self.anatomy.embed(self.tokens, self.positions).to(self.anatomy.reader(0))

    def last(self, stream: Stream) -> Float[Tensor, "batch width"]:
        return stream[torch.arange(len(stream), device=stream.device), self.lengths.to(stream.device) - 1]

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
            cos, sin = self._turn(x.device)
            size = cos.shape[-1]
            turned = torch.addcmul(x[..., :size] * cos, x[..., :size].roll(size // 2, -1), sin)
            x = turned if size == x.shape[-1] else torch.cat([turned, x[..., size:]], -1)
        return x.to(dtype).transpose(1, 2)

    def _turn(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The cosines, and the sines with the sign that swapping a head's two halves needs."""
        if device not in self._turns:
            assert self.rotation is not None
            cos, sin = (part[:, :, None].to(device) for part in self.rotation)
            first, second = sin.chunk(2, -1)
            self._turns[device] = cos, torch.cat([-first, second], -1)
        return self._turns[device]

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
        pattern = scores.masked_fill(self._unseen(block.window, block.device), -torch.inf).softmax(-1)
        return (pattern.to(values.dtype) @ values).transpose(1, 2)

    def _unseen(self, window: int | None, device: torch.device) -> Bool[Tensor, "batch 1 query key"]:
        if (window, device) not in self._hidden:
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
            self._hidden[window, device] = unseen[:, None].to(device)
        return self._hidden[window, device]


@dataclass(frozen=True)
class Trace:
    """What one run wrote to the residual stream. `streams[layer]` enters that layer; the last one leaves.

    Each tensor is on its layer's device, and the last stream on the logits'.
    """

    streams: list[Stream]
    z: list[Heads]
    mlp: list[Stream]

    def middle(self, layer: int) -> Stream:
        """The stream after a layer's attention."""
        return self.streams[layer + 1].to(self.mlp[layer].device) - self.mlp[layer]


def pad(
    rows: Sequence[Sequence[int]], device: torch.device
) -> tuple[Int[Tensor, "batch position"], Int[Tensor, " batch"]]:
    """Token ids padded on the right with zeros, and each row's length."""
    longest = max(map(len, rows))
    tokens = upload([[*row, *[0] * (longest - len(row))] for row in rows], device, torch.long)
    return tokens, upload([len(row) for row in rows], device)


def real_tokens(
    tokens: Int[Tensor, "batch position"], lengths: Int[Tensor, " batch"]
) -> Int[Tensor, "batch position"]:
    """The attention mask of what `pad` returns."""
    return (torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]).long()


def run(span: Span) -> Trace:
    anatomy = span.anatomy
    trace = Trace([span.embed()], [], [])
    for layer, block in enumerate(anatomy.blocks):
        stream = trace.streams[-1]
        written, z = block.attn_out(span.attend(layer, *span.project(block, stream)))
        middle = stream + written
        trace.z.append(z)
        trace.mlp.append(block.mlp(stream if anatomy.parallel else middle))
        trace.streams.append((middle + trace.mlp[-1]).to(anatomy.reader(layer + 1)))
    return trace


def run_prefix(anatomy: Anatomy, rows: Sequence[Sequence[int]]) -> Prefix | None:
    """Run each distinct prefix once, with no work spent on padding outside attention."""
    if not any(rows):
        return None
    distinct = {row: index for index, row in enumerate(dict.fromkeys(map(tuple, rows)))}
    span = Span.of(anatomy, list(distinct))
    batch, longest = span.tokens.shape
    owner = upload([distinct[tuple(row)] for row in rows], anatomy.device)
    real = upload(
        [i * longest + j for i, row in enumerate(distinct) for j in range(len(row))], anatomy.device
    )
    padded, repeated = len(real) < batch * longest, batch < len(rows)

    def spread(x: Tensor) -> Tensor:
        if padded:
            x = x.new_zeros(batch * longest, *x.shape[1:]).index_copy_(0, real.to(x.device), x)
        return x.unflatten(0, (batch, longest))

    def pack(x: Tensor) -> Tensor:
        return x.flatten(0, 1)[real.to(x.device)] if padded else x.flatten(0, 1)

    def per_row(x: Tensor) -> Tensor:
        return x[owner.to(x.device)] if repeated else x

    prefix = Prefix([], [], per_row(span.lengths))
    stream = pack(span.embed())
    for layer, block in enumerate(anatomy.blocks):
        stream = stream.to(block.device)
        q, k, v = map(spread, span.project(block, stream))
        prefix.keys.append(per_row(span.position(k, block.k_norm)))
        prefix.values.append(per_row(v.transpose(1, 2)))
        if layer + 1 < anatomy.layers:
            middle = stream + block.attn_out(pack(span.attend(layer, q, k, v)))[0]
            stream = middle + block.mlp(stream if anatomy.parallel else middle)
    return prefix


def by_length(lengths: Sequence[int], tokens: int) -> Iterator[list[int]]:
    """Row numbers in batches of like length, each of at most `tokens` with its padding, or of one row."""
    batch: list[int] = []
    for row in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[row] > tokens:
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


@torch.no_grad()
def final_streams(
    anatomy: Anatomy, rows: Sequence[Sequence[int]], tokens: int = 1024
) -> Float[Tensor, "row width"]:
    """The residual stream at each prompt's last token, running about `tokens` tokens at a time."""

    def ends(batch: list[int]) -> Tensor:
        span = Span.of(anatomy, [rows[row] for row in batch])
        return span.last(run(span).streams[-1])

    batches, parts = zip(*halving(by_length([len(row) for row in rows], tokens), ends), strict=True)
    return torch.cat(parts)[upload([row for batch in batches for row in batch], anatomy.device).argsort()]
