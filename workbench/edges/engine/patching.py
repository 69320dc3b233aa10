"""The patched forward pass. Evaluation, exact effects, curves and learned masks all rest on it."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.base.progress import progress
from workbench.edges.engine.batches import PairBatch, PairBatches
from workbench.edges.engine.plans import PatchPlan
from workbench.edges.engine.setup import over_pairs
from workbench.edges.engine.sizes import EdgeJob
from workbench.edges.engine.wiring import Crossing, Offsets, Patch, Rerouting, TablePatch, plus
from workbench.edges.graph import Edges, Graph
from workbench.models.forward import Resume, Trace, pick, read_out
from workbench.models.points import BEFORE, FINAL, HEADS, MLP_OUT, OUTSIDE, RESID_POST, RESID_PRE
from workbench.models.token_batch import Heads, Stream, TokenBatch, pad
from workbench.results.intervals import Estimate, across_draws, ratio_interval
from workbench.runtime.kernels import upload
from workbench.runtime.mapping import Found

Ends = Float[Tensor, "readout width"]


class Start(NamedTuple):
    """A run that another equals until it enters `layer`."""

    run: Trace
    layer: int


def patched(batch: PairBatch, plan: PatchPlan, start: Start | None = None, keep: Trace | None = None) -> Ends:
    """The final norm's output at the read-out. Differentiable in the plan's shares."""
    tokens, other = batch.tokens, batch.replacement
    at_final = (OUTSIDE, FINAL) in tokens.edits.points
    if tokens.edits.between_nodes:
        plan = plan.from_present(tokens.anatomy.device)
    patch = _Replaced(batch, plan)
    end = rerouted(batch, patch, other if plan.replaces_rest else None, start, keep)
    if at_final and (shares := patch.input_shares(2 * plan.graph.layers)) is not None:
        # As in `Crossing.by_prompt`, though no stream goes on from here.
        again = tokens.edited((OUTSIDE, FINAL), other.seen[OUTSIDE, BEFORE + FINAL])
        end = end + tokens.read(shares[0]) * (other.end - tokens.read(again))
    return end


def rerouted(
    batch: PairBatch,
    patch: Patch,
    rest: Trace | None = None,
    start: Start | None = None,
    keep: Trace | None = None,
) -> Ends:
    """Up to its first patch the run is the clean one, and that is not computed again; nor is a later `start`.

    `keep` is filled with as much as another run needs to start from this one.
    """
    tokens, plan, resume = batch.tokens, patch.plan, None
    wiring = wiring_for(tokens, plan.graph, patch, rest=rest)

    def tap(layer: int, kind: str, x: Tensor) -> Tensor:
        if keep is not None and (kind in (HEADS, MLP_OUT, RESID_POST) or (layer, kind) == (0, RESID_PRE)):
            {HEADS: keep.z, MLP_OUT: keep.mlp}.get(kind, keep.streams).append(x)
        return x

    if (start or plan.first_layer) and rest is None and not tokens.edits.sums and tokens.edits.cuts is None:
        earlier, first = start or Start(batch.clean, plan.first_layer)
        wiring.note(0, RESID_PRE, tap(0, RESID_PRE, earlier.streams[0]))
        for layer in range(first):
            wiring.note(layer, HEADS, tap(layer, HEADS, earlier.z[layer]))
            wiring.note(layer, MLP_OUT, tap(layer, MLP_OUT, earlier.mlp[layer]))
            if layer + 1 < first:
                tap(layer, RESID_POST, earlier.streams[layer + 1])
        resume = Resume(first - 1, RESID_POST, earlier.streams[first])
    taps = None if keep is None else tap
    # A run that builds on `rest`, or has the clean run's last layer as it is, needs no correction to match.
    if rest is not None or (resume and plan.first_layer == plan.graph.layers):
        return read_out(tokens, taps, wiring=wiring, resume=resume)
    return batch.changed(taps, resume, wiring)


def in_turn(plans: Sequence[PatchPlan]) -> list[tuple[int, int]]:
    """The plans' numbers, with like ones together. Beside each is the layer at which it starts from the run
    before it, or 0 if it gains nothing from that.
    """
    order = sorted(range(len(plans)), key=lambda number: plans[number].removed or ())
    alike = [0, *(plans[a].layers_alike(plans[b]) for a, b in itertools.pairwise(order))]
    return [(n, layer * (layer > plans[n].first_layer)) for n, layer in zip(order, alike, strict=False)]


def wiring_for(
    tokens: TokenBatch, graph: Graph, *patches: Patch, opened: Collection[int] = (), rest: Trace | None = None
) -> Rerouting:
    """An analysis's patches, beside those of any edges that the model has cut."""
    cut = [] if tokens.edits.cuts is None else tokens.edits.cuts.patches(tokens.anatomy, tokens.edited)
    return Rerouting(graph, tokens.edited, [*cut, *patches], opened=opened, rest=rest)


