"""A tanh network u(x, t), and its fit to a family's equation and conditions. The solution is never seen.

A PINN's loss is so badly conditioned that this matters more than the size of the network.
"""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, get_args

import torch
from jaxtyping import Float
from torch import Tensor, nn

from workbench.base.progress import progress
from workbench.errors import WorkbenchError
from workbench.options import Optimizer
from workbench.pinn.families import Family
from workbench.runtime.kernels import linear

_FUNDAMENTAL = 4.0  # its period is longer than [0, 1], so harmonics do not make the field periodic in time
_HARMONIC_SPREAD = 0.01


class Network(nn.Module):
    """Maps points (x, t) to the field. Hidden layers are the modules `hidden.0`, `hidden.1`, ...

    A periodic family sees x as a cosine and a sine, which makes its boundary condition exact. Other
    conditions are left to the loss, so that the field stays a plain linear read-out of the last hidden layer.
    """

    def __init__(self, family: Family, *, width: int, depth: int, seed: int) -> None:
        super().__init__()
        self.family = family
        generator = torch.Generator().manual_seed(seed)
        in_x, in_t = family.sharpness
        spread = [in_x] * (2 if family.periodic else 1) + [in_t] + [_HARMONIC_SPREAD] * (2 * family.harmonics)
        sizes = [len(spread)] + [width] * depth + [family.components]
        maps = [_glorot(inner, outer, generator) for inner, outer in pairwise(sizes)]
        with torch.no_grad():
            first = maps[0]
            first.weight.normal_(generator=generator).mul_(torch.tensor(spread))
            centres = torch.rand(first.weight.shape, generator=generator) * 2 - 1
            first.bias.copy_(-(first.weight * centres).sum(1))  # each unit switches inside the domain
        self.hidden = nn.ModuleList(nn.Sequential(affine, nn.Tanh()) for affine in maps[:-1])
        self.readout = maps[-1]

    def forward(self, points: Float[Tensor, "point 2"]) -> Float[Tensor, "point component"]:
        state = self._features(points)[0]
        for layer in self.hidden:
            state = layer(state)
        return self.readout(state)

    def derivatives(self, points: Float[Tensor, "point 2"]) -> Float[Tensor, "4 point component"]:
        """u, u_t, u_x and u_xx, carried forward together: training then needs only one backward pass."""
        *inner, last = (module for module in self.modules() if isinstance(module, nn.Linear))
        jet = self._features(points)
        for affine in inner:
            a, a_t, a_x, a_xx = linear(jet, affine.weight.T)
            h = torch.tanh(a + affine.bias)
            slope = 1 - h * h
            h_x = slope * a_x
            jet = torch.stack([h, slope * a_t, h_x, torch.addcmul(slope * a_xx, h * h_x, a_x, value=-2)])
        u, *rest = linear(jet, last.weight.T)
        return torch.stack([u + last.bias, *rest])

    def _features(self, points: Float[Tensor, "point 2"]) -> Float[Tensor, "4 point feature"]:
        """The first layer's input, and its derivatives in the order of `derivatives`."""
        x, t = points.unbind(-1)
        zero, one = torch.zeros_like(x), torch.ones_like(x)
        columns = [[2 * t - 1, 2 * one, zero, zero]]
        if self.family.periodic:
            k = math.pi / self.family.half_width
            cos, sin = torch.cos(k * x), torch.sin(k * x)
            columns[:0] = [[cos, zero, -k * sin, -k * k * cos], [sin, zero, k * cos, -k * k * sin]]
        else:
            columns[:0] = [[x / self.family.half_width, zero, one / self.family.half_width, zero]]
        features = torch.stack([torch.stack(column) for column in columns], -1)
        if not self.family.harmonics:
            return features
        rates = _FUNDAMENTAL * torch.arange(1, self.family.harmonics + 1).to(points)
        cos, sin = torch.cos(t[:, None] * rates), torch.sin(t[:, None] * rates)
        waves, slopes = torch.cat([cos, sin], 1), torch.cat([-rates * sin, rates * cos], 1)
        return torch.cat([features, torch.stack([waves, slopes, 0 * waves, 0 * waves])], -1)


def _glorot(inner: int, outer: int, generator: torch.Generator) -> nn.Linear:
    affine = nn.utils.skip_init(nn.Linear, inner, outer)  # leaves the global random state alone
    nn.init.xavier_normal_(affine.weight, generator=generator)
    nn.init.zeros_(affine.bias)
    return affine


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


OPTIMIZERS = get_args(Optimizer)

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
