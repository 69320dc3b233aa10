"""The patched forward pass. Evaluation, exact effects, curves and learned masks are all this one function.

Each input reads the residual stream plus share x (replacement - present output) over its sources. The
stream itself, the skip path, is never edited.
"""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.edges.batches import Batch
from workbench.edges.differences import Differences
from workbench.edges.plans import Plan, Read
from workbench.kernels import upload
from workbench.models.anatomy import Block
from workbench.models.forward import Heads, Span, Stream


def patched(batch: Batch, plan: Plan) -> Float[Tensor, "batch width"]:
    """What the logits read at each prompt's last token. Differentiable in the plan's shares."""
    span, other, graph = batch.span, batch.replacement, plan.graph
    anatomy, logits = span.anatomy, 2 * graph.layers
    # Up to its first patch the run is the clean one, and that is not computed again.
    first = 0 if plan.replaces_rest else min(plan.reads, default=logits)
    differences = Differences(len(plan.sources), other.streams[-1], anatomy.blocks[0].o.weight.dtype)
    listed = np.zeros(len(graph.nodes), dtype=bool)
    listed[plan.sources] = True

    def reads(stage: int, base: Stream) -> Stream:
        read = plan.reads.get(stage)
        if read is None:
            return base
        return base + differences.mix(read.weights, read.slots).to(base.device).view_as(base)

    stream = batch.clean.streams[first // 2] if first else span.embed()
    if listed[0]:
        differences.add_stream(other.streams[0] - (batch.clean.streams[0] if first else stream))
    for layer, block in enumerate(anatomy.blocks):
        stage, node = 2 * layer, graph.first_head(layer)
        if stage >= first:
            base = other.streams[layer] if plan.replaces_rest else stream
            written, z = block.attn_out(
                span.attend(layer, *_project(span, block, base, plan.reads.get(stage), differences))
            )
            middle = stream + written
        else:
            z = batch.clean.z[layer]
        heads = np.flatnonzero(listed[node : node + graph.heads])
        if len(heads):
            differences.add_heads(
                _pick(other.z[layer] - z, 2, heads), _pick(block.head_weights(graph.heads), 0, heads)
            )
        if stage + 1 >= first:
            if stage < first:
                middle = batch.clean.middle(layer)
            if plan.replaces_rest:
                base = other.streams[layer] if graph.parallel else other.middle(layer)
            else:
                base = stream if graph.parallel else middle
            mlp = block.mlp(reads(stage + 1, base))
            stream = (middle + mlp).to(anatomy.reader(layer + 1))
        else:
            mlp = batch.clean.mlp[layer]
        if listed[node + graph.heads]:
            differences.add_stream(other.mlp[layer] - mlp)
    return span.last(reads(logits, other.streams[-1] if plan.replaces_rest else stream))


def _project(
    span: Span, block: Block, base: Stream, read: Read | None, differences: Differences
) -> list[Heads]:
    """Queries, keys and values. Only the heads that have a patched input get an input of their own."""
    if read is None:
        return list(span.project(block, base))
    anatomy, dtype = span.anatomy, block.q.weight.dtype
    mixed = differences.mix(read.weights, read.slots).to(block.device)
    inputs = block.attn_norm(base.flatten(0, 1) + mixed).to(dtype)
    ports, heads = np.divmod(read.destinations, anatomy.heads)
    shared = block.attn_norm(base) if len(heads) < 3 * anatomy.heads else base
    projected = []
    own_inputs = inputs.split(np.bincount(ports, minlength=3).tolist())
    for port, (part, own) in enumerate(zip((block.q, block.k, block.v), own_inputs, strict=True)):
        chosen = heads[ports == port]
        if len(chosen) < anatomy.heads:
            out = span.per_query_head(part(shared).unflatten(-1, (-1, anatomy.d_head)))
        if len(chosen):
            weight = part.weight.T.unflatten(0, (-1, anatomy.d_head))
            owners = chosen // (anatomy.heads // len(weight))
            values = torch.bmm(own, _pick(weight, 0, owners).mT)
            if part.bias is not None:
                values = values + _pick(part.bias.view(len(weight), 1, -1), 0, owners)
            values = values.transpose(0, 1).unflatten(0, base.shape[:2])
            whole = len(chosen) == anatomy.heads
            out = values if whole else out.index_copy(2, upload(chosen, out.device), values)
        projected.append(out)
    return projected


def _pick(x: Tensor, dim: int, index: np.ndarray) -> Tensor:
    """`x` at `index` along `dim`, with no copy when the index is a plain run."""
    if (np.diff(index) == 1).all():
        return x.narrow(dim, int(index[0]), len(index))
    return x.index_select(dim, upload(index, x.device))
