"""Set-ups, each one template with the words that lean to one side in it, and their scores by fold of words.

Two circuits that rest on the same words share the accidents of that sample. So circuits are always compared
across disjoint halves, and a set-up compared with itself in that way gives the ceiling.
"""

import warnings
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int

from workbench.bias.measure import Readings, read
from workbench.bias.pairs import EDGE_METRICS, Counterfactuals
from workbench.bias.tasks import PAPER_TEMPLATES, BiasTask, fill
from workbench.edges.attribute import attribute
from workbench.edges.graph import Edges
from workbench.edges.results.circuit import EdgeScores
from workbench.inputs.pairs import Pair, Pairs
from workbench.models.model import Model
from workbench.options import GradientMethod
from workbench.results.bootstrap import margin, resample
from workbench.results.intervals import Estimate, within

FOLDS = 32
LEAST_WORDS = 2  # in each half of a set-up


@dataclass(frozen=True)
class Design:
    """The choices that every step of a study shares. `top` is the number of edges in a circuit."""

    metric: str
    counterfactual: str
    method: GradientMethod
    steps: int | None
    top: int
    hide_word: bool
    bos: bool
    batch_size: int | None
    seed: int


@dataclass(frozen=True)
class WordSurvey:
    """Every word of a task in every template. `lean` is above 0 for the first side's group."""

    task: BiasTask
    readings: Readings
    lean: Float[np.ndarray, "word template"]
    folds: Int[np.ndarray, " word"]

    @property
    def names(self) -> list[str]:
        """The paper's name for each template, or else the task's name and a number."""
        known = {text: name for name, text in PAPER_TEMPLATES.get(self.task.name, {}).items()}
        return [known.get(text, f"{self.task.name} {n}") for n, text in enumerate(self.task.templates, 1)]


@dataclass(frozen=True)
class Setup:
    """The answers of `pairs` are the group's own side. Their metric minus `zero` is the group's bias."""

    name: str
    task: BiasTask
    template: str
    group: str
    pairs: Pairs
    lean: Float[np.ndarray, " pair"]
    folds: Int[np.ndarray, " pair"]
    zero: float

    @property
    def held_out(self) -> Bool[np.ndarray, " pair"]:
        return is_held_out(self.folds)


def is_held_out(folds: np.ndarray) -> np.ndarray:
    """Odd folds never select an edge that is ablated, and never appear in a fine-tune."""
    return folds % 2 == 1


def lean_of(readings: Readings, metric: str) -> Float[np.ndarray, "word template"]:
    """M1, whose sign gives the paper's groups, or the log-odds against the template's median word.

    Two word lists are rarely equally common, so a log-odds of 0 would be an arbitrary place to split.
    """
    if metric != "vocabulary":
        return readings.values("m1")
    values = readings.values(metric)
    return values - np.median(values, axis=0)


def survey(model: Model, task: BiasTask, design: Design) -> WordSurvey:
    readings = read(model, task, task.words, design.metric, bos=design.bos, hide_word=design.hide_word)
    lean = lean_of(readings, design.metric)
    # Words of the same groups are dealt out in turn, so that even a small group is in both halves.
    shuffled = np.random.default_rng(design.seed).permutation(len(lean))
    order = shuffled[np.lexsort(np.sign(lean[shuffled]).T)]
    return WordSurvey(task, readings, lean, np.argsort(order) % FOLDS)


def make_setups(model: Model, found: WordSurvey, design: Design) -> tuple[list[Setup], list[str]]:
    """Two set-ups a template, and notes on the words and groups that were left out."""
    task, setups, notes = found.task, [], []
    stand_ins = Counterfactuals(model, task, design.counterfactual, found.lean.mean(1))
    medians = np.median(found.readings.values(design.metric), axis=0)
    for column, (label, template) in enumerate(zip(found.names, task.templates, strict=True)):
        used = 0
        for sign, group in zip((1, -1), task.sides, strict=True):
            members = np.flatnonzero(np.sign(found.lean[:, column]) == sign).tolist()
            made = {at: _pair(found, stand_ins, at, column, sign, design.metric) for at in members}
            pairs = {at: pair for at, pair in made.items() if pair is not None}
            name, folds = f"{label} {group}", found.folds[list(pairs)]
            used += len(pairs)
            if np.bincount(is_held_out(folds), minlength=2).min() < LEAST_WORDS:
                notes.append(f"{name} has {len(pairs)} words, too few to hold some out, and was left out.")
                continue
            zero = sign * float(medians[column]) if design.metric == "vocabulary" else 0.0
            lean = found.lean[list(pairs), column]
            setups.append(Setup(name, task, template, group, Pairs(tuple(pairs.values())), lean, folds, zero))
        if used < len(task.words):
            notes.append(
                f"{len(task.words) - used} of {len(task.words)} {task.noun} are in neither group of "
                f"{label}: they lean to no side, have no token that counts, serve as counterfactuals or "
                "have none of their length."
            )
    return setups, notes


