"""A set-up is one template with the words that lean to one side in it. Each gets a circuit of its own."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from workbench.bias.counterfactuals import Counterfactuals
from workbench.bias.readings import Readings, read
from workbench.bias.tasks import PAPER_TEMPLATES, BiasTask, fill
from workbench.inputs.pairs import Pair, Pairs
from workbench.models.model import Model
from workbench.options import GradientMethod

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
class Survey:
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


def survey(model: Model, task: BiasTask, design: Design) -> Survey:
    readings = read(model, task, task.words, design.metric, bos=design.bos, hide_word=design.hide_word)
    lean = lean_of(readings, design.metric)
    # Words of the same groups are dealt out in turn, so that even a small group is in both halves.
    shuffled = np.random.default_rng(design.seed).permutation(len(lean))
    order = shuffled[np.lexsort(np.sign(lean[shuffled]).T)]
    return Survey(task, readings, lean, np.argsort(order) % FOLDS)


def make_setups(model: Model, found: Survey, design: Design) -> tuple[list[Setup], list[str]]:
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
    found: Survey, stand_ins: Counterfactuals, at: int, column: int, sign: int, metric: str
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
