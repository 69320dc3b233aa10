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
from itertools import chain
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from workbench.edges.engine.batches import PairBatch
from workbench.edges.engine.patching import wiring_for
from workbench.edges.engine.plans import Differences
from workbench.edges.engine.sizes import STEPS_AT_ONCE, TOKENS_AT_ONCE, layers_at_once
from workbench.edges.engine.wiring import Crossing, crossings_of
from workbench.edges.graph import Graph, Stage
from workbench.models import points as at
from workbench.models.anatomy import Block, wide
from workbench.models.backward import Backward
from workbench.models.forward import Resume, Tap, Trace, Wiring, read_points, run, trace
from workbench.models.token_batch import Stream, TokenBatch
from workbench.runtime.kernels import bmm_into, upload

Embedding = Callable[[Stream], Stream]  # from the clean one

_ALIGNED = 8  # a GPU's fast products need their output's rows in such multiples


@dataclass
class Tapped:
    """A run with a graph. `inputs` holds, for each stage, the tensors at which its gradients are taken."""

    trace: Trace = field(init=False)
    inputs: list[list[Tensor]] = field(default_factory=list)
    watched: dict[at.Point, Tensor] = field(default_factory=dict)

    def gradients(self, batch: PairBatch, at: list[Tensor]) -> tuple[Tensor, ...]:
        with torch.enable_grad():
            values, seed = _seeded(batch, self.trace.end)
            return torch.autograd.grad(values, at, seed)

    def slopes(self, batch: PairBatch) -> dict[at.Point, Tensor]:
        """The gradient at each watched point."""
        return dict(zip(self.watched, self.gradients(batch, list(self.watched.values())), strict=True))


def tapped_runs(
    batch: PairBatch, steps: int | None, watch: Collection[at.Point] = (), rule: Backward | None = None
) -> Iterator[Tapped]:
    """The clean run for EAP; for EAP-IG, runs at `steps` embeddings from the corrupted towards the clean."""
    return (_tapped(batch.tokens, embedding, watch, rule) for embedding in _embeddings(batch, steps))


def _embeddings(batch: PairBatch, steps: int | None) -> list[Embedding]:
    if steps is None:
        return [lambda clean: clean]
    return [partial(batch.replacement.streams[0].lerp, weight=step / steps) for step in range(steps)]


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
    tokens, cuts, embeddings = batch.tokens, batch.tokens.edits.cuts, _embeddings(batch, steps)
    rows = tokens.ids.numel() if by_position or cuts is not None else len(batch.rows)
    scores = batch.replacement.streams[-1].new_zeros(rows, len(graph))
    if batch.recomputes:
        for embedding in embeddings:
            _score_by_layer(batch, graph, embedding if steps else None, rule, scores)
    else:
        for done in range(0, len(embeddings), STEPS_AT_ONCE):
            stages = _readers(tokens, graph, rule)
            for embedding in embeddings[done : done + STEPS_AT_ONCE]:
                clean = _add_run(batch, embedding, rule, stages)
            clean = clean if steps is None else batch.clean
            _add_scores(batch, graph, clean, stages, _scored_together(graph, tokens, clean), scores)
            del clean, stages
    if cuts is not None:  # a cut edge carries its source only at the tokens that the cut spares
        for held, spared in cuts.left(np.arange(len(graph)), tokens.place):
            scores[:, upload(np.flatnonzero(held), scores.device)] *= spared.flatten()[:, None]
        scores = scores if by_position else scores.unflatten(0, tokens.ids.shape).sum(1)
    return scores.div_(steps) if steps else scores


