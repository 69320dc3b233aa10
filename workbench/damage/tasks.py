"""The four tasks of collateral damage. Each turns a model into counts for each item."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.activations.running import features, losses
from workbench.base.hashing import digest
from workbench.damage.results import Counts
from workbench.errors import WorkbenchError
from workbench.inputs.labelled import (
    DEV_FIRST,
    TEST_FIRST,
    Example,
    LabelledSet,
    entities_of,
    read_acceptability,
    read_all_pairs,
    read_entities,
    read_splits,
)
from workbench.inputs.prompts import opening
from workbench.inputs.windows import sample_rows, sample_windows
from workbench.models.model import Model
from workbench.probes.linear import Classifier, Features, Labels, fit_probe
from workbench.results.bootstrap import FEWEST_GROUPS
from workbench.runtime.kernels import upload


@dataclass(frozen=True)
class Options:
    max_tokens: int | None
    max_examples: int | None
    max_train: int | None
    context: int | None
    bos: bool
    site: str
    seed: int


class Task(ABC):
    """`digest` is a hash of all that the task shows a model, and `data` says in words what that is."""

    digest: str
    data: str

    def __init__(self, model: Model, options: Options) -> None:
        self.model, self.options = model, options
        self.notes: list[str] = []

    def fit(self, model: Model) -> Classifier | None:
        return None

    @abstractmethod
    def counts(self, model: Model, probe: Classifier | None) -> Counts: ...

    def _encode(self, text: str) -> list[int]:
        ids, first = self.model.tokenize(text), self.model.tokenizer.bos_token_id
        return [first, *ids] if self.options.bos and first is not None and ids[:1] != [first] else ids

    def _sample(
        self, found: LabelledSet, limit: int | None, texts: Callable[[Example], list[str]]
    ) -> list[Example]:
        """A seeded subset, without the examples that are too long for the model."""
        rows = sample_rows([example.group for example in found.examples], limit, self.options.seed)
        drawn = [found.examples[row] for row in rows]
        kept = [e for e in drawn if all(len(self._encode(text)) < self.model.context for text in texts(e))]
        if not kept:
            raise WorkbenchError(
                f"No example of {found.name} fits in the model's {self.model.context} tokens."
            )
        self.notes += found.notes
        if len(kept) < len(drawn):
            self.notes.append(
                f"{len(drawn) - len(kept)} examples of {found.name} were too long, and left out."
            )
        return kept


class Perplexity(Task):
    def __init__(self, model: Model, source: Any, options: Options) -> None:
        super().__init__(model, options)
        text, windows = sample_windows(
            model,
            source,
            max_tokens=options.max_tokens,
            context=options.context,
            bos=options.bos,
            seed=options.seed,
        )
        windows = windows[text.lengths[windows] > 1]
        if not len(windows):
            raise WorkbenchError(f"No document of {text.name} goes past its first token. Give longer texts.")
        self.rows, self.notes = [text.window(window) for window in windows], list(text.notes)
        self.items = np.unique(text.documents[windows], return_inverse=True)[1]
        if self.items.max() + 1 < min(FEWEST_GROUPS, len(windows)):
            self.items = np.arange(len(windows))
            self.notes.append(
                "With so few documents, perplexity's interval is over their windows, and holds for them "
                "alone."
            )
        self.digest = digest([self.rows, self.items.tolist()])
        self.data = f"{text.lengths[windows].sum():,} of {text.tokens:,} tokens of {text.name}"

    def counts(self, model: Model, probe: Classifier | None) -> Counts:
        columns = losses(model, self.rows, "Perplexity"), [len(row) - 1 for row in self.rows]
        return np.stack([np.bincount(self.items, column) for column in columns], 1)


class MinimalPairs(Task):
    def __init__(self, model: Model, source: Any, options: Options) -> None:
        super().__init__(model, options)
        found = read_all_pairs(source)
        pairs = self._sample(found, options.max_examples, lambda pair: [pair.text, pair.label])
        self.rows = [self._encode(text) for pair in pairs for text in (pair.text, pair.label)]
        if model.tokenizer.bos_token_id is None or not options.bos:
            start = opening(model.tokenizer)
            self.rows = [start + row for row in self.rows]
            self.notes.append(
                f"Minimal pairs start from {''.join(model.token_text(start))!r}, so that their first words "
                "are scored."
            )
        self.paradigms = np.array([pair.group for pair in pairs], dtype=object)
        self.digest = digest(self.rows)
        self.data = f"{len(pairs):,} of {len(found.examples):,} pairs of {found.name}"

    def counts(self, model: Model, probe: Classifier | None) -> Counts:
        good, bad = losses(model, self.rows, "Minimal pairs").reshape(-1, 2).T
        same = [a == b for a, b in zip(self.rows[::2], self.rows[1::2], strict=True)]
        return np.stack([np.where(same | (good == bad), 0.5, good < bad), np.ones(len(good))], 1)


class Probed(Task):
    """A task read from the model's activations by a probe."""

    balance: float

    def __init__(self, model: Model, sets: tuple[LabelledSet, LabelledSet], options: Options) -> None:
        super().__init__(model, options)
        self.train, self.test = (
            self._sample(found, limit, lambda example: [example.text])
            for found, limit in zip(sets, (options.max_train, options.max_examples), strict=True)
        )
        self.digest = digest(
            [(self._encode(e.text), e.label, e.words) for e in self.train + self.test] + [len(self.test)]
        )
        self.data = (
            f"{len(self.test):,} of {len(sets[1].examples):,} sentences of {sets[1].name}, "
            f"with a probe fitted on {len(self.train):,} of {sets[0].name}"
        )

    @abstractmethod
    def _pool(self, example: Example, activations: Tensor) -> Tensor: ...

    @abstractmethod
    def _targets(self, example: Example) -> list[int]: ...

    @abstractmethod
    def _count(self, example: Example, guesses: Labels) -> Any: ...

    def _features(self, model: Model, examples: list[Example], label: str) -> Features:
        rows = [self._encode(example.text) for example in examples]
        return features(model, rows, self.options.site, lambda row, x: self._pool(examples[row], x), label)

    def fit(self, model: Model) -> Classifier:
        targets = [self._targets(example) for example in self.train]
        sentences = np.repeat(np.arange(len(targets)), list(map(len, targets)))
        found = self._features(model, self.train, "Fitting a probe")
        return fit_probe(
            found, np.concatenate(targets), sentences, balance=self.balance, seed=self.options.seed
        )[0]

    def counts(self, model: Model, probe: Classifier | None) -> Counts:
        assert probe is not None
        ends = np.cumsum([len(self._targets(example)) for example in self.test])
        guesses = np.split(probe(self._features(model, self.test, "Probing")), ends[:-1])
        return np.array([self._count(*pair) for pair in zip(self.test, guesses, strict=True)], dtype=float)


