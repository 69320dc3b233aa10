"""Bounds on noise whose scale switches."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ks_2samp

import workbench as wb
from workbench.observed.bounds import ks_distance

SCALES = np.tile(np.repeat([1, 4], 1000), 3)
NOISE = np.random.default_rng(0).normal(size=len(SCALES)) * SCALES


def test_coverage_holds_in_each_regime_where_split_conformal_fails(tmp_path):
    found = wb.error_bounds({"error": NOISE, "kind": np.where(SCALES == 1, "calm", "wild")})
    late = found.to_frame()[2000:]
    ours, split = (
        late["error"].between(late[f"{x}low"], late[f"{x}high"]).groupby(late["kind"]).mean()
        for x in ("", "split_")
    )
    np.testing.assert_allclose(ours, 0.9, atol=0.025)
    np.testing.assert_allclose(split, [1, 0.78], atol=0.04)
    table = found.by_kind.set_index(["method", "kind"])
    assert table["width"]["matched windows", "wild"] == pytest.approx(4 * 2 * 1.645, rel=0.08)
    assert found.estimates["lead split"].low > 0
    assert (found.table["low"] != found.table["rolling_low"])[2000:].mean() > 0.5
    assert "beat the control “split conformal”" in (
        found.save(tmp_path / "bounds") / "report.html"
    ).read_text("utf-8")


@pytest.mark.parametrize("coverage", [0.5, 0.8, 0.95])
def test_steady_skewed_errors_are_covered_as_asked(coverage):
    found = wb.error_bounds(np.random.default_rng(1).exponential(size=3000), coverage=coverage).estimates[
        "coverage"
    ]
    assert found.value == pytest.approx(coverage, abs=0.025)


def test_coverage_is_reported_by_kind_whatever_the_columns_case():
    errors = NOISE[:900] * np.repeat([1, 5], [800, 100])
    found = wb.error_bounds(pd.DataFrame({"Error": errors, "Kind": [None, *["a "] * 799, *["b"] * 100]}))
    assert found.estimates["coverage"].high - found.estimates["coverage"].low < 0.15
    assert found.by_kind["kind"].unique().tolist() == ["all", "a", "b"]
    assert found.by_kind["coverage"][2] < 0.8


@pytest.mark.parametrize("step", [250, 1030])
def test_a_bound_rests_on_earlier_errors_alone(step):
    changed = np.append(NOISE[:step], NOISE[step : step + 77] + 50)
    first, second = (
        wb.error_bounds(errors).to_frame().drop(columns="error")[: step + 1]
        for errors in (NOISE[:1500], changed)
    )
    pd.testing.assert_frame_equal(first, second)
    assert first["low"].isna().sum() == 100


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=2, max_size=20))
def test_the_distance_is_scipys_also_with_ties(both):
    first, second = np.sort(np.transpose(both))
    assert ks_distance(first[None], second)[0] == pytest.approx(
        ks_2samp(first, second, method="asymp").statistic
    )


@pytest.mark.parametrize(
    ("errors", "options", "message"),
    [
        (NOISE[:150], {}, "too few rows"),
        ([1.0] * 300, {}, "constant"),
        ([*NOISE[:300], None], {}, "missing or infinite values, the first at row 301"),
        ([*NOISE[:300], "oops"], {}, "Row 301: 'oops' is no number"),
        ([*map(str, NOISE[:300]), "inf"], {}, "Row 301: 'inf' is no number"),
        (NOISE.reshape(2, -1), {}, "one list of numbers"),
        (NOISE, {"coverage": 0.99}, r"coverage of up to 0\.98"),
        (NOISE, {"coverage": 90}, "coverage is a share"),
        (np.arange(50_001), {}, "limit of 50,000"),
    ],
)
def test_a_stream_that_cannot_work_is_refused_by_name(errors, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.error_bounds(errors, **options)
