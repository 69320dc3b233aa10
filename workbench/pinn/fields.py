"""The grid on which PINNs are judged, and the concept fields of the independent solution."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.pinn.families import family_named

SHAPE = (100, 200)  # times, positions
_STEP = 5e-4  # of central differences, as a share of the half width; the Burgers shock is 13 times wider


@dataclass(frozen=True)
class Grid:
    """Cell centres (x, t), time by time, with the solution and the concepts there."""

    shape: tuple[int, int]
    points: Float[Tensor, "point 2"]
    solution: Float[Tensor, "point component"]
    concepts: dict[str, Float[Tensor, " point"]]


def grid_of(family: str) -> Grid:
    """A family's grid. Its concepts come from the independent solution, never from a network."""
    positions, times, (u, u_x, u_xx) = _solved(family)
    problem = family_named(family)
    x, t = (axis.flatten().clone() for axis in torch.meshgrid(positions, times, indexing="xy"))
    concepts = {
        "u": u[:, 0].clone(),  # the real part of a complex field
        "|u|": u.norm(dim=-1),
        "|u_x|": u_x.norm(dim=-1),
        "|u_t|": problem.rate(u, u_x, u_xx).norm(dim=-1),
        "|u_xx|": u_xx.norm(dim=-1),
        "t": t,
        "|x|": x.abs(),
    }
    if problem.speed:
        concepts["x - beta t"] = x - problem.speed * t
    return Grid(SHAPE, torch.stack([x, t], 1).float(), u.clone(), concepts)


@cache
def _solved(family: str) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor, Tensor]]:
    problem = family_named(family)
    t, x = ((np.arange(size) + 0.5) / size for size in SHAPE)
    x, step = (2 * x - 1) * problem.half_width, _STEP * problem.half_width
    thirds = problem.solution(np.concatenate([x - step, x, x + step]), t).chunk(3, dim=1)
    before, u, after = (third.flatten(0, 1) for third in thirds)
    u_x, u_xx = (after - before) / (2 * step), (after - 2 * u + before) / step**2
    return torch.tensor(x), torch.tensor(t), (u, u_x, u_xx)
