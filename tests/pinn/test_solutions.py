import numpy as np
import pytest
import torch
from scipy.io import loadmat

from workbench.pinn import families
from workbench.pinn.families import FAMILIES, grid_of


def relative(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def test_burgers_matches_the_published_solution(shared):
    file = loadmat(shared / "data/pinn-burgers/burgers_shock.mat")
    assert relative(families.burgers(file["x"].ravel(), file["t"].ravel()), file["usol"].T) < 1e-8


def test_allen_cahn_matches_the_published_solution(shared):
    file = loadmat(shared / "data/pinn-allen-cahn/AC.mat")
    assert relative(families.allen_cahn(file["x"].ravel(), file["tt"].ravel()), file["uu"].real.T) < 1e-4


def test_schrodinger_is_near_the_two_soliton_of_the_whole_line():
    x, t = np.linspace(-3, 3, 121), np.linspace(0, 1, 21)[:, None]
    top = 4 * np.exp(0.5j * t) * (np.cosh(3 * x) + 3 * np.exp(4j * t) * np.cosh(x))
    exact = top / (np.cosh(4 * x) + 4 * np.cosh(2 * x) + 3 * np.cos(4 * t))
    assert relative(families.schrodinger(x, t.ravel()), exact) < 0.01  # the tails wrap round at |x| = 5


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_solutions_obey_the_equation_that_the_pinn_is_given(family):
    x, dx, dt = np.linspace(-0.9, 0.9, 36) * family.half_width, 1e-3, 1e-4
    field = family.solution(np.concatenate([x - dx, x, x + dx]), np.array([0, 0.3 - dt, 0.3, 0.3 + dt]))
    left, u, right = field.chunk(3, dim=1)
    u_x, u_xx = (right[2] - left[2]) / (2 * dx), (right[2] - 2 * u[2] + left[2]) / dx**2
    assert relative(family.rate(u[2], u_x, u_xx), (u[3] - u[1]) / (2 * dt)) < 0.01
    assert relative(u[0], family.initial(torch.tensor(x)[:, None])) < 1e-3
    ends = family.solution(np.array([-1, 1]) * family.half_width, np.array([0.3]))[0]
    assert (ends[0] - ends[1] if family.periodic else ends).abs().max() < 1e-6


def test_concepts_of_the_travelling_wave():
    grid = grid_of("convection-30")
    x, t = grid.points.double().T
    phase = torch.pi * (x - 30 * t)
    wanted = {
        "u": phase.sin(),
        "|u|": phase.sin().abs(),
        "|u_x|": torch.pi * phase.cos().abs(),
        "|u_t|": 30 * torch.pi * phase.cos().abs(),
        "|u_xx|": torch.pi**2 * phase.sin().abs(),
        "t": t,
        "|x|": x.abs(),
        "x - beta t": x - 30 * t,
    }
    torch.testing.assert_close(grid.concepts, wanted, atol=1e-3, rtol=0)
    assert (t.view(grid.shape).diff(dim=1) == 0).all()
