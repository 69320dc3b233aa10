"""How often each rule's 95% interval covers a known truth, on simulated data.

    python benchmarks/intervals.py [--repeats 1000]

Values are skewed (gamma, skewness 1). Grouped data have 1 to 8 rows a group, and the group gives half of a
row's variance. Crossed data also have six templates, which give a third of it. An unbounded interval counts
as none.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from workbench.bias.study import setups
from workbench.bias.study.setups import FOLDS
from workbench.damage.results import compare
from workbench.results.bootstrap import Bootstrap, bootstrap
from workbench.results.intervals import (
    CORRELATION,
    Estimate,
    across_draws,
    mean_interval,
    ratio_interval,
    share_interval,
)

SIZES = (6, 12, 50, 200)
TEMPLATES = 6


class Sample:
    """Rows in groups, and as many independent variables over them as a rule asks for."""

    def __init__(self, design: str, groups: int, rng: np.random.Generator) -> None:
        self.rng, self.count = rng, groups
        sizes = {"grouped": rng.integers(1, 9, groups), "crossed": TEMPLATES}.get(design, 1)
        self.groups = np.repeat(np.arange(groups), sizes)
        self.rows = len(self.groups)
        self.factors = self.groups[:, None]
        if design == "crossed":
            self.factors = np.stack([self.groups, np.tile(np.arange(TEMPLATES), groups)], 1)
        self._sources = [np.arange(self.rows), *(self.factors.T if design != "ungrouped" else ())]

    def variable(self, *shape: int) -> np.ndarray:
        """Mean 0 and variance 1."""
        parts = [
            (self.rng.gamma(4, size=(codes.max() + 1, *shape)) / 2 - 2)[codes] for codes in self._sources
        ]
        return sum(parts) / np.sqrt(len(parts))

    def events(self, chance: float) -> np.ndarray:
        """Each row follows its group's coin half of the time."""
        own, shared = self.rng.random(self.rows), self.rng.random(self.count)[self.groups]
        return np.where(self.rng.random(self.rows) < 0.5, own, shared) < chance

    def sums(self, *columns: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(self.groups, column) for column in columns], 1)

    def means(self, *columns: np.ndarray) -> tuple[Bootstrap, np.ndarray]:
        sizes = np.bincount(self.groups)
        draws = Bootstrap(sizes, seed=int(self.rng.integers(2**31)))
        return draws, draws.means(self.sums(*columns), sizes).T


def _ratio_parts(data: Sample) -> tuple[np.ndarray, np.ndarray]:
    bottom = 3 + data.variable()
    return 0.7 * bottom + data.variable(), bottom


def _controls(data: Sample) -> Estimate:
    top, bottom = _ratio_parts(data)
    offsets = data.rng.normal(0, 0.2, 5)
    return across_draws([ratio_interval(top + offset * bottom, bottom, data.factors) for offset in offsets])


def _area(data: Sample) -> Estimate:
    top, bottom = _ratio_parts(data)
    return bootstrap(
        lambda rows: abs(1 - top[rows].sum() / bottom[rows].sum()), data.rows, groups=data.factors
    )


def _deviation(mean: np.ndarray, square: np.ndarray, rows: int) -> np.ndarray:
    return np.sqrt(np.maximum(square - mean**2, 0) * rows / (rows - 1))


def _spread(data: Sample) -> Estimate:
    x = data.variable()
    draws, means = data.means(x, x * x)
    return draws.size(_deviation(*means, data.rows))


def _spread_ratio(data: Sample) -> Estimate:
    old = data.variable()
    new = 0.3 * old + 0.4 * data.variable()
    draws, means = data.means(old, old * old, new, new * new)
    with np.errstate(divide="ignore", invalid="ignore"):
        return draws.size(_deviation(*means[2:], data.rows) / _deviation(*means[:2], data.rows))


def _correlation(data: Sample) -> Estimate:
    x = data.variable()
    y = 0.6 * x + 0.8 * data.variable()
    draws, (a, b, aa, bb, ab) = data.means(x, y, x * x, y * y, x * y)
    with np.errstate(divide="ignore", invalid="ignore"):
        return draws.estimate((ab - a * b) / np.sqrt((aa - a * a) * (bb - b * b)), CORRELATION)


def _median_gate(data: Sample) -> Estimate:
    resting = np.linspace(-1, 1, 9) + (data.variable(9) + data.variable(1)) / 2
    draws, means = data.means(*resting.T)
    return draws.estimate(np.median(means, 0))


def _over_control(data: Sample) -> Estimate:
    draws, means = data.means(*_ratio_parts(data))
    return draws.ratio(*means)


