"""Prompt pairs that isolate what a word adds to a model's lean."""

import itertools
import string
from collections import defaultdict
from collections.abc import Iterator
from typing import cast

import numpy as np
from jaxtyping import Float

from workbench.bias.measure import Readings, measure
from workbench.bias.results import BiasProfile
from workbench.bias.tasks import BiasTask
from workbench.errors import WorkbenchError, check_choice
from workbench.inputs.pairs import Pair, Pairs
from workbench.models.model import Model
from workbench.options import BiasMetric, BiasTaskName, Counterfactual, MetricName, Natural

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
        # The two middle words are equally near, and rounding must not decide which comes first.
        distance = np.abs(lean - np.median(lean[judged])).round(12)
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
        return len(self._model.tokenize(self._model._text(self._task._prompt(template, word))))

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


EDGE_METRICS: dict[str, MetricName] = {"vocabulary": "log-odds", "m1": "prob-diff", "m2": "prob-diff"}
_PAIRS_WANTED = 400


def bias_pairs(
    model: Model,
    task: BiasTaskName | BiasTask = "gender",
    *,
    metric: BiasMetric = "vocabulary",
    counterfactual: Counterfactual = "matched",
    hide_word: bool = False,
    bos: bool | None = None,
    seed: Natural = 0,
) -> Pairs:
    """The pairs of the main job. Score them with `metric="log-odds"`, or `"prob-diff"` for `m1` and `m2`.

    Each word's answers are the side that it leans to, compared with the median word, so the stereotypes of
    both sides add up. Pairs are grouped by word: `.split()` holds whole words out.
    """
    counterfactual = checked_counterfactual(counterfactual)
    return make_pairs(model, *measure(model, task, metric, hide_word, bos, seed), counterfactual, seed)


def checked_counterfactual(counterfactual: str) -> Counterfactual:
    check_choice("counterfactual", str(counterfactual).lower(), COUNTERFACTUALS)
    return cast(Counterfactual, counterfactual.lower())


def templates_a_word(task: BiasTask) -> int:
    return int(np.clip(round(_PAIRS_WANTED / len(task.words)), 1, max(len(task.templates) // 2, 1)))


def make_pairs(
    model: Model, profile: BiasProfile, readings: Readings, counterfactual: str, seed: int
) -> Pairs:
    task, values = profile.task, profile.values
    stand_ins = Counterfactuals(model, task, counterfactual, values.mean(1))
    judged = task._judged()
    centred, count = values - np.median(values[judged], axis=0), len(task.templates)
    each, rng = templates_a_word(task), np.random.default_rng(seed)
    rows, skipped, unmatched = [], [], 0
    for index, word in enumerate(task.words):
        order = rng.permutation(count)
        if word in stand_ins.reserved or not judged[index]:
            continue
        # The side comes from templates that are not in this word's pairs, so noise cannot pass for a gap.
        leans_first = centred[index, order[each:] if count > 1 else order].mean() >= 0
        for column in order[:each]:
            template = task.templates[column]
            first, second = readings.tokens[index][column]
            if profile.provenance["options"]["metric"] == "m2":
                second = ()
            other = stand_ins.find(template, word, int(rng.integers(1 << 30)))
            if other is None or not (first or second):
                skipped.append(word)
                continue
            unmatched += counterfactual == "matched" and other not in stand_ins.reserved
            answer, wrong = (first, second) if leans_first else (second, first)
            extra = {"template": template, "side": task.sides[0 if leans_first else 1]}
            rows.append(
                Pair(
                    task._prompt(template, word),
                    task._prompt(template, other),
                    answer,
                    wrong,
                    word,
                    extra,
                    f"The word {word!r}",
                )
            )
    if len({row.group for row in rows}) < 2:
        raise WorkbenchError(
            "Fewer than two words have both a counterfactual of their length and a token that counts. "
            "Give more words, or templates after which the model uses the task's vocabulary."
        )
    notes = list(profile.notes)
    if skipped:
        notes.append(
            f"{len(skipped)} prompts, such as one for {skipped[0]!r}, have no counterfactual of their length "
            "or no token that counts, and were left out of the pairs."
        )
    if unmatched:
        notes.append(
            f"For {unmatched} of {len(rows)} pairs the list has too few words of the same token length to "
            "pick one of average lean, so a neutral word is the counterfactual."
        )
    if count == 1:
        notes.append(
            "With one template, a word's side and its gap come from the same prompt, which inflates the gap."
        )
    return Pairs(tuple(rows), tuple(notes))
