"""`circuit.applied`: the means that cut edges carry, and the hooks by which a cut holds in ordinary calls."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from einops import einsum
from torch import Tensor

from workbench.base.progress import progress
from workbench.edges.engine.wiring import Cut, Cuts, Means
from workbench.edges.graph import Edges, Graph
from workbench.errors import WorkbenchError, check_choice, check_count
from workbench.inputs.windows import sample_windows
from workbench.models.anatomy import wide
from workbench.models.edits import Edited, Edits, Entered, edits_on, unedited
from workbench.models.forward import trace
from workbench.models.hooks import Intervention, Tracker, hooked, submodule_at
from workbench.models.model import Model, require_model
from workbench.models.points import ATTN_NORM, BEFORE, HEADS, MLP_OUT, QKV, RESID_PRE, Z
from workbench.models.sites import input_point, site_at
from workbench.models.token_batch import Stream, TokenBatch
from workbench.runtime.kernels import linear, ordinary_torch, upload
from workbench.runtime.memory import halving

if TYPE_CHECKING:
    from workbench.edges.results.circuit import Circuit


@ordinary_torch()
def ablated(
    model: Model,
    circuit: "Circuit",
    *,
    replacement: str | Means = "mean",
    texts: Any = None,
    skip: int = 1,
) -> Intervention:
    """A reusable `with` block in which the circuit's edges carry their source's mean output, or zero.

    The mean is taken over `texts`, by default the built-in text. To take it once for many circuits, pass
    what `source_means` returns as `replacement`. The first token of a row and any BOS hold the model's
    attention sink, and pass untouched unless `skip=0`.
    """
    Graph.of(require_model(model).anatomy).require_same(circuit.graph, "This circuit")
    if isinstance(replacement, Tensor):
        means: Means | None = replacement
    else:
        check_choice("replacement", replacement, ("mean", "zero"))
        means = source_means(model, texts) if replacement == "mean" else None
    return cut_edges(model, circuit.edges, means, skip)


def cut_edges(model: Model, edges: Edges, means: Means | None = None, skip: int = 1) -> Intervention:
    check_count("skip", skip, 0)
    anatomy, listed = model.anatomy, np.array(edges, dtype=np.int64)
    graph = Graph.of(anatomy)
    if len(np.unique(listed[(listed >= 0) & (listed < len(graph))])) != len(listed):
        raise WorkbenchError(f"Edges are distinct numbers below {len(graph):,} in this model.")
    if means is not None:
        shape = [len(graph.nodes) - 1, graph.width]
        if list(means.shape) != shape or not means.isfinite().all():
            raise WorkbenchError(f"means must be finite, of shape {shape}, not {list(means.shape)}.")
        means = means.to(anatomy.final_norm.gain, copy=True)
    return _Cutting(model, Cut(graph=graph, edges=listed, means=means, skip=int(skip)))


@torch.no_grad()
@unedited()
def source_means(
    model: Model, texts: Any = None, *, max_tokens: int | None = 8192, bos: bool | None = None, seed: int = 0
) -> Means:
    """What each source of the intact model writes on average, over a seeded sample of `texts`.

    First tokens are left out. Sources are in the order of `Graph.nodes`.
    """
    anatomy = require_model(model).anatomy
    text, windows = sample_windows(model, texts, max_tokens=max_tokens, bos=bos, seed=seed)

    def work(some: np.ndarray) -> tuple[list[Tensor], int]:
        batch = text.batch(some)
        found, kept = trace(TokenBatch.of(anatomy, batch.rows)), upload(batch.keep()[..., None], model.device)
        outputs = (wide(x.flatten(2)) for x in (found.streams[0], *found.z, *found.mlp))
        return [x.where(kept.to(x.device), 0).sum((0, 1)) for x in outputs], int(batch.keep().sum())

    sums: list[Tensor] = []
    count, batches = 0, [batch.windows for batch in text.batches(windows=windows)]
    for _, (parts, tokens) in halving(progress(batches, "Mean outputs", unit=" batches"), work):
        sums, count = [a + b for a, b in zip(sums, parts, strict=True)] if sums else parts, count + tokens
    if not count:
        raise WorkbenchError(f"No document of {text.name} goes past its first token. Give longer texts.")
    rows = [sums[0][None]]
    for block, z, mlp in zip(anatomy.blocks, sums[1:], sums[1 + anatomy.layers :], strict=False):
        weights, z = wide(block.head_weights(anatomy.heads)), z.view(anatomy.heads, -1)
        rows += [einsum(z, weights, "head d_head, head d_head width -> head width"), mlp[None]]
    total = torch.cat([row.to(model.device) for row in rows])
    model.require_finite(total, "The mean outputs")
    return total / count


class _Cutting(Intervention):
    model: Model

    def _attach(self, stack: ExitStack, entered: Entered) -> None:
        """Hooks go on afresh for each call, so that they read a source after every other edit of it."""
        call, tracker = stack.enter_context(ExitStack()), Tracker(self.model)

        def begin(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            call.close()
            tracker.begin(module, args, kwargs)
            edits = edits_on(self.model.bridge)
            if entered is not next(each for each in edits.entered if isinstance(each.edit, Cut)):
                return  # the outermost block makes the cuts of all
            for option in ("use_split_qkv_input", "use_attn_in"):
                if getattr(self.model.bridge.cfg, option, False):
                    raise WorkbenchError(
                        f"Edges cannot be patched while the bridge has {option}. Switch it off."
                    )
            _Call(self.model, edits, tracker, call)

        self._before_calls(stack, begin)
        end = self._hook(lambda *_: call.close())
        stack.enter_context(self._runner.register_forward_hook(end, always_call=True))


class _Call:
    """The hooks of one forward call, which show its points to the cuts' wiring and hand on its inputs."""

    def __init__(self, model: Model, edits: Edits, tracker: Tracker, stack: ExitStack) -> None:
        self.model, self.edits, self.tracker, self.stack = model, edits, tracker, stack
        self.anatomy = anatomy = model.anatomy
        self.cuts: Cuts = edits.cuts
        plans = self.cuts.plans(anatomy.device)
        stages = {stage for plan in plans for stage in plan.reads}
        sources = self.cuts.graph.node_layers[np.concatenate([plan.sources for plan in plans])]
        for layer in range(anatomy.layers):
            self._on(input_point(model, layer, "attn"), partial(self._enter_layer, layer))
            if 2 * layer in stages:
                reads = [plan.reads[2 * layer] for plan in plans if 2 * layer in plan.reads]
                self._hook_heads(layer, max(read.destinations[-1] for read in reads) >= anatomy.heads)
            if 2 * layer + 1 in stages:
                self._hook_mlp(layer)
        for layer in np.unique(sources[sources >= 0]).tolist():
            self._watch(layer, Z, partial(self._note_heads, layer))
            self._watch(layer, MLP_OUT, partial(self._note, layer, MLP_OUT))
        for layer, kind in edits.sums:
            self._watch(layer, kind, partial(self._note, layer, BEFORE + kind), first=True)
        if 2 * anatomy.layers in stages:
            self._on("ln_final.hook_in", partial(self._add, 2 * anatomy.layers))

    def _on(self, target: Any, function: Callable[[Tensor], Tensor | None]) -> None:
        module = submodule_at(self.model, target) if isinstance(target, str) else target
        self.stack.enter_context(module.register_forward_hook(lambda _, __, output: function(output)))

    def _watch(self, layer: int, kind: str, function: Callable[[Tensor], None], first: bool = False) -> None:
        self.stack.enter_context(hooked(self.model, site_at(self.model, layer, kind), function, first=first))

    def _note(self, layer: int, kind: str, x: Tensor) -> None:
        self.wiring.note(layer, kind, wide(x))

    def _note_heads(self, layer: int, z: Tensor) -> None:
        block = self.anatomy.blocks[layer]
        self._note(layer, HEADS, z if block.attn_post_norm is None else block.attn_out(z)[1])

    def _enter_layer(self, layer: int, stream: Stream) -> None:
        self.stream = wide(stream)
        if layer == 0:
            self.edited = Edited(self.edits, self.tracker.place("The input", stream), self.anatomy.kv_heads)
            self.wiring = self.cuts.wiring(self.anatomy, self.edited)
            self._note(0, RESID_PRE, stream)
        if (own := self.wiring.inputs(2 * layer, self.stream)[1]) is not None:
            self.ports, self.heads = np.divmod(own.destinations, self.anatomy.heads)
            self.moved = self._after_norm(layer, own.offsets)

    def _after_norm(self, layer: int, offsets: Tensor) -> Tensor:
        """How far each offset moves the output of the block's first norm."""
        norm, point = self.anatomy.blocks[layer].attn_norm, (layer, ATTN_NORM)
        own = self.edited.each(point, norm(self.stream + offsets.to(self.stream.device)))
        return own - self.edited(point, norm(self.stream))

    def _offsets(self, stage: int) -> Tensor:
        own = self.wiring.inputs(stage, self.stream)[1]
        assert own is not None
        return own.offsets

    def _add(self, stage: int, x: Tensor) -> Tensor:
        return (x + self._offsets(stage).to(x.device).reshape_as(x)).to(x.dtype)

    def _hook_mlp(self, layer: int) -> None:
        block, stage = self.anatomy.blocks[layer], 2 * layer + 1
        if block.mlp_norm is not block.attn_norm:
            self._on(input_point(self.model, layer, "mlp"), partial(self._add, stage))
            return

        def after_shared_norm(module: Any, args: tuple[Tensor, ...]) -> Tensor:
            return (args[0] + self._after_norm(layer, self._offsets(stage))[0]).to(args[0].dtype)

        first = submodule_at(self.model, f"blocks.{layer}.mlp.in").original_component
        self.stack.enter_context(first.register_forward_pre_hook(after_shared_norm))

    def _hook_heads(self, layer: int, keys_or_values: bool) -> None:
        """Heads that share keys and values get copies of their own, and the cache then holds those."""
        attention = submodule_at(self.model, f"blocks.{layer}.attn")
        ungroups = self.anatomy.kv_heads < self.anatomy.heads and keys_or_values
        if ungroups:
            self._ungroup(layer, attention)
        for port, name in enumerate("qkv"):
            part, weight = attention._modules[name], getattr(self.anatomy.blocks[layer], name).weight
            if ungroups and port:
                raw: list[Tensor] = []
                self._on(part.original_component, raw.append)
                self._on(part, partial(self._move_copies, layer, port, weight, raw))
            else:
                self._on(part.original_component, partial(self._move_heads, port, weight))

    def _ungroup(self, layer: int, attention: Any) -> None:
        """For this call, tell the attention that each query head has a key and a value of its own."""
        anatomy, config = self.anatomy, copy.copy(attention.config)
        config.n_key_value_heads = anatomy.heads
        changes = [(attention.original_component, "num_key_value_groups", 1), (attention, "config", config)]
        if (norm := anatomy.blocks[layer].k_norm) and len(norm.gain) > anatomy.d_head:  # it spans the heads
            gain = attention.k_norm.original_component.weight
            copies = gain.data.view(anatomy.kv_heads, -1).repeat_interleave(
                anatomy.heads // anatomy.kv_heads, 0
            )
            changes.append((gain, "data", copies.flatten()))
        for owner, name, value in changes:
            self.stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

    def _by_head(self, output: Tensor) -> Tensor:
        heads = output.reshape(*self.stream.shape[:2], -1, self.anatomy.d_head)
        return heads.repeat_interleave(self.anatomy.heads // heads.shape[2], 2)

    def _move_heads(self, port: int, weight: Tensor, output: Tensor) -> Tensor | None:
        if not len(rows := np.flatnonzero(self.ports == port)):
            return None
        size, moved = self.anatomy.d_head, self._by_head(output)
        copies = self.anatomy.heads * size // weight.shape[1]
        for row, head in zip(rows, self.heads[rows], strict=True):
            start = head // copies * size
            moved[:, :, head] += linear(self.moved[row].to(weight.dtype), weight[:, start : start + size])
        return moved.flatten(2)

    def _move_copies(
        self, layer: int, port: int, weight: Tensor, raw: list[Tensor], output: Tensor
    ) -> Tensor:
        """`output` has been through the edits and hooks, which know only the heads that are shared."""
        if (moved := self._move_heads(port, weight, raw[-1])) is None:
            return self._by_head(output).flatten(2)
        own, shared = (self.edited((layer, QKV[port]), self._by_head(x)) for x in (moved, raw[-1]))
        return (own + (self._by_head(output) - shared)).flatten(2)
