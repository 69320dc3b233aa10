from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import workbench as wb

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = {"width": 24, "depth": 2, "latents": 16, "sae_steps": 100}


@pytest.fixture(scope="module")
def study():
    options = {"pinn_steps": 800, "cache": FIXTURES / "pinn-cache-v1", **SMALL}
    return wb.physsae("convection-1", pinn_seeds=1, sae_seeds=2, layers=[0, -1], **options)


def test_the_protocol_covers_every_layer_seed_and_concept(study):
    assert len(study.runs.drop_duplicates(["layer", "sae_seed", "concept"])) == len(study.runs) == 2 * 2 * 8
    assert study.runs.query("concept == 'u' and layer == 1")["r"].abs().min() > 0.5
    assert study.dictionaries["variance_explained"].min() > 0.9
    assert study.dictionaries["seed_match"].between(0.3, 0.999).all()
    assert not study.notes


def test_only_the_last_layer_has_a_linear_read_out(study):
    first, last = study.runs.query("layer == 0"), study.runs.query("layer == 1")
    assert last["linear"].all()
    np.testing.assert_allclose(last["esf80"], last["own_esf80"], atol=1e-3)
    assert not first["linear"].any()
    assert "linear read-out" in study.summary()


def test_the_fields_are_those_of_the_table(study):
    fields, run = study.fields[1], study.runs.query("layer == 1 and sae_seed == 0")
    for (concept, atom, footprint, _), r in zip(fields.images.astype(int), run["r_all"], strict=True):
        assert np.corrcoef(concept.ravel(), atom.ravel())[0, 1] == pytest.approx(r, abs=0.01)
        assert np.abs(atom - footprint).max() <= 1
    assert len(study.plot_fields(layer=1).axes) == 8 * 4
    with pytest.raises(wb.WorkbenchError, match="convection-1"):
        study.plot_fields("heat")


def test_intervals_are_over_converged_pinns(study):
    runs, shifts = study.runs.query("layer == 1"), [0.0, 0.01, 0.03, 9.0]
    copies = [
        runs.assign(pinn_seed=seed, matched_esf80=runs["matched_esf80"] + shift, converged=seed < 3)
        for seed, shift in enumerate(shifts)
    ]
    pinns = pd.concat(study.pinns.assign(pinn_seed=seed, converged=seed < 3) for seed in range(4))
    row = replace(study, runs=pd.concat(copies, ignore_index=True), pinns=pinns).to_frame().iloc[0]
    wanted = (runs["matched_esf80"] - runs["esf80"]).mean() + np.array(shifts[:3])
    assert (row["pinns"], row["converged"]) == (4, 3)
    assert row["advantage"] == pytest.approx(wanted.mean())
    assert (row["advantage_low"], row["advantage_high"]) == pytest.approx(
        stats.ttest_1samp(wanted, 0).confidence_interval()
    )


def test_a_study_of_an_unconverged_pinn_says_so_everywhere(tmp_path):
    with pytest.warns(wb.WorkbenchWarning, match="did not converge"):
        made = wb.physsae("schrodinger", pinn_seeds=[7], sae_seeds=1, pinn_steps=5, **SMALL)
    study = wb.load_result(made.save(tmp_path / "study"))
    pd.testing.assert_frame_equal(study.to_frame(), made.to_frame())
    assert study.to_frame()["converged"][0] == 0
    assert "seed 7 did not converge" in study.notes[0]
    report, label = (
        (tmp_path / "study" / "report.html").read_text(),
        study.plot().axes[0].get_yticklabels()[0],
    )
    for text in (study.summary(), report, study.plot_fields().get_suptitle(), label.get_text()):
        assert "NOT CONVERGED" in text


def test_a_study_of_the_first_format_opens():
    old = wb.load_result(FIXTURES / "physsae-v1")
    assert old.to_frame()["max_r"][0] == old.runs["r"].abs().max() > 0.7
    assert "convection-1" in old.plot_fields().get_suptitle()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"families": ["heat", "wave"]}, "Unknown PDE family"),
        ({"families": []}, "at least one"),
        ({"pinn_seeds": 0}, "pinn_seeds"),
        ({"sae_seeds": [1, 1]}, "none twice"),
        ({"layers": [3, -1]}, "none twice"),
        ({"layers": 4}, "no hidden layer 4"),
        ({"sparsity": -1}, "sparsity"),
    ],
)
def test_bad_options_are_refused_before_any_training(options, message, tmp_path):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.physsae(cache=tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.cuda
def test_the_protocol_runs_on_cuda(study):
    options = {"pinn_steps": 800, "cache": FIXTURES / "pinn-cache-v1", **SMALL}
    found = wb.physsae("convection-1", pinn_seeds=1, sae_seeds=1, device="cuda", **options)
    assert found.pinns["error"][0] == pytest.approx(study.pinns["error"][0], rel=0.01)
    assert found.runs["linear"].all()
    assert found.to_frame()["max_r"][0] > 0.7