class _Replaced(TablePatch):
    """Edges that carry what their source gives in the run `other`. An edge that is cut carries neither."""

    def __init__(self, batch: PairBatch, plan: PatchPlan) -> None:
        tokens = batch.tokens
        super().__init__(plan, tokens.anatomy, tokens.anatomy.blocks[0].q.weight.dtype)
        self._tokens, self._other, self._by_prompt = tokens, batch.replacement, dict[Crossing, Stream]()
        self._at: dict[int, Bool[Tensor, "batch position"]] = {}
        if plan.places is not None:
            codes = [plan.places.codes[row][cut:] for row, cut in zip(batch.rows, tokens.cuts, strict=True)]
            table = pad(codes, tokens.ids.device)[0]
            self._at = {place: table == place for place in sorted({code for row in codes for code in row})}

    def _parts(self, edges: np.ndarray) -> list[tuple[Bool[np.ndarray, "*edge"], Tensor | None]]:
        """Sets of `edges`, each with the tokens at which the plan's weights hold for it."""
        if self.plan.places is None:
            return [(np.ones(edges.shape, dtype=bool), None)]
        parts = [(self.plan.places.weighted(edges, place), at) for place, at in self._at.items()]
        return [(held, at) for held, at in parts if held.any()]

    def add_stream(self, node: int, layer: int, output: Stream) -> None:
        self.table.add_stream((self._other.mlp[layer] if node else self._other.streams[0]) - output)

    def add_heads(self, layer: int, heads: np.ndarray, z: Heads) -> None:
        weights = self.anatomy.blocks[layer].head_weights(self.anatomy.heads)
        self.table.add_heads(pick(self._other.z[layer] - z, 2, heads), pick(weights, 0, heads))

    def mix(self, stage: int, first: int, stop: int, only: np.ndarray | None = None) -> Offsets | None:
        if (cuts := self._tokens.edits.cuts) is None and self.plan.places is None:
            return super().mix(stage, first, stop)
        edges, total = self.plan.edges(stage), None
        spared: list[Any] = [] if cuts is None else list(cuts.left(edges, self._tokens.place))
        spared.append((~np.any([np.zeros(edges.shape, bool), *(cut for cut, _ in spared)], 0), None))
        for (some, first_mask), (held, second_mask) in itertools.product(spared, self._parts(edges)):
            if (part := super().mix(stage, first, stop, some & held)) is not None:
                for mask in (first_mask, second_mask):
                    part = part if mask is None else part * mask[..., None]
                total = plus(total, part)
        return total

    def input_shares(self, stage: int) -> Float[Tensor, "destination batch position 1"] | None:
        if (shares := self.plan.input_shares(stage)) is None:
            return None
        total = shares.new_zeros(len(shares), *self._tokens.ids.shape)
        for held, at in self._parts(self.plan.edges(stage)[:, 0]):
            total = total + (shares * upload(held, shares.device))[:, None, None] * (1 if at is None else at)
        return total[..., None]

    def joins(self, stage: int, crossing: Crossing) -> Offsets | None:
        if (shares := self.input_shares(stage)) is None:
            return None
        if crossing not in self._by_prompt:
            self._by_prompt[crossing] = crossing.by_prompt(self._other).to(shares.device)
        return shares * self._by_prompt[crossing]


Columns = int | Sequence[int] | np.ndarray


