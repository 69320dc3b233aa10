"""EAP and EAP-IG for one batch.

The model runs as usual, with no input of its own for any head. Gradients are taken at q, k, v and the MLP's
input, and each head's is then carried back through its weights and the norm's Jacobian.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from workbench.edges.batches import Batch
from workbench.edges.differences import Differences
from workbench.edges.graph import Graph
from workbench.models.anatomy import Block, wide
from workbench.models.forward import Heads, Stream, Trace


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
    scores = other.streams[0].new_zeros(rows, len(graph))
    table = None
    for run in tapped_runs(batch, steps):
        gradients = run.gradients(batch, run.inputs)
        if table is None:
            table = _differences(batch, graph, run.trace if steps is None else batch.clean)
            table = table.view(len(table), rows, -1).permute(1, 2, 0)
        for number, stage in enumerate(graph.stages):
            layer, is_mlp = divmod(number, 2)
            if layer == graph.layers or is_mlp:
                at_input = gradients[4 * layer + 3 * is_mlp].to(table.dtype)
            else:
                at_heads = gradients[4 * layer : 4 * layer + 3]
                at_input = _through_projections(anatomy.blocks[layer], run.trace.streams[layer], at_heads)
            by_row = at_input.reshape(stage.destinations, rows, -1).transpose(0, 1)
            scores[:, stage.edges] += torch.bmm(by_row, table[:, :, : stage.sources]).flatten(1)
        del run, gradients
    return scores.div_(steps or 1)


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
        stream = middle + mlp
        run.inputs += [q, k, v, branch]
        run.trace.streams.append(stream.detach())
        run.trace.z.append(z.detach())
        run.trace.mlp.append(mlp.detach())
    run.inputs.append(stream)
    return run


def _differences(batch: Batch, graph: Graph, clean: Trace) -> Float[Tensor, "source token width"]:
    other, blocks = batch.replacement, batch.span.anatomy.blocks
    differences = Differences(len(graph.nodes) - 1, other.streams[0], blocks[0].o.weight.dtype)
    differences.add_stream(clean.streams[0] - other.streams[0])
    for layer, block in enumerate(blocks):
        differences.add_heads(clean.z[layer] - other.z[layer], block.head_weights(graph.heads))
        differences.add_stream(clean.mlp[layer] - other.mlp[layer])
    return differences.table


def _through_projections(
    block: Block, stream: Stream, gradients: tuple[Heads, ...]
) -> Float[Tensor, "destination token width"]:
    """The gradient at each head's three inputs, before the norm.

    With u the standardised stream and s its scale factor, a gradient g at u is s (g - u (g . u) / width) at
    the stream, less its mean under LayerNorm. Scale, gain and mean are folded into the small operands.
    """
    norm, dtype = block.attn_norm, block.q.weight.dtype
    unit, factor = norm.standardise(stream.flatten(0, 1))
    unit = unit.to(dtype)
    heads, d_head = gradients[0].shape[2:]
    out = unit.new_empty(3 * heads, *unit.shape)
    for target, part, gradient in zip(out.split(heads), (block.q, block.k, block.v), gradients, strict=True):
        weight = part.weight.T * norm.gain.to(dtype)
        if norm.centred:
            weight -= weight.mean(-1, keepdim=True)
        weight = weight.unflatten(0, (-1, d_head))
        if len(weight) < heads:
            weight = weight.repeat_interleave(heads // len(weight), 0)
        scaled = (wide(gradient.flatten(0, 1)) * factor[..., None]).to(dtype)
        torch.bmm(scaled.transpose(0, 1), weight, out=target)
    along = torch.bmm(out.transpose(0, 1), unit[..., None]).transpose(0, 1)
    return out.addcmul_(along, unit, value=-1 / unit.shape[-1])
