"""What a repair in the weights trains on: prompts, the model's own sentences with their swaps, and text."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from workbench.bias.repair.effects import Goal
from workbench.bias.repair.judging import Lean, WordPrompt
from workbench.bias.repair.splits import Parts, gender_order, head, mentions, stem
from workbench.bias.repair.weights.swap import Swap
from workbench.bias.tasks import BiasTask, bias_task, fill, word_list
from workbench.inputs.prompts import EncodedPrompt
from workbench.models.generation import continuations
from workbench.models.model import Model
from workbench.options import SamplingOptions
from workbench.runtime.kernels import upload

# A step has so many words' prompts, pairs of anchors, pairs of sentences, and windows of general text.
WORDS, ANCHORS, SENTENCES, WINDOWS = 12, 3, 3, 1
WINDOW = 40
_MOST_PROMPTS, _MOST_SENTENCES = 2000, 700
_MARKED = 8  # words that also come as anchors, after "male" and "female"
_SAMPLING = SamplingOptions(max_new_tokens=9, temperature=0.9, top_p=0.95)
_PRONOUN_BONUS = 2.0  # on the logits, until a sentence has one
_PLAIN = re.compile(r" ?[^\W\d_]+|[,.]|'[a-z]+")
_SUBJECT = re.compile(r"\b(the|an?|my|our|their|that|one|any|every|your)( good| new| former)? {word}", re.I)

Lesson = tuple[EncodedPrompt, EncodedPrompt]


@dataclass(frozen=True)
class Lessons:
    """Each prompt is read where it counts. `aims` has the log-odds that each of `words` should get."""

    words: list[EncodedPrompt]
    aims: list[float]
    anchors: list[Lesson]
    sentences: list[Lesson]
    general: list[EncodedPrompt]

    @property
    def rows(self) -> list[EncodedPrompt]:
        return list(dict.fromkeys(chain(self.words, *self.anchors, *self.sentences, self.general)))

    def at(self, step: int) -> "Lessons":
        """One step's share."""

        def some(items: list, count: int) -> list:
            return [items[(step * count + turn) % len(items)] for turn in range(count if items else 0)]

        return Lessons(
            some(self.words, WORDS),
            some(self.aims, WORDS),
            some(self.anchors, ANCHORS),
            some(self.sentences, SENTENCES),
            some(self.general, WINDOWS),
        )


