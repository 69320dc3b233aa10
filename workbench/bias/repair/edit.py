"""The intervention: remove a few directions from the residual stream, at tokens that a gate picks."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int

from workbench.results.records import Record

if TYPE_CHECKING:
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

    def applied(self, model: "Model", strength: float = 1.0) -> AbstractContextManager[Any]:
        """A row's first token and any BOS hold the attention sink, and pass untouched."""
        from workbench.bias.repair.applying import repair_edit
        from workbench.models.hooks import Intervention

        return Intervention(model, repair_edit(model, self, strength))
