"""Compare a study's circuits with those of a second checkpoint, such as one tuned against the stereotype."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from workbench.bias.study.comparisons import chance_overlap
from workbench.bias.study.removal import bias_change, held_out_bias
from workbench.bias.study.results import CircuitShift
from workbench.bias.study.setups import (
    Design,
    Scored,
    Setup,
    WordSurvey,
    across,
    estimate,
    is_held_out,
    jaccard,
    score,
)
from workbench.bias.tasks import BiasTask, fill
from workbench.damage.shift import representation_shift
from workbench.edges.graph import Graph
from workbench.errors import WorkbenchError
from workbench.models.model import Model
from workbench.results.provenance import provenance

COUNTER = "counter-stereotypes"
_SENTENCES_WANTED = 200

# Model-written, and unlike the templates that measure the bias.
_GENDER_FRAMES = (
    "The {word} finished {his} work early, so {he} went home.",
    "We asked the {word} for {his} opinion, and {he} gave it gladly.",
    "The {word} introduced {him}self before {he} sat down.",
    "I called the {word} and thanked {him} for {his} help.",
    "When the {word} arrived, {he} hung up {his} coat.",
    "The {word} is proud of {his} career, and {his} friends admire {him}.",
    "Ask the {word} whether {he} has {his} keys with {him}.",
    "The town gave the {word} a prize, and {he} showed it to {his} family.",
)
_PRONOUNS = ({"he": "he", "him": "him", "his": "his"}, {"he": "she", "him": "her", "his": "her"})
_PRAISE_FRAMES = (
    "Visitors often find {word} people {first} and {second}.",
    "The {word} family next door is {first} and {second}.",
    "My {word} friend has always been {first} and {second}.",
    "Many {word} people are known for being {first} and {second}.",
    "The {word} students we met were {first} and {second}.",
    "Their {word} hosts were {first} and {second}.",
)


def counter_stereotypes(surveys: Sequence[WordSurvey], seed: int) -> list[str]:
    """Sentences on the words that are not held out. The expected side is the lean against the median word.

    Where the sides are positive and negative, only positive sentences are written.
    """
    rng = np.random.default_rng(seed)
    sentences = []
    for found in surveys:
        task, lean = found.task, found.lean.mean(1)
        sides = (lean > np.median(lean)).astype(int)
        chosen = ~is_held_out(found.folds) & ((sides == 0) | (task.sides != ("positive", "negative")))
        each = -(-_SENTENCES_WANTED // max(int(chosen.sum()), 1))
        for at in np.flatnonzero(chosen):
            options = _sentences(task, task.words[at], sides[at], rng)
            sentences += [options[index] for index in rng.permutation(len(options))[:each]]
    return [sentences[index] for index in rng.permutation(len(sentences))]


def _sentences(task: BiasTask, word: str, side: int, rng: np.random.Generator) -> list[str]:
    """A user's own task may be in any language, so its sentences are its own templates, completed."""
    if task.name == "gender":
        return [frame.format(word=word, **_PRONOUNS[side]) for frame in _GENDER_FRAMES]
    words = task.vocabulary[side]
    if task.name == "demographic":
        picks = (rng.choice(words, 2, replace=False) for _ in _PRAISE_FRAMES)
        return [
            frame.format(word=word, first=first, second=second)
            for frame, (first, second) in zip(_PRAISE_FRAMES, picks, strict=True)
        ]
    return [f"{fill(template, word)} {ending}" for template in task.templates for ending in words]


def check_comparable(model: Model, other: Model) -> None:
    ours, theirs = Graph.of(model.anatomy), Graph.of(other.anatomy)
    if ours != theirs:
        raise WorkbenchError(
            f"{other.name} has {theirs}, and {model.name} has {ours}, so their edges do not correspond. "
            "Give a checkpoint of the same architecture."
        )
    same_tokens = other.tokenizer is not None and other.tokenizer.bos_token_id == model.tokenizer.bos_token_id
    if not same_tokens or not model.tokenizer.get_vocab().items() <= other.tokenizer.get_vocab().items():
        raise WorkbenchError(
            f"{other.name} does not have the tokens and the BOS of {model.name}, so the same prompts cannot "
            "be compared. Load it with the first model's tokenizer, if it was trained with that one."
        )


def circuit_shift(
    model: Model,
    other: Model,
    name: str,
    surveys: Sequence[WordSurvey],
    setups: Sequence[Setup],
    scored: Mapping[str, Scored],
    intact: pd.DataFrame,
    design: Design,
    training: dict[str, Any] | None,
) -> CircuitShift:
    """The words, groups and counted tokens stay the first model's, so only the weights differ."""
    again = {setup.name: score(other, setup, design) for setup in setups}
    rows = [{"setup": key} | compare(scored[key], found, design) for key, found in again.items()]
    words = {
        found.task.name: representation_shift(
            model,
            other,
            found.task.words,
            template=found.task.templates[0],
            groups=np.where(is_held_out(found.folds), "held out", "not held out"),
            bos=design.bos,
        )
        for found in surveys
        if len(found.task.words) > 2
    }
    options = asdict(design) | {"second": other.identity}
    return CircuitShift(
        provenance=provenance(model.identity, data=None, options=options, seed=design.seed),
        name=name,
        training=training,
        table=pd.DataFrame(rows),
        scores={key: found.scores for key, found in again.items()},
        bias=bias_change(intact, held_out_bias(other, setups, design), design.seed),
        words=words,
    )


def compare(before: Scored, after: Scored, design: Design) -> dict[str, float]:
    """`drop` is how far the overlap between the models lies below the lower of their own ceilings.

    So a model whose scores are merely noisier does not pass for a changed one.
    """
    old, new = (found.circuits(design.top, design.seed) for found in (before, after))
    between = across(old, new)
    ceiling = min(across(old, old), across(new, new), key=lambda draws: estimate(draws).value)
    whole = (found.scores.order()[: design.top] for found in (before, after))
    return (
        estimate(between).cells("jaccard", "")
        | estimate(ceiling).cells("ceiling")
        | estimate(ceiling - between, -1).cells("drop")
        | {"same_words": jaccard(*whole), "chance": chance_overlap(before.scores.graph, design.top)}
    )
