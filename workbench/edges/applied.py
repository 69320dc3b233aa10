"""Edges patched in the model itself, so that the patch holds for ordinary calls and for generation.

The rule is that of `patching.py`: each destination reads the residual stream plus share x (replacement -
present output) over its sources, and the stream itself is never edited.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.edges.circuit import Circuit
from workbench.edges.graph import Edges, Graph
from workbench.edges.plans import Plan
from workbench.errors import WorkbenchError, check_choice, check_count
from workbench.inputs.labelled_samples import sample_windows
from workbench.kernels import linear, ordinary_torch, upload
from workbench.memory import halving
from workbench.models.anatomy import wide
from workbench.models.edits import interventions_suspended, unedited
from workbench.models.forward import Span, Stream, run
from workbench.models.hooks import PositionTracker, submodule_at
from workbench.models.model import Model, require_model
from workbench.models.sites import resolve_site, resolve_sites
from workbench.progress import progress

Means = Float[Tensor, "source width"]
Difference = Callable[[int, Stream], Stream]

_patched_models: WeakSet[Model] = WeakSet()


@ordinary_torch()
def ablated(
    model: Model,
    circuit: Circuit | Iterable[str],
    *,
    replacement: str | Means = "mean",
    texts: Any = None,
    skip: int = 1,
) -> "EdgePatch":
    """A reusable `with` block in which the circuit's edges carry their source's mean output, or zero.

    The mean is taken over `texts`, by default the built-in text. To take it once for many circuits, pass
    what `source_means` returns as `replacement`. The first token of a row and any BOS hold the model's
    attention sink, and pass untouched unless `skip=0`.
    """
    if not isinstance(circuit, Circuit):
        circuit = Circuit.from_edges(model, circuit)
    Graph.of(require_model(model).anatomy).require_same(circuit.graph, "This circuit")
    if isinstance(replacement, Tensor):
        means: Means | None = replacement
    else:
        check_choice("replacement", replacement, ("mean", "zero"))
        means = source_means(model, texts) if replacement == "mean" else None
    return EdgePatch(model, circuit.edges, means=means, skip=skip)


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
        trace, kept = run(Span.of(anatomy, batch.rows)), upload(batch.keep()[..., None], model.device)
        outputs = (wide(x.flatten(2)) for x in (trace.streams[0], *trace.z, *trace.mlp))
        return [x.where(kept.to(x.device), 0).sum((0, 1)) for x in outputs], int(batch.keep().sum())

    sums: list[Tensor] = []
    count, batches = 0, [batch.windows for batch in text.batches(windows=windows)]
    for _, (parts, tokens) in halving(progress(batches, "Mean outputs", unit=" batches"), work):
        sums, count = [a + b for a, b in zip(sums, parts, strict=True)] if sums else parts, count + tokens
    if not count:
        raise WorkbenchError(f"No document of {text.name} goes past its first token. Give longer texts.")
    rows = [sums[0][None]]
    for block, z, mlp in zip(anatomy.blocks, sums[1:], sums[1 + anatomy.layers :], strict=False):
        weights = wide(block.head_weights(anatomy.heads))
        rows += [torch.einsum("he,hew->hw", z.view(anatomy.heads, -1), weights), mlp[None]]
    total = torch.cat([row.to(model.device) for row in rows])
    model.require_finite(total, "The mean outputs")
    return total / count


class EdgePatch:
    """While entered, each of `edges` adds `share * difference(source, output)` to what its destination reads.

    The default difference is `means[source] - output`, or `-output` without means. Gradients reach `shares`
    and whatever `difference` uses.
    """

    def __init__(
        self,
        model: Model,
        edges: Edges,
        *,
        shares: Float[Tensor, " edge"] | Float[np.ndarray, " edge"] | None = None,
        means: Means | Float[np.ndarray, "source width"] | None = None,
        difference: Difference | None = None,
        skip: int = 1,
    ) -> None:
        check_count("skip", skip, 0)
        self.model, self.anatomy, self.skip = require_model(model), model.anatomy, skip
        self.graph, self.edges = Graph.of(self.anatomy), np.asarray(edges, dtype=np.int64)
        inside = (self.edges >= 0) & (self.edges < len(self.graph))
        if len(np.unique(self.edges[inside])) != len(self.edges):
            raise WorkbenchError(f"Edges are distinct numbers below {len(self.graph):,} in this model.")
        self.shares = self._tensor(np.ones(len(self.edges)) if shares is None else shares, "shares")
        self.means = None if means is None else self._tensor(means, "means")
        self.difference = difference or self._to_mean
        self._first = resolve_site(model, "blocks.0.hook_resid_pre")
        self._mlp_outputs = [site.path for site in resolve_sites(model, "blocks.*.hook_mlp_out")]
        self._entered, self._call = ExitStack(), ExitStack()
        self.edit_name = f"the {len(self.edges):,} edges that circuit.applied has ablated"

    def _tensor(self, values: Any, name: str) -> Tensor:
        values = values if isinstance(values, Tensor) else torch.tensor(np.array(values))
        shape = (len(self.edges),) if name == "shares" else (len(self.graph.nodes) - 1, self.graph.width)
        if values.shape != shape or not values.isfinite().all():
            raise WorkbenchError(f"{name} must be finite, of shape {list(shape)}, not {list(values.shape)}.")
        return values.to(self.anatomy.final_norm.gain.dtype).to(self.model.device)

    def _to_mean(self, source: int, output: Stream) -> Stream:
        return -output if self.means is None else self.means[source].to(output.device) - output

    def __enter__(self) -> "EdgePatch":
        if self.model in _patched_models:
            raise WorkbenchError("This model's edges are patched already. Put all the edges in one circuit.")
        self._plan = Plan.sparse(self.graph, self.edges, self.shares, replaces_rest=False)
        self._slots = {
            stage: range(read.weights.shape[1]) if read.slots is None else read.slots.tolist()
            for stage, read in self._plan.reads.items()
        }
        self._tracker = PositionTracker(self.model, None, self.skip)
        runner, stack = self.model.bridge.original_model, self._entered
        stack.enter_context(runner.register_forward_pre_hook(self._begin, with_kwargs=True))
        stack.enter_context(runner.register_forward_hook(lambda *_: self._call.close(), always_call=True))
        stack.callback(self._call.close)
        stack.callback(_patched_models.discard, self.model)
        _patched_models.add(self.model)
        return self

    def __exit__(self, *error: Any) -> None:
        self._entered.close()

    def _begin(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Hooks go on afresh for each call, so that they read a source after every other edit of it."""
        self._call.close()
        if interventions_suspended.get():
            return
        for option in ("use_split_qkv_input", "use_attn_in"):
            if getattr(self.model.bridge.cfg, option, False):
                raise WorkbenchError(f"Edges cannot be patched while the bridge has {option}. Switch it off.")
        self._tracker.begin(module, args, kwargs)
        _Call(self, self._call)


