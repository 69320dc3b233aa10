from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from sklearn.linear_model import LinearRegression

import workbench as wb
from workbench.atoms import correlations
from workbench.atoms.correlations import Codes, layout_of, null_maxima, standardized
from workbench.sae.bases import Components

NETWORK = torch.nn.Sequential(torch.nn.Identity())
FIXTURE = Path(__file__).parents[1] / "fixtures" / "atom-alignment-v1"
quick = settings(derandomize=True, max_examples=30, deadline=None, database=None)


def columns(width, device="cpu"):
    """A basis whose atom k is column k of the state."""
    eye = torch.eye(width, device=device)
    return Components(torch.zeros(width, device=device), eye, eye)


def align(z, concepts, **options):
    options = {"permutations": 99, "site": "0"} | options
    return wb.align_atoms(NETWORK, columns(z.shape[-1]), torch.tensor(z).float(), concepts, **options)


def planted(rows=600, atoms=30, seed=0):
    """Atom 3 is the concept's positive part, and atom 7 half of its negative part with noise."""
    rng = np.random.default_rng(seed)
    concept, z = rng.normal(size=rows), rng.normal(size=(rows, atoms)).clip(0)
    z[:, 3], z[:, 7] = concept.clip(0), 0.5 * (-concept).clip(0) + 0.6 * rng.random(rows)
    return z, concept


def smooth(rng, count, side=16, length=3):
    noise = rng.normal(size=(count, side + 18, side + 18))
    fields = gaussian_filter(noise, (0, length, length))[:, 9:-9, 9:-9].reshape(count, -1)
    return fields - fields.mean(1, keepdims=True)


def test_planted_atoms_lead_with_their_signs():
    z, concept = planted()
    result = align(z, {"c": concept})
    first, second, third = result.to_frame().itertuples()
    assert (first.atom, second.atom) == (3, 7)
    assert first.low < np.sqrt(np.pi / (2 * np.pi - 2)) < first.high  # corr(x, relu(x)) for normal x
    assert second.high < -0.6
    assert first.p == second.p == 0.01
    assert third.p > 0.05
    np.testing.assert_allclose(result.correlations[0], np.corrcoef(concept, z.T)[0, 1:], atol=1e-6)


def test_held_out_figures_equal_plain_fits():
    z, concept = planted()
    result = align(z, {"c": concept}, seed=4)
    held = layout_of(600, grid=None, groups=None).held_out(standardized(concept), 4)
    assert 0.4 < held.mean() < 0.6
    assert result.best()["r"][0] == pytest.approx(np.corrcoef(z[held, 3], concept[held])[0, 1], abs=1e-6)
    one, both = (
        LinearRegression().fit(z[~held][:, atoms], concept[~held]).score(z[held][:, atoms], concept[held])
        for atoms in ([3], [3, 7])
    )
    pair = result.pairs.iloc[0]
    assert (pair["positive"], pair["negative"]) == (3, 7)
    assert (pair["r2_best"], pair["r2_pair"], pair["gain"]) == pytest.approx(
        (one, both, both - one), abs=1e-6
    )
    assert 0.1 < pair["low"] < pair["gain"] < pair["high"]
    assert max(abs(pair[name]) for name in ("r2_random", "random_gain", "partner_gain")) < 0.02
    assert pair["p"] < 0.05


def test_the_search_over_atoms_does_not_inflate_r():
    rng = np.random.default_rng(0)
    best = align(rng.normal(size=(100, 300)), dict(enumerate(rng.normal(size=(20, 100)))), top=1).best()
    assert best["r_chosen"].abs().mean() > 0.35
    assert abs((best["r"] * np.sign(best["r_chosen"])).mean()) < 0.08
    assert (best["p"] <= 0.05).sum() <= 2


