"""Counter-stereotyped sentences: each word with the side that the model does not expect of it."""

from collections.abc import Sequence

import numpy as np

from workbench.bias.study.setups import Survey, is_held_out
from workbench.bias.tasks import BiasTask, fill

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


def counter_stereotypes(surveys: Sequence[Survey], seed: int) -> list[str]:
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
