from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.atoms.correlations import layout_of, standardized
from workbench.atoms.footprints import esf80, resampled_esf80
from workbench.results.bootstrap import resample
from workbench.sae.bases import pca

GRID = (24, 32)
FIXTURE = Path(__file__).parents[1] / "fixtures" / "atom-footprints-v1"


@dataclass
class Bumps:
    """Atom k is the positive part of column k."""

    directions: torch.Tensor
    site: str = "0"

    def encode(self, h):
        return h.relu()


def plain_esf80(sizes):
    total, running = sum(sizes), 0
    for count, size in enumerate(sorted(sizes, reverse=True), 1):
        running += size
        if running * 5 >= total * 4:
            return count / len(sizes)


def planted(*, linear=True, device="cpu"):
    """Atom 0 is a narrow bump; the other eleven are broad waves of the same mean activation."""
    generator = torch.Generator().manual_seed(0)
    points = torch.cartesian_prod(*(torch.linspace(-1, 1, size) for size in GRID))
    h = torch.sin(points @ (4 * torch.randn(2, 12, generator=generator)) + torch.arange(12))
    h[:, 0] = 0.25 - points.square().sum(1)
    h /= h.relu().mean(0) * 10
    network = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Identity() if linear else torch.nn.Tanh())
    network.append(torch.nn.Linear(12, 2))
    network[2].weight.data = torch.randn(2, 12, generator=generator)
    network[2].bias.data.zero_()
    return network.to(device), Bumps(torch.eye(12, device=device)), h.to(device)


def test_esf80_of_known_shapes():
    assert esf80(np.full(100, 0.1)) == 0.8
    assert esf80(np.eye(100)[3]) == 0.01
    assert esf80(np.linspace(0, 1, 10_000)) == pytest.approx(1 - np.sqrt(0.2), abs=1e-3)
    assert np.isnan(esf80(np.zeros(10)))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.integers(0, 50), min_size=1, max_size=40).filter(any), st.sampled_from([1e-9, 1.0, 3e7]))
def test_esf80_equals_its_definition_at_any_scale(sizes, scale):
    assert esf80(np.array(sizes) * scale) == plain_esf80(sizes)


@pytest.mark.parametrize("power", [1, 8, 200])
def test_binned_bootstrap_equals_sorting_each_sample(power):
    rng = np.random.default_rng(0)
    sizes, units, counts = rng.random(3000) ** power, rng.integers(20, size=3000), resample(20, 30, rng)
    plain = [esf80(np.repeat(sizes, count[units].astype(int))) for count in counts]
    np.testing.assert_allclose(resampled_esf80(sizes, units, counts), plain, rtol=0.002, atol=1.01 / 2700)


@pytest.mark.parametrize("linear", [True, False])
def test_footprints_equal_an_ablation_by_hand(linear):
    network, bumps, h = planted(linear=linear)
    result = wb.atom_footprints(
        network, bumps, h, atoms=[4, 0], alpha=0.5, grid=GRID, baselines={"pca": pca(h)}
    )
    for number, atom in enumerate([4, 0]):
        edited = h.clone()
        edited[:, atom] -= 0.5 * h[:, atom].relu()
        sizes = (network(edited) - network(h)).norm(dim=1).detach().numpy()
        np.testing.assert_allclose(result.fields[number, 0], sizes, atol=1e-5)
        row = result.to_frame().query("atom == @atom").iloc[0]
        assert row["esf80"] == pytest.approx(plain_esf80(sizes), abs=0.002)
        assert row["own_esf80"] == plain_esf80(h[:, atom].relu().tolist())
    assert result.to_frame()["linear"].all() == linear
    assert ("linear read-out" in result.summary()) == linear
    assert not any(module._forward_hooks for module in network.modules())


def test_a_planted_local_atom_beats_every_control_and_a_broad_one_does_not():
    network, bumps, h = planted()
    result = wb.atom_footprints(network, bumps, h, atoms=[0, 4], grid=GRID)
    table = result.to_frame().set_index(["atom", "control"])
    assert list(table.loc[0].index) == ["pca", "ica", "matched"]
    assert (table.loc[0, "low"] > 0.05).all()
    assert table.loc[(4, "matched"), "low"] < 0.02
    matched = result.chosen["atom 0"]["matched"]
    assert len(set(matched) - {0}) == table.loc[(0, "matched"), "controls"] == 10
    plain = np.mean([plain_esf80(h[:, atom].relu().tolist()) for atom in matched])
    assert table.loc[(0, "matched"), "control_esf80"] == pytest.approx(plain, abs=0.002)


