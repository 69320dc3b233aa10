"""The forward pass: one block, and one loop over blocks. It fires no hooks.

At each point the model's edits apply first. Then an analysis's tap sees the value, and the pass goes on with
what the tap returns. Tracing, gradients, patching, caching and gates are all taps.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from workbench.models import points as at
from workbench.models.anatomy import Anatomy, Experts, Linear, wide
from workbench.models.closed import Closed
from workbench.models.edits import unedited
from workbench.models.points import OUTSIDE, Enough, Point, Site
from workbench.models.token_batch import Heads, Packed, Prefix, Prompts, Stream, TokenBatch
from workbench.runtime.kernels import upload

Tap = Callable[[int, str, Tensor], Tensor]
Final = Float[Tensor, "batch position width"]  # after the final norm


class Own(NamedTuple):
    """How far the inputs of some of a stage's destinations lie from the stream that the others read."""

    destinations: Int[np.ndarray, " destination"]
    offsets: Float[Tensor, "destination batch position width"]


class Wiring(Protocol):
    """A tap that supplies the nodes' inputs. Stage `2 * layer` is that layer's heads, q before k and v; the
    next is its MLP, and the last is the logits.
    """

    def note(self, layer: int, kind: str, x: Tensor) -> None: ...

    def inputs(self, stage: int, stream: Stream) -> tuple[Stream, Own | None]: ...

    @property
    def needed(self) -> Collection[int] | None:
        """If no node reads the present stream, the stages whose outputs it hands on. Only those run."""


class Resume(NamedTuple):
    """The stream as a tap saw it on entering or leaving a layer, so with that point's edits already made."""

    layer: int
    kind: str
    stream: Stream


def run(
    batch: TokenBatch | Packed,
    tap: Tap | None = None,
    *,
    wiring: Wiring | None = None,
    resume: Resume | None = None,
    watch: Collection[Point] = (),
) -> Final:
    """`resume` saves the layers before it, in which `tap` must change nothing.

    Cut edges need the outputs of those layers, so under them the pass starts from the tokens all the same.
    Attention is fused, so `tap` sees only the patterns that are in `watch`.
    """
    if batch.edits.cuts is not None:
        wiring, resume = wiring or batch.edits.cuts.wiring(batch.anatomy, batch.edited), None
    with unedited():  # a module of transformers that the pass calls would fire the edits' hooks too
        return _Pass(batch, tap, wiring, watch).run(resume)


def read_out(
    batch: TokenBatch, tap: Tap | None = None, *, wiring: Wiring | None = None, resume: Resume | None = None
) -> Float[Tensor, "readout width"]:
    """`batch.read(run(...))`, with the last layer's output computed at the read-out alone where it can be."""
    if can_read_alone(batch):
        *earlier, last = batch.anatomy.blocks
        batch = batch.on(replace(batch.anatomy, blocks=(*earlier, last.writing_only_at(batch.readout))))
    return batch.read(run(batch, tap, wiring=wiring, resume=resume))


def can_read_alone(batch: TokenBatch) -> bool:
    """Not in 16 bits, where a product of another shape would round too far from the run it is set against."""
    anatomy, last = batch.anatomy, batch.anatomy.layers - 1
    edited = any(layer == last or kind == at.FINAL for layer, kind in batch.edits.points)
    if isinstance(anatomy, Closed) or anatomy.pooled or edited:
        return False
    return anatomy.blocks[last].q.weight.itemsize >= 4 and len(batch.readout) < batch.ids.numel()


