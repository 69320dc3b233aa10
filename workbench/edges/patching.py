"""The patched forward pass. Evaluation, exact effects, curves and learned masks are all this one function."""

from collections.abc import Collection

import numpy as np
from jaxtyping import Float
from torch import Tensor

from workbench.edges.batches import Batch
from workbench.edges.graph import Graph
from workbench.edges.plans import Plan
from workbench.edges.wiring import Crossing, Offsets, Patch, Rerouting, TablePatch, plus
from workbench.models.forward import Resume, Trace, pick, run
from workbench.models.points import BEFORE, FINAL, HEADS, MLP_OUT, OUTSIDE, RESID_POST, RESID_PRE
from workbench.models.token_batch import Heads, Stream, TokenBatch

Ends = Float[Tensor, "readout width"]


def patched(batch: Batch, plan: Plan) -> Ends:
    """The final norm's output at the read-out. Differentiable in the plan's shares."""
    tokens, other = batch.tokens, batch.replacement
    at_final = (OUTSIDE, FINAL) in tokens.edits.points
    if tokens.edits.sums or tokens.edits.cuts is not None or at_final:
        plan = plan.from_present(tokens.anatomy.device)
    end = rerouted(batch, _Replaced(tokens, plan, other), other if plan.replaces_rest else None)
    if at_final and (share := plan.input_shares(2 * plan.graph.layers)) is not None:
        # As in `Crossing.by_prompt`, though no stream goes on from here.
        again = tokens.edited((OUTSIDE, FINAL), other.seen[OUTSIDE, BEFORE + FINAL])
        end = end + share * (other.end - tokens.read(again))
    return end


def rerouted(batch: Batch, patch: Patch, rest: Trace | None = None) -> Ends:
    """Up to its first patch the run is the clean one, and that is not computed again."""
    tokens, plan, resume = batch.tokens, patch.plan, None
    wiring = wiring_for(tokens, plan.graph, patch, rest=rest)
    start = min(plan.reads, default=2 * plan.graph.layers) // 2
    if start and rest is None and not tokens.edits.sums and tokens.edits.cuts is None:
        clean = batch.clean
        wiring.note(0, RESID_PRE, clean.streams[0])
        for layer in range(start):
            wiring.note(layer, HEADS, clean.z[layer])
            wiring.note(layer, MLP_OUT, clean.mlp[layer])
        resume = Resume(start - 1, RESID_POST, clean.streams[start])
    return tokens.read(run(tokens, wiring=wiring, resume=resume))


def wiring_for(
    tokens: TokenBatch, graph: Graph, *patches: Patch, opened: Collection[int] = (), rest: Trace | None = None
) -> Rerouting:
    """An analysis's patches, beside those of any edges that the model has cut."""
    cut = [] if tokens.edits.cuts is None else tokens.edits.cuts.patches(tokens.anatomy, tokens.edited)
    return Rerouting(graph, tokens.edited, [*cut, *patches], opened=opened, rest=rest)


class _Replaced(TablePatch):
    """Edges that carry what their source gives in the run `other`. An edge that is cut carries neither."""

    def __init__(self, tokens: TokenBatch, plan: Plan, other: Trace) -> None:
        super().__init__(plan, tokens.anatomy, tokens.anatomy.blocks[0].o.weight.dtype)
        self._tokens, self._other, self._by_prompt = tokens, other, dict[Crossing, Stream]()

    def add_stream(self, node: int, layer: int, output: Stream) -> None:
        self.table.add_stream((self._other.mlp[layer] if node else self._other.streams[0]) - output)

    def add_heads(self, layer: int, heads: np.ndarray, z: Heads) -> None:
        weights = self.anatomy.blocks[layer].head_weights(self.anatomy.heads)
        self.table.add_heads(pick(self._other.z[layer] - z, 2, heads), pick(weights, 0, heads))

    def mix(self, stage: int, first: int, stop: int, only: np.ndarray | None = None) -> Offsets | None:
        if (cuts := self._tokens.edits.cuts) is None:
            return super().mix(stage, first, stop)
        edges, total = self.plan.edges(stage), None
        whole = np.ones(edges.shape, dtype=bool)
        for cut, spared in cuts.left(edges, self._tokens.place):
            whole &= ~cut
            if (part := super().mix(stage, first, stop, cut)) is not None:
                total = plus(total, part * spared[..., None])
        return plus(total, super().mix(stage, first, stop, whole))

    def joins(self, stage: int, crossing: Crossing) -> Offsets | None:
        if (shares := self.plan.input_shares(stage)) is None:
            return None
        if crossing not in self._by_prompt:
            self._by_prompt[crossing] = crossing.by_prompt(self._other).to(shares.device)
        return shares[:, None, None, None] * self._by_prompt[crossing]
