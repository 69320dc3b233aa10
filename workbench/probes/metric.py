"""A linear probe as the metric of a circuit: it takes the place of the logits.

The graph stays the model's. Later layers write nothing, so an edge into `logits` is one into the probe.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from workbench.base.hashing import digest
from workbench.errors import WorkbenchError
from workbench.inputs.labelled import class_name
from workbench.models.anatomy import Anatomy, Block, Experts, Linear, Norm
from workbench.models.metrics import Metric, Values
from workbench.models.pairs import EncodedPairs
from workbench.models.points import EMBED, FINAL, OUTSIDE, RESID_POST, RESID_PRE, Site
from workbench.models.sites import resolve_site
from workbench.results.intervals import ANY
from workbench.runtime.kernels import upload

if TYPE_CHECKING:
    from workbench.probes.results import Probe


class ProbeMetric(Metric):
    """The logit of each pair's `label`, less the mean of the other classes'."""

    def __init__(self, pairs: EncodedPairs, probe: "Probe") -> None:
        model, pooled = pairs.model, probe.provenance["options"]["pool"] == "mean"
        probe._check_weights(model)
        if probe.student is not None or any(len(row.clean.readout) > 1 for row in pairs.rows):
            raise WorkbenchError(
                "As a metric, a probe has to be linear, and its pairs single prompts with no long answers."
            )
        if probe.provenance["options"]["bos"] != pairs.options["bos"]:
            raise WorkbenchError(
                f"This probe was trained with bos={not pairs.options['bos']}. Pass that here too."
            )
        self.pairs, self.option = pairs.whole if pooled else pairs, probe  # type: ignore[assignment]
        self.name = f"probe {digest([probe.site, pooled, probe.linear['weight'].tolist()])[:8]}"
        self.needs_clean, self.long, self.readouts = False, False, [1] * len(pairs)
        self.bounds = self.fall_bounds = ANY
        anatomy, count = model.anatomy, len(probe.classes)
        weight, bias = (
            upload(probe.linear[name].copy(), anatomy.device, anatomy.like.dtype)
            for name in ("weight", "bias")
        )
        ending = _ending_at(anatomy, resolve_site(model, probe.site))
        self.anatomy = replace(ending, unembed=Linear(weight, bias), logit_cap=None, pooled=pooled)
        labels = [
            class_name(row.source.extra.get("label", probe.classes[1] if count == 2 else None))
            for row in pairs.rows
        ]
        for row, label in zip(pairs.rows, labels, strict=True):
            if label not in probe.classes:
                raise WorkbenchError(
                    f"{row.source.place} needs a label among the probe's: {', '.join(probe.classes)}."
                )
        own = torch.eye(count)[list(map(probe.classes.index, labels))]
        self._contrast = upload((count * own - 1) / (count - 1), anatomy.device, weight.dtype)
        self.fingerprint = digest([self.name, labels])

    def __call__(
        self, stream: Float[Tensor, "readout width"], rows: Sequence[int], clean: Any = None
    ) -> Values:
        return self.from_logits(self.anatomy.logits(stream), rows)

    def from_logits(
        self, logits: Float[Tensor, "batch label"], rows: Sequence[int], clean: Any = None
    ) -> Values:
        return (logits * self._contrast[upload(rows, logits.device)]).sum(1)


def _ending_at(anatomy: Anatomy, site: Site) -> Anatomy:
    if site.kind == FINAL:
        return anatomy
    if site.kind not in (RESID_PRE, RESID_POST) or site.layer is None:
        raise WorkbenchError(
            f"As a metric, a probe has to read the stream between layers or {FINAL}, not {site.name}. Train "
            "one there."
        )
    kept, edits = site.layer + (site.kind == RESID_POST), anatomy.edits()
    later = [(n, kind) for n, kind in edits.points if (n >= kept or n == OUTSIDE) and kind != EMBED]
    if edits.cuts is not None or set(later) - {site.point}:
        raise WorkbenchError(
            f"An edit cuts edges or acts after {site.name}, where the probe reads. Leave its `with` block."
        )
    blocks = (*anatomy.blocks[:kept], *map(_silent, anatomy.blocks[kept:]))
    return replace(anatomy, blocks=blocks, final_norm=Norm(torch.ones_like(anatomy.like), None, None, False))


def _silent(block: Block) -> Block:
    """It stays connected, so that gradients reach its inputs, as zeros."""

    def muted(part: Any) -> Linear:
        return Linear(torch.zeros_like(part.weight), None)

    mlp = block.feed_forward
    if isinstance(mlp, Experts):
        return replace(block, o=muted(block.o), mlp_post_norm=Norm(0 * block.mlp_norm.gain, None, 1.0, False))
    return replace(block, o=muted(block.o), feed_forward=replace(mlp, down=muted(mlp.down)))