class _Pass:
    def __init__(
        self, batch: TokenBatch | Packed, tap: Tap | None, wiring: Wiring | None, watch: Collection[Point]
    ) -> None:
        self.batch, self.anatomy, self.tap, self.wiring = batch, batch.anatomy, tap, wiring
        self.patterns = {layer for layer, kind in watch if kind in at.PATTERNS}
        self.needed = None if wiring is None else wiring.needed
        self.edited = batch.edits.points

    def run(self, resume: Resume | None) -> Final:
        anatomy = self.anatomy
        if isinstance(anatomy, Closed):
            return anatomy.run(self.batch.ids, self.site)
        if resume is None:
            stream = wide(self.site(OUTSIDE, at.EMBED, anatomy.embedding(self.batch.ids)))
            if anatomy.learned_positions is not None:
                stream = stream + anatomy.learned_positions[self.batch.positions]
            start, entered = 0, False
        else:
            stream, entered = self.show(*resume), resume.kind == at.RESID_PRE
            start = resume.layer + (not entered)
        for layer in range(start, anatomy.layers):
            if layer > start or not entered:
                stream = self.site(layer, at.RESID_PRE, stream.to(anatomy.reader(layer)))
            stream = self.site(layer, at.RESID_POST, self.block(layer, stream))
        stream = self.input(2 * anatomy.layers, stream.to(anatomy.device))
        stream = self.show(OUTSIDE, at.LOGITS_INPUT, stream)
        final = self.site(OUTSIDE, at.FINAL, anatomy.final_norm(stream))
        if anatomy.pooled and isinstance(self.batch, TokenBatch):
            counted = self.batch.content[..., None]
            return (final * counted).cumsum(1) / counted.cumsum(1).clamp(min=1)
        return final

    def block(self, layer: int, stream: Stream) -> Stream:
        block, site, needed = self.anatomy.blocks[layer], partial(self.site, layer), self.needed
        shared, moved, middle = None, None, stream
        if needed is None or 2 * layer in needed:
            shared, own = (stream, None) if self.wiring is None else self.wiring.inputs(2 * layer, stream)
            normed, moved = self.tapped(layer, at.ATTN_NORM, block.attn_norm(shared))
            show = partial(self.show, layer, at.WEIGHTS) if layer in self.patterns else None
            projected = self.project(layer, shared, normed, moved, own)
            z = site(at.Z, self.batch.attend(layer, *projected, partial(site, at.PATTERN), show))
            if needed is None:
                written, heads = block.attn_out(z)
                if (other := self.show(layer, at.HEADS, heads)) is not heads:
                    written = block.from_heads(other)
                middle = stream + site(at.ATTN_OUT, written)
            else:
                self.show(layer, at.HEADS, z if block.attn_post_norm is None else block.attn_out(z)[1])
        if needed is not None and 2 * layer + 1 not in needed:
            return stream
        if not self.anatomy.parallel:
            stream = middle = site(at.RESID_MID, middle)

        read = self.show(layer, at.MLP_INPUT, self.input(2 * layer + 1, stream))
        if block.mlp_norm is not block.attn_norm:
            normed = site(at.MLP_NORM, block.mlp_norm(read))
        elif read is not shared:
            normed = _plus(self.edit(layer, at.ATTN_NORM, block.mlp_norm(read)), moved)
        out = wide(self.feed_forward(layer, normed))
        return middle + site(at.MLP_OUT, out if block.mlp_post_norm is None else block.mlp_post_norm(out))

    def feed_forward(self, layer: int, normed: Stream) -> Stream:
        mlp, site = self.anatomy.blocks[layer].feed_forward, partial(self.site, layer)
        normed = self.show(layer, at.GATE_INPUT, normed)
        if isinstance(mlp, Experts):
            return mlp(normed)
        normed = normed.to(mlp.gate.weight.dtype)
        hidden = self.show(layer, at.ACTIVATION, mlp.activation(site(at.PRE, mlp.gate(normed))))
        if mlp.up is not None:
            hidden = hidden * site(at.UP, mlp.up(normed))
        return mlp.down(site(at.POST, hidden))

    def project(
        self, layer: int, shared: Stream, normed: Stream, moved: Stream | None, own: Own | None
    ) -> tuple[Heads, Heads, Heads]:
        """Queries, keys and values. Only the heads in `own` get an input of their own."""
        block, heads, batch = self.anatomy.blocks[layer], self.anatomy.heads, self.batch
        normed, ports, chosen, inputs = normed.to(block.q.weight.dtype), np.empty(0), np.empty(0), ()
        if own is not None:
            streams = block.attn_norm(
                self.show(layer, at.HEAD_INPUTS, shared + own.offsets.to(shared.device))
            )
            streams = batch.edited.each((layer, at.ATTN_NORM), streams) if self.edited else streams
            ports, chosen = np.divmod(own.destinations, heads)
            inputs = _plus(streams, moved).to(normed.dtype).split(np.bincount(ports, minlength=3).tolist())
        projected = []
        for port, (part, kind) in enumerate(zip((block.q, block.k, block.v), at.QKV, strict=True)):
            mine = chosen[ports == port]
            if len(mine) < heads:
                common = x = part(normed).unflatten(-1, (-1, self.anatomy.d_head))
            if len(mine):
                x = self.own_heads(part, inputs[port], mine)
                if len(mine) < heads:
                    x = batch.per_query_head(common).index_copy(2, upload(mine, x.device), x)
            x = self.show(layer, at.PROJECTED[port], x)
            groups = part.weight.shape[1] // self.anatomy.d_head
            if len(mine) and groups < heads and self.tap is not None:
                x = self.edit(layer, kind, x)  # a tap sees each group's mean, and moves all its copies alike
                mean = x.unflatten(2, (groups, -1)).mean(3)
                shown = self.show(layer, kind, mean)
                x = x if shown is mean else x + batch.per_query_head(shown - mean)
            else:
                x = self.site(layer, kind, x)
            x = x if block.clip is None else x.clamp(-block.clip, block.clip)
            projected.append(self.show(layer, at.ATTENDING[port], x))
        q, k, v = projected
        return q, k, v

    def own_heads(
        self, part: Linear, inputs: Float[Tensor, "head batch position width"], heads: np.ndarray
    ) -> Heads:
        weight = rearrange(
            part.weight, "width (head d_head) -> head width d_head", d_head=self.anatomy.d_head
        )
        owners = heads // (self.anatomy.heads // len(weight))
        values = torch.bmm(inputs.flatten(1, 2), pick(weight.mT, 0, owners).mT)
        if part.bias is not None:
            values = values + pick(part.bias.view(len(weight), 1, -1), 0, owners)
        return rearrange(values, "head (batch at) d_head -> batch at head d_head", batch=inputs.shape[1])

    def input(self, stage: int, stream: Stream) -> Stream:
        """What an MLP or the logits read."""
        shared, own = (stream, None) if self.wiring is None else self.wiring.inputs(stage, stream)
        return shared if own is None else shared + own.offsets[0].to(shared.device)

    def site(self, layer: int, kind: str, x: Tensor) -> Tensor:
        if (layer, kind) in self.edited:
            x = self.edit(layer, kind, self.show(layer, at.BEFORE + kind, x))
        return self.show(layer, kind, x)

    def tapped(self, layer: int, kind: str, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """`site`, and what the tap added, for the readers that have an input of their own."""
        x = self.edit(layer, kind, x)
        shown = self.show(layer, kind, x)
        return shown, None if shown is x else shown - x

    def edit(self, layer: int, kind: str, x: Tensor) -> Tensor:
        return self.batch.edited((layer, kind), x) if (layer, kind) in self.edited else x

    def show(self, layer: int, kind: str, x: Tensor) -> Tensor:
        if self.tap is not None:
            x = self.tap(layer, kind, x)
        if self.wiring is not None:
            self.wiring.note(layer, kind, x)
        return x


def _plus(x: Tensor, change: Tensor | None) -> Tensor:
    return x if change is None else x + change


def pick(x: Tensor, dim: int, index: np.ndarray) -> Tensor:
    """`x` at `index` along `dim`, with no copy when the index is a plain run."""
    if (np.diff(index) == 1).all():
        return x.narrow(dim, int(index[0]), len(index))
    return x.index_select(dim, upload(index, x.device))


@dataclass
class Trace:
    """What one run wrote to the residual stream. `streams[layer]` enters that layer; the last one leaves.

    `seen` has the points that were asked for, and each edited sum before and after its edits. `end` is the
    final norm's output at the read-out. Each tensor is on its layer's device, and the last on the logits'.
    """

    streams: list[Stream] = field(default_factory=list)
    z: list[Heads] = field(default_factory=list)
    mlp: list[Stream] = field(default_factory=list)
    seen: dict[Point, Tensor] = field(default_factory=dict)
    end: Float[Tensor, "readout width"] = field(init=False)

    def middle(self, layer: int) -> Stream:
        """The stream after a layer's attention, in a run where no sum is edited."""
        return self.streams[layer + 1].to(self.mlp[layer].device) - self.mlp[layer]


def trace(
    batch: TokenBatch,
    tap: Tap | None = None,
    *,
    watch: Collection[Point] = (),
    wiring: Wiring | None = None,
) -> Trace:
    """Run, and keep what `tap` lets through. Only `end` keeps its gradient."""
    anatomy, found = batch.anatomy, Trace()
    edited = [*batch.edits.sums, *{(OUTSIDE, at.FINAL)}.intersection(batch.edits.points)]
    wanted = {*watch, *edited, *((layer, at.BEFORE + kind) for layer, kind in edited)}
    lists = {at.RESID_PRE: found.streams, at.HEADS: found.z, at.MLP_OUT: found.mlp}

    def record(layer: int, kind: str, x: Tensor) -> Tensor:
        x = x if tap is None else tap(layer, kind, x)
        if kind in lists:
            lists[kind].append(x.detach())
        elif (layer + 1, kind) == (anatomy.layers, at.RESID_POST):
            found.streams.append(x.detach().to(anatomy.device))
        if (layer, kind) in wanted:
            found.seen[layer, kind] = x.detach()
        return x

    found.end = batch.read(run(batch, record, wiring=wiring, watch=watch))
    return found


def read_points(
    batch: TokenBatch,
    points: Collection[Point],
    tap: Tap | None = None,
    resume: Resume | None = None,
    wiring: Wiring | None = None,
) -> dict[Point, Tensor]:
    """The values at `points`, in a run that ends at the last of them."""
    found: dict[Point, Tensor] = {}
    wanted = set(points)

    def record(layer: int, kind: str, x: Tensor) -> Tensor:
        x = x if tap is None else tap(layer, kind, x)
        if (layer, kind) in wanted:
            found[layer, kind] = x
            if len(found) == len(wanted):
                raise Enough
        return x

    with suppress(Enough):
        run(batch, record, wiring=wiring, resume=resume, watch=wanted)
    return found


@torch.no_grad()
def activations(batch: TokenBatch, sites: Sequence[Site]) -> dict[str, Tensor]:
    """Each site's activation, by its name."""
    points = [(site.point[0], at.HEADS) if site.kind == at.RESULT else site.point for site in sites]
    found = read_points(batch, points)

    def value(site: Site, point: Point) -> Tensor:
        x = found[point]
        return site.part(batch.anatomy.blocks[point[0]].head_outputs(x) if site.kind == at.RESULT else x)

    return {site.name: value(site, point) for site, point in zip(sites, points, strict=True)}


def run_prefix(anatomy: Anatomy, prompts: Prompts, cuts: Sequence[int]) -> Prefix | None:
    """Run each distinct start once, with no work spent on padding outside attention."""
    if not any(cuts):
        return None
    starts = [anatomy.prompt(each).read_at((), length=cut) for each, cut in zip(prompts, cuts, strict=True)]
    by_row = anatomy.edits().by_row
    keys = [(start, start.row if by_row else None) for start in starts]
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    packed = Packed(TokenBatch.of(anatomy, [start for start, _ in numbers]))
    with suppress(Enough):
        run(packed)
    prefix = packed.prefix
    return prefix if len(numbers) == len(keys) else prefix.take([numbers[key] for key in keys])