def test_concepts_choose_the_atom_of_align_atoms_and_judge_it_on_the_other_half():
    network, bumps, h = planted()
    options = {"concepts": {"wave": h[:, 5] + 0.1 * h[:, 6]}, "grid": GRID, "seed": 3}
    row = wb.atom_footprints(network, bumps, h, baselines={}, **options).to_frame().iloc[0]
    assert row["atom"] == wb.align_atoms(network, bumps, h, permutations=19, **options).best()["atom"][0] == 5
    concept = standardized(options["concepts"]["wave"].double().numpy())
    held = layout_of(len(h), grid=GRID, groups=None).held_out(concept, 3)
    assert row["esf80"] == pytest.approx(plain_esf80(h[held, 5].relu().tolist()), abs=0.003)


def test_a_read_out_for_each_example_gives_a_footprint_over_examples():
    network, bumps, h = planted()
    sequences = h.view(*GRID, 12)
    result = wb.atom_footprints(
        network, bumps, sequences, atoms=[0], readout=lambda y: y.sum(1), baselines={}
    )
    assert result.fields.shape == (1, 1, GRID[0])
    assert result.to_frame()["esf80"][0] == plain_esf80(sequences[..., 0].relu().sum(1).tolist())


def test_an_atom_without_effect_has_no_esf80_and_is_no_control():
    network, bumps, h = planted()
    network[2].weight.data[:, 2] = 0
    with pytest.warns(wb.WorkbenchWarning, match="changes nothing"):
        result = wb.atom_footprints(network, bumps, h, atoms=[2, 0], controls=11, baselines={})
    assert np.isnan(result.to_frame()["esf80"][0])
    assert list(result.to_frame()["controls"]) == [11, 10]
    assert "no effect" in result._repr_html_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"atoms": None}, "either"),
        ({"concepts": {}}, "either"),
        ({"atoms": []}, "empty"),
        ({"atoms": [12]}, "no atom 12"),
        ({"atoms": [-1]}, "whole number"),
        ({"atoms": [0.5]}, "whole number"),
        ({"alpha": 0}, "alpha"),
        ({"controls": 10**9}, "less input"),
        ({"readout": lambda y: y.sum()}, "read-out gave shape"),
        ({"readout": lambda y: {"y": y}}, "read-out gave a dict"),
        ({"readout": lambda y: y.log()}, "NaN"),
        ({"readout": lambda y: y + torch.rand_like(y)}, "different outputs"),
        ({"baselines": {"pca": Bumps(torch.eye(3))}}, "width"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_hook(options, message):
    network, bumps, h = planted()
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.atom_footprints(network, bumps, h, **{"atoms": [0], "baselines": {}} | options)
    assert not any(module._forward_hooks for module in network.modules())


def test_a_model_in_training_mode_keeps_its_running_statistics():
    network, bumps, h = planted()
    network[1] = torch.nn.BatchNorm1d(12)
    with pytest.raises(wb.WorkbenchError, match=r"eval\(\)"):
        wb.atom_footprints(network, bumps, h, atoms=[0], baselines={})
    assert network[1].num_batches_tracked == 0


def test_saved_footprints_open(tmp_path):
    network, bumps, h = planted()
    result = wb.atom_footprints(network, bumps, h, atoms=[0], grid=GRID, baselines={})
    for old in (wb.load_result(result.save(tmp_path / "f")), wb.load_result(FIXTURE)):
        assert old.to_frame()["esf80"][0] == pytest.approx(result.to_frame()["esf80"][0], abs=0.002)
        np.testing.assert_allclose(
            old.plot_fields().axes[0].images[0].get_array().ravel(), result.fields[0, 0], atol=1e-5
        )


@pytest.mark.cuda
def test_cuda_agrees_with_cpu():
    tables = []
    for device in ("cpu", "cuda"):
        network, bumps, h = planted(linear=False, device=device)
        tables.append(wb.atom_footprints(network, bumps, h, atoms=[0], baselines={"pca": pca(h)}).to_frame())
    pd.testing.assert_frame_equal(*tables, atol=0.01, rtol=0.01)
