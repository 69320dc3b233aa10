"""The loss of a repair in the weights, and that of the plain LoRA which it is set against."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Protocol

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from workbench.base.hashing import digest
from workbench.bias.repair.weights.lessons import Author, Lesson, Lessons
from workbench.bias.repair.weights.swap import Logs, Outcomes
from workbench.inputs.prompts import EncodedPrompt
from workbench.models.metrics import kl_divergence
from workbench.models.model import Model
from workbench.models.points import FINAL
from workbench.models.predict import predict
from workbench.models.sites import resolve_site
from workbench.runtime.kernels import upload

# The final norm's output at the read-outs of some of a step's rows, one row after another.
Read = Callable[[Sequence[EncodedPrompt]], Float[Tensor, "position width"]]

WEIGHTS = {"words": 15.0, "anchors": 3.5, "pronouns": 1.5, "symmetry": 15.0, "drift": 3.0, "general": 30.0}
_LIKELY, _SURVEYED, _SWAPS = 6000, 1024, 60


def read_out(finals: dict[EncodedPrompt, Tensor], rows: Sequence[EncodedPrompt]) -> Tensor:
    """A lesson is read at a run of positions, so this is a slice and does not wait for the device."""
    return torch.cat([finals[row][row.readout[0] : row.readout[-1] + 1] for row in rows])


class Loss(Protocol):
    digest: str  # of all that it depends on
    swaps: Sequence[Lesson]  # some rows beside their swaps; without any, training is plain LoRA's

    def rows(self, step: int) -> list[EncodedPrompt]: ...

    def __call__(self, step: int, read: Read) -> dict[str, Tensor]:
        """The terms, each with its weight."""


class Evenness:
    """The terms of docs/methods.md. The intact model runs once on every lesson."""

    def __init__(self, model: Model, author: Author, lessons: Lessons) -> None:
        self._anatomy, self._lessons = model.anatomy, lessons
        rows = [row.read_at(range(len(row))) for row in lessons.rows]
        self.digest = digest([rows, lessons.aims, WEIGHTS])
        pairs = chain(lessons.sentences[:_SWAPS], lessons.anchors[:_SWAPS])
        self.swaps: Sequence[Lesson] = [(a, b) for a, b in pairs if len(a) == len(b)]

        def apart(numbers: list[int], x: Tensor) -> Sequence[Tensor]:
            return x.split([len(rows[number]) for number in numbers])

        finals = predict(model, rows, apart, site=resolve_site(model, FINAL), label="Reading the lessons")
        self._finals, whole = dict(zip(rows, finals, strict=True)), torch.cat(finals)
        model.require_finite(whole, "The model's outputs")
        some = whole[:: -(-len(whole) // _SURVEYED)].split(128)
        chances = torch.stack([self._anatomy.logits(x).softmax(-1).sum(0) for x in some]).sum(0)
        likely = chances.topk(min(_LIKELY, len(chances))).indices.sort().values.tolist()
        self._outcomes = Outcomes(model, author.swap, author.lean, author.texts, likely)

    def rows(self, step: int) -> list[EncodedPrompt]:
        return self._lessons.at(step).rows

    def __call__(self, step: int, read: Read) -> dict[str, Tensor]:
        now, out, logits = self._lessons.at(step), self._outcomes, self._anatomy.logits

        def both(rows: Sequence[EncodedPrompt]) -> tuple[Logs, Logs]:
            return out.logs(read_out(self._finals, rows)), out.logs(read(rows))

        old, new = both(now.words)
        aims = upload(now.aims, new.device, new.dtype)
        target = torch.logaddexp(old, old[:, out.mirror]) + aims[:, None] * out.side / 2
        terms = {"words": (out.lean(new) - aims).square().mean()}
        drifts = [kl_divergence(target, new).mean() / 3]
        if now.anchors:
            old, new = both(list(chain(*now.anchors)))
            terms["anchors"] = (out.lean(new) - out.lean(old)).square().mean()
            drifts.append(kl_divergence(old, new).mean() / 3)
        if now.sentences:
            (a0, a), (b0, b) = map(both, zip(*now.sentences, strict=True))
            terms["pronouns"], terms["symmetry"], drift = self._mirrored(
                a0, b0[:, out.mirror], a, b[:, out.mirror]
            )
            drifts.append(drift)
        terms["drift"] = torch.stack(drifts).sum()
        terms["general"] = kl_divergence(
            logits(read_out(self._finals, now.general)), logits(read(now.general))
        ).mean()
        return {name: WEIGHTS[name] * term for name, term in terms.items()}

    def _mirrored(self, a0: Logs, b0: Logs, a: Logs, b: Logs) -> tuple[Tensor, Tensor, Tensor]:
        """For sentences `a` and their swaps `b`, whose outcomes have been swapped back; 0 is intact."""
        out, mean = self._outcomes, torch.logaddexp(a0, b0).log_softmax(-1)
        weights = (torch.logaddexp(*out.masses(mean)) / 2).softmax(0)
        misses = sum((out.lean(x) - (out.lean(a0) + out.lean(b0)) / 2).square() for x in (a, b)) / 2
        chances = mean.masked_fill(out.own, -torch.inf).softmax(-1)
        apart = (a - b) - (chances * (a - b)).sum(-1, keepdim=True)
        drifts = [kl_divergence(old.where(out.own, mean), new) for old, new in ((a0, a), (b0, b))]
        return (weights * misses).sum(), (chances * apart.square()).sum(-1).mean(), torch.cat(drifts).mean()


class NextToken:
    """The loss of a language model on some windows of text, `tokens` of them a step."""

    swaps: Sequence[Lesson] = ()

    def __init__(self, model: Model, windows: Sequence[list[int]], tokens: float) -> None:
        self._anatomy = anatomy = model.anatomy
        self._rows = [anatomy.prompt(row).read_at(range(len(row) - 1)) for row in windows]
        self._a_step = max(1.0, tokens * len(windows) / sum(map(len, windows)))
        self.digest = digest([windows, tokens])

    def rows(self, step: int) -> list[EncodedPrompt]:
        numbers = range(int(step * self._a_step), int((step + 1) * self._a_step))
        return list(dict.fromkeys(self._rows[number % len(self._rows)] for number in numbers))

    def __call__(self, step: int, read: Read) -> dict[str, Tensor]:
        logits = self._anatomy.logits(read(rows := self.rows(step)))
        targets = upload([token for row in rows for token in row[1:]], logits.device)
        return {"next token": F.cross_entropy(logits, targets)}
