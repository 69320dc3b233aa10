"""The six PDE families: u_t = rate(u, u_x, u_xx) for t in [0, 1] and x in [-half_width, half_width].

Fields have a last axis of components: one, or the real and imaginary parts of a complex field.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.errors import check_choice
from workbench.pinn import solutions


@dataclass(frozen=True)
class Family:
    """An initial-value problem, its independent solution, and the scales that its PINN is given."""

    name: str
    rate: Callable[[Tensor, Tensor, Tensor], Tensor]
    initial: Callable[[Tensor], Tensor]
    solve: Callable[[solutions.Axis, solutions.Axis], solutions.Field]
    periodic: bool  # otherwise the field is zero at both ends
    steps: int  # optimiser steps that a default PINN needs
    lr: float = 3e-3
    half_width: float = 1.0
    components: int = 1
    speed: float = 0.0  # of a travelling wave; such a family has no u_xx term
    sharpness: tuple[float, float] = (1.0, 1.0)  # how fast first-layer units start out varying in x and t
    harmonics: int = 0  # sines and cosines of t given as inputs, for a field that oscillates in time
    marching: float = 0.0  # share of training over which the time horizon grows to 1

    def solution(self, x: solutions.Axis, t: solutions.Axis) -> Float[Tensor, "time position component"]:
        """The independent solution in float64."""
        field = torch.from_numpy(np.ascontiguousarray(self.solve(x, t)))
        return torch.view_as_real(field) if field.is_complex() else field[..., None]


def _schrodinger_rate(h: Tensor, h_x: Tensor, h_xx: Tensor) -> Tensor:
    real, imaginary = (h_xx / 2 + h.square().sum(-1, keepdim=True) * h).unbind(-1)
    return torch.stack([-imaginary, real], -1)


def _convection(speed: int, steps: int) -> Family:
    return Family(
        f"convection-{speed}",
        rate=lambda u, u_x, u_xx: -speed * u_x,
        initial=lambda x: torch.sin(torch.pi * x),
        solve=partial(solutions.convection, speed=speed),
        periodic=True,
        steps=steps,
        speed=speed,
    )


_ALL = (
    Family(
        "heat",
        rate=lambda u, u_x, u_xx: u_xx,
        initial=lambda x: torch.exp(-5 * x**2),
        solve=solutions.heat,
        periodic=False,
        steps=2000,
    ),
    Family(
        "burgers",
        rate=lambda u, u_x, u_xx: solutions.VISCOSITY * u_xx - u * u_x,
        initial=lambda x: -torch.sin(torch.pi * x),
        solve=solutions.burgers,
        periodic=False,
        steps=4000,
        sharpness=(3.0, 1.0),
    ),
    Family(
        "allen-cahn",
        rate=lambda u, u_x, u_xx: solutions.ALLEN_CAHN_DIFFUSION * u_xx + 5 * u - 5 * u**3,
        initial=lambda x: x**2 * torch.cos(torch.pi * x),
        solve=solutions.allen_cahn,
        periodic=True,
        steps=5000,
        sharpness=(3.0, 1.0),
        marching=0.3,
    ),
    _convection(1, steps=1500),
    replace(_convection(30, steps=14000), lr=8e-4, sharpness=(0.3, 0.3), harmonics=32, marching=0.35),
    Family(
        "schrodinger",
        rate=_schrodinger_rate,
        initial=lambda x: torch.cat([2 / torch.cosh(x), torch.zeros_like(x)], -1),
        solve=solutions.schrodinger,
        periodic=True,
        steps=4000,
        half_width=5.0,
        components=2,
    ),
)
FAMILIES = {family.name: family for family in _ALL}


def family_named(name: str) -> Family:
    check_choice("PDE family", name, FAMILIES)
    return FAMILIES[name]
