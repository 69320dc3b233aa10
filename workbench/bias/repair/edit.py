"""The intervention: remove a few directions from the residual stream, at tokens that a gate picks."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int

from workbench.errors import WorkbenchError
from workbench.results.records import Record

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.models.model import Model

SITE = "hook_resid_post"


@dataclass(frozen=True, eq=False)
class GatedEdit(Record):
    """After block `layer`, x becomes x - strength * g * (x - centre) R D^T.

    D is the orthonormal `directions`, and R is `reads`, or else D. With u = x / |x|, g is the product of
    sigmoid(gate . u + offset) and sigmoid(guard . u + guard_offset). Each of the two is 1 where it is absent.
    The tokens in `spared` are never edited.
    """

    kind = "gated-edit"
    layer: int
    centre: Float[np.ndarray, " width"]
    directions: Float[np.ndarray, "width rank"]
    gate: Float[np.ndarray, " width"] | None = None
    offset: float = 0.0
    guard: Float[np.ndarray, " width"] | None = None
    guard_offset: float = 0.0
    reads: Float[np.ndarray, "width rank"] | None = None
    spared: Int[np.ndarray, " token"] | None = None

    @property
    def site(self) -> str:
        return f"blocks.{self.layer}.{SITE}"

    @property
    def rank(self) -> int:
        return self.directions.shape[1]

    @property
    def size(self) -> int:
        """How many numbers it holds."""
        held = [array.size for array in (self.centre, self.directions, self.reads) if array is not None]
        return sum(held) + sum(gate.size + 1 for gate in (self.gate, self.guard) if gate is not None)

    @property
    def _reads(self) -> Float[np.ndarray, "width rank"]:
        return self.directions if self.reads is None else self.reads

    def _weakened(self, share: float) -> "GatedEdit":
        return replace(self, reads=share * self._reads)

    def function(self, strength: float = 1.0) -> Callable[..., "Tensor"]:
        """A function of the stream and its ids. Each token is edited alone, in float32 or wider."""
        import torch

        from workbench.kernels import upload
        from workbench.models.anatomy import wide

        @cache
        def parts(device: torch.device, dtype: torch.dtype) -> list[Any]:
            arrays = (self.centre, self._reads, self.directions, self.gate, self.guard)
            with torch.inference_mode(False):  # a later call may want gradients
                return [None if array is None else upload(array.copy(), device, dtype) for array in arrays]

        @cache
        def spared(device: torch.device) -> "Tensor":
            return upload(np.array(self.spared), device, torch.long)

        def edit(stream: "Tensor", tokens: "Tensor | None" = None) -> "Tensor":
            x = wide(stream)
            centre, reads, directions, *gates = parts(x.device, x.dtype)
            part, unit = (x - centre) @ reads, torch.nn.functional.normalize(x, dim=-1)
            for gate, offset in zip(gates, (self.offset, self.guard_offset), strict=True):
                if gate is not None:
                    part = part * torch.sigmoid(unit @ gate + offset)[..., None]
            if self.spared is not None:
                if tokens is None:
                    raise WorkbenchError("A repair spares some tokens, so it needs ids and not embeddings.")
                ids = upload(tokens, x.device)
                part = part * (ids[..., None] != spared(x.device)).all(-1, keepdim=True)
            return (x - strength * part @ directions.T).to(stream.dtype)

        return edit

    def applied(self, model: "Model", strength: float = 1.0) -> AbstractContextManager[None]:
        """A row's first token and any BOS hold the attention sink, and pass untouched."""
        from workbench.models.hooks import edit_site

        edit = self.function(strength)
        return edit_site(model, self.site, lambda x, place: edit(x, place.tokens), skip=1)
