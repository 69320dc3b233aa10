"""The runs behind an explanation, on one batch: what each node does, and the interventions that test it.

Whole prompts are watched. An intervention adds a change to one node's output, and reruns only what follows
the pairs' shared prefix and the node's layer.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.edges.engine.batches import PairBatch
from workbench.edges.engine.gradients import tapped_runs
from workbench.edges.engine.patching import patched
from workbench.edges.engine.plans import PatchPlan
from workbench.edges.explain.parts import END, Direct, qk_parts, qk_terms, unit_gain
from workbench.edges.graph import Graph
from workbench.edges.places import Spans
from workbench.models import points as at
from workbench.models.anatomy import Anatomy, Mlp, wide
from workbench.models.edits import per_token
from workbench.models.forward import Resume, Trace, run, trace
from workbench.models.metrics import Metric
from workbench.models.token_batch import pad
from workbench.runtime.kernels import upload, wide_linear

Pattern = Float[Tensor, "batch query key"]
Change = Float[Tensor, "batch position size"]  # of a head's z, or of another node's output

RELATIONS = ("itself", "duplicate", "induction", "previous")
TOKENS = 5  # at each end of the vocabulary
_UNEMBEDDED = 128  # rows at once


@dataclass(frozen=True)
class Node:
    """A source of the graph. `neurons` is 0 unless it is a dense MLP."""

    name: str
    number: int
    layer: int
    head: int | None
    neurons: int

    @classmethod
    def of(cls, anatomy: Anatomy, number: int) -> "Node":
        name, (layer, head) = Graph.of(anatomy).nodes[number], divmod(number - 1, anatomy.heads + 1)
        if head < anatomy.heads:
            return cls(name, number, layer, head, 0)
        mlp = anatomy.blocks[layer].feed_forward
        return cls(
            name, number, max(layer, 0), None, len(mlp.down.weight) if number and isinstance(mlp, Mlp) else 0
        )

    @property
    def point(self) -> at.Point:
        return self.layer, at.HEADS if self.head is not None else at.MLP_OUT if self.number else at.RESID_PRE

    @property
    def inside(self) -> list[at.Point]:
        kinds = (*at.ATTENDING, at.WEIGHTS) if self.head is not None else (at.POST,) * bool(self.neurons)
        return [(self.layer, kind) for kind in kinds]

    def own(self, x: Tensor) -> Tensor:
        return wide(x if self.head is None else x[:, :, self.head])

    def plus(self, x: Tensor, change: Change) -> Tensor:
        moved = (self.own(x) + change).to(x)
        return moved if self.head is None else x.select_scatter(moved, 2, self.head)


@dataclass(frozen=True)
class Choice:
    """Where a node seems to act: at the spans `positions`, from a head's `sources` or by an MLP's `neurons`.

    The first position and the first source lead. `control` are as many other neurons.
    """

    direct: bool  # whether its effect seems to go straight to the logits
    positions: tuple[int, ...]
    sources: tuple[int, ...] = ()
    neurons: tuple[int, ...] = ()
    control: tuple[int, ...] = ()


class Watched:
    """A batch of whole prompts, run clean and corrupted. `rows` are its pairs among all of them."""

    def __init__(self, batch: PairBatch, rows: list[int], spans: Spans, nodes: Sequence[Node]) -> None:
        self.batch, self.rows, self.tokens, self.anatomy = batch, rows, batch.tokens, batch.tokens.anatomy
        self.clean, self.corrupted = batch.watch({END}.union(*({n.point, *n.inside} for n in nodes)))
        self.direct = Direct(batch, batch.clean)
        self._spans = F.one_hot(spans.of_batch(rows, self.tokens) + 1, len(spans.names) + 1)[..., 1:]
        turned = (replace(p, clean=p.corrupted, corrupted=p.clean) for p in spans.pairs.take(rows).rows)
        self._homes = pad([pair.counterparts() for pair in turned], self.anatomy.device)[0]

    def spans(self, node: Node) -> Float[Tensor, "batch position span"]:
        return self._spans.to(self.change(node))

    def change(self, node: Node) -> Change:
        return node.own(self.corrupted[node.point]) - node.own(self.clean[node.point])

    def attention(self, node: Node) -> tuple[Pattern, Pattern]:
        """On clean and on corrupted prompts, both at the clean prompts' positions."""
        clean, other = (node.own(seen[node.layer, at.WEIGHTS]) for seen in (self.clean, self.corrupted))
        homes = self._homes.to(other.device)[:, None].expand_as(other)
        return clean, torch.zeros_like(clean).scatter_add(2, homes, other)

    def values(self, node: Node, rested: bool = False) -> list[Float[Tensor, "batch key d_head"]]:
        """Clean and corrupted. If `rested`, less the value on which a head rests when it finds nothing."""
        point = node.layer, at.ATTENDING[2]
        both = [node.own(self.tokens.per_query_head(seen[point])) for seen in (self.clean, self.corrupted)]
        return (
            [x - both[0][:, :1] for x in both]
            if rested and self.anatomy.blocks[node.layer].sinks is None
            else both
        )

    def survey(self, nodes: Sequence[Node]) -> Iterator[Float[Tensor, "batch ..."]]:
        """For each node, estimates to choose from. Four tables by position and source: its total effect, its
        direct one, and its clean and corrupted attention. Then each neuron's effect, and the size of the
        change in its write.
        """
        points = [point for node in nodes for point in (node.point, *node.inside[: bool(node.neurons)])]
        slopes = next(tapped_runs(self.batch, None, points)).slopes(self.batch)
        for node in nodes:
            spans, direct = self.spans(node), self.direct.slope().to(self.change(node))
            if node.head is None:
                effects = [-(x * self.change(node)).sum(-1) for x in (slopes[node.point], direct)]
                tables = [torch.diag_embed((x[..., None] * spans).sum(1)) for x in effects]
                tables += [torch.zeros_like(table) for table in tables]
            else:
                weights = wide(self.anatomy.blocks[node.layer].head_weights(self.anatomy.heads)[node.head])
                (clean, other), (ours, theirs) = self.attention(node), self.values(node, rested=True)
                both = node.own(slopes[node.point]), direct @ weights.T
                by_token = [clean * (x @ ours.mT) - other * (x @ theirs.mT) for x in both]
                tables = [spans.mT @ x @ spans for x in (*by_token, clean, other)]
            yield torch.stack(tables, 1)
            if node.neurons:
                point = node.layer, at.POST
                change = (wide(self.clean[point]) - self.corrupted[point]) * spans.sum(2, keepdim=True)
                lengths = wide(self.anatomy.blocks[node.layer].mlp.down.weight.norm(dim=1))
                yield torch.stack([(change * slopes[point]).sum(1), change.abs().sum(1) * lengths], 1)

    def changes(self, node: Node, choice: Choice) -> list[Change | None]:
        """What corrupting adds to a node's output: all of it, its route alone, and then a head's pattern and
        its values, or an MLP's chosen neurons and their control.
        """
        whole, here = self.change(node), self._within(node, choice.positions)[..., None]
        if node.head is None:
            sets = (choice.neurons, choice.control)
            return [whole, whole * here, *(self._by_neurons(node, some) if some else None for some in sets)]
        (clean, other), (ours, theirs) = self.attention(node), self.values(node)
        there = self._within(node, choice.sources)[:, None]
        rested = self.values(node, rested=True)
        route = here * ((other * there) @ rested[1] - (clean * there) @ rested[0])
        parts = route, (other - clean) @ ours, clean @ (theirs - ours)
        return [whole, *(self._by_z(node, part) for part in parts)]

    def _by_z(self, node: Node, change: Change) -> Change:
        """A change that attention makes, after any edit of z and any norm of the layer's output."""
        values = self.tokens.per_query_head(self.clean[node.layer, at.ATTENDING[2]])
        weights = self.clean[node.layer, at.WEIGHTS].to(values)
        z = einsum(weights, values, "batch query head key, batch key head d -> batch query head d")
        block = self.anatomy.blocks[node.layer]
        both = (self.tokens.edited((node.layer, at.Z), x) for x in (z, node.plus(z, change)))
        before, after = (node.own(block.attn_out(x)[1] if block.attn_post_norm else x) for x in both)
        return after - before

    def _by_neurons(self, node: Node, neurons: Sequence[int]) -> Change:
        block, point = self.anatomy.blocks[node.layer], (node.layer, at.POST)
        index = upload(neurons, self.clean[point].device)
        out = wide(block.mlp.down(self.clean[point].index_copy(2, index, self.corrupted[point][:, :, index])))
        out = out if block.mlp_post_norm is None else block.mlp_post_norm(out)
        return self.tokens.edited(node.point, out) - self.clean[node.point]

    def looks(self, node: Node, choice: Choice) -> tuple[Float[Tensor, "batch column"], Tensor]:
        """A head's attention from its position: to each span, clean and corrupted, and to each of `RELATIONS`
        within its sources. Then its attention to each relation from the other positions that have one, and
        the token of its first source that gets the most.
        """
        spans, (clean, other) = self.spans(node), self.attention(node)
        here, there = self._mean_over(node, choice)[:, None], spans[:, None, :, choice.sources[0]]
        routed = clean * self._within(node, choice.sources)[:, None]
        related = [(here @ (routed * mask.to(clean))).sum(2) for mask in self._relations]
        most = (here @ (clean * there)).argmax(2).to(self.anatomy.device)
        by_span = [(here @ pattern @ spans)[:, 0] for pattern in (clean, other)]
        others = (spans.sum(2) - self._within(node, choice.positions))[..., None]
        for mask in self._relations:
            keys = mask[..., 1:].to(clean) * others  # any head rests on the first token
            related.append((clean[..., 1:] * keys).sum((1, 2))[:, None] / keys.amax(2).sum(1, True).clamp(1))
        return torch.cat([*by_span, *related], 1), self.tokens.ids.gather(1, most)

    def qk(self, node: Node, choice: Choice) -> Float[Tensor, "batch query_part key_part"]:
        """The terms of the score of a head's first source, less the attention-weighted mean of all scores."""
        assert node.head is not None
        clean, there = self.attention(node)[0], self.spans(node)[:, None, :, choice.sources[0]]
        target, every = (F.normalize(x, 1, 2, eps=1e-30) for x in (clean * there, clean))
        weights = (target - every * target.sum(2, keepdim=True)) * self._mean_over(node, choice)[..., None]
        return qk_terms(*qk_parts(self.tokens, self.batch.clean, node.layer, node.head), weights)

    def promoted(self, plan: Sequence[tuple[Node, Choice]]) -> Iterator[Int[Tensor, "batch token"]]:
        """The tokens that each node's change at its position raises most, then lowers most, or -1."""
        writes = unit_gain(self.anatomy.final_norm, torch.stack([self._write(*each) for each in plan]))
        for some in writes.split(max(1, _UNEMBEDDED // len(self.rows))):
            logits = wide_linear(some, self.anatomy.unembed.weight, None)
            ids = torch.cat([logits.topk(TOKENS, largest=side).indices for side in (True, False)], 2)
            yield from ids.where(logits.any(2, keepdim=True), -1)

    def _write(self, node: Node, choice: Choice) -> Float[Tensor, "batch width"]:
        write = -(self._mean_over(node, choice)[:, None] @ self.change(node))[:, 0]
        if node.head is not None:
            write = write @ wide(self.anatomy.blocks[node.layer].head_weights(self.anatomy.heads)[node.head])
        return write.to(self.anatomy.device)

    def _mean_over(self, node: Node, choice: Choice) -> Float[Tensor, "batch position"]:
        return F.normalize(self._within(node, choice.positions), 1, 1)

    def _within(self, node: Node, chosen: Sequence[int]) -> Float[Tensor, "batch position"]:
        spans = self.spans(node)
        return spans[:, :, upload(chosen, spans.device)].sum(2)

    @cached_property
    def _relations(self) -> list[Bool[Tensor, "batch query key"]]:
        ids, places = self.tokens.ids, self.tokens.positions
        back = places[:, :, None] - places[:, None]
        copies = (ids[:, :, None] == ids[:, None]) & (back > 0)
        return [back == 0, copies, F.pad(copies, (1, -1)) & (back > 0), back == 1]


class Trials:
    """The same pairs from their first difference on, with one node's output changed."""

    def __init__(self, metric: Metric, rows: list[int], nodes: Sequence[Node]) -> None:
        self.batch = batch = PairBatch(metric, rows, None)
        self.tokens, self._graph = batch.tokens, Graph.of(metric.anatomy)
        self._patterns = [
            (n, at.WEIGHTS) for n in range(min(node.layer for node in nodes), metric.anatomy.layers)
        ]
        self.intact = batch.measure(batch.clean.end)

    def total(self, node: Node, change: Change, *, frozen: bool = False) -> Float[Tensor, " batch"]:
        """The fall in the metric. If `frozen`, all heads attend as they did."""
        clean, change = self._unfused if frozen else self.batch.clean, self._rest(change)

        def tap(layer: int, kind: str, x: Tensor) -> Tensor:
            if (layer, kind) == node.point:
                return node.plus(x, change)
            return clean.seen[layer, kind] if frozen and (layer, kind) in self._patterns else x

        resume = Resume(node.layer, at.RESID_PRE, clean.streams[node.layer])
        if not frozen:
            return self.intact - self.batch.measure(self.batch.changed(tap, resume))
        end = self.tokens.read(run(self.tokens, tap, resume=resume, watch=self._patterns))
        return self.batch.measure(clean.end) - self.batch.measure(end)

    @cached_property
    def _unfused(self) -> Trace:
        """The clean run by the arithmetic of a frozen trial, which goes through the patterns."""
        return trace(
            self.tokens, lambda _, kind, x: x.view_as(x) if kind == at.WEIGHTS else x, watch=self._patterns
        )

    def direct(self, node: Node, change: Change) -> Float[Tensor, " batch"]:
        """The fall in the metric when only the logits see the change."""
        clean = self.batch.clean
        donor = Trace(list(clean.streams), list(clean.z), list(clean.mlp), clean.seen)
        outputs = {at.HEADS: donor.z, at.MLP_OUT: donor.mlp, at.RESID_PRE: donor.streams}[node.point[1]]
        outputs[node.layer], donor.end = node.plus(outputs[node.layer], self._rest(change)), clean.end
        self.batch.replacement = donor
        edge = self._graph.index([f"{node.name}->logits"])
        plan = PatchPlan.removing(self._graph, edge, self.tokens.anatomy.device)
        return self.intact - self.batch.measure(patched(self.batch, plan))

    def _rest(self, change: Change) -> Change:
        columns = self.tokens.columns.to(change.device)
        return change.take_along_dim(per_token(columns, change), 1)
