"""EAP and EAP-IG for one batch, and EAP under other rules for the backward pass.

The model runs as usual, with no input of its own for any head. Gradients are taken at q, k, v and the MLP's
input, and each head's is then carried back through its weights and the norm's Jacobian.

With u the standardised stream and s its scale factor, a gradient g at u is s (g - u (g . u) / width) at the
stream, less its mean under LayerNorm. The first term is linear, so it is summed over EAP-IG's steps while it
is still as small as q, k and v. In the second, g . u is the gradient at q times q itself, and u is scored as
one more destination. So the large [head, token, width] gradient is written once and read once, for all steps.

That holds only where q is the weights times the norm of the one stream. In a layer whose norm is edited, or
whose heads have edges cut, each head gets an input of its own and autograd does the work.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from workbench.edges.engine.batches import PairBatch
from workbench.edges.engine.patching import wiring_for
from workbench.edges.engine.plans import Differences
from workbench.edges.engine.sizes import STEPS_AT_ONCE, layers_at_once
from workbench.edges.engine.wiring import Crossing, crossings_of
from workbench.edges.graph import Graph, Stage
from workbench.models import points as at
from workbench.models.anatomy import Block, wide
from workbench.models.backward import Backward
from workbench.models.forward import Trace, trace
from workbench.models.token_batch import Stream, TokenBatch
from workbench.runtime.kernels import bmm_into, upload

_ALIGNED = 8  # a GPU's fast products need their output's rows in such multiples


@dataclass
class Tapped:
    """A run with a graph. `inputs` holds, for each stage, the tensors at which its gradients are taken."""

    trace: Trace = field(init=False)
    inputs: list[list[Tensor]] = field(default_factory=list)
    watched: dict[at.Point, Tensor] = field(default_factory=dict)

    def gradients(self, batch: PairBatch, at: list[Tensor]) -> tuple[Tensor, ...]:
        with torch.enable_grad():
            values = batch.measure(self.trace.end)
            # A NaN value can have a finite gradient. Seeding with it lets the check on the scores see it.
            return torch.autograd.grad(values, at, 1 + 0 * values.detach())

    def slopes(self, batch: PairBatch) -> dict[at.Point, Tensor]:
        """The gradient at each watched point."""
        return dict(zip(self.watched, self.gradients(batch, list(self.watched.values())), strict=True))


def tapped_runs(
    batch: PairBatch, steps: int | None, watch: Collection[at.Point] = (), rule: Backward | None = None
) -> Iterator[Tapped]:
    """The clean run for EAP; for EAP-IG, runs at `steps` embeddings from the corrupted towards the clean."""
    if steps is None:
        yield _tapped(batch.tokens, lambda clean: clean, watch, rule)
        return
    start = batch.replacement.streams[0]
    for step in range(steps):
        yield _tapped(batch.tokens, partial(start.lerp, weight=step / steps), watch, rule)


@torch.no_grad()
def edge_scores(
    batch: PairBatch,
    graph: Graph,
    steps: int | None,
    rule: Backward | None = None,
    *,
    by_position: bool = False,
) -> Float[Tensor, "row edge"]:
    """Every edge's score for each pair or, with `by_position`, for each token of the batch."""
    tokens, other, cuts = batch.tokens, batch.replacement, batch.tokens.edits.cuts
    rows = tokens.ids.numel() if by_position or cuts is not None else len(batch.rows)
    scores, runs, count, opened = None, tapped_runs(batch, steps, (), rule), steps or 1, _opened(tokens)
    blocks = (tokens if rule is None else rule.on(tokens)).anatomy.blocks
    for done in range(0, count, STEPS_AT_ONCE):
        stages = [
            _Inputs()
            if number % 2 or number in opened or number == 2 * graph.layers
            else _HeadInputs(blocks[number // 2])
            for number in range(len(graph.stages))
        ]
        for _ in range(min(STEPS_AT_ONCE, count - done)):
            clean = _add_run(batch, next(runs), stages)
        clean = clean if steps is None else batch.clean
        table, crossings = _differences(batch, graph, clean), crossings_of(graph, tokens.edited, clean)
        del clean
        scores = other.streams[-1].new_zeros(rows, len(graph)) if scores is None else scores
        for numbers in _scored_together(graph, crossings):
            while crossings and crossings[0].stop <= graph.stages[numbers[0]].sources:
                _cross(table, crossings.pop(0), other)
            _score([(graph.stages[number], stages[number]) for number in numbers], table, scores)
        del table, stages
    assert scores is not None
    if cuts is not None:  # a cut edge carries its source only at the tokens that the cut spares
        for held, spared in cuts.left(np.arange(len(graph)), tokens.place):
            scores[:, upload(np.flatnonzero(held), scores.device)] *= spared.flatten()[:, None]
        scores = scores if by_position else scores.unflatten(0, tokens.ids.shape).sum(1)
    return scores if count == 1 else scores.div_(count)


def _opened(tokens: TokenBatch) -> set[int]:
    """The stages whose heads do not all read the plain norm of one stream."""
    edits = tokens.edits
    plans = [] if edits.cuts is None else edits.cuts.plans(tokens.anatomy.device)
    cut = {stage for plan in plans for stage in plan.reads if stage % 2 == 0} - {2 * tokens.anatomy.layers}
    return cut | {2 * layer for layer, kind in edits.points if kind == at.ATTN_NORM}


def _scored_together(graph: Graph, crossings: list[Crossing]) -> list[np.ndarray]:
    """An MLP reads no source that the next layer's heads do not, so each product ends with heads."""
    stride, sources = 2 * layers_at_once(graph.layers), [stage.sources for stage in graph.stages]
    crossed = np.searchsorted(sources, [crossing.stop for crossing in crossings]).tolist()
    return np.split(np.arange(len(sources)), sorted({*range(1 + stride, len(sources), stride), *crossed}))


def _cross(table: Float[Tensor, "source token width"], crossing: Crossing, other: Trace) -> None:
    """Leave in the table what gets through an edit when each source alone is patched."""
    for row in table[crossing.first : crossing.stop]:
        row.copy_(crossing.carry(-row.view_as(crossing.before)).flatten(0, 1)).neg_()
    table[0] -= crossing.by_prompt(other).flatten(0, 1).to(table)


class _Inputs:
    """The gradients at an MLP's input, the logits' or each head's own, summed over steps."""

    _total: Float[Tensor, "row token width"] | None = None

    @property
    def rows(self) -> int:
        assert self._total is not None
        return len(self._total)

    def add(self, stream: Stream, inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        gradient = gradients[0].reshape(-1, stream.shape[:2].numel(), stream.shape[2])
        self._total = gradient if self._total is None else self._total + gradient

    def write(self, target: Float[Tensor, "row token width"]) -> None:
        assert self._total is not None
        target.copy_(self._total)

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
        scales = self._block.attn_norm.eps is not None and not self._block.attn_norm.frozen
        self._along.append(torch.cat(along, 1) / (-unit.shape[-1] if scales else torch.inf))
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


def _add_run(batch: PairBatch, run: Tapped, stages: Sequence[Any]) -> Trace:
    gradients = list(run.gradients(batch, [x for inputs in run.inputs for x in inputs]))
    run.trace.end = run.trace.end.detach()
    for number, stage in reversed(list(enumerate(stages))):  # from the end, freeing each layer's on the way
        count = len(run.inputs[-1])
        stage.add(run.trace.streams[number // 2], run.inputs.pop(), gradients[-count:])
        del gradients[-count:]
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
    products = torch.bmm(
        rearrange(gradients, "row token width -> token row width"),
        rearrange(sources, "source token width -> token width source"),
    ).unflatten(0, (len(scores), -1))
    for (stage, reader), part in zip(stages, products.split(sizes, 2), strict=True):
        reader.score(
            part[..., : stage.sources], scores[:, stage.edges].unflatten(1, (stage.destinations, -1))
        )


def _aligned(count: int) -> int:
    return -(-count // _ALIGNED) * _ALIGNED


@torch.enable_grad()
def _tapped(
    tokens: TokenBatch,
    embedding: Callable[[Stream], Stream],
    watch: Collection[at.Point],
    rule: Backward | None,
) -> Tapped:
    """A run that starts from `embedding(the clean one)`."""
    run, opened, tokens = Tapped(), _opened(tokens), tokens if rule is None else rule.on(tokens)

    def tap(layer: int, kind: str, x: Tensor) -> Tensor:
        if (layer, kind) == (0, at.RESID_PRE):
            x = embedding(x).detach().requires_grad_()
        elif kind in at.PROJECTED and 2 * layer not in opened:
            x = tokens.per_query_head(x)  # each copy has a gradient of its own
            run.inputs.append([x]) if kind == at.PROJECTED[0] else run.inputs[-1].append(x)
        elif kind in (at.HEAD_INPUTS, at.MLP_INPUT, at.LOGITS_INPUT):
            x = x.view_as(x)  # gets this reader's gradient alone
            run.inputs.append([x])
        if (layer, kind) in watch:
            x = run.watched[layer, kind] = x.view_as(x)  # the pass goes on from a new tensor
        return x if rule is None else rule.tap(tokens.anatomy.blocks[layer], kind, x)

    wiring = wiring_for(tokens, Graph.of(tokens.anatomy), opened=opened) if opened else None
    run.trace = trace(tokens, tap, wiring=wiring)
    return run


def _differences(batch: PairBatch, graph: Graph, clean: Trace) -> Float[Tensor, "source token width"]:
    other, blocks = batch.replacement, batch.tokens.anatomy.blocks
    sources = len(graph.nodes) - 1
    differences = Differences(
        _aligned(sources), other.streams[-1].shape, blocks[0].q.weight.dtype, other.end.device
    )
    differences.table[sources:].zero_()
    differences.add_stream(clean.streams[0] - other.streams[0])
    for layer, block in enumerate(blocks):
        differences.add_heads(clean.z[layer] - other.z[layer], block.head_weights(graph.heads))
        differences.add_stream(clean.mlp[layer] - other.mlp[layer])
    return differences.table
