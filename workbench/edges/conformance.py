"""Compare what the workbench computes for a model with transformers, and name what differs."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.edges.attribute import attribute
from workbench.edges.graph import Graph
from workbench.edges.results.conformance import Conformance
from workbench.errors import WorkbenchError
from workbench.inputs.pairs import read_pairs
from workbench.models.copying import plain_copy
from workbench.models.edits import unedited
from workbench.models.hooks import read_sites, submodule_at
from workbench.models.loading import Outline, Source, load_weights, outline_model
from workbench.models.model import Model
from workbench.models.placement import DeviceMapOption
from workbench.models.points import MLP_OUT, RESID_PRE, RESULT
from workbench.models.probe import Difference, Probe, differences
from workbench.models.sites import input_point
from workbench.models.token_batch import Stream
from workbench.options import LoadOptions
from workbench.results.provenance import provenance

_EDGE_LIMIT = 1e-3  # as a share of the largest score
_ROUNDING = 5e-3  # the most that float32 may explain. Attention scores of 60,000 cost pythia-70m 3e-3


@unedited()
def conformance(
    source: Source | Model,
    *,
    device: str | torch.device | None = None,
    device_map: DeviceMapOption | None = None,
    revision: str | None = None,
) -> Conformance:
    """Compare logits, the residual sum, sliding windows and every edge's gradient with transformers.

    It loads an unedited float32 copy of what `load_model` takes, and reports where that would refuse.
    """
    given, probes, found = source if isinstance(source, Model) else None, list[Probe](), list[Difference]()
    loading = LoadOptions.of(locals()).keywords()
    if given is not None and device is None and device_map is None:
        loading["device_map"] = given.placement.devices

    def outline(**changed: Any) -> Outline:
        return outline_model(plain_copy(source) if isinstance(source, Model) else source, **loading | changed)

    def judge(model: Model, probe: Probe) -> None:
        probes.append(probe)
        found.extend(differences(model, probe))

    model = load_weights(outline(), judge)
    named = model.identity | ({} if given is None else {"model": given.name, "revision": given.revision})
    family, notes = model.config.model_type, list[str]()
    if model.shape.opened:
        clean = probes[0].tokens[0].tolist()
        edges = _edges(model, clean)
        if edges.limit < edges.error <= _ROUNDING:
            del model
            gc.collect()  # a bridge holds reference cycles
            notes.append(f"In float32, edge gradients differ by {edges.error:.1e}, which may be rounding.")
            try:
                edges = _edges(load_weights(outline(dtype="float64")), clean)
                notes.append("They were judged in float64.")
            except (WorkbenchError, TypeError) as error:  # torch's, on a device without float64
                notes.append(f"They could not be compared in float64: {error}")
        found.append(edges)
    else:
        notes.append("Its layers cannot be opened, so it has no edges or gates.")
    table = pd.DataFrame(found).assign(passed=lambda rows: rows.error <= rows.limit)
    return Conformance(
        provenance=provenance(named, data=None, options={"family": family}),
        notes=tuple(notes),
        table=table.assign(fault=table.fault.where(~table.passed, "")),
    )


def _edges(model: Model, clean: list[int]) -> Difference:
    """EAP against autograd through transformers' modules. Heads that share a key or a value count as one."""
    corrupted, graph = [*clean[:2], *clean[:1:-1]], Graph.of(model.anatomy)
    pair = read_pairs({"clean": [clean], "corrupted": [corrupted], "answer_id": [1], "wrong_id": [2]})
    ours = attribute(model, pair, method="eap").score
    changes = (_outputs(model, clean) - _outputs(model, corrupted)).flatten(1)
    errors = np.zeros(len(graph))
    for stage, destinations, gradient in _gradients(model, graph, clean):
        edges = np.arange(len(graph))[stage.edges].reshape(stage.destinations, -1)[destinations]
        theirs = changes[: stage.sources] @ gradient.flatten().to(changes)
        errors[edges[0]] = np.abs(ours[edges].sum(0) - theirs.cpu().numpy())
    worst = graph.names(errors.argmax(0, keepdims=True))[0]
    fault = f"its edge scores are not autograd's, least of all that of {worst}"
    return Difference("edge gradients", float(errors.max() / np.abs(ours).max()), _EDGE_LIMIT, fault)


def _outputs(model: Model, ids: list[int]) -> Float[Tensor, "source position width"]:
    sites = [f"blocks.{layer}.{kind}" for layer in range(model.shape.layers) for kind in (RESULT, MLP_OUT)]
    found = read_sites(model, ids, [f"blocks.0.{RESID_PRE}", *sites]).values()
    return torch.cat(
        [x.view(len(ids), -1, model.shape.width).transpose(0, 1).to(model.device) for x in found]
    )


def _gradients(model: Model, graph: Graph, ids: list[int]) -> Iterator[tuple[Any, slice, Stream]]:
    """For some destinations of a stage, the gradient at the stream through those alone."""
    seen: dict[str, Tensor] = {}
    shape, last = model.shape, "ln_final.hook_in"

    def keep(point: str, _: Any, __: Any, x: Tensor) -> Tensor:
        seen[point] = x.clone() if x.requires_grad else x.detach().requires_grad_()
        return seen[point].clone()  # OLMo clips its queries in place

    stages = []
    for layer in range(shape.layers):
        stream, at = input_point(model, layer, "attn"), f"blocks.{layer}."
        own = stream if shape.parallel and "ln2" not in model.bridge.blocks[0]._modules else None
        stages += [(stream, [f"{at}attn.{port}.hook_out" for port in "qkv"])]
        stages += [(own or input_point(model, layer, "mlp"), [f"{at}mlp.hook_out"])]
    stages.append((last, [last]))
    ends = [point for _, points in stages for point in points]
    with torch.enable_grad(), ExitStack() as stack:
        for point in {"blocks.0.hook_in", *ends, *(start for start, _ in stages)}:
            stack.enter_context(submodule_at(model, point).register_forward_hook(partial(keep, point)))
        logits = model._run(torch.tensor([ids], device=model.device))[0, -1]
        slopes = torch.autograd.grad(logits[1] - logits[2], [seen[end] for end in ends], retain_graph=True)
    at_end = dict(zip(ends, slopes, strict=True))
    for stage, (start, points) in zip(graph.stages, stages, strict=True):
        for port, point in enumerate(points):
            slope = at_end[point]
            parts = 1 if len(points) == 1 else shape.kv_heads if port else shape.heads
            size = stage.destinations // len(points) // parts
            for part, own_part in enumerate(torch.eye(parts, device=slope.device)[..., None]):
                masked = (slope.reshape(len(ids), parts, -1) * own_part).view_as(slope)
                (gradient,) = torch.autograd.grad(seen[point], seen[start], masked, retain_graph=True)
                first = (port * parts + part) * size
                yield stage, slice(first, first + size), gradient
