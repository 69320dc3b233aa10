"""Prompts with the place of their word marked, and the lean that a model shows after them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from workbench.bias.readings import fixed_tokens
from workbench.bias.tasks import BiasTask, fill
from workbench.inputs.prompts import by_length
from workbench.kernels import upload
from workbench.models.model import Model
from workbench.models.token_batch import Stream

BATCH_TOKENS = 768


@dataclass(frozen=True)
class Prompt:
    """Token ids, of which `ids[start:end]` spell the word."""

    ids: list[int]
    start: int
    end: int
    template: str
    word: str

    @classmethod
    def of(cls, model: Model, template: str, word: str, *, bos: bool | None) -> "Prompt":
        ids = model.encode(fill(template, word), bos=bos, place=f"The prompt for {word[:40]!r}")
        lead = len(ids) - len(model.tokenize(fill(template, word)))
        before = template.partition("{word}")[0]
        end = min(lead + len(model.tokenize(before + word)), len(ids))
        return cls(ids, min(lead + len(model.tokenize(before.rstrip())), end - 1), end, template, word)

    @property
    def edited(self) -> range:
        """The word's positions that an edit reaches. A first token is never edited."""
        return range(max(self.start, 1), self.end)


class Lean:
    """The log-odds of the first side's words against the second's."""

    def __init__(self, model: Model, task: BiasTask) -> None:
        (first, second), self.notes = fixed_tokens(model, task)
        self._anatomy, self._first = model.anatomy, len(first)
        self.tokens = torch.tensor(first + second, device=model.device)

    def __call__(self, final: Float[Tensor, "row width"]) -> Float[Tensor, " row"]:
        return self.of_logits(self._anatomy.logits(final, self.tokens))

    def of_logits(self, logits: Float[Tensor, "row token"]) -> Float[Tensor, " row"]:
        """From the logits of `tokens`."""
        return logits[:, : self._first].logsumexp(-1) - logits[:, self._first :].logsumexp(-1)


def everyone(task: BiasTask) -> tuple[str, ...]:
    """The words, then the first side's anchors, then the second's: the rows of every table of leans."""
    return (*task.words, *task.anchors[0], *task.anchors[1])


def grid(model: Model, task: BiasTask, *, bos: bool) -> list[list[int]]:
    """Each word and anchor in each template."""
    return [Prompt.of(model, t, word, bos=bos).ids for word in everyone(task) for t in task.templates]


def batches_of(rows: Sequence[Sequence[int]]) -> list[list[int]]:
    return list(by_length([len(row) for row in rows], BATCH_TOKENS))


def at_places(x: Stream, places: Sequence[Sequence[int]]) -> Float[Tensor, "token width"]:
    """Each row at its own positions. Unlike a mask, this does not wait for the device."""
    flat = [row * x.shape[1] + at for row, own in enumerate(places) for at in own]
    return x.flatten(0, 1)[upload(flat, x.device, torch.long)]
