"""Fused and sliced attention, and the pass's other shortcuts, against plain transformers."""

import warnings

import numpy as np
import pytest
import torch

import workbench as wb
from benchmarks.costs import Costs
from tests import gpus, tiny
from workbench.activations.capture import plan
from workbench.models import attention
from workbench.models import points as at
from workbench.models.forward import read_out, read_points, run, run_prefix, trace
from workbench.models.predict import _shared_starts, predict, tokens_a_batch
from workbench.models.token_batch import TokenBatch

PROMPTS = [np.random.default_rng(size).integers(1, 400, size).tolist() for size in (14, 11, 14)]
CUTS = ([0, 0, 0], [2, 2, 2], [9, 9, 9], [1, 7, 0])


def plain_logits(family, prompts):
    plain = tiny.hf_model(family)
    return torch.cat([plain(torch.tensor([prompt])).logits[0, -1:] for prompt in prompts]).detach()


def after(model, cuts):
    return TokenBatch.of(model.anatomy, PROMPTS, run_prefix(model.anatomy, PROMPTS, cuts))


def value_and_slope(tokens, **options):
    """The logits, and their gradient at the first stream."""
    leaves = []

    def tap(layer, kind, x):
        if (layer, kind) == (0, at.RESID_PRE):
            leaves.append(x := x.detach().requires_grad_())
        return x.view_as(x) if kind == at.WEIGHTS else x  # a new tensor, so the pattern itself is used

    logits = tokens.anatomy.logits(tokens.read(run(tokens, tap, **options)))
    return logits.detach().cpu(), torch.autograd.grad(logits[:, 5].sum(), leaves)[0].cpu()


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("at_once", [4, 128])
def test_attention_has_the_value_of_transformers_and_the_gradient_of_the_pattern(
    family, at_once, monkeypatch
):
    monkeypatch.setattr(attention, "QUERIES_AT_ONCE", at_once)
    model, expected = tiny.model(family), plain_logits(family, PROMPTS)
    for cuts in CUTS:
        logits, slope = value_and_slope(after(model, cuts))
        _, wanted = value_and_slope(after(model, cuts), watch=[(0, at.WEIGHTS), (1, at.WEIGHTS)])
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
        assert wanted.abs().max() > 0.01
        torch.testing.assert_close(slope, wanted, atol=1e-4 * float(wanted.abs().max()), rtol=0)


@pytest.mark.parametrize("kind", gpus.KINDS)
@pytest.mark.parametrize("family", ["gpt2", "qwen2", "mistral", "gemma2"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
@pytest.mark.parametrize("at_once", [5, 2048])
def test_a_gpu_attends_as_the_cpu_does(kind, family, dtype, tolerance, at_once, monkeypatch):
    monkeypatch.setattr(attention, "_GPU_QUERIES_AT_ONCE", at_once)
    expected = [value_and_slope(after(tiny.model(family), cuts)) for cuts in CUTS]
    with gpus.devices(kind, 1):
        model = tiny.fresh_model(family, dtype, "cuda")
        found = [value_and_slope(after(model, cuts)) for cuts in CUTS]
    for ours, wanted in zip(sum(found, ()), sum(expected, ()), strict=True):
        assert (ours - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_the_pattern_is_formed_only_where_it_is_watched_and_watching_changes_no_bit(family, monkeypatch):
    tokens, formed = after(tiny.model(family), CUTS[1]), []

    def counted(*arguments):
        formed.append(attention.weights_of(*arguments))
        return formed[-1]

    monkeypatch.setattr("workbench.models.token_batch.weights_of", counted)
    unwatched = trace(tokens)
    assert not formed
    watched = trace(tokens, watch=[(1, at.WEIGHTS)])
    assert len(formed) == 1
    assert torch.equal(watched.end, unwatched.end)
    pattern = read_points(tokens, [(1, at.PATTERN)])[1, at.PATTERN][0].transpose(0, 1)
    wanted = tiny.hf_model(family)(torch.tensor(PROMPTS[:1]), output_attentions=True).attentions[1][0, :, 2:]
    torch.testing.assert_close(pattern, wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["qwen2", "mistral", "gemma2", "gpt-oss"])
def test_what_attention_holds_grows_linearly_with_the_length(family, monkeypatch):
    """Counted on tensors without data. mistral has a window, gemma2 a soft cap, and gpt-oss sinks."""
    monkeypatch.setattr(attention, "_GPU_QUERIES_AT_ONCE", 16)
    block = tiny.model(family).anatomy.blocks[1]

    def peak(length):
        q, k, v = (torch.empty(1, n, length, 16, device="meta", requires_grad=True) for n in (4, 2, 2))
        with Costs() as costs:
            attention.attention(block, q, k, v, None).sum().backward()
        return costs.peak

    assert 1 < peak(2048) / peak(512) < 4.5


def test_a_long_window_is_planned_without_its_pattern_unless_an_edit_needs_that():
    model = tiny.fresh_model("llama", max_position_embeddings=100_000)
    assert tokens_a_batch(model, 100_000) == tokens_a_batch(model, 8)
    one_head = plan(model, [[5] * 2000], "blocks.1.attn.hook_pattern.h1", {})
    assert one_head.token_bytes > 3 * 4 * model.shape.heads * 2000
    with wb.zero_ablate(model, "blocks.0.attn.hook_pattern", units=1):
        assert tokens_a_batch(model, 100_000) < tokens_a_batch(model, 8) / 2


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_read_out_alone_is_that_of_the_whole_run(family):
    tokens = after(tiny.model(family), CUTS[3])
    logits = tokens.anatomy.logits(read_out(tokens))
    torch.testing.assert_close(logits, plain_logits(family, PROMPTS), atol=1e-4, rtol=0)


def test_an_edit_of_the_last_layer_sees_every_position():
    model = tiny.model("gpt2")
    with tiny.edit_site(model, "blocks.1.hook_mlp_out", lambda x, _: x.cumsum(1)):
        tokens = after(model, CUTS[0])
        found, expected = read_out(tokens), tokens.read(run(tokens))
    assert (expected - read_out(after(model, CUTS[0]))).abs().max() > 0.1
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("family", ["gpt2", "mistral", "mamba"])
def test_prompts_that_share_a_start_predict_as_they_do_alone(family):
    model, start = tiny.model(family), PROMPTS[0][:6]
    prompts = [start, [3], *([*start, n, *[7] * (n % 3)] for n in range(9)), [*start[:2], 9, 9], [8, 8, 8]]
    cuts = _shared_starts(model, list(map(model.anatomy.prompt, prompts)))
    assert cuts == ([0] * 13 if family == "mamba" else [5, 0, *[6] * 9, 2, 0])
    found = torch.stack(predict(model, prompts, lambda _, logits: logits))
    torch.testing.assert_close(found, plain_logits(family, prompts), atol=1e-4, rtol=0)


def test_an_edit_at_a_position_within_a_shared_start_is_not_reported_as_unreached():
    model, prompts = tiny.model("gpt2"), [[*PROMPTS[0][:6], n] for n in range(9)]
    with warnings.catch_warnings(action="error"), wb.zero_ablate(model, "m1", positions=[2]):
        assert len(predict(model, prompts, lambda _, logits: logits)) == 9
