"""Evaluation against a plain transformers model, and against dictionaries whose quality is known."""

import numpy as np
import pytest
import torch
from sae_lens import SAE
from sklearn.metrics import r2_score

import workbench as wb
from tests import tiny
from tests.sae.text import SITE, dictionary, plain_edit, sentences

H = torch.randn(3000, 32, generator=torch.Generator().manual_seed(0)) * torch.linspace(1, 4, 32)


def shrinking(kept, centre):
    """Rebuilds h as centre + kept * (h - centre), with two atoms a unit and one never used."""
    sae = SAE.from_dict(
        {"architecture": "standard", "d_in": 32, "d_sae": 65, "metadata": {"hook_name": SITE}}
    )
    both = torch.cat([torch.eye(32), -torch.eye(32), torch.zeros(1, 32)])
    sae.load_state_dict({"W_enc": both.T, "W_dec": kept * both, "b_enc": torch.zeros(65), "b_dec": centre})
    return sae


@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize(("kept", "explained"), [(0, 0), (0.5, 0.75), (1, 1)])
def test_variance_is_measured_about_the_mean(kept, explained, offset):
    evaluation = wb.evaluate_sae(None, shrinking(kept, (H + offset).mean(0)), H + offset)
    assert evaluation["variance_explained"].value == pytest.approx(explained, abs=1e-4)
    assert evaluation["l0"].value == pytest.approx(32, abs=0.01)
    assert (evaluation["dead"].value, evaluation["dense"].value) == (1 / 65, 64 / 65)


def test_one_huge_row_is_reported_and_does_not_decide_the_figure():
    found, rows = dictionary(), H.clone()
    rows[9] *= 100
    usual = wb.evaluate_sae(None, found, H)["variance_explained"].value
    with pytest.warns(wb.WorkbenchWarning, match="1 rows had over 10 times"):
        assert wb.evaluate_sae(None, found, rows)["variance_explained"].value == pytest.approx(
            usual, abs=1e-3
        )
    assert (
        abs(wb.evaluate_sae(None, found, rows, outlier_ratio=None)["variance_explained"].value - usual) > 0.01
    )


@torch.no_grad()
def test_losses_equal_those_of_a_plain_model_one_text_at_a_time():
    model, found, plain, texts = tiny.model(), dictionary(), tiny.hf_model(), sentences(20, seed=5)
    rows, states = [torch.tensor([model.encode(text)]) for text in texts], []

    def logs(stand_in):
        with plain_edit(plain, lambda h: torch.cat([h[:, :1], stand_in(h[:, 1:])], 1)):
            return torch.cat([plain(ids).logits[0, 1:-1].log_softmax(-1) for ids in rows])

    clean = logs(lambda h: states.append(h[0]) or h)
    h, targets = torch.cat(states), torch.cat([ids[0, 2:] for ids in rows])
    runs = {"clean": clean, "spliced": logs(found.sae), "zero": logs(torch.zeros_like)}
    runs["mean"] = logs(lambda x: h.mean(0).expand_as(x))
    loss = {name: float(torch.nn.functional.nll_loss(each, targets)) for name, each in runs.items()}
    expected = {f"ce_{name}": value for name, value in loss.items()} | {
        "ce_recovered": (loss["zero"] - loss["spliced"]) / (loss["zero"] - loss["clean"]),
        "ce_recovered_mean": (loss["mean"] - loss["spliced"]) / (loss["mean"] - loss["clean"]),
        "kl": float(
            torch.nn.functional.kl_div(runs["spliced"], clean, log_target=True, reduction="batchmean")
        ),
        "variance_explained": r2_score(h, found.sae(h), multioutput="variance_weighted"),
        "l0": 6,
    }
    evaluation = wb.evaluate_sae(model, found, texts)
    assert {name: evaluation[name].value for name in expected} == pytest.approx(expected, rel=1e-3)
    assert 0 < evaluation["kl"].low < evaluation["kl"].value < evaluation["kl"].high
    np.testing.assert_allclose(evaluation.density, (found.encode(h) > 0).float().mean(0), atol=1e-6)


def test_a_store_is_judged_like_its_text_and_training_text_is_flagged():
    model, found, texts = tiny.model(), dictionary(), sentences(20, seed=5)
    stored = wb.evaluate_sae(None, found, wb.cache(model, texts, sites=[SITE]))["variance_explained"]
    expected = wb.evaluate_sae(model, found, texts)["variance_explained"]
    assert (stored.value, stored.low) == pytest.approx((expected.value, expected.low), abs=1e-4)
    with pytest.warns(wb.WorkbenchWarning, match="was trained on"):
        wb.evaluate_sae(model, found, sentences())
    with pytest.raises(wb.WorkbenchError, match="other weights"):
        wb.evaluate_sae(None, found, wb.cache(tiny.model(seed=1), texts, sites=[SITE]))


def test_atoms_are_matched_across_seeds_beside_chance():
    found = dictionary()
    h = wb.cache(tiny.model(), sentences(), sites=[SITE])[SITE]
    same, other = (wb.evaluate_sae(None, found, h, others=[dictionary(seed=seed)]) for seed in (0, 1))
    assert same["seed_cosine"].value == pytest.approx(1)
    assert same["seed_shared"].value == 1
    best = (found.directions @ dictionary(seed=1).directions.T).amax(1).numpy()[other.density > 0]
    assert other["seed_cosine"].value == pytest.approx(best.mean(), abs=1e-5)
    assert 0.3 < other["seed_cosine_random"].value < other["seed_cosine"].value < 0.9


def test_a_match_across_sites_says_so_and_a_bad_ratio_is_refused():
    model, texts = tiny.model(), sentences(9, seed=5)
    with pytest.warns(wb.WorkbenchWarning, match="across sites"):
        wb.evaluate_sae(model, dictionary(), texts, others=[dictionary(site="blocks.0.hook_mlp_out")])
    with pytest.raises(wb.WorkbenchError, match="outlier_ratio must be"):
        wb.evaluate_sae(model, dictionary(), texts, outlier_ratio=0.5)
