"""Titles that spell their gender. The stream hardly tells fisherman from forester, but the ending does."""

from collections import defaultdict
from os.path import commonprefix

import numpy as np
from jaxtyping import Int

from workbench.bias.repair.effects import Goal
from workbench.bias.tasks import BiasTask
from workbench.models.model import Model

_LETTERS = 3


def title_endings(task: BiasTask, goal: Goal) -> tuple[str, ...]:
    """The longest endings, such as -man and -ess, that several of the task's titles have and no word has."""
    alike = defaultdict(list)
    for pair in zip(*task.anchors, strict=True):
        for title in pair if pair[0] in goal.titles else ():
            alike[title[-_LETTERS:]].append(title[::-1])
    shared = [commonprefix(titles)[::-1] for titles in alike.values() if len(titles) > 1]  # noqa: RUF071
    return tuple(sorted(end for end in shared if not any(word.endswith(end) for word in task.words)))


def tokens_ending(model: Model, endings: tuple[str, ...]) -> Int[np.ndarray, " token"]:
    pieces = model.tokenizer.get_vocab()
    return np.array(sorted(index for piece, index in pieces.items() if piece.endswith(endings)), np.int64)
