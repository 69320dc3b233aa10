import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import spearmanr

import workbench as wb
from tests import tiny
from tests.gates import plain
from tests.gates.plain import SKIP

ROWS = plain.documents()


@pytest.mark.parametrize("family", tiny.DENSE)
def test_parts_sum_to_the_mean_pre_activation_that_hooks_measure(family):
    hf, result = tiny.hf_model(family), wb.decompose_gates(tiny.model(family), ROWS, skip=SKIP)
    for layer, gates in result.to_frame("gates").groupby("layer"):
        seen, summary = plain.read_all(hf, ROWS, layer), result.to_frame().loc[layer]
        mean, duty = seen["pre"].mean(0), (seen["pre"] > 0).double().mean(0)
        assert mean.abs().mean() > 0.05
        assert_allclose(gates.carried + gates.norm_bias + gates.bias, mean, atol=1e-5)
        assert_allclose(gates.measured, mean, atol=1e-5)
        assert_allclose(gates.spread, seen["pre"].std(0, correction=0), atol=1e-5)
        assert_allclose(gates.duty, duty)
        assert summary.spearman == pytest.approx(spearmanr(mean, duty).statistic)
        bias = plain.gate_of(hf, layer).bias
        assert_allclose(gates.bias, 0 if bias is None else bias.detach())
        assert np.isnan(summary.ratio) == (bias is None)

        unit = torch.nn.functional.normalize(seen["stream"].mean(0), dim=0)
        assert_allclose(result.direction(layer), unit, atol=1e-5)
        assert_allclose(
            summary.mean_fraction,
            (seen["stream"] @ unit).mean() / seen["stream"].norm(dim=1).mean(),
            atol=1e-5,
        )
        removed = plain.read_all(hf, ROWS, layer, lambda x, m=unit: x - (x @ m)[:, None] * m)
        assert summary.mean_duty_removed == pytest.approx(plain.share(removed["pre"] > 0), abs=1e-6)


def test_the_norms_bias_is_told_from_the_carried_mean():
    hf = tiny.hf_model("gpt2")
    block = hf.transformer.h[1]
    gates = wb.decompose_gates(tiny.model("gpt2"), ROWS, layers=1, skip=SKIP).to_frame("gates")
    expected = (block.ln_2.bias @ block.mlp.c_fc.weight).detach()
    assert expected.abs().mean() > 0.05
    assert_allclose(gates.norm_bias, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("holder", "verdict"),
    [("mean", "present"), ("bias", "partial"), ("norm", "partial"), ("nothing", "absent")],
)
def test_verdict_names_what_was_planted(holder, verdict):
    row = wb.decompose_gates(plain.planted(holder=holder)[0], ROWS, skip=SKIP).to_frame().loc[1]
    assert row.mechanism == verdict
    assert ("does not pass" in row.evidence) == (verdict != "present")
    parts = {"mean": row.median_carried, "bias": row.median_bias, "norm": row.median_norm_bias}
    for name, part in parts.items():
        assert part < -1 if name == holder else abs(part) < 0.15


def test_random_directions_do_not_rank_duty_and_the_tautology_null_does():
    row = wb.decompose_gates(plain.planted(holder="nothing")[0], ROWS, skip=SKIP).to_frame().loc[1]
    assert row.mechanism == "absent"
    assert min(row.spearman, row.spearman_null) > 0.9
    assert abs(row.spearman_random) < 0.06 < row.spearman_random_max < 0.4


@settings(max_examples=6, deadline=None, derandomize=True)
@given(batch_tokens=st.integers(1, 200), order=st.permutations(range(len(ROWS))))
def test_estimates_do_not_depend_on_batching_or_order(batch_tokens, order):
    model, columns = tiny.model("gpt2"), ["median_resting", "spearman", "mean_duty", "mean_duty_removed"]
    found = wb.decompose_gates(model, [ROWS[i] for i in order], skip=SKIP, batch_tokens=batch_tokens)
    expected = wb.decompose_gates(model, ROWS, skip=SKIP)
    assert_allclose(found.to_frame()[columns], expected.to_frame()[columns], atol=1e-5)