@pytest.mark.parametrize("structure", [{}, {"grid": (20, 30)}, {"groups": np.arange(600) // 7}])
def test_null_maxima_equal_a_plain_loop(structure):
    z, concept = planted()
    layout = layout_of(600, **{"grid": None, "groups": None} | structure)
    fast, _ = null_maxima(Codes(columns(30), torch.tensor(z).float()), concept, layout, 40, seed=1)
    rng = np.random.default_rng(1)
    plain = [np.abs(np.corrcoef(concept[layout.permutation(rng)], z.T)[0, 1:]).max() for _ in range(40)]
    np.testing.assert_allclose(fast, plain, atol=1e-6)


def test_smooth_fields_fool_a_shuffle_but_not_the_grid_null():
    rng = np.random.default_rng(0)
    z, concepts = smooth(rng, 12).clip(0).T, dict(enumerate(smooth(rng, 40)))
    with pytest.raises(wb.WorkbenchError, match=r"Neighbouring rows.*Give grid="):
        align(z, concepts, top=1)
    with pytest.warns(wb.WorkbenchWarning, match="Neighbouring rows"):
        shuffled = align(z, concepts, top=1, null="shuffle")
    shifted = align(z, concepts | {"real": z[:, 5] + 0.01 * smooth(rng, 1)[0]}, grid=(16, 16), top=1).best()
    assert (shuffled.best()["p"] <= 0.05).mean() > 0.9
    assert "Neighbouring rows" in shuffled.summary()
    assert (shifted["p"][:-1] <= 0.05).mean() <= 0.15
    assert (shifted["atom"].iloc[-1], shifted["p"].iloc[-1]) == (5, 0.01)


def test_topics_fool_a_shuffle_but_not_swapped_examples():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(24, 1, 10)) + 0.3 * rng.normal(size=(24, 12, 10))
    labels = dict(enumerate(rng.normal(size=(40, 24))))
    with pytest.warns(wb.WorkbenchWarning, match="Neighbouring rows"):
        assert (align(z, labels, null="shuffle", top=1).best()["p"] <= 0.05).mean() > 0.6
    swapped = align(z, labels, top=1)
    assert "swaps" in swapped.null
    assert (swapped.best()["p"] <= 0.05).mean() <= 0.15


def test_a_null_that_cannot_move_the_concept_gives_way_or_gives_no_p():
    z = np.random.default_rng(0).random((10, 6, 4))
    z[:, 2, 1] += 5
    slot = {"slot": np.tile(np.arange(6) == 2, (10, 1))}
    found, swapped = align(z, slot), align(z, slot, null="swap")
    assert found.best()["p"][0] == 0.01
    assert found.to_frame().equals(align(z, slot, null="shift").to_frame())
    assert "its null is shifts within each group" in found.summary()
    assert swapped.to_frame()[["null", "p"]].isna().all(axis=None)
    assert "cannot be tested against this null" in swapped.summary()
    assert "null='shift'" in swapped._repr_html_().replace("&#39;", "'")


@quick
@given(st.lists(st.integers(0, 9), min_size=8, max_size=60), st.integers(0, 99))
def test_group_nulls_keep_groups_together(labels, seed):
    rng, groups = np.random.default_rng(seed), np.array(labels)
    shift, swap = (layout_of(len(groups), grid=None, groups=groups, null=null) for null in ("shift", "swap"))
    moved = shift.permutation(rng)
    assert sorted(moved) == list(range(len(groups)))
    assert (groups[moved] == groups).all()
    couples = set(zip(groups, groups[swap.permutation(rng)], strict=True))
    assert len(couples) == len({source for _, source in couples}) == len(set(labels))
    held = swap.held_out(rng.random(len(groups)), seed)
    assert len(set(labels)) == 1 or not set(groups[held]) & set(groups[~held])


@quick
@given(st.integers(2, 12), st.integers(4, 12), st.integers(0, 99))
def test_a_shifted_grid_has_no_seam(height, width, seed):
    moved = layout_of(height * width, grid=(height, width), groups=None).permutation(
        np.random.default_rng(seed)
    )
    for coordinate in np.divmod(moved.reshape(height, width), width):
        assert max(np.abs(np.diff(coordinate, axis=axis)).max() for axis in (0, 1)) <= 1


@pytest.mark.parametrize(
    "form",
    [lambda c: 1e6 + c, lambda c: 1e-200 * c, list, torch.tensor, pd.Series, lambda c: c.reshape(20, 30)],
)
def test_the_form_of_a_concept_changes_nothing(form):
    z, concept = planted()
    pd.testing.assert_frame_equal(align(z, {"c": form(concept)}).best(), align(z, {"c": concept}).best())


def test_dead_and_constant_atoms_score_zero_and_one_sign_gives_no_pair():
    _, concept = planted()
    z = np.stack([np.zeros(600), np.full(600, 0.1), concept.clip(0)], 1)
    result = align(z, pd.DataFrame({"c": concept}))
    assert list(result.correlations[0, :2]) == [0, 0]
    assert list(result.to_frame()["atom"]) == [2]
    assert result.pairs.empty
    assert "Bilateral" in result._repr_html_()


@pytest.mark.parametrize(
    ("concepts", "options", "message"),
    [
        ({}, {}, "at least one name"),
        (np.arange(600), {}, "at least one name"),
        ({"c": np.ones(600)}, {}, "on every row"),
        ({"c": np.arange(599)}, {}, r"shape \[599\]"),
        ({"c": [None, *range(599)]}, {}, "finite real"),
        ({"c": ["a", "b"] * 300}, {}, "finite real"),
        ({"c": np.arange(600) == 5}, {}, "too few places"),
        (None, {"grid": (20, 20)}, "400 points"),
        (None, {"grid": (20, 30), "groups": np.arange(600)}, "either"),
        (None, {"null": "swap"}, "grid= or groups="),
        (None, {"null": "shufle"}, "Did you mean"),
        (None, {"permutations": 5}, "at least 19"),
        (None, {"permutations": 10**9}, "at most"),
        (None, {"site": None}, "site="),
    ],
)
def test_bad_input_is_refused(concepts, options, message):
    z, concept = planted()
    with pytest.raises(wb.WorkbenchError, match=message):
        align(z, {"c": concept} if concepts is None else concepts, **options)


def test_wrong_states_are_refused(monkeypatch):
    z, concept = planted()
    with pytest.raises(wb.WorkbenchError, match="width"):
        wb.align_atoms(NETWORK, columns(5), torch.tensor(z).float(), {"c": concept}, site="0")
    with pytest.raises(wb.WorkbenchError, match=r"shape \[30, 20\]"):
        align(z.reshape(20, 30, -1), {"c": concept.reshape(30, 20)})
    with pytest.raises(wb.WorkbenchError, match="NaN"):
        align(z * np.nan, {"c": concept})
    monkeypatch.setattr(correlations, "MAX_ACTIVE", 1000)
    with pytest.raises(wb.WorkbenchError, match="less input"):
        align(z, {"c": concept})


def test_saved_alignments_open(tmp_path):
    z, concept = planted()
    result = align(z, {"</script>$x": concept})
    loaded = wb.load_result(result.save(tmp_path / "a"))
    assert loaded.summary() == result.summary()
    assert "</script>$x" not in (tmp_path / "a" / "report.html").read_text()
    for old in (loaded, wb.load_result(FIXTURE)):
        assert list(old.to_frame()["atom"][:2]) == [3, 7]
        assert old.pairs["gain"][0] == pytest.approx(result.pairs["gain"][0], abs=0.05)


@pytest.mark.cuda
def test_cuda_agrees_with_cpu():
    z, concept = planted()
    state, options = torch.tensor(z).float().cuda(), {"site": "0", "permutations": 99}
    found = wb.align_atoms(
        NETWORK, columns(30, "cuda"), state, {"c": torch.tensor(concept).cuda()}, **options
    )
    pd.testing.assert_frame_equal(found.to_frame(), align(z, {"c": concept}).to_frame(), atol=1e-4)
