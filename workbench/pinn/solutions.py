"""Solutions of the PDE families that owe nothing to a network.

Each takes positions and increasing times in float64 and returns the field as [time, position].
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Inexact
from scipy.interpolate import CubicSpline
from scipy.special import softmax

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