class Acceptability(Probed):
    balance = 1.0

    def __init__(self, model: Model, source: Any, options: Options) -> None:
        sets = read_splits(source, read_acceptability, DEV_FIRST, options.seed)
        super().__init__(model, sets, options)
        for found, examples in zip(sets, (self.train, self.test), strict=True):
            if len({example.label for example in examples}) < 2:
                raise WorkbenchError(f"The sentences taken from {found.name} all have one label. Give both.")

    def _pool(self, example: Example, activations: Tensor) -> Tensor:
        """The mean without the first position, which is an outlier, beside the last position."""
        return torch.cat([activations[min(1, len(activations) - 1) :].mean(0), activations[-1]])[None]

    def _targets(self, example: Example) -> list[int]:
        return [example.label]

    def _count(self, example: Example, guesses: Labels) -> Any:
        return np.eye(4)[2 * example.label + guesses[0]]


class Entities(Probed):
    balance = 0.25

    def __init__(self, model: Model, source: Any, options: Options) -> None:
        sets = read_splits(source, read_entities, TEST_FIRST, options.seed)
        super().__init__(model, sets, options)
        kinds = [{kind for e in examples for _, _, kind in e.label} for examples in (self.train, self.test)]
        self.tags = ["O", *(f"{mark}-{kind}" for kind in sorted(kinds[0] | kinds[1]) for mark in "BI")]
        if not kinds[0] & kinds[1] or len({tag for e in self.train for tag in self._targets(e)}) < 2:
            raise WorkbenchError(
                f"The sentences taken from {sets[0].name} and {sets[1].name} share no type of entity, "
                "or have only one tag. Check the tags, or take more sentences."
            )

    def _pool(self, example: Example, activations: Tensor) -> Tensor:
        """Each word's last token, the first to have seen all of it."""
        tokens = self.model.tokenizer(example.text, add_special_tokens=False, return_offsets_mapping=True)
        starts = [start for start, _ in tokens["offset_mapping"]]
        ends = np.cumsum([len(word) + 1 for word in example.words]) - 1
        last = np.searchsorted(starts, ends).clip(min=1) - 1 + len(activations) - len(starts)
        return activations[upload(last, activations.device)]

    def _targets(self, example: Example) -> list[int]:
        targets = [0] * len(example.words)
        for start, stop, kind in example.label:
            begin = self.tags.index(f"B-{kind}")
            targets[start:stop] = [begin] + [begin + 1] * (stop - start - 1)
        return targets

    def _count(self, example: Example, guesses: Labels) -> Any:
        found = set(entities_of([self.tags[guess] for guess in guesses]))
        return len(found & set(example.label)), len(found), len(example.label)


TASKS: dict[str, Callable[[Model, Any, Options], Task]] = {
    "perplexity": Perplexity,
    "blimp": MinimalPairs,
    "cola": Acceptability,
    "ner": Entities,
}
