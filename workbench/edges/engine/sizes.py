"""How much memory the edge engine needs, and the batches that follow from it. Nothing here reads a weight."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch

from workbench.edges.graph import Graph
from workbench.inputs.prompts import batched
from workbench.models.edits import edits_on
from workbench.models.model import Model
from workbench.models.pairs import EncodedPairs
from workbench.models.predict import unfused_queries

Extent = tuple[int, int]  # the tokens to patch, and the shared tokens before them

IG_STEPS = 5
STEPS_AT_ONCE = 8  # of EAP-IG, that are scored together
TOKENS_AT_ONCE = 256  # of a prompt, that are scored together
LEARNING_BATCH = 12
_KEPT_BYTES = 800e6
_HOST_BUFFERS = 250_000_000  # of the matrix libraries


@dataclass(frozen=True)
class EdgeJob:
    """`kind` is `patching`, `learning`, `gradients` (at `steps` points, for EAP-IG), or `scoring`. That is
    `gradients` for edges alone, which becomes `recomputing` where memory is short.
    """

    kind: str = "patching"
    steps: int | None = None
    extra: int = 0  # bytes that the caller holds for each token
    patterns: bool = False  # whether it keeps attention patterns
    sources: int | None = None  # how many a patched run replaces at most, if that is known
    readers: int | None = None  # and how many of a layer's inputs read them


def layers_at_once(layers: int) -> int:
    """How many layers' inputs share one product with the table of differences."""
    return max(1, layers // 8)


def extents(pairs: EncodedPairs, replacement: str) -> list[Extent]:
    cuts = [pair.cut if replacement == "counterfactual" else 0 for pair in pairs.rows]
    return [
        (max(len(pair.clean), len(pair.corrupted)) - cut, cut)
        for pair, cut in zip(pairs.rows, cuts, strict=True)
    ]


class Sizes:
    """The bytes that a model's passes hold at their peak. `benchmarks/planner.py` checks them."""

    def __init__(self, model: Model, readouts: int = 1) -> None:
        self._branches, self._logits = readouts > 1, readouts * model.shape.vocabulary  # of one pair, at most
        self.shape, self.placement = shape, placement = model.shape, model.placement
        self.graph = Graph(shape.layers, shape.heads, shape.parallel, shape.width)
        self.narrow, self.wide = model.dtype.itemsize, max(4, model.dtype.itemsize)
        self.budget = model.batch_budget()
        self.room_to_keep = min(max(_KEPT_BYTES, self.budget / 4), 2.5 * self.budget)
        self._layers = {device: placement.layers.count(device) for device in placement.devices}
        self._room = {device: model._batch_room(device) for device in placement.devices}
        self._edits, self._queries = edits_on(model.bridge), unfused_queries(model)
        self.pair = cache(self._pair)

    def _layer_runs(self, rest: int, start: int) -> tuple[int, int]:
        """In one layer: what a run of a pair wrote, and its prefix's keys and values."""
        shape = self.shape
        trace = rest * (2 * shape.width * self.wide + shape.heads * shape.d_head * self.narrow)
        return trace, 2 * start * shape.kv_heads * shape.d_head * self.narrow

    def kept(self, rest: int, start: int) -> int:
        """What a pair holds between loops: its clean, corrupted and replacement runs, and its logits."""
        trace, prefix = self._layer_runs(rest, start)
        return self.shape.layers * ((2 if start else 3) * trace + prefix) + self._logits * self.wide

    def _saved(self, job: EdgeJob, tokens: int, keys: int) -> int:
        """What one layer leaves for the backward pass: its norms' inputs, its attention and its neurons."""
        shape, narrow, wide = self.shape, self.narrow, self.wide
        inner, queries = shape.heads * shape.d_head, tokens if job.patterns else min(tokens, self._queries)
        padded = keys if keys <= 2 * tokens else tokens  # the queries and their output
        attention = ((2 * padded + 2 * keys) * inner + (padded < keys) * tokens * keys) * narrow
        neurons = (3 if shape.gated else 1) * shape.neurons * narrow
        return (
            attention
            + queries * keys * shape.heads * (wide + narrow)
            + tokens * (3 * shape.width * wide + neurons)
        )

    def _pair(
        self, job: EdgeJob, rest: int, start: int, pick: Callable[..., int] = max, count: int = 1
    ) -> dict[torch.device, int]:
        """One pair's share of a batch of `count`."""
        shape, narrow, wide, edits = self.shape, self.narrow, self.wide, self._edits
        width, heads, inner = shape.width, shape.heads, shape.heads * shape.d_head
        trace, prefix = self._layer_runs(rest, start)
        runs = (2 if start else 3) * trace + prefix + job.patterns * 3 * rest * (start + rest) * heads * wide
        saved = self._saved(job, rest, start + rest)
        passing = (
            5 * saved // 2 + (start > 0 or self._branches) * rest * (start + rest) * 2 * wide
        )  # and a mask
        table = rest * len(self.graph.nodes) * width * narrow
        own_inputs = rest * 3 * heads * width * wide
        logits = 4 * self._logits * wide
        # The peak is that of the worst phase. Each has bytes a layer, on each device, and on the home device.
        if job.kind == "patching":
            if job.sources is not None and job.readers is not None and not edits.between_nodes:
                table = table * job.sources // len(self.graph.nodes)
                own_inputs = own_inputs * job.readers // (3 * heads)
            phases = [
                (runs + trace + prefix, passing, 0),
                (runs + 2 * trace, passing + 4 * own_inputs, table + logits),
            ]
        elif job.kind == "learning":
            phases = [(runs + saved + 2 * own_inputs, passing + 4 * own_inputs, 2 * table + 2 * logits)]
        else:
            steps = min(job.steps or 1, STEPS_AT_ONCE)
            part = rest if edits.sums or rest <= TOKENS_AT_ONCE else -(-TOKENS_AT_ONCE // count)
            gradients = rest * (3 * inner * narrow + width * wide)
            summed = rest * ((3 * inner + width) * wide + steps * width * narrow)
            rows = layers_at_once(shape.layers) * (3 * heads + 1 + steps) + 3 * heads
            scoring = part * rows * (width + len(self.graph.nodes)) * narrow + len(self.graph) * wide
            earlier = summed + trace if job.steps else 0
            phases = [
                (runs + saved + gradients + earlier, passing, logits),
                (
                    runs + summed,
                    own_inputs * part // rest * (len(self._layers) > 1),
                    table * part // rest + scoring,
                ),
            ]
            if job.kind == "recomputing":  # one layer has a graph, and a few have gradients
                each = passing + gradients + (layers_at_once(shape.layers) + 1) * summed
                phases = [(runs + bool(job.steps) * trace, each, phases[1][2] + logits)]
            if edits.cuts is not None:  # every head has an input of its own, and every token all the scores
                by_token = rest * len(self.graph) * wide
                phases = [
                    (layer + 4 * own_inputs, each, home + by_token + 2 * table)
                    for layer, each, home in phases
                ]
        if start:  # the prefix runs before all else
            phases.append((prefix, 2 * self._saved(job, start, start), 0))
        return {
            device: pick(
                layers * layer + each + home * (device == self.placement.home) + rest * job.extra
                for layer, each, home in phases
            )
            for device, layers in self._layers.items()
        }

    def fitted(self, job: EdgeJob, batch: Sequence[Extent]) -> EdgeJob:
        """The job as this batch is to do it. Cut edges need every layer's output in one run."""
        can = job.kind == "scoring" and self._edits.cuts is None
        return replace(job, kind="recomputing") if can and self._is_short(job, batch) else job

    def _is_short(self, job: EdgeJob, batch: Sequence[Extent]) -> bool:
        return any(size > self._room[device] for device, size in self._stored(job, batch).items())

    def recompute(self, job: EdgeJob) -> bool:
        """Count all memory as short from now on. True if that is new, and the job can do with less."""
        had, self._room = any(self._room.values()), dict.fromkeys(self._room, 0)
        return had and self.fitted(job, [(1, 0)]) != job

    def tighten(self) -> None:
        """After running out of memory."""
        self.budget, self._room = self.budget / 2, {device: room / 2 for device, room in self._room.items()}

    def batch(self, job: EdgeJob, batch: Sequence[Extent]) -> dict[torch.device, int]:
        return self._stored(self.fitted(job, batch), batch)

    def _stored(self, job: EdgeJob, batch: Sequence[Extent]) -> dict[torch.device, int]:
        """Every pair of a batch is padded to its longest prefix and its longest rest."""
        rests, starts = zip(*batch, strict=True)
        return {
            device: len(batch) * size
            for device, size in self.pair(job, max(rests), max(starts), max, len(batch)).items()
        }

    def footprint(self, job: EdgeJob, batch: Sequence[Extent]) -> dict[torch.device, int]:
        """What a batch takes from each device, with copies of a layer's weights and the allocator's waste.

        The host's allocator holds on to the small blocks of one phase while the next takes new large ones.
        """
        rests, starts = zip(*batch, strict=True)
        copies = 3 * self.shape.heads * self.shape.d_head * self.shape.width * self.narrow
        on_host = self.placement.home.type == "cpu"
        sizes = self.pair(
            self.fitted(job, batch), max(rests), max(starts), sum if on_host else max, len(batch)
        )
        return {
            device: len(batch) * size + copies + on_host * _HOST_BUFFERS for device, size in sizes.items()
        }

    def bucket(
        self, job: EdgeJob, order: Sequence[int], found: Sequence[Extent], size: int | None
    ) -> list[list[int]]:
        """Batches of `size` or within the budget, from row numbers in the order of their extents."""
        if size is not None:
            return [list(order[start : start + size]) for start in range(0, len(order), size)]

        def cost(rest: int, start: int) -> int:
            return max(self.pair(job, rest, start).values())

        def fits(count: int, padded: tuple[int, ...], own: tuple[int, ...]) -> bool:
            full = (count + 1) * cost(own[0], max(padded[1], own[1])) > self.budget
            return not full and not (own[0] > padded[0] and count * cost(*padded) > self.budget / 4)

        return list(batched(order, found, fits))

    def totals(self, groups: np.ndarray) -> int:
        """Running sums for every edge, and the sum of each group of pairs until it is complete."""
        unfinished = sum(count > 1 for count in Counter(groups.tolist()).values())
        return len(self.graph) * (6 * 8 + unfinished * self.wide)