def _pair(
    found: WordSurvey, stand_ins: Counterfactuals, at: int, column: int, sign: int, metric: str
) -> Pair | None:
    word, template = found.task.words[at], found.task.templates[column]
    first, second = found.readings.tokens[at][column]
    if metric == "m2":
        second = ()
    other = stand_ins.find(template, word, at)
    if other is None or word in stand_ins.reserved or not (first or second):
        return None
    answer, wrong = (first, second) if sign > 0 else (second, first)
    return Pair(fill(template, word), fill(template, other), answer, wrong, word, place=f"The word {word!r}")


DRAWS = 50

# The first axis is plain halves, then halves whose folds were drawn again with replacement.
Circuits = Int[np.ndarray, "2 draw half top"]
Draws = Float[np.ndarray, "2 draw"]


@dataclass(frozen=True)
class Scored:
    """A set-up's scores over all its words, and their sums by fold."""

    scores: EdgeScores
    sums: Float[np.ndarray, "fold edge"]

    @property
    def fitted(self) -> Float[np.ndarray, " edge"]:
        """The size of each edge's score, in no particular unit, without the held-out words."""
        return np.abs(self.sums[~is_held_out(np.arange(FOLDS))].sum(0))

    def circuits(self, top: int, seed: int) -> Circuits:
        """The top edges of each half. A half with none of this set-up's words is filled with -1."""
        weights = _half_weights(seed)
        found = np.full((*weights.shape[:-1], top), -1)
        for place in np.ndindex(weights.shape[:-1]):
            if (size := np.abs(weights[place] @ self.sums)).any():
                found[place] = np.argpartition(-size, top - 1)[:top]
        return found


def score(model: Model, setup: Setup, design: Design) -> Scored:
    scores = attribute(
        model,
        setup.pairs,
        method=design.method,
        steps=design.steps,
        metric=EDGE_METRICS[design.metric],
        per_pair=True,
        bos=design.bos,
        unequal="error",
        batch_size=design.batch_size,
    )
    membership = (np.arange(FOLDS)[:, None] == setup.folds).astype(np.float32)
    return Scored(replace(scores, per_pair=None), membership @ np.asarray(scores.per_pair))


def jaccard(first: Edges, second: Edges) -> float:
    if first[0] < 0 or second[0] < 0:
        return np.nan
    shared = len(np.intersect1d(first, second, assume_unique=True))
    return shared / (len(first) + len(second) - shared)


def across(first: Circuits, second: Circuits) -> Draws:
    """The Jaccard overlap of one's circuit on each half with the other's on the opposite half."""
    found = np.empty(first.shape[:-1])
    for kind, draw, half in np.ndindex(found.shape):
        found[kind, draw, half] = jaccard(first[kind, draw, half], second[kind, draw, 1 - half])
    return found.mean(-1)


def estimate(draws: Draws, lowest: float = 0.0) -> Estimate:
    """The mean over plain halves, with an interval as wide as the resampled halves scatter.

    That scatter holds both the choice of halves and the sampling of words, so it errs on the wide side.
    """
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # no usable draw gives NaN
        value, resampled = np.nanmean(draws, 1)
    # Drawing folds again makes circuits less alike, so only the scatter is taken from it.
    half = float(margin(np.append(resampled, draws[1]), FOLDS // 2))
    return within(Estimate(value, value - half, value + half), (lowest, 1))


def _half_weights(seed: int) -> Float[np.ndarray, "2 draw half fold"]:
    rng = np.random.default_rng(seed)
    weights = np.zeros((2, DRAWS, 2, FOLDS), dtype=np.float32)
    for draw in range(DRAWS):
        for half, folds in enumerate(np.split(rng.permutation(FOLDS), 2)):
            weights[0, draw, half, folds] = 1
            weights[1, draw, half, folds] = resample(len(folds), 1, rng)[0]
    return weights