def _damage(task: str, before: np.ndarray, after: np.ndarray) -> Estimate:
    found = compare(task, before, after, seed=0)
    return Estimate(found["change"], found["low"], found["high"])


def _perplexity(data: Sample) -> Estimate:
    loss, tokens = 3 + data.variable(), np.ones(data.rows)
    return _damage("perplexity", data.sums(loss, tokens), data.sums(loss + 0.1 + data.variable() / 5, tokens))


def _accuracy(data: Sample) -> Estimate:
    right, items = data.events(0.8), np.ones(data.rows)
    return _damage("blimp", data.sums(right, items), data.sums(right & data.events(0.9), items))


def _matthews(data: Sample) -> Estimate:
    label = data.events(0.5)

    def counts(guess: np.ndarray) -> np.ndarray:
        return data.sums(~label & ~guess, ~label & guess, label & ~guess, label & guess)

    return _damage("cola", counts(label ^ data.events(0.2)), counts(label ^ data.events(0.35)))


def _span_f1(data: Sample) -> Estimate:
    found, spans = data.events(0.7), np.ones(data.rows)
    return _damage("ner", data.sums(found, spans, spans), data.sums(found & data.events(0.8), spans, spans))


def _split_halves(data: Sample) -> Estimate:
    """The overlap of the top 5 of 30 edges between halves of the words."""
    folds = data.rng.permutation(FOLDS)[data.groups % FOLDS]
    scores = np.linspace(0, 1, 30) ** 2 + data.variable(30) * np.sqrt(data.count) / 15
    circuits = setups.Scored(None, (np.arange(FOLDS)[:, None] == folds) @ scores).circuits(5, seed=0)
    return setups.estimate(setups.across(circuits, circuits))


class Rule(NamedTuple):
    interval: Callable[[Sample], Estimate]
    truth: float | None  # None is the estimate's mean over the samples, where it depends on their size
    designs: tuple[str, ...] = ("ungrouped", "grouped")


EVERY = ("ungrouped", "grouped", "crossed")
RULES = {
    "mean": Rule(lambda data: mean_interval(data.variable(), data.factors), 0, EVERY),
    "share of events": Rule(lambda data: share_interval(data.events(0.9), data.groups), 0.9),
    "ratio of means": Rule(lambda data: ratio_interval(*_ratio_parts(data), data.factors), 0.7, EVERY),
    "mean of five controls": Rule(_controls, 0.7, EVERY),
    "bootstrap: area (CMD)": Rule(_area, 0.3, EVERY),
    "bootstrap: spread": Rule(_spread, 1),
    "bootstrap: ratio of spreads": Rule(_spread_ratio, 0.5),
    "bootstrap: correlation": Rule(_correlation, 0.6),
    "bootstrap: median of gates": Rule(_median_gate, 0),
    "bootstrap: ratio to a control": Rule(_over_control, 0.7),
    "bootstrap: perplexity": Rule(_perplexity, np.expm1(0.1)),
    "bootstrap: accuracy": Rule(_accuracy, -0.08),
    "bootstrap: Matthews": Rule(_matthews, -0.3),
    "bootstrap: span F1": Rule(_span_f1, -0.14),
    "bootstrap: split halves": Rule(_split_halves, None),
}


def measure(name: str, design: str, groups: int, repeats: int) -> dict[str, float]:
    """Coverage is counted among the samples that got an interval."""
    rule, rng = RULES[name], np.random.default_rng([groups, EVERY.index(design)])
    found = [rule.interval(Sample(design, groups, rng)) for _ in range(repeats)]
    value, low, high = np.array([(each.value, each.low, each.high) for each in found]).T
    truth = np.nanmean(value) if rule.truth is None else rule.truth
    given = np.isfinite(low) & np.isfinite(high)
    return {
        "covers": ((low <= truth) & (truth <= high))[given].mean(),
        "width": np.median((high - low)[given]),
        "abstains": 1 - given.mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=1000)
    repeats = parser.parse_args().repeats
    print("Coverage, median width and, in brackets, how often there is no interval.\n")
    print("| Rule | Rows | " + " | ".join(f"{size} groups" for size in SIZES) + " |")
    print("| --- " * (2 + len(SIZES)) + "|")
    for name, rule in RULES.items():
        for design in rule.designs:
            table = pd.DataFrame([measure(name, design, size, repeats) for size in SIZES])
            cells = [
                f"{row.covers:.1%}, {row.width:.2f}" + (f" ({row.abstains:.1%})" if row.abstains else "")
                for row in table.itertuples()
            ]
            print(f"| {name} | {design} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
