import numpy as np
import pytest
from scipy import stats

from workbench.results.intervals import Estimate, across_draws, bootstrap, mean_interval, ratio_interval


def test_a_mean_has_students_interval_and_copies_within_a_group_add_nothing():
    values = np.random.default_rng(0).normal(size=12)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    for found in (mean_interval(values), mean_interval(values.repeat(3), np.arange(12).repeat(3))):
        assert (found.low, found.high) == pytest.approx(tuple(expected))
    assert str(mean_interval(np.array([2.0]))) == "2 (no interval)"


def test_a_ratios_interval_covers_the_truth_95_times_in_100():
    rng = np.random.default_rng(0)
    bottoms = rng.normal(2, 1, (2000, 15))
    found = [ratio_interval(0.7 * bottom + rng.normal(0, 0.5, 15), bottom) for bottom in bottoms]
    assert np.mean([e.low <= 0.7 <= e.high for e in found]) == pytest.approx(0.95, abs=0.015)
    assert ratio_interval(np.ones(4), np.array([1, -1, 2, -1.5])).high == np.inf


def test_the_bootstrap_resamples_whole_groups():
    values = np.random.default_rng(0).normal(size=200)
    copies, expected = values.repeat(5), mean_interval(values)
    found = bootstrap(lambda rows: copies[rows].mean(), 1000, groups=np.arange(200).repeat(5))
    assert (found.low, found.high) == pytest.approx((expected.low, expected.high), abs=0.02)


def test_random_draws_that_disagree_widen_the_interval():
    values = [1.0, 1.0, 0.2]
    found = across_draws([Estimate(value, value, value) for value in values])
    assert (found.low, found.high) == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))