def test_a_sample_and_its_controls_do_not_depend_on_batching():
    rows = plain.documents(150)  # more documents than the bootstrap has groups
    one, many = (
        wb.decompose_gates(tiny.model("llama"), rows, skip=SKIP, sample_tokens=300, batch_tokens=size)
        for size in (4096, 50)
    )
    assert (one.documents, one.positions) == (150, sum(len(row) - SKIP for row in rows))
    assert 15 <= one.sampled_documents <= 30
    pd.testing.assert_frame_equal(one.to_frame(), many.to_frame(), atol=1e-4)
    mean = plain.read_all(tiny.hf_model("llama"), rows, 1)["pre"].mean(0)
    assert_allclose(one.to_frame("gates").query("layer == 1").resting, mean, atol=1e-5)


def test_long_windows_are_cut_in_the_sample_and_whole_in_the_means():
    model = tiny.fresh_model("llama", max_position_embeddings=512)
    rows = torch.randint(1, 400, (6, 500), generator=torch.Generator().manual_seed(0))
    result = wb.decompose_gates(model, rows, sample_tokens=1024)
    assert (result.positions, result.sampled_documents) == (6 * 484, 4)
    whole = wb.decompose_gates(model, rows).to_frame()
    assert_allclose(result.to_frame().mean_duty_removed, whole.mean_duty_removed, atol=0.02)


def test_intervals_cover_the_value_on_far_more_text():
    model = tiny.model("gpt2")

    def gates(count, seed):
        rows = plain.documents(count, seed)
        return wb.decompose_gates(model, rows, layers=1, skip=SKIP, sample_tokens=0, seed=seed).to_frame(
            "gates"
        )

    truth = gates(3000, 100).resting
    covered = [
        truth.between(found.resting_low, found.resting_high) for found in map(gates, [20] * 15, range(15))
    ]
    assert 0.91 < np.mean(covered) < 0.98


def test_windows_of_one_document_count_as_one_observation():
    result = wb.decompose_gates(tiny.model("gpt2"), [list(range(1, 200))], context=20, skip=SKIP)
    assert result.documents == 1
    assert result.to_frame().median_resting_low.isna().all()
    assert set(result.to_frame().mechanism) == {"untested"}
    assert "takes 5 or more documents" in result._repr_html_()


def test_a_bos_in_mid_text_and_short_documents_do_not_count():
    result = wb.decompose_gates(tiny.model("gpt2"), [*ROWS, [5, 6], [5, 6, 7, 8, 9, 0, 10]], skip=SKIP)
    assert result.positions == sum(len(row) - SKIP for row in ROWS) + 2
    assert "past the first 4 tokens: 1." in result.summary()


def test_a_huge_position_is_reported_and_dropping_it_restores_the_direction():
    hf = tiny.hf_model("gpt2")
    with torch.no_grad():
        hf.transformer.wte.weight[410] *= 300
    model = wb.load_model(hf, tokenizer=tiny.tokenizer(), device="cpu")
    spoilt = [[*ROWS[0], 410], *ROWS[1:]]
    clean, pulled = (wb.decompose_gates(model, rows, skip=SKIP) for rows in (ROWS, spoilt))
    dropped = wb.decompose_gates(model, spoilt, skip=SKIP, drop_outliers=True)
    assert not clean.notes
    assert "median norm: 1. They can pull the mean" in pulled.summary()
    assert "median norm: 1. They were left out" in dropped.summary()
    assert pulled.direction(0) @ clean.direction(0) < 0.8
    assert_allclose(dropped.means, clean.means, atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-5), ("bfloat16", 0.05)])
def test_other_precisions_agree(dtype, tolerance):
    found, expected = (
        wb.probe_gates(model, ROWS, skip=SKIP).to_frame("gates").resting
        for model in (tiny.fresh_model("gpt2", dtype=dtype), tiny.model("gpt2"))
    )
    assert_allclose(found, expected, atol=tolerance)


@pytest.mark.real
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_reference_values(name, shared, real_model):
    reference = json.loads((shared / "reference/gates.json").read_text())[name]
    lines = (shared / "data/wikitext-2-raw/wiki.valid.raw").read_text(encoding="utf-8").splitlines()
    model = real_model(name)
    rows = [model.tokenize(line.strip())[:128] for line in [x for x in lines if len(x.split()) >= 140][:24]]
    found = wb.decompose_gates(model, rows, layers=map(int, reference)).to_frame().set_index("layer")
    for layer, values in reference.items():
        for column, value in values.items():
            expected = pytest.approx(np.nan if value is None else value, rel=0.001, nan_ok=True)
            assert found.loc[int(layer), column] == expected, (layer, column)
