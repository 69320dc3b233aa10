"""EAP and EAP-IG for one batch.

The model runs as usual, with no input of its own for any head. Gradients are taken at q, k, v and the MLP's
input, and each head's is then carried back through its weights and the norm's Jacobian.

With u the standardised stream and s its scale factor, a gradient g at u is s (g - u (g . u) / width) at the
stream, less its mean under LayerNorm. The first term is linear, so it is summed over EAP-IG's steps while it
is still as small as q, k and v. In the second, g . u is the gradient at q times q itself, and u is scored as
one more destination. So the large [head, token, width] gradient is written once and read once, for all steps.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.edges.batches import Batch
from workbench.edges.differences import Differences
from workbench.edges.graph import Graph, Stage
from workbench.edges.sizes import STEPS_AT_ONCE, layers_at_once
from workbench.kernels import bmm_into
from workbench.models.anatomy import Block, wide
from workbench.models.forward import Stream, Trace

_ALIGNED = 8  # a GPU's fast products need their output's rows in such multiples


@dataclass
class Tapped:
    """A run with a graph. `inputs` holds each layer's q, k, v and MLP input, then the logits' input."""

    trace: Trace
    inputs: list[Tensor] = field(default_factory=list)
    neurons: list[Float[Tensor, "batch position neuron"]] = field(default_factory=list)

    def gradients(self, batch: Batch, at: list[Tensor]) -> tuple[Tensor, ...]:
        with torch.enable_grad():
            values = batch.measure(batch.span.last(self.inputs[-1]))
            # A NaN value can have a finite gradient. Seeding with it lets the check on the scores see it.
            return torch.autograd.grad(values, at, 1 + 0 * values.detach())


def tapped_runs(batch: Batch, steps: int | None) -> Iterator[Tapped]:
    """The clean run for EAP; for EAP-IG, runs at `steps` embeddings from the corrupted towards the clean."""
    clean = batch.span.embed()
    if steps is None:
        yield _tapped(batch, clean)
        return
    start = batch.replacement.streams[0]
    for step in range(steps):
        yield _tapped(batch, start + step / steps * (clean - start))


@torch.no_grad()
def edge_scores(
    batch: Batch, graph: Graph, steps: int | None, *, by_position: bool = False
) -> Float[Tensor, "row edge"]:
    """Every edge's score for each pair or, with `by_position`, for each token of the batch's span."""
    other, anatomy = batch.replacement, batch.span.anatomy
    rows = batch.span.tokens.numel() if by_position else len(batch.rows)
    scores, runs, count = None, tapped_runs(batch, steps), steps or 1
    for done in range(0, count, STEPS_AT_ONCE):
        stages = [reader for block in anatomy.blocks for reader in (_HeadInputs(block), _Input())] + [
            _Input()
        ]
        for _ in range(min(STEPS_AT_ONCE, count - done)):
            trace = _add_run(batch, next(runs), stages)
        table = _differences(batch, graph, trace if steps is None else batch.clean)
        del trace
        scores = other.streams[-1].new_zeros(rows, len(graph)) if scores is None else scores
        # An MLP reads no source that the next layer's heads do not, so each product ends with heads.
        stride = 2 * layers_at_once(graph.layers)
        for numbers in np.split(np.arange(len(stages)), range(1 + stride, len(stages), stride)):
            _score([(graph.stages[number], stages[number]) for number in numbers], table, scores)
        del table, stages
    assert scores is not None
    return scores if count == 1 else scores.div_(count)


class _Input:
    """The gradient at an MLP's input or the logits', summed over steps."""

    rows = 1
    _total: Float[Tensor, "token width"] | None = None

    def add(self, gradient: Stream) -> None:
        self._total = gradient.flatten(0, 1) if self._total is None else self._total + gradient.flatten(0, 1)

    def write(self, target: Float[Tensor, "row token width"]) -> None:
        assert self._total is not None
        target[0].copy_(self._total)

    def score(self, products: Float[Tensor, "pair position row source"], scores: Tensor) -> None:
        scores += products.sum(1, dtype=scores.dtype)


class _HeadInputs:
    """The gradients at each head's q, k and v inputs. Its rows are those inputs, then each step's u."""

    def __init__(self, block: Block) -> None:
        self._block, self._parts = block, (block.q, block.k, block.v)
        bias = block.attn_norm.bias
        self._at_zero = [part.bias if bias is None else part(bias) for part in self._parts]
        self._scaled: list[Float[Tensor, "token head d_head"]] = []
        self._units: list[Float[Tensor, "token width"]] = []
        self._along: list[Float[Tensor, "token destination"]] = []

    @property
    def rows(self) -> int:
        return self._along[0].shape[1] + len(self._units)

    def add(self, stream: Stream, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        unit, factor = self._block.attn_norm.standardise(stream.flatten(0, 1))
        scaled, along = [gradient.flatten(0, 1) * factor[..., None] for gradient in gradients], []
        for gradient, output, zero in zip(scaled, outputs, self._at_zero, strict=True):
            output = output.flatten(0, 1)
            if zero is not None:
                output = wide(output) - _per_head(zero.view(-1, output.shape[-1]), output.shape[1])
            along.append((gradient * output).sum(-1))
        for gradient, earlier in zip(scaled, self._scaled, strict=False):
            gradient += earlier
        self._scaled = scaled
        self._along.append(torch.cat(along, 1) / -unit.shape[-1])
        self._units.append(unit.to(self._block.q.weight.dtype))

    def write(self, target: Float[Tensor, "row token width"]) -> None:
        norm, (_, heads, d_head) = self._block.attn_norm, self._scaled[0].shape
        for rows, part, gradient in zip(target.split(heads), self._parts, self._scaled, strict=False):
            weight = part.weight.T * norm.gain.to(target.dtype)
            if norm.centred:
                weight -= weight.mean(-1, keepdim=True)
            weight = _per_head(weight.unflatten(0, (-1, d_head)), heads)
            bmm_into(rows, gradient.to(target.dtype).transpose(0, 1), weight)
        for row, unit in zip(target[3 * heads :], self._units, strict=True):
            row.copy_(unit)

    def score(self, products: Float[Tensor, "pair position row source"], scores: Tensor) -> None:
        pairs, destinations, _ = scores.shape
        along = torch.stack(self._along, 1).to(scores.device).view(pairs, -1, destinations)
        with_units = products[:, :, destinations:].to(scores.dtype).flatten(1, 2)
        scores += products[:, :, :destinations].sum(1, dtype=scores.dtype).baddbmm_(along.mT, with_units)


def _per_head(x: Tensor, heads: int) -> Tensor:
    return x if len(x) == heads else x.repeat_interleave(heads // len(x), 0)


def _add_run(batch: Batch, run: Tapped, stages: Sequence[Any]) -> Trace:
    run.neurons.clear()
    gradients = list(run.gradients(batch, run.inputs))
    for number, stage in reversed(list(enumerate(stages))):  # from the end, freeing each layer's on the way
        if isinstance(stage, _HeadInputs):
            stage.add(run.trace.streams[number // 2], run.inputs[-3:], gradients[-3:])
            del run.inputs[-3:], gradients[-3:]
        else:
            stage.add(gradients.pop())
            del run.inputs[-1]
    return run.trace


def _score(
    stages: list[tuple[Stage, Any]],
    table: Float[Tensor, "source token width"],
    scores: Float[Tensor, "row edge"],
) -> None:
    """Several stages read the table together. A product for each token lets their sum be in float32."""
    sizes = [reader.rows for _, reader in stages]
    gradients = table.new_empty(sum(sizes), *table.shape[1:])
    for (_, reader), rows in zip(stages, gradients.split(sizes), strict=True):
        reader.write(rows)
    sources = table[: _aligned(stages[-1][0].sources)]
    products = torch.bmm(gradients.transpose(0, 1), sources.permute(1, 2, 0)).unflatten(0, (len(scores), -1))
    for (stage, reader), part in zip(stages, products.split(sizes, 2), strict=True):
        reader.score(
            part[..., : stage.sources], scores[:, stage.edges].unflatten(1, (stage.destinations, -1))
        )


def _aligned(count: int) -> int:
    return -(-count // _ALIGNED) * _ALIGNED


@torch.enable_grad()
def _tapped(batch: Batch, embedding: Stream) -> Tapped:
    span, anatomy = batch.span, batch.span.anatomy
    stream = embedding.detach().requires_grad_()
    run = Tapped(Trace([stream.detach()], [], []))
    for layer, block in enumerate(anatomy.blocks):
        q, k, v = map(span.per_query_head, span.project(block, stream))
        written, z = block.attn_out(span.attend(layer, q, k, v))
        middle = stream + written
        branch = (stream if anatomy.parallel else middle).view_as(stream)  # gets the MLP's gradient alone
        run.neurons.append(block.neurons(branch))
        mlp = block.mlp_out(run.neurons[-1])
        stream = (middle + mlp).to(anatomy.reader(layer + 1))
        run.inputs += [q, k, v, branch]
        run.trace.streams.append(stream.detach())
        run.trace.z.append(z.detach())
        run.trace.mlp.append(mlp.detach())
    run.inputs.append(stream)
    return run


def _differences(batch: Batch, graph: Graph, clean: Trace) -> Float[Tensor, "source token width"]:
    other, blocks = batch.replacement, batch.span.anatomy.blocks
    sources = len(graph.nodes) - 1
    differences = Differences(_aligned(sources), other.streams[-1], blocks[0].o.weight.dtype)
    differences.table[sources:].zero_()
    differences.add_stream(clean.streams[0] - other.streams[0])
    for layer, block in enumerate(blocks):
        differences.add_heads(clean.z[layer] - other.z[layer], block.head_weights(graph.heads))
        differences.add_stream(clean.mlp[layer] - other.mlp[layer])
    return differences.table
