"""What a repair in the weights stores: the factors of its change, and no weight of the model."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from workbench.results.records import Record

if TYPE_CHECKING:
    from workbench.models.model import Model


@dataclass(frozen=True, eq=False)
class LowRank(Record):
    """Each output matrix W becomes W + `reads` @ `writes`. An MLP's is named `m3`, and attention's `a3`.

    `sites` are the MLPs and heads that change. The rows of `reads` that belong to other heads are zero.
    """

    kind = "low-rank"
    sites: tuple[str, ...]
    reads: dict[str, Float[np.ndarray, "inner rank"]]
    writes: dict[str, Float[np.ndarray, "rank width"]]

    @property
    def rank(self) -> int:
        return len(next(iter(self.writes.values())))

    @property
    def size(self) -> int:
        """How many numbers it holds."""
        return sum(int(np.count_nonzero(x)) for x in (*self.reads.values(), *self.writes.values()))

    def _weakened(self, share: float) -> "LowRank":
        return replace(self, writes={matrix: share * x for matrix, x in self.writes.items()})

    def _before(self, layer: int) -> "LowRank":
        """Without the sites of that layer and of later ones."""
        kept = [matrix for matrix in self.reads if layer_of(matrix) < layer]
        return LowRank(
            tuple(site for site in self.sites if layer_of(site) < layer),
            {matrix: self.reads[matrix] for matrix in kept},
            {matrix: self.writes[matrix] for matrix in kept},
        )

    def applied(self, model: "Model", strength: float = 1.0) -> AbstractContextManager[Any]:
        from workbench.models.low_rank import Rewriting

        factors = {matrix: (x, strength * self.writes[matrix]) for matrix, x in self.reads.items()}
        named = ", ".join(self.sites) if len(self.sites) < 5 else f"{len(self.sites)} MLPs and heads"
        return Rewriting(model, factors, f"repair in the weights of {named}")


def matrix_of(site: str) -> str:
    return site.partition(".")[0]


def layer_of(site: str) -> int:
    return int(matrix_of(site)[1:])