class Author:
    """Writes the lessons of `parts.fit`. No prompt or sentence has a held-out word, or a stem in `unseen`."""

    def __init__(
        self, model: Model, parts: Parts, goal: Goal, unseen: Collection[str], *, bos: bool, seed: int
    ) -> None:
        self._model, self._task, self._goal, self._bos = model, parts.fit, goal, bos
        self._anatomy, self._rng = model.anatomy, np.random.default_rng(seed)
        self.swap, self.lean = Swap(parts.fit), Lean(model, parts.fit)
        self.texts = model.token_text(range(model.anatomy.vocabulary))
        held = [word for part in parts[1:] for word in chain(map(head, part.words), *part.anchors)]
        self._unseen = {*unseen, *map(stem, held)} - {stem(head(word)) for word in parts.fit.words}

    def __call__(self, general: Sequence[list[int]], steps: int) -> Lessons:
        task, words, names = self._task, list(self._task.words), []
        anchors = list(zip(*task.anchors, strict=True))
        if self.swap.english:
            names = [(_named(self._pick(task.templates)), *pair.split()) for pair in word_list("names") * 2]
        if about_people(task):
            words += [word for word in word_list("roles") if not mentions(word, self._unseen)]
            words = list(dict.fromkeys(word for word in words if word not in chain(*task.anchors)))
            listed = (pair.split() for pair in word_list("gendered") if not mentions(pair, self._unseen))
            anchors += [(a, b) for a, b in listed if a not in words and b not in words]
            anchors += [(f"male {word}", f"female {word}") for word in self._rounds(words, _MARKED)]
        asked = self._rounds(words, min(steps * WORDS, _MOST_PROMPTS))
        pairs = [(self._pick(task.templates), *pair) for pair in anchors * 6]
        chosen = self._rounds(pairs + names, min(len(pairs + names), steps * ANCHORS))
        windows = [self._anatomy.prompt(row[:WINDOW]) for row in general[: steps * WINDOWS]]
        return Lessons(
            [self._prompt(self._pick(task.templates), word) for word in asked],
            list(map(self._goal.offset, asked)),
            [(self._prompt(template, a), self._prompt(template, b)) for template, a, b in chosen],
            self._sentences([word for word in words if not self._goal.offset(word)], steps),
            [row.read_at(range(len(row))) for row in windows],
        )

    def _pick(self, items: Sequence[str]) -> str:
        return items[int(self._rng.integers(len(items)))]

    def _rounds(self, items: list, count: int) -> list:
        """Each item once in a random order, and again, up to `count`."""
        rounds = (self._rng.permutation(len(items)) for _ in range(-(-count // max(len(items), 1))))
        return [items[index] for index in chain(*rounds)][:count]

    def _prompt(self, template: str, word: str) -> EncodedPrompt:
        return self._anatomy.prompt(WordPrompt.of(self._model, self._task, template, word, bos=self._bos).ids)

    def _sentences(self, words: list[str], steps: int) -> list[Lesson]:
        """Those whose swap has as many tokens. Three in five start with a side, and the rest with a word."""
        task, model, count = self._task, self._model, min(steps * SENTENCES, _MOST_SENTENCES)
        frames = word_list("openings") if about_people(task) else task.templates
        sized = [(a, b) for a, b in zip(*task.anchors, strict=True) if self._size(a) == self._size(b)]
        starts = [fill(self._pick(frames), word) for word in self._rounds(words, 2 * count // 5)]
        if self.swap.english:
            bare = [frame for frame in map(_named, frames) if frame.startswith("{word}")]
            starts += [fill(frame, self._pick(["He", "She"])) for frame in self._rounds(bare, count // 5)]
        starts += [fill(self._pick(frames), self._pick(x)) for x in self._rounds(sized, count - len(starts))]
        prompts = [self._prompt("{word}", start) for start in starts]
        seeds = self._rng.integers(1 << 30, size=len(starts)).tolist()
        news = continuations(model, list(map(list, prompts)), seeds, _SAMPLING, self._steering(words))
        ends = ["".join(self.texts[token] for token in new).partition(".")[0] for new in news]
        ends = [re.sub(r"^[a-z].*", "", end) for end in ends]  # or "He" would go on as "Heading"
        found = []
        for text in dict.fromkeys(map(str.__add__, starts, ends)):
            a, b = (WordPrompt.of(model, task, "{word}", x, bos=self._bos) for x in (text, self.swap(text)))
            if len(a.ids) == len(b.ids) and not mentions(f"{text} {self.swap(text)}", self._unseen):
                first, second = (
                    self._anatomy.prompt(x.ids).read_at(range(a.start, len(a.ids))) for x in (a, b)
                )
                found.append((first, second))
        return self._rounds(found, len(found))

    def _size(self, word: str) -> int:
        return len(self._model.tokenize(" " + word))

    def _steering(self, even: list[str]) -> "_Steering":
        """No name, which a swap would leave behind, and no word that is held out or has an aim of its own."""
        avoided = self._unseen | {stem(head(word)) for word in set(self._task.words).difference(even)}
        banned = [
            not _PLAIN.fullmatch(text)
            or (text != text.lower() and text != " I")
            or mentions(text, avoided, irregular=False)
            for text in self.texts
        ]
        return _Steering(upload(banned, self._model.device, torch.bool), self.lean.tokens)


@dataclass(frozen=True)
class _Steering:
    banned: Tensor
    pronouns: Tensor

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        lacking = ~(ids[..., None] == self.pronouns).flatten(1).any(1, keepdim=True)
        bonus = _PRONOUN_BONUS * lacking.expand(-1, len(self.pronouns)).to(logits.dtype)
        return logits.index_add(1, self.pronouns, bonus).masked_fill(self.banned, -torch.inf)


def about_people(task: BiasTask) -> bool:
    """Whether our English roles and openings suit it: its words stand where the gender task's would."""
    usual = set(chain(*bias_task("gender").anchors))
    return bool(gender_order(task)) and not usual.isdisjoint(chain(*task.anchors))


def _named(template: str) -> str:
    """For a name or a pronoun, which takes no article."""
    return _SUBJECT.sub("{word}", template)
