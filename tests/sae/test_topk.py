"""The sparse step against dense autograd."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.saes.sae import TrainStepInput

from workbench.sae.topk import SparseTopK, top_k


def random_sae(width, latents, k, seed=0):
    generator = torch.Generator().manual_seed(seed)
    sae = SparseTopK(width, latents, k, generator)
    for weight in sae.parameters():
        weight.add_(0.2 * torch.randn(weight.shape, generator=generator))
    return sae, generator


def dense(sae, x, dead):
    """SAELens's loss and autograd's gradients at the same weights."""
    latents, width = sae.decoder.shape
    config = TopKTrainingSAEConfig(d_in=width, d_sae=latents, k=sae.k, rescale_acts_by_decoder_norm=False)
    plain = TopKTrainingSAE(config).to(x.dtype)
    plain.load_state_dict(
        {"W_enc": sae.encoder.T, "W_dec": sae.decoder, "b_enc": sae.b_enc, "b_dec": sae.b_dec}
    )
    mask = torch.zeros(latents, dtype=torch.bool).index_fill(0, dead, True)
    output = plain.training_forward_pass(TrainStepInput(x, {}, mask, 0, False))
    output.loss.backward()
    return output, [plain.W_enc.grad.T, plain.W_dec.grad, plain.b_enc.grad, plain.b_dec.grad]


def assert_same_step(sae, x, dead, tolerance):
    losses = sae.backward(x, dead)
    output, gradients = dense(sae, x, dead)
    torch.testing.assert_close(losses.error, output.losses["mse_loss"].detach())
    torch.testing.assert_close(losses.error + losses.auxiliary, output.loss.detach())
    assert torch.equal(losses.fired, (output.feature_acts > 0).sum(0))
    for weight, expected in zip(sae.parameters(), gradients, strict=True):
        assert expected.abs().max() > 1e-3
        torch.testing.assert_close(weight.grad, expected, atol=tolerance, rtol=tolerance)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(rows=st.integers(4, 40), width=st.integers(2, 12), k=st.integers(1, 20), dead=st.integers(0, 20))
def test_sparse_gradients_equal_dense_autograd(rows, width, k, dead):
    sae, generator = random_sae(width, 20, k)
    x = torch.randn(rows, width, generator=generator).double()
    assert_same_step(sae.double(), x, torch.randperm(20, generator=generator)[:dead], 1e-10)


def test_gradients_agree_where_blocks_groups_and_onednn_come_in(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    sae, generator = random_sae(32, 16_384, 8)
    x = torch.randn(300, 32, generator=generator)
    assert_same_step(sae, x, torch.randperm(16_384, generator=generator)[:500], 1e-4)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(k=st.integers(1, 6), latents=st.sampled_from([7, 384, 400, 1000]), levels=st.sampled_from([3, 10**6]))
def test_grouped_top_k_is_exact_even_with_ties(k, latents, levels):
    scores = torch.randint(levels, (9, latents), generator=torch.Generator().manual_seed(k)).float()
    values, indices = top_k(scores, k)
    assert torch.equal(values.sort(descending=True).values, scores.topk(k).values)
    assert torch.equal(scores.gather(1, indices), values)
    assert all(len(set(row)) == k for row in indices.tolist())


def test_only_the_auxiliary_loss_reaches_dead_latents():
    sae, generator = random_sae(32, 64, 4)
    sae.b_enc[:10] = -20
    x = torch.randn(128, 32, generator=generator)
    sae.backward(x, torch.arange(0))
    assert not sae.encoder.grad[:10].any()
    losses = sae.backward(x, torch.arange(10))
    assert not losses.fired[:10].any()
    assert (sae.encoder.grad[:10].norm(dim=1) > 0).all()
    assert (sae.b_enc.grad[:10] < 0).all()


@pytest.mark.cuda
def test_cuda_gradients_equal_cpu():
    sae, generator = random_sae(64, 2048, 8)
    x, dead = torch.randn(256, 64, generator=generator).double(), torch.arange(100)
    sae.double().backward(x, dead)
    expected = [weight.grad.clone() for weight in sae.parameters()]
    sae.cuda().backward(x.cuda(), dead.cuda())
    torch.testing.assert_close([weight.grad.cpu() for weight in sae.parameters()], expected)
