import shutil
from pathlib import Path

import pytest
import torch

import workbench as wb
from workbench.pinn import training
from workbench.pinn.families import FAMILIES
from workbench.pinn.network import Network, loss

SMALL = {"width": 24, "depth": 2}
FIXTURE = Path(__file__).parents[1] / "fixtures" / "pinn-cache-v1"


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_forward_derivatives_and_their_gradients_equal_nested_autograd(family):
    network = Network(family, width=8, depth=3, seed=0).double()
    points = torch.rand(20, 2, generator=torch.Generator().manual_seed(0)).double().requires_grad_()

    def slope(values, axis):
        columns = [torch.autograd.grad(column.sum(), points, create_graph=True)[0] for column in values.T]
        return torch.stack(columns, 1)[..., axis]

    u = network(points)
    plain, fast = (
        torch.stack([u, slope(u, 1), slope(u, 0), slope(slope(u, 0), 0)]),
        network.derivatives(points),
    )
    assert (plain.abs().amax((1, 2)) > 0.01).all()
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(jet.square().sum(), [*network.parameters()]) for jet in (fast, plain))
    )


@pytest.mark.parametrize("optimizer", ["soap", "adam-lbfgs"])
def test_a_small_pinn_converges_to_the_travelling_wave(optimizer):
    pinn = wb.train_pinn("convection-1", optimizer=optimizer, steps=800, **SMALL)
    x, t = pinn.grid.points.T
    exact = torch.sin(torch.pi * (x - t))
    assert pinn.error == pytest.approx(
        float((pinn.network(pinn.grid.points)[:, 0] - exact).norm() / exact.norm()), rel=1e-3
    )
    assert pinn.converged


def test_an_untrained_pinn_is_flagged():
    with pytest.warns(wb.WorkbenchWarning, match="did not converge"):
        pinn = wb.train_pinn("heat", steps=3, **SMALL)
    assert not pinn.converged
    assert "NOT CONVERGED" in repr(pinn)


@pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")
def test_the_cache_is_keyed_by_settings_and_training_is_seeded(tmp_path, monkeypatch):
    options, state = {"steps": 5, "cache": tmp_path, **SMALL}, torch.get_rng_state()
    first = wb.train_pinn("heat", **options)
    assert torch.equal(state, torch.get_rng_state())
    with torch.no_grad():
        assert wb.train_pinn("heat", **options | {"cache": None}).error == first.error
    changes = [{"seed": 1}, {"steps": 6}, {"width": 8}, {"depth": 1}, {"optimizer": "adam-lbfgs"}]
    assert len({first.error, *(wb.train_pinn("heat", **options | change).error for change in changes)}) == 6
    monkeypatch.setattr(training, "fit", None)
    again = wb.train_pinn("heat", **options)
    assert (again.error, again.seconds) == (first.error, first.seconds)


def test_a_cache_of_the_first_format_opens_and_a_damaged_one_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "fit", None)
    options = {"steps": 800, "cache": shutil.copytree(FIXTURE, tmp_path / "cache"), **SMALL}
    assert wb.train_pinn("convection-1", **options).converged
    (file,) = options["cache"].iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(wb.WorkbenchError, match="Delete it"):
        wb.train_pinn("convection-1", **options)
    with pytest.raises(wb.WorkbenchError, match="Name a folder"):
        wb.train_pinn("convection-1", cache=file)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "burger"}, "Did you mean 'burgers'"),
        ({"optimizer": "sgd"}, "optimizer"),
        ({"steps": 0}, "steps"),
        ({"seed": -1}, "seed"),
        ({"device": "gpu"}, "not available"),
        ({"width": 10**6}, "at most"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.train_pinn(**{"family": "heat"} | options)


@pytest.mark.cuda
def test_cuda_agrees_with_cpu():
    square = torch.rand(64, 2, generator=torch.Generator().manual_seed(0))
    for family in FAMILIES.values():
        network = Network(family, seed=0, **SMALL)
        wanted = loss(network, square, 1.0).item()
        assert loss(network.cuda(), square.cuda(), 1.0).item() == pytest.approx(wanted, rel=1e-3)
    assert wb.train_pinn("convection-1", steps=800, device="cuda", **SMALL).converged
