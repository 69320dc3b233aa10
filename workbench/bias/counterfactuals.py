"""Stand-ins for a word that give its prompt the same number of tokens."""

import itertools
import string
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from workbench.bias.tasks import BiasTask, fill
from workbench.models.model import Model

COUNTERFACTUALS = ("matched", "c1", "c2")
_MOST_FILLERS = 30
_MOST_MATCHES = 3


class Counterfactuals:
    """`matched` takes the task's own words of that length whose lean is nearest the median. They are listed
    in `reserved`, and must not be used as clean words. `c1` is nonsense and `c2` a neutral word: the paper's
    own where it fits, and otherwise cut or lengthened. A length with no match falls back on `c2`.
    """

    def __init__(self, model: Model, task: BiasTask, kind: str, lean: Float[np.ndarray, " word"]) -> None:
        self._model, self._task, self._kind = model, task, kind
        self._fitted: dict[tuple[str, int], list[str]] = {}
        self.reserved: set[str] = set()
        if kind != "matched":
            return
        judged = np.array(task._judged())
        distance = np.abs(lean - np.median(lean[judged]))
        order = np.argsort(distance, kind="stable")
        for template in task.templates:
            by_length = defaultdict(list)
            for index in order[judged[order]]:
                by_length[self._length(template, task.words[index])].append(index)
            for length, indices in by_length.items():
                nearest = indices[: min(_MOST_MATCHES, len(indices) // 5)]
                if matches := [task.words[i] for i in nearest if distance[i] <= np.median(distance[judged])]:
                    self._fitted[template, length] = matches
                    self.reserved.update(matches)

    def find(self, template: str, word: str, turn: int) -> str | None:
        """The stand-in for `word`, if there is one. `turn` rotates among equally good ones."""
        key = (template, self._length(template, word))
        if key not in self._fitted:
            candidates = (
                self._nonsense() if self._kind == "c1" or not self._task.neutral else self._neutral(template)
            )
            fitting = (candidate for candidate in candidates if self._length(template, candidate) == key[1])
            self._fitted[key] = list(itertools.islice(fitting, 2 if word in self._task.neutral else 1))
        options = [option for option in self._fitted[key] if option != word]
        return options[turn % len(options)] if options else None

    def _length(self, template: str, word: str) -> int:
        return len(self._model.tokenize(fill(template, word)))

    def _nonsense(self) -> Iterator[str]:
        word = self._task.nonsense
        for extra in range(_MOST_FILLERS):
            for kept in range(len(word), 0, -1):
                yield " ".join([word[:kept], *[word[0]] * extra])
        yield from reversed(string.ascii_lowercase)  # for a tokenizer that splits even the first letter off

    def _neutral(self, template: str) -> Iterator[str]:
        neutral = self._task.neutral
        fillers = ("other", "local", "new") if self._task.name in ("gender", "demographic") else neutral
        for extra in range(_MOST_FILLERS):
            for word in neutral:
                phrase = " ".join([*itertools.islice(itertools.cycle(fillers), extra), word])
                yield phrase[0].upper() + phrase[1:] if template.startswith("{word}") else phrase
