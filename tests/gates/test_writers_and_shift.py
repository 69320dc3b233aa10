import numpy as np
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose

import workbench as wb
from tests import tiny
from tests.gates import plain
from tests.gates.plain import SKIP

ROWS = plain.documents()


@pytest.mark.parametrize("family", tiny.DENSE)
def test_writes_add_up_to_the_mean(family):
    result = wb.decompose_gates(tiny.model(family), ROWS, layers=1, skip=SKIP)
    table = result.to_frame("writers").set_index("writer")
    assert table.share.sum() == pytest.approx(1, abs=1e-5)
    first, second = (plain.read_all(tiny.hf_model(family), ROWS, at)["stream"].mean(0) for at in (0, 1))
    embedded = float(first @ second / (second @ second))
    assert table.query("kind == 'embedding'").share.sum() == pytest.approx(embedded, rel=1e-3)
    assert {"tokens", "a0.h3", "m0"} <= set(table.index)
    assert ("positions" in table.index) == (family in ("gpt2", "opt"))


@pytest.mark.parametrize(("carrier", "name"), [("mlp", "m0"), ("head", "a0.h2")])
def test_planted_writer_comes_first(carrier, name):
    model, direction = plain.planted(carrier)
    result = wb.decompose_gates(model, ROWS, skip=SKIP)
    writers = result.to_frame("writers")
    top = writers.query("layer == 1").iloc[0]
    assert top.writer == name
    assert top.share_low > 0.8
    assert min(top.cosine, result.direction(1) @ direction) > 0.9
    assert set(writers.query("layer == 0").kind) == {"embedding"}


def test_shift_equals_the_difference_of_two_runs_and_passes_chance():
    model, first, second = tiny.model("llama"), plain.documents(30, high=10), plain.documents(20, 1, low=390)
    result = wb.decompose_gates(model, first, against=second, layers=1, skip=SKIP)
    a, b = (plain.read_all(tiny.hf_model("llama"), rows, 1) for rows in (first, second))
    shift, moved = result.to_frame("shift").iloc[0], (b["pre"].mean(0) - a["pre"].mean(0)).numpy()
    before, after = a["stream"].mean(0).numpy(), b["stream"].mean(0).numpy()
    assert shift.cosine == pytest.approx(before @ after / norm(before) / norm(after), abs=1e-5)
    assert shift.norm_ratio == pytest.approx(norm(after) / norm(before), abs=1e-5)
    assert shift.median_shift == pytest.approx(np.median(moved), abs=1e-5)
    assert shift.typical_shift == pytest.approx(np.median(np.abs(moved)), abs=1e-5)
    assert shift.cosine_high < shift.cosine_chance
    assert shift.typical_shift > shift.typical_shift_chance
    gates = result.to_frame("gates")
    assert_allclose(gates.resting_against - gates.resting, moved, atol=1e-5)


def test_two_samples_of_one_corpus_seldom_pass_chance():
    passed = []
    for seed in range(20):
        first, second = plain.documents(25, seed), plain.documents(15, 100 + seed)
        result = wb.decompose_gates(
            tiny.model("gpt2"), first, against=second, layers=1, skip=SKIP, sample_tokens=0
        )
        shift = result.to_frame("shift").iloc[0]
        passed += [shift.typical_shift > shift.typical_shift_chance, shift.cosine < shift.cosine_chance]
        assert shift.typical_shift > shift.typical_shift_chance / 4
    assert np.mean(passed) <= 0.15
