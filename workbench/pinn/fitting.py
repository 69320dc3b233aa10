"""Fit a network to a family's equation and conditions. The solution itself is never seen."""

import torch
from jaxtyping import Float
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.pinn.network import Network
from workbench.pinn.soap import Soap
from workbench.progress import progress

OPTIMIZERS = ("soap", "adam-lbfgs")

_BATCH = 512  # interior points a step; the initial line and the ends get a quarter as many each
_LBFGS_BATCH = 2048
_CONDITION_WEIGHT = 10.0


def fit(network: Network, *, optimizer: str, steps: int, seed: int) -> None:
    """Train in place. "adam-lbfgs" follows `steps` of Adam with half as many of L-BFGS on fixed points."""
    family = network.family
    sobol = torch.quasirandom.SobolEngine(2, scramble=True, seed=seed)
    descent = (Soap if optimizer == "soap" else torch.optim.Adam)(network.parameters(), lr=family.lr)
    for step in progress(range(steps), f"{family.name} PINN", unit="step"):
        done = step / steps
        descent.param_groups[0]["lr"] = family.lr * min((step + 1) / 50, 1, 2 * (1 - done))
        horizon = min(1.0, 0.05 + done / family.marching) if family.marching else 1.0
        _backward(network, sobol.draw(_BATCH, dtype=torch.float32), horizon)
        descent.step()
    if optimizer == "adam-lbfgs":
        fixed = sobol.draw(_LBFGS_BATCH, dtype=torch.float32)
        torch.optim.LBFGS(
            network.parameters(),
            max_iter=steps // 2,
            history_size=50,
            tolerance_grad=0,
            tolerance_change=0,
            line_search_fn="strong_wolfe",
        ).step(lambda: _backward(network, fixed, 1.0))
    network.zero_grad()


def _backward(network: Network, square: Float[Tensor, "point 2"], horizon: float) -> Tensor:
    network.zero_grad()
    value = loss(network, square.to(network.readout.weight), horizon)
    if not value.isfinite():
        raise WorkbenchError(f"Training the {network.family.name} PINN diverged. Try another seed or size.")
    value.backward()
    return value.detach()


def loss(network: Network, square: Float[Tensor, "point 2"], horizon: float) -> Float[Tensor, ""]:
    """Mean squared residual plus weighted conditions, with the unit square stretched over the domain."""
    family = network.family
    x, t = (2 * square[:, :1] - 1) * family.half_width, square[:, 1:] * horizon
    u, u_t, u_x, u_xx = network.derivatives(torch.cat([x, t], 1))
    residual = (u_t - family.rate(u, u_x, u_xx)) / max(1.0, family.speed**0.5)

    start = x[: len(x) // 4]
    points, wanted = torch.cat([start, torch.zeros_like(start)], 1), family.initial(start)
    if not family.periodic:
        ends = torch.cat([start.sign() * family.half_width, t[: len(start)]], 1)
        points, wanted = torch.cat([points, ends]), torch.cat([wanted, torch.zeros_like(wanted)])
    return residual.square().mean() + _CONDITION_WEIGHT * (network(points) - wanted).square().mean()