class _Call:
    """The hooks and the differences of one forward pass."""

    def __init__(self, patch: EdgePatch, stack: ExitStack) -> None:
        self.patch, self.stack, self.plan, self.anatomy = patch, stack, patch._plan, patch.anatomy
        self.differences: list[Stream] = []  # in the order of the plan's sources, which is that of the run
        self.moved: Tensor | None = None
        graph, listed = patch.graph, set(self.plan.sources.tolist())
        for layer in range(graph.layers):
            at, node = f"blocks.{layer}", graph.first_head(layer)
            self._on(f"{at}.ln1.hook_in", partial(self._enter_layer, layer))
            if 2 * layer in self.plan.reads:
                self._hook_heads(layer)
            if heads := [head for head in range(graph.heads) if node + head in listed]:
                self._on(f"{at}.attn.o.hook_in", partial(self._note_heads, layer, heads))
            if 2 * layer + 1 in self.plan.reads:
                self._hook_mlp(layer)
            if node + graph.heads in listed:
                self._on(patch._mlp_outputs[layer], partial(self._note, node + graph.heads))
        if 2 * graph.layers in self.plan.reads:
            self._on("ln_final.hook_in", partial(self._add, 2 * graph.layers))

    def _part(self, path: str) -> Any:
        return submodule_at(self.patch.model, path)

    def _on(self, target: Any, function: Callable[[Tensor], Tensor | None]) -> None:
        module = self._part(target) if isinstance(target, str) else target
        self.stack.enter_context(module.register_forward_hook(lambda _, __, output: function(output)))

    def _enter_layer(self, layer: int, stream: Stream) -> None:
        self.stream = wide(stream)
        if layer == 0:
            self.chosen = self.patch._tracker.locate(self.patch._first, stream)[1]
            if self.plan.sources[:1].tolist() == [0]:
                self._note(0, stream)
        if 2 * layer in self.plan.reads:
            norm = self.anatomy.blocks[layer].attn_norm
            self.moved = norm(self.stream + self._mix(2 * layer)) - norm(self.stream)

    def _note(self, source: int, output: Tensor) -> None:
        assert self.chosen is not None
        difference = self.patch.difference(source, wide(output).reshape_as(self.stream))
        self.differences.append(torch.where(self.chosen[..., None].to(difference.device), difference, 0))

    def _note_heads(self, layer: int, heads: list[int], z: Tensor) -> None:
        block = self.anatomy.blocks[layer]
        z = z.reshape(*self.stream.shape[:2], self.anatomy.heads, -1)
        z = z if block.attn_post_norm is None else block.attn_out(z)[1]
        weights = block.head_weights(self.anatomy.heads)
        for head in heads:
            output = linear(z[:, :, head].to(weights.dtype), weights[head])
            self._note(self.plan.graph.first_head(layer) + head, output)

    def _mix(self, stage: int) -> Float[Tensor, "destination batch position width"]:
        read = self.plan.reads[stage]
        device, slots = self.anatomy.reader(stage // 2), self.patch._slots[stage]
        table = torch.stack([self.differences[slot].to(device) for slot in slots])
        return torch.tensordot(read.weights.to(device), table, 1)

    def _add(self, stage: int, x: Tensor) -> Tensor:
        return (x + self._mix(stage).reshape_as(x)).to(x.dtype)

    def _hook_mlp(self, layer: int) -> None:
        block, stage = self.anatomy.blocks[layer], 2 * layer + 1
        if block.mlp_norm is not block.attn_norm:
            self._on(f"blocks.{layer}.ln2.hook_in", partial(self._add, stage))
            return

        def after_shared_norm(module: Any, args: tuple[Tensor, ...]) -> Tensor:
            moved = block.mlp_norm(self.stream + self._mix(stage)[0]) - block.mlp_norm(self.stream)
            return (args[0] + moved).to(args[0].dtype)

        first = self._part(f"blocks.{layer}.mlp.in").original_component
        self.stack.enter_context(first.register_forward_pre_hook(after_shared_norm))

    def _hook_heads(self, layer: int) -> None:
        """Heads that share keys and values get copies of their own, and the cache then holds those."""
        ports, heads = np.divmod(self.plan.reads[2 * layer].destinations, self.anatomy.heads)
        attention = self._part(f"blocks.{layer}.attn")
        ungroups = self.anatomy.kv_heads < self.anatomy.heads and bool(ports.any())
        if ungroups:
            inner = attention.original_component
            self.stack.callback(setattr, inner, "num_key_value_groups", inner.num_key_value_groups)
            inner.num_key_value_groups = 1
        for port, name in enumerate("qkv"):
            rows, part = np.flatnonzero(ports == port), attention._modules[name]
            edit = partial(self._move_heads, getattr(self.anatomy.blocks[layer], name).weight, rows, heads)
            if ungroups and port:
                self._on(part, edit)
            elif len(rows):
                self._on(part.original_component, edit)

    def _move_heads(self, weight: Tensor, rows: np.ndarray, heads: np.ndarray, output: Tensor) -> Tensor:
        assert self.moved is not None
        size = self.anatomy.d_head
        copies = self.anatomy.heads * size // weight.shape[1]
        moved = output.reshape(*self.stream.shape[:2], -1, size).repeat_interleave(copies, 2)
        for row, head in zip(rows, heads[rows], strict=True):
            start = head // copies * size
            moved[:, :, head] += linear(self.moved[row].to(weight.dtype), weight[:, start : start + size])
        return moved.flatten(2)
