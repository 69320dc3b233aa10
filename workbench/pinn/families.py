"""The six PDE families, their solutions that owe nothing to a network, and the fields of those.

Each takes positions and increasing times in float64 and returns the field as [time, position].

Fields have a last axis of components: one, or the real and imaginary parts of a complex field.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
from jaxtyping import Float, Inexact
from scipy.interpolate import CubicSpline
from scipy.special import softmax
from torch import Tensor

from workbench.errors import check_choice

Axis = Float[np.ndarray, " _"]
Field = Inexact[np.ndarray, "time position"]

VISCOSITY = 0.01 / np.pi
ALLEN_CAHN_DIFFUSION = 1e-4


def heat(x: Axis, t: Axis) -> Field:
    """The sine series of u_t = u_xx with u0 = exp(-5 x^2) and zero ends."""
    waves = np.arange(1, 400, 2) * np.pi / 2  # u0 is even, so only cos((2n - 1) pi x / 2) occurs
    nodes, weights = np.polynomial.legendre.leggauss(512)
    amplitudes = np.cos(np.outer(waves, nodes)) @ (weights * np.exp(-5 * nodes**2))
    return (amplitudes * np.exp(-np.outer(t, waves**2))) @ np.cos(np.outer(waves, x))


def burgers(x: Axis, t: Axis) -> Field:
    """The Cole-Hopf integral of viscous Burgers with u0 = -sin(pi x), by the trapezoid rule."""
    z = np.linspace(-12, 12, 241)
    rows = []
    for time in t:
        y = np.pi * (x[:, None] - np.sqrt(4 * VISCOSITY * time) * z)
        weights = softmax(-(z**2) - np.cos(y) / (2 * np.pi * VISCOSITY), axis=1)
        rows.append(-(weights * np.sin(y)).sum(1))
    return np.array(rows)


def convection(x: Axis, t: Axis, speed: float) -> Field:
    """The travelling wave sin(pi (x - speed t))."""
    return np.sin(np.pi * (x - speed * t[:, None]))


def allen_cahn(x: Axis, t: Axis) -> Field:
    """u_t = 1e-4 u_xx + 5u - 5u^3 with u0 = x^2 cos(pi x), periodic on [-1, 1]."""

    def react(u: np.ndarray, dt: float) -> np.ndarray:
        return u / np.sqrt(u**2 + (1 - u**2) * np.exp(-10 * dt))

    return _split_step(x, t, 1.0, lambda x: x**2 * np.cos(np.pi * x), ALLEN_CAHN_DIFFUSION, react, 1e-3)


def schrodinger(x: Axis, t: Axis) -> Field:
    """i h_t + h_xx / 2 + |h|^2 h = 0 with h0 = 2 sech x, periodic on [-5, 5]. The field is complex."""

    def react(h: np.ndarray, dt: float) -> np.ndarray:
        return h * np.exp(1j * dt * np.abs(h) ** 2)

    return _split_step(x, t, 5.0, lambda x: 2 / np.cosh(x) + 0j, 0.5j, react, 2e-4, modes=512)


def _split_step(
    x: Axis,
    t: Axis,
    half_width: float,
    initial: Callable[[Axis], np.ndarray],
    diffusion: complex,
    react: Callable[[np.ndarray, float], np.ndarray],
    longest_step: float,
    modes: int = 4096,
) -> Field:
    """Strang splitting on a periodic interval: diffusion is exact in Fourier space, and `react` pointwise."""
    knots = np.linspace(-half_width, half_width, modes + 1)
    waves = 2 * np.pi * np.fft.fftfreq(modes, knots[1] - knots[0])
    u, rows = initial(knots[:-1]), []
    for span in np.diff(t, prepend=0.0):
        steps = int(np.ceil(span / longest_step))
        dt = span / max(steps, 1)
        decay = np.exp(-diffusion * waves**2 * dt)
        for _ in range(steps):
            spread = np.fft.ifft(decay * np.fft.fft(react(u, dt / 2)))
            u = react(spread if np.iscomplexobj(u) else spread.real, dt / 2)
        rows.append(CubicSpline(knots, np.append(u, u[0]), bc_type="periodic")(x))
    return np.array(rows)


@dataclass(frozen=True)
class Family:
    """An initial-value problem, its independent solution, and the scales that its PINN is given."""

    name: str
    rate: Callable[[Tensor, Tensor, Tensor], Tensor]
    initial: Callable[[Tensor], Tensor]
    solve: Callable[[Axis, Axis], Field]
    periodic: bool  # otherwise the field is zero at both ends
    steps: int  # optimiser steps that a default PINN needs
    lr: float = 3e-3
    half_width: float = 1.0
    components: int = 1
    speed: float = 0.0  # of a travelling wave; such a family has no u_xx term
    sharpness: tuple[float, float] = (1.0, 1.0)  # how fast first-layer units start out varying in x and t
    harmonics: int = 0  # sines and cosines of t given as inputs, for a field that oscillates in time
    marching: float = 0.0  # share of training over which the time horizon grows to 1

    def solution(self, x: Axis, t: Axis) -> Float[Tensor, "time position component"]:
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
        solve=partial(convection, speed=speed),
        periodic=True,
        steps=steps,
        speed=speed,
    )


_ALL = (
    Family(
        "heat",
        rate=lambda u, u_x, u_xx: u_xx,
        initial=lambda x: torch.exp(-5 * x**2),
        solve=heat,
        periodic=False,
        steps=2000,
    ),
    Family(
        "burgers",
        rate=lambda u, u_x, u_xx: VISCOSITY * u_xx - u * u_x,
        initial=lambda x: -torch.sin(torch.pi * x),
        solve=burgers,
        periodic=False,
        steps=4000,
        sharpness=(3.0, 1.0),
    ),
    Family(
        "allen-cahn",
        rate=lambda u, u_x, u_xx: ALLEN_CAHN_DIFFUSION * u_xx + 5 * u - 5 * u**3,
        initial=lambda x: x**2 * torch.cos(torch.pi * x),
        solve=allen_cahn,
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
        solve=schrodinger,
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
