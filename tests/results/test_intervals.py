import numpy as np
import pytest
from scipy import stats

from benchmarks.intervals import RULES, measure
from workbench.results.bootstrap import bootstrap
from workbench.results.intervals import (
    POSITIVE,
    Estimate,
    across_draws,
    crossing,
    mean_interval,
    mean_of_draws,
    ratio_interval,
    share_interval,
)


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


def test_groups_of_unequal_size_get_the_jackknifes_interval():
    groups = np.repeat(np.arange(5), [1, 2, 2, 3, 8])
    values = np.random.default_rng(0).normal(size=len(groups))
    without = np.array([values[groups != group].mean() for group in range(5)])
    error = np.sqrt(4 / 5 * ((without - values.mean()) ** 2).sum())
    found = mean_interval(values, groups)
    assert found.high - found.value == pytest.approx(stats.t.ppf(0.975, 16**2 / 82 - 1) * error)


def test_templates_that_cross_the_words_widen_the_interval_unless_they_are_too_few_to_be_a_sample():
    words, templates = np.indices((40, 4)).reshape(2, -1)
    by_template = np.array([0.0, 1.0, 2.0, 5.0])
    noise = np.random.default_rng(0).normal(0, 0.01, 160)
    found = mean_interval(by_template[templates] + noise, crossing(words, templates))
    expected = stats.ttest_1samp(by_template, 0).confidence_interval()
    assert (found.low, found.high) == pytest.approx(tuple(expected), abs=0.02)
    ratio = ratio_interval(by_template[templates] + noise, np.ones(160), crossing(words, templates))
    assert (ratio.low, ratio.high) == pytest.approx((found.low, found.high))
    assert crossing(words, templates % 2).shape == crossing(words, words).shape == (160, 1)


def test_a_share_keeps_an_interval_when_every_row_agrees():
    expected = stats.binomtest(12, 12).proportion_ci(method="wilson")
    found = share_interval(np.ones(12))
    assert (found.low, found.high) == pytest.approx(tuple(expected))


def test_what_cannot_be_negative_gets_no_negative_bound():
    values = np.array([0.0, 0.001, 0.002, 0.5])
    assert mean_interval(values).low < 0 == mean_interval(values, bounds=POSITIVE).low
    unbounded = ratio_interval(values, values[::-1], bounds=POSITIVE)
    assert (unbounded.low, str(unbounded)) == (0, "1 (unbounded interval)")


@pytest.mark.parametrize("name", RULES)
def test_every_rule_covers_a_known_truth_and_answers_from_twelve_groups_up(name):
    slow = "area" in name or "halves" in name
    found = {
        (design, groups): measure(name, design, groups, 15 if slow else 100)
        for design in RULES[name].designs
        for groups in (6, 12)
    }
    assert np.mean([cell["covers"] for cell in found.values()]) >= 0.9
    assert not any(cell["abstains"] for (_, groups), cell in found.items() if groups == 12)


def test_a_controls_interval_covers_the_choice_of_its_draws():
    rng = np.random.default_rng(0)
    found = [mean_of_draws(rng.normal(size=(5, 1)) + rng.normal(size=(5, 200))) for _ in range(200)]
    assert 0.9 < np.mean([each.low < 0 < each.high for each in found]) < 1
