"""A `GatedEdit` on a model."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.models.anatomy import wide
from workbench.models.edits import Place, SiteEdit, among
from workbench.models.hooks import where
from workbench.models.model import Model
from workbench.models.points import Site
from workbench.runtime.kernels import upload

if TYPE_CHECKING:
    from workbench.bias.repair.edit import GatedEdit


@dataclass(frozen=True, eq=False, kw_only=True)
class RepairEdit(SiteEdit):
    label = "repair at"
    gated: "GatedEdit"
    strength: float

    def change(self, x: Tensor, site: Site, place: Place | None) -> Tensor:
        """Each token is edited alone, in float32 or wider."""
        gated, x = self.gated, wide(x)
        centre, reads, directions, *gates = self._parts(x)
        part, unit = (x - centre) @ reads, torch.nn.functional.normalize(x, dim=-1)
        for gate, offset in zip(gates, (gated.offset, gated.guard_offset), strict=True):
            if gate is not None:
                part = part * torch.sigmoid(unit @ gate + offset)[..., None]
        if gated.spared is not None:
            if place is None or place.ids is None:
                raise WorkbenchError("A repair spares some tokens, so it needs ids and not embeddings.")
            part = part * ~among(place.ids.to(x.device), gated.spared.copy())[..., None]
        return x - self.strength * part @ directions.T

    def _parts(self, like: Tensor) -> list[Any]:
        if (key := (like.device, like.dtype)) not in self._uploaded:
            gated = self.gated
            arrays = (gated.centre, gated._reads, gated.directions, gated.gate, gated.guard)
            with torch.inference_mode(False):  # a later call may want gradients
                self._uploaded[key] = [None if each is None else upload(each.copy(), *key) for each in arrays]
        return self._uploaded[key]

    @cached_property
    def _uploaded(self) -> dict[tuple[torch.device, torch.dtype], list[Any]]:
        return {}


def repair_edit(model: Model, gated: "GatedEdit", strength: float = 1.0) -> RepairEdit:
    return RepairEdit(gated=gated, strength=strength, **where(model, gated.site, skip=1))