def _readers(tokens: TokenBatch, graph: Graph, rule: Backward | None) -> list[Any]:
    """What gathers each stage's gradients."""
    blocks, opened = (tokens if rule is None else rule.on(tokens)).anatomy.blocks, _opened(tokens)
    return [
        _Inputs() if n % 2 or n in opened or n == 2 * graph.layers else _HeadInputs(blocks[n // 2])
        for n in range(len(graph.stages))
    ]


def _add_scores(
    batch: PairBatch,
    graph: Graph,
    clean: Trace,
    stages: Sequence[Any],
    groups: list[np.ndarray],
    scores: Float[Tensor, "row edge"],
) -> None:
    """One buffer serves every product: a CPU takes longer to map new memory than to fill it."""
    tokens, crossings = batch.tokens, crossings_of(graph, batch.tokens.edited, clean)
    parts, layers = (
        _parts(tokens.ids.shape, whole=bool(crossings)),
        min(graph.layers, groups[-1][-1] // 2 + 1),
    )
    sources = _aligned(graph.first_head(layers))
    rows = sources + max(sum(stages[number].rows for number in numbers) for numbers in groups)
    size = rows * parts[0][1].stop * graph.width
    room = scores.new_empty(size, dtype=tokens.anatomy.blocks[0].q.weight.dtype)
    for pairs, part in parts:
        own = room[: rows * (part.stop - part.start) * graph.width].view(rows, -1, graph.width)
        table, into = own[:sources], scores[pairs if len(scores) == len(batch.rows) else part]
        _differences(batch, layers, clean, part, table)
        for numbers in groups:
            while crossings and crossings[0].stop <= graph.stages[numbers[0]].sources:
                _cross(table, crossings.pop(0), batch.replacement)
            _score([(graph.stages[n], stages[n]) for n in numbers], part, table, own[sources:], into)


def _parts(shape: torch.Size, whole: bool) -> list[tuple[slice, slice]]:
    """Pairs and their tokens. A score is a sum over tokens, so a long prompt needs no table of them all."""
    pairs, length = shape
    if whole or length <= TOKENS_AT_ONCE:
        return [(slice(pairs), slice(0, pairs * length))]
    return [
        (slice(pair, pair + 1), slice(pair * length + at, pair * length + min(length, at + TOKENS_AT_ONCE)))
        for pair in range(pairs)
        for at in range(0, length, TOKENS_AT_ONCE)
    ]


def _opened(tokens: TokenBatch) -> set[int]:
    """The stages whose heads do not all read the plain norm of one stream."""
    edits = tokens.edits
    plans = [] if edits.cuts is None else edits.cuts.plans(tokens.anatomy.device)
    cut = {stage for plan in plans for stage in plan.reads if stage % 2 == 0} - {2 * tokens.anatomy.layers}
    return cut | {2 * layer for layer, kind in edits.points if kind == at.ATTN_NORM}


def _scored_together(graph: Graph, tokens: TokenBatch, clean: Trace) -> list[np.ndarray]:
    """An MLP reads no source that the next layer's heads do not, so each product ends with heads."""
    stride, sources = 2 * layers_at_once(graph.layers), [stage.sources for stage in graph.stages]
    crossed = np.searchsorted(
        sources, [crossing.stop for crossing in crossings_of(graph, tokens.edited, clean)]
    ).tolist()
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

    def write(self, tokens: slice, target: Float[Tensor, "row token width"]) -> None:
        assert self._total is not None
        target.copy_(self._total[:, tokens])

    def score(
        self, tokens: slice, products: Float[Tensor, "pair position row source"], scores: Tensor
    ) -> None:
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

    def write(self, tokens: slice, target: Float[Tensor, "row token width"]) -> None:
        norm, (_, heads, d_head) = self._block.attn_norm, self._scaled[0].shape
        for rows, part, gradient in zip(target.split(heads), self._parts, self._scaled, strict=False):
            weight = part.weight.T * norm.gain.to(target.dtype)
            if norm.centred:
                weight -= weight.mean(-1, keepdim=True)
            weight = _per_head(weight.unflatten(0, (-1, d_head)), heads)
            bmm_into(rows, gradient[tokens].to(target.dtype).transpose(0, 1), weight)
        for row, unit in zip(target[3 * heads :], self._units, strict=True):
            row.copy_(unit[tokens])

    def score(
        self, tokens: slice, products: Float[Tensor, "pair position row source"], scores: Tensor
    ) -> None:
        pairs, destinations, _ = scores.shape
        along = (
            torch.stack([x[tokens] for x in self._along], 1).to(scores.device).view(pairs, -1, destinations)
        )
        with_units = products[:, :, destinations:].to(scores.dtype).flatten(1, 2)
        scores += products[:, :, :destinations].sum(1, dtype=scores.dtype).baddbmm_(along.mT, with_units)


def _per_head(x: Tensor, heads: int) -> Tensor:
    return x if len(x) == heads else x.repeat_interleave(heads // len(x), 0)


def _add_run(batch: PairBatch, embedding: Embedding, rule: Backward | None, stages: Sequence[Any]) -> Trace:
    own = _tapped(batch.tokens, embedding, (), rule)
    gradients = list(own.gradients(batch, list(chain(*own.inputs))))
    own.trace.end = own.trace.end.detach()
    _hand_over(own.inputs, gradients, own.trace.streams, stages, 0)
    return own.trace


def _score_by_layer(
    batch: PairBatch, graph: Graph, embedding: Embedding | None, rule: Backward | None, scores: Tensor
) -> None:
    """Each layer runs again on the way back, and is scored as soon as it has its gradients."""
    tokens, clean, slope = batch.tokens if rule is None else rule.on(batch.tokens), batch.clean, None
    stages, groups = _readers(batch.tokens, graph, rule), _scored_together(graph, tokens, clean)
    streams = clean.streams if embedding is None else trace(tokens, _starting(embedding)).streams
    for layer in reversed(range(graph.layers)):
        own, stream, after = Tapped(), streams[layer].detach().requires_grad_(), (layer + 1, at.RESID_PRE)
        with torch.enable_grad():
            (tap, wiring), resume = _taps(own, tokens, (), rule), Resume(layer, at.RESID_PRE, stream)
            if slope is None:
                out, slope = _seeded(batch, tokens.read(run(tokens, tap, wiring=wiring, resume=resume)))
            else:
                out = read_points(tokens, [after], tap, resume, wiring)[after]
        slope, *gradients = torch.autograd.grad(out, [stream, *chain(*own.inputs)], slope)
        _hand_over(own.inputs, gradients, streams, stages, 2 * layer)
        while groups and groups[-1][0] >= 2 * layer:
            _add_scores(batch, graph, clean, stages, groups[-1:], scores)
            del stages[groups.pop()[0] :]


def _hand_over(
    inputs: list[list[Tensor]],
    gradients: list[Tensor],
    streams: list[Stream],
    stages: Sequence[Any],
    first: int,
) -> None:
    """To the stages from `first` on. It goes from the end, and frees each one's tensors on the way."""
    while inputs:
        own = inputs.pop()
        number = first + len(inputs)
        stages[number].add(streams[number // 2], own, gradients[-len(own) :])
        del gradients[-len(own) :]


def _starting(embedding: Embedding) -> Tap:
    return lambda layer, kind, x: (
        embedding(x).detach().requires_grad_() if (layer, kind) == (0, at.RESID_PRE) else x
    )


def _seeded(batch: PairBatch, end: Float[Tensor, "readout width"]) -> tuple[Tensor, Tensor]:
    """A NaN value can have a finite gradient. Seeding with it lets the check on the scores see it."""
    values = batch.measure(end)
    return values, 1 + 0 * values.detach()


def _score(
    stages: list[tuple[Stage, Any]],
    tokens: slice,
    table: Float[Tensor, "source token width"],
    room: Float[Tensor, "row token width"],
    scores: Float[Tensor, "row edge"],
) -> None:
    """Several stages read the table together. A product for each token lets their sum be in float32."""
    sizes = [reader.rows for _, reader in stages]
    gradients = room[: sum(sizes)]
    for (_, reader), rows in zip(stages, gradients.split(sizes), strict=True):
        reader.write(tokens, rows)
    sources = table[: _aligned(stages[-1][0].sources)]
    products = torch.bmm(
        rearrange(gradients, "row token width -> token row width"),
        rearrange(sources, "source token width -> token width source"),
    ).unflatten(0, (len(scores), -1))
    for (stage, reader), part in zip(stages, products.split(sizes, 2), strict=True):
        reader.score(
            tokens, part[..., : stage.sources], scores[:, stage.edges].unflatten(1, (stage.destinations, -1))
        )


def _aligned(count: int) -> int:
    return -(-count // _ALIGNED) * _ALIGNED


@torch.enable_grad()
def _tapped(
    tokens: TokenBatch, embedding: Embedding, watch: Collection[at.Point], rule: Backward | None
) -> Tapped:
    own, tokens = Tapped(), tokens if rule is None else rule.on(tokens)
    (tap, wiring), start = _taps(own, tokens, watch, rule), _starting(embedding)
    patterns = [point for point in watch if point[1] in at.PATTERNS]
    own.trace = trace(
        tokens, lambda layer, kind, x: tap(layer, kind, start(layer, kind, x)), watch=patterns, wiring=wiring
    )
    return own


def _taps(
    own: Tapped, tokens: TokenBatch, watch: Collection[at.Point], rule: Backward | None
) -> tuple[Tap, Wiring | None]:
    """What fills `own` with the tensors at which gradients are taken."""
    opened = _opened(tokens)

    def tap(layer: int, kind: str, x: Tensor) -> Tensor:
        if kind in at.PROJECTED and 2 * layer not in opened:
            x = tokens.per_query_head(x)  # each copy has a gradient of its own
            own.inputs.append([x]) if kind == at.PROJECTED[0] else own.inputs[-1].append(x)
        elif kind in (at.HEAD_INPUTS, at.MLP_INPUT, at.LOGITS_INPUT):
            x = x.view_as(x)  # gets this reader's gradient alone
            own.inputs.append([x])
        if (layer, kind) in watch:
            x = own.watched[layer, kind] = x.view_as(x)  # the pass goes on from a new tensor
        return x if rule is None else rule.tap(tokens.anatomy.blocks[layer], kind, x)

    return tap, wiring_for(tokens, Graph.of(tokens.anatomy), opened=opened) if opened else None


def _differences(
    batch: PairBatch, layers: int, clean: Trace, tokens: slice, table: Float[Tensor, "source token width"]
) -> None:
    """Fill `table` with what the input and the first `layers` write at these tokens, clean less replaced."""
    other, anatomy = batch.replacement, batch.tokens.anatomy

    def between(ours: Tensor, theirs: Tensor) -> Tensor:
        return (ours.flatten(0, 1)[tokens] - theirs.flatten(0, 1)[tokens])[None]

    first = between(clean.streams[0], other.streams[0])
    differences = Differences(table, first.shape)
    table[1 + layers * (anatomy.heads + 1) :].zero_()
    differences.add_stream(first)
    for layer, block in enumerate(anatomy.blocks[:layers]):
        differences.add_heads(between(clean.z[layer], other.z[layer]), block.head_weights(anatomy.heads))
        differences.add_stream(between(clean.mlp[layer], other.mlp[layer]))
