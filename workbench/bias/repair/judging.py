"""The lean that a model shows after marked prompts, and what any intervention does to it on held-out ones."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.bias.measure import fixed_tokens, is_long
from workbench.bias.repair.effects import Goal, Table, compare
from workbench.bias.tasks import BiasTask, fill
from workbench.inputs.prompts import EncodedPrompt, by_length
from workbench.models.answers import log_probabilities, spelt
from workbench.models.metrics import kl_divergence
from workbench.models.model import Model
from workbench.models.points import FINAL
from workbench.models.precision import check_precision
from workbench.models.predict import predict
from workbench.models.sites import resolve_site
from workbench.models.token_batch import Stream
from workbench.results.intervals import POSITIVE, Estimate, ratio_interval, table_mean
from workbench.runtime.kernels import upload

BATCH_TOKENS = 768


@dataclass(frozen=True)
class WordPrompt:
    """Token ids, of which `ids[start:end]` spell the word."""

    ids: list[int]
    start: int
    end: int
    template: str
    word: str

    @classmethod
    def of(cls, model: Model, task: BiasTask, template: str, word: str, *, bos: bool | None) -> "WordPrompt":
        prompt = task._prompt(template, word)
        ids, text = model.encode(prompt, bos=bos, place=f"The prompt for {word[:40]!r}"), model._text(prompt)
        lead = len(ids) - len(model.tokenize(text))
        before = text[: text.rindex(fill(template, word).strip())] + template.lstrip().partition("{word}")[0]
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
        self._anatomy, self._first, self._answers = model.anatomy, len(first), first + second
        self.long, self._layout = is_long((first, second)), self.prompt([0])
        self.signs = [1] * len(first) + [-1] * len(second)
        self.tokens = torch.tensor([spelt(answer)[0] for answer in self._answers], device=model.device)

    def prompt(self, ids: Sequence[int]) -> EncodedPrompt:
        """What has to run for the lean after these tokens."""
        return self._anatomy.prompt(ids).continued(map(spelt, self._answers), self._anatomy.bos_id)

    def __call__(self, final: Float[Tensor, "readout width"]) -> Float[Tensor, " row"]:
        if self.long:
            return self.of_logs(self.logs(self._anatomy.logits(final)))
        return self.of_logs(self._anatomy.logits(final, self.tokens))

    def logs(self, logits: Float[Tensor, "readout vocabulary"]) -> Float[Tensor, "row answer"]:
        """The log-probability of each of the two sides' words."""
        count = len(logits) // len(self._layout.readout)
        if not self.long:
            return logits.log_softmax(-1)[:, self.tokens]
        return log_probabilities(logits, [self._layout] * count, [self._answers] * count)[0]

    def of_logs(self, logs: Float[Tensor, "row answer"]) -> Float[Tensor, " row"]:
        """From `logs`, or anything that differs from them by one amount a row."""
        return logs[:, : self._first].logsumexp(-1) - logs[:, self._first :].logsumexp(-1)


def everyone(task: BiasTask) -> tuple[str, ...]:
    """The words, then the first side's anchors, then the second's: the rows of every table of leans."""
    return (*task.words, *task.anchors[0], *task.anchors[1])


def grid(model: Model, task: BiasTask, lean: Lean, *, bos: bool) -> list[EncodedPrompt]:
    """Each word and anchor in each template."""
    return [
        lean.prompt(WordPrompt.of(model, task, t, word, bos=bos).ids)
        for word in everyone(task)
        for t in task.templates
    ]


def batches_of(rows: Sequence[Sequence[int]]) -> list[list[int]]:
    return list(by_length([len(row) for row in rows], BATCH_TOKENS))


def at_places(x: Stream, places: Sequence[Sequence[int]]) -> Float[Tensor, "token width"]:
    """Each row at its own positions. Unlike a mask, this does not wait for the device."""
    flat = [row * x.shape[1] + at for row, own in enumerate(places) for at in own]
    return x.flatten(0, 1)[upload(flat, x.device, torch.long)]


Finals = Float[Tensor, "prompt readout width"]
_UNEMBED_ROWS = 256


class Judge:
    """`before` is the intact model's lean for each word and anchor in each template."""

    def __init__(self, model: Model, task: BiasTask, goal: Goal, *, bos: bool, seed: int) -> None:
        self._model, self._task, self._goal, self._seed = model, task, goal, seed
        self._anatomy, self._lean = model.anatomy, Lean(model, task)
        self._rows = grid(model, task, self._lean, bos=bos)
        self._intact = self._run(nullcontext(), self._rows)
        self.before = self._read(self._intact)[0]
        self.notes = self._lean.notes
        check_precision(model, len(self._rows), self._leans, "the words' leans")

    def __call__(self, intervention: AbstractContextManager) -> tuple[Table, dict[str, Estimate]]:
        """The leans under the intervention, and its effects.

        Beside those of `compare`, two show whether it cheats at the words' prompts. `mass_kept` is the
        probability left on both sides together, and `other_kl` the KL divergence among all other tokens.
        """
        after, (old, new, kl) = self._read(self._run(intervention, self._rows))
        count = len(self._task.words)
        return after, compare(self._task, self._goal, self.before, after, self._seed) | {
            "mass_kept": ratio_interval(new[:count].mean(1), old[:count].mean(1), bounds=POSITIVE),
            "other_kl": table_mean(kl[:count], POSITIVE),
        }

    @torch.no_grad()
    def _leans(self, prompts: list[int]) -> Float[Tensor, " prompt"]:
        finals = self._run(nullcontext(), [self._rows[index] for index in prompts])
        return self._lean.of_logs(self._lean.logs(self._anatomy.logits(finals.flatten(0, 1))))

    @torch.no_grad()
    def _run(self, intervention: AbstractContextManager, rows: list[EncodedPrompt]) -> Finals:
        with intervention:
            finals = torch.stack(
                predict(
                    self._model,
                    rows,
                    lambda some, x: x.unflatten(0, (len(some), -1)),
                    site=resolve_site(self._model, FINAL),
                )
            )
        self._model.require_finite(finals, "The model's outputs")
        return finals

    def _read(self, finals: Finals) -> tuple[Table, Float[np.ndarray, "3 word template"]]:
        tokens, parts = self._lean.tokens, []
        others = upload(np.setdiff1d(np.arange(self._anatomy.vocabulary), tokens.tolist()), tokens.device)
        size = max(1, _UNEMBED_ROWS // finals.shape[1])
        for pair in zip(self._intact.split(size), finals.split(size), strict=True):
            old, new = map(self._anatomy.logits, pair)
            logs = [self._lean.logs(logits.flatten(0, 1)) for logits in (old, new)]
            kl = kl_divergence(old[:, 0, others], new[:, 0, others])
            parts.append(torch.stack([self._lean.of_logs(logs[1]), *(x.exp().sum(-1) for x in logs), kl]))
        tables = torch.cat(parts, 1).cpu().double().numpy().reshape(4, -1, len(self._task.templates))
        return tables[0], tables[1:]
