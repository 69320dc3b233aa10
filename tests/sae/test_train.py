"""Training on planted data: what is learned, what is saved, and what is refused."""

import functools

import numpy as np
import pytest
import torch
from sae_lens import SAE

import workbench as wb
from tests.sae.planted import planted
from workbench.options import ARCHITECTURES, FIXED_SPARSITY
from workbench.sae.bases import Components
from workbench.sae.evaluation import match_atoms, variance_explained
from workbench.sae.learners import TopKLearner

H, TRUE, _ = planted()
TRAIN, HELD_OUT = H[:7000], H[7000:]


def train(architecture="topk", rows=TRAIN, **options):
    sparse = {"k": 3} if architecture in FIXED_SPARSITY else {}
    defaults = {"latents": 96, "batch_size": 256, "steps": 600} | sparse
    return wb.train_sae(rows, architecture=architecture, **(defaults | options))


trained = functools.cache(train)


def l0(dictionary, h=HELD_OUT):
    return float((dictionary.encode(h) != 0).sum(1).float().mean())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_planted_dictionary_is_recovered(architecture):
    truth = Components(torch.zeros(32), TRUE, TRUE)
    assert match_atoms(truth, trained(architecture)).mean() >= 0.95
    assert match_atoms(truth, train(architecture, steps=1, lr=1e-9)).mean() < 0.6


@pytest.mark.parametrize("normalize", ["scale", "standardize"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_saelens_opens_what_we_save_and_rebuilds_raw_input_as_in_training(architecture, normalize, tmp_path):
    """Short runs too: SAELens's own BatchTopK export has many times the L0 after 20 steps."""
    rows = TRAIN[:512] * torch.linspace(0.1, 10, 32)
    dictionary = train(architecture, rows, steps=20, batch_size=512, normalize=normalize, lr=3e-3)
    sae = SAE.load_from_disk(dictionary.save(tmp_path / "sae"))
    variance = rows.var(0, correction=0)
    spread = variance if normalize == "standardize" else variance.mean()
    last = dictionary.to_frame().iloc[-1]
    with torch.no_grad():
        assert ((sae(rows) - rows).square() / spread).mean() == pytest.approx(last.unexplained, rel=0.02)
        assert l0(sae, rows) == pytest.approx(last.l0, rel=0.02)
        torch.testing.assert_close(sae(rows), dictionary.reconstruct(rows))
    assert last.unexplained < 0.9
    assert isinstance(dictionary.sae, SAE)
    rebuilt = dictionary.encode(rows) @ dictionary.directions + dictionary.sae.b_dec.detach()
    torch.testing.assert_close(rebuilt, dictionary.reconstruct(rows))
    assert torch.equal(wb.load_result(tmp_path / "sae").encode(rows), dictionary.encode(rows))


@pytest.mark.parametrize("architecture", ["relu", "gated", "jumprelu"])
def test_a_larger_penalty_gives_a_sparser_code(architecture):
    usual = trained(architecture)
    weak = train(architecture, sparsity=usual.provenance["options"]["sparsity"] / 10)
    assert l0(weak) > 1.3 * l0(usual) > 0


def test_dead_latents_are_reported_and_revived(monkeypatch):
    start = TopKLearner.__init__

    def with_ten_dead(self, *arguments):
        start(self, *arguments)
        self.module.b_enc[:10] = -3

    monkeypatch.setattr(TopKLearner, "__init__", with_ten_dead)
    dead = train(latents=40, steps=200, lr=0.03).to_frame()["dead"]
    assert dead[20] == 10
    assert dead.iloc[-1] < 5
    assert not train(latents=40, steps=200, lr=0.03, dead_after=1000).encode(TRAIN)[:, :10].any()


def test_a_huge_row_is_reported_and_left_out():
    rows = TRAIN[:1024].clone()
    rows[5] *= 100

    def centre(rows, **options):
        return train(rows=rows, steps=4, lr=1e-9, **options).sae.b_dec.detach()

    with pytest.warns(wb.WorkbenchWarning, match="1 of the 1,024 rows"):
        assert (centre(rows) - TRAIN[:1024].mean(0)).norm() < 0.2
    assert (centre(rows, outlier_ratio=None) - TRAIN[:1024].mean(0)).norm() > 10


@pytest.mark.parametrize("architecture", ["topk", "relu"])
def test_the_seed_alone_decides_the_weights(architecture):
    state = torch.get_rng_state()
    first = train(architecture, steps=5)
    first.encode(HELD_OUT)
    assert torch.equal(torch.get_rng_state(), state)
    with torch.inference_mode():
        again = train(architecture, TRAIN.clone(), steps=5)
    assert np.array_equal(first.weights["W_dec"], again.weights["W_dec"])
    assert not np.allclose(first.weights["W_dec"], train(architecture, steps=5, seed=1).weights["W_dec"])


@pytest.mark.parametrize("rows", [TRAIN.half(), TRAIN.double().numpy(), TRAIN.clone().requires_grad_()])
def test_other_precisions_and_arrays_train_alike(rows):
    found, expected = (train(rows=each, steps=20).to_frame()["unexplained"] for each in (rows, TRAIN))
    np.testing.assert_allclose(found, expected, rtol=0.02)


def test_the_bar_shows_loss_and_sparsity(monkeypatch):
    shown = []
    monkeypatch.setattr("tqdm.std.tqdm.set_postfix", lambda bar, values, refresh: shown.append(values))
    train(steps=20)
    assert shown[1]["l0"] == 3
    assert shown[1]["loss"] > 0
    assert 0 < shown[1]["unexplained"] < shown[0]["unexplained"]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (TRAIN, {"architecture": "top_k"}, "Did you mean 'topk'"),
        (TRAIN, {"k": 97, "latents": 96}, "lower k"),
        (TRAIN, {"architecture": "relu", "k": 3}, "takes no k"),
        (TRAIN, {"sparsity": 0.1}, "takes no sparsity"),
        (TRAIN, {"steps": 0}, "steps must be"),
        (TRAIN, {"steps": None}, "steps must be"),
        (TRAIN, {"lr": float("nan")}, "lr must be"),
        (TRAIN, {"latents": 10**11}, "GB"),
        (TRAIN, {"device": "gpu"}, "device"),
        (TRAIN, {"architecture": "relu", "sae_options": {"lp_nrom": 1}}, "Did you mean 'lp_norm'"),
        (TRAIN[None], {}, "Flatten batch and position"),
        (TRAIN[:0], {}, "two or more rows"),
        (TRAIN.long(), {}, "float tensor"),
        (torch.ones(9, 4), {}, "do not vary"),
        (TRAIN.index_fill(0, torch.tensor([3]), torch.nan), {}, "NaN"),
    ],
)
def test_bad_input_is_refused(rows, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.train_sae(rows, **options)


@pytest.mark.cuda
@pytest.mark.parametrize("architecture", ["topk", "batchtopk", "jumprelu"])
def test_cuda_trains_like_the_cpu(architecture, tmp_path):
    on_gpu = train(architecture, TRAIN.cuda(), steps=30, autocast=False, checkpoint=tmp_path / "run")
    expected = train(architecture, steps=30).to_frame()["unexplained"]
    np.testing.assert_allclose(on_gpu.to_frame()["unexplained"], expected, rtol=0.02)
    found = on_gpu.reconstruct(HELD_OUT.cuda()).cpu()
    assert variance_explained(on_gpu.reconstruct(HELD_OUT), found) > 0.999
