"""Counts and sums over the kept positions of a layer's gates."""

import torch
from jaxtyping import Float
from torch import Tensor

from workbench.models.points import ACTIVATION, PRE

# A gate is on duty when its pre-activation is above zero, and fires when its activation is above a half.
LEVELS = {PRE: ("duty", 0.0), ACTIVATION: ("firing", 0.5)}


def count_above(
    kept: Float[Tensor, "batch position"], values: Float[Tensor, "batch position gate"], level: float
) -> Float[Tensor, "batch gate"]:
    return row_sums(kept, torch.gt(values, level, out=torch.empty_like(values, dtype=kept.dtype)))


def row_sums(
    kept: Float[Tensor, "batch position"], values: Float[Tensor, "batch position size"]
) -> Float[Tensor, "batch size"]:
    return (kept[:, None] @ values.to(kept.dtype))[:, 0]
