"""SOAP (Vyas et al., arXiv 2409.11321): Adam in the eigenbasis of each weight matrix's gradient moments.

A PINN's loss is so badly conditioned that this matters more than the size of the network.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_DECAY = 0.98  # of every running moment
_REFRESH = 10  # steps between updates of the eigenbases


class Soap(torch.optim.Optimizer):
    """For vectors and small matrices. A vector is treated as a matrix of one column."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                direction = _direction(parameter.grad.reshape(len(parameter), -1), self.state[parameter])
                parameter.sub_(direction.view_as(parameter), alpha=group["lr"])


def _direction(grad: Tensor, state: dict[str, Any]) -> Tensor:
    if not state:
        state.update(step=0, mean=torch.zeros_like(grad), square=torch.zeros_like(grad))
        state["moments"] = [grad.new_zeros(size, size) for size in grad.shape]
    for moment, side in zip(state["moments"], (grad, grad.T), strict=True):
        moment.addmm_(side, side.T, beta=_DECAY, alpha=1 - _DECAY)
    if state["step"] % _REFRESH == 0:
        # Eigenvalues come sorted, so each running square stays with the direction of its rank.
        state["bases"] = [torch.linalg.eigh(m.double()).eigenvectors.to(m.dtype) for m in state["moments"]]
    state["step"] += 1
    left, right = state["bases"]
    state["mean"].lerp_(grad, 1 - _DECAY)
    state["square"].lerp_((left.T @ grad @ right).square_(), 1 - _DECAY)
    scale = (state["square"] * (1 - _DECAY ** state["step"])).sqrt_().add_(1e-12)
    return left @ (left.T @ state["mean"] @ right).div_(scale).clamp_(-1, 1) @ right.T