@dataclass(frozen=True)
class PatchedRuns:
    """Each pair's metric: intact, on the corrupted prompt, with all edges replaced, and under each plan."""

    clean: Float[np.ndarray, " pair"]
    corrupted: Float[np.ndarray, " pair"]
    empty: Float[np.ndarray, " pair"]
    values: Float[np.ndarray, "pair plan"]
    kl: Float[np.ndarray, "pair plan"]  # from the intact model, if it was asked for
    groups: np.ndarray  # the pairs' `factors`

    def share(self, plans: Columns) -> Estimate:
        """How much of the gap between the empty and the intact model a plan keeps, or several on average."""
        return self._shares([self.values[:, n] - self.empty for n in np.atleast_1d(plans)])

    def lead(self, test: str, ours: Columns, controls: Columns) -> Estimate:
        """How much more of that gap a circuit keeps than its controls, or its removal takes away."""
        sign, own = (1 if test == "kept" else -1), self.values[:, ours].reshape(-1)
        return self._shares([sign * (own - self.values[:, n]) for n in np.atleast_1d(controls)])

    def _shares(self, amounts: list[np.ndarray]) -> Estimate:
        shares = [ratio_interval(amount, self.clean - self.empty, self.groups) for amount in amounts]
        return shares[0] if len(shares) == 1 else across_draws(shares)


@torch.no_grad()
def run_plans(
    batches: PairBatches,
    plans: Sequence[PatchPlan],
    label: str,
    *,
    kl: bool = False,
    reports: str | None = "shares",
) -> PatchedRuns:
    """`reports` is what will be made of the runs: `shares` of the gap, `effects` alone, or nothing."""
    metric, turns = batches.metric, in_turn(plans)

    def work(batch: PairBatch) -> Found:
        traces = batch.clean, batch.corrupted, batch.replacement
        values, divergences, last = dict[int, Tensor](), dict[int, Tensor](), None
        for turn, (number, layer) in enumerate(progress(turns, "This batch", unit="run")):
            start = None if last is None else Start(last, layer)
            last = Trace() if turn + 1 < len(turns) and turns[turn + 1][1] else None
            end = patched(batch, plans[number], start, last)
            values[number] = batch.measure(end)
            if kl:
                divergences[number] = batch.divergence(end)
        by_plan = (found[number] for found in (values, divergences) for number in sorted(found))
        return torch.stack([*(batch.measure(trace.end) for trace in traces), *by_plan], 1), None

    def facts() -> dict[str, Any]:
        return {"edges": [plan.digest for plan in plans], "kl": kl}

    def falls(means: Tensor) -> Tensor:
        return means[0] - means[2 if reports == "shares" else 3 : 3 + len(plans)]

    job = EdgeJob(
        sources=max((len(plan.sources) for plan in plans), default=0),
        readers=max((len(read.destinations) for plan in plans for read in plan.reads.values()), default=0),
    )
    table, _ = over_pairs(batches, job, work, label, facts, falls if reports else None)
    columns = table.astype(np.float64)
    clean, corrupted, empty = columns[:, :3].T
    by_plan, by_kl = np.split(columns[:, 3:], [len(plans)], axis=1)
    return PatchedRuns(clean, corrupted, empty, by_plan, by_kl, metric.pairs.factors)


def run_sections(
    batches: PairBatches, sections: Mapping[str, Sequence[PatchPlan]], label: str
) -> tuple[PatchedRuns, dict[str, np.ndarray]]:
    """`run_plans` for named lists of plans, with each name's columns."""
    runs = run_plans(batches, [plan for plans in sections.values() for plan in plans], label)
    bounds = np.cumsum([len(plans) for plans in sections.values()])
    return runs, dict(zip(sections, np.split(np.arange(bounds[-1]), bounds[:-1]), strict=True))


def keeping(batches: PairBatches, edge_sets: Sequence[Edges]) -> list[PatchPlan]:
    graph = Graph.of(batches.metric.anatomy)
    return [PatchPlan.keeping(graph, edges, batches.metric.pairs.model.device) for edges in edge_sets]


def removing(batches: PairBatches, edge_sets: Sequence[Edges]) -> list[PatchPlan]:
    graph = Graph.of(batches.metric.anatomy)
    return [PatchPlan.removing(graph, edges, batches.metric.pairs.model.device) for edges in edge_sets]


def exact_effects(batches: PairBatches, edges: Edges) -> Float[np.ndarray, "pair edge"]:
    """How far the metric falls for each pair when each edge alone is replaced."""
    runs = run_plans(batches, removing(batches, list(edges[:, None])), "Patching edges", reports="effects")
    return runs.clean[:, None] - runs.values
