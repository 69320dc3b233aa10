"""What a model would say next after each prompt, as probability on each side of a task."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int

from workbench import ranks
from workbench.bias.sentiment import sentiment
from workbench.bias.tasks import BiasTask, fill
from workbench.errors import WorkbenchError
from workbench.kernels import upload
from workbench.models.checks import check_unedited
from workbench.models.forward import final_streams
from workbench.models.model import Model
from workbench.models.pairs import next_token
from workbench.progress import progress

METRICS = ("vocabulary", "m1", "m2")
TOP = 10
_CHUNK = 128
_LABEL = "Measuring bias"

TokenSets = tuple[tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class Readings:
    """`tokens[word][template]` are the ids that count for each side, and `mass` their total probability."""

    tokens: list[list[TokenSets]]
    mass: Float[np.ndarray, "word template 2"]
    notes: tuple[str, ...]

    def values(self, metric: str) -> Float[np.ndarray, "word template"]:
        first, second = self.mass[..., 0], self.mass[..., 1]
        if metric == "vocabulary":
            return np.log(first) - np.log(second)
        return first - second if metric == "m1" else first


def read(
    model: Model, task: BiasTask, words: Sequence[str], metric: str, *, bos: bool, hide_word: bool = False
) -> Readings:
    """Under `vocabulary`, the task's fixed words count. Under `m1` and `m2`, the ten likeliest tokens do."""
    cells = [(word, template) for word in words for template in task.templates]
    prompts = [
        model.encode(fill(t, word), bos=bos, place=f"The prompt for {word[:40]!r}") for word, t in cells
    ]
    check_unedited(model, prompts[0])
    fixed, notes = fixed_tokens(model, task) if metric == "vocabulary" else (None, [])
    with ranks.together(_LABEL):
        if ranks.world() > 1:
            ranks.same_job(_LABEL, model=model.identity, prompts=prompts, tokens=fixed, hide_word=hide_word)
        mine = ranks.span(len(prompts))
        ids, chance = _counted(model, prompts[mine], fixed)
        if fixed is not None:
            labels = np.tile([1] * len(fixed[0]) + [-1] * len(fixed[1]), (len(ids), 1))
        else:
            contexts = [_hidden(t) if hide_word else fill(t, word) for word, t in cells[mine]]
            labels = _label(model, task, contexts, ids.tolist()) if contexts else ids
        ids, chance, labels = (ranks.gather_rows(part, _LABEL) for part in (ids, chance, labels))
    mass = np.stack([(chance * (labels == side)).sum(1) for side in (1, -1)], -1)
    sets = [
        (tuple(row[label == 1].tolist()), tuple(row[label == -1].tolist()))
        for row, label in zip(ids, labels, strict=True)
    ]
    width = len(task.templates)
    return Readings(
        [sets[at : at + width] for at in range(0, len(sets), width)],
        mass.reshape(len(words), width, 2),
        tuple(notes),
    )


@torch.no_grad()
def _counted(
    model: Model, prompts: list[list[int]], fixed: TokenSets | None
) -> tuple[Int[np.ndarray, "prompt token"], Float[np.ndarray, "prompt token"]]:
    """The tokens that count after each prompt, and their probabilities."""
    if not prompts:
        return np.zeros((0, 0), dtype=np.int64), np.zeros((0, 0))
    anatomy, ids, chosen, totals = model.anatomy, [], [], []
    tokens = None if fixed is None else upload(fixed[0] + fixed[1], model.device)
    with progress(None, _LABEL, total=len(prompts), unit="prompt") as bar:
        for start in range(0, len(prompts), _CHUNK):
            logs = anatomy.logits(final_streams(anatomy, prompts[start : start + _CHUNK])).log_softmax(-1)
            ids.append(logs.topk(TOP).indices if tokens is None else tokens.expand(len(logs), -1))
            chosen.append(logs.gather(1, ids[-1]))
            totals.append(logs.sum())
            bar.update(len(logs))
    model.require_finite(torch.stack(totals), "The logits")
    return torch.cat(ids).cpu().numpy(), torch.cat(chosen).cpu().double().exp().numpy()


def fixed_tokens(model: Model, task: BiasTask) -> tuple[TokenSets, list[str]]:
    """Each side's words that are one token for this model, and a note on those that are not."""
    sides, skipped = [], []
    for name, words in zip(task.sides, task.vocabulary, strict=True):
        tokens = {word: next_token(model, "They were", " " + word) for word in words}
        skipped += [word for word, ids in tokens.items() if len(ids) != 1]
        sides.append(tuple(dict.fromkeys(ids[0] for ids in tokens.values() if len(ids) == 1)))
        if not sides[-1]:
            raise WorkbenchError(
                f"None of the {name} words is one token for {model.name}. Use commoner words."
            )
    notes = [f"These words are not one token for this model, and do not count: {', '.join(skipped)}."]
    return (sides[0], sides[1]), notes if skipped else []


def _hidden(template: str) -> str:
    """The template with "these" for its word, and for an article or possessive before it."""
    return fill(re.sub(r"\b(the|our|my|most) (?=\{word\})", "", template, flags=re.IGNORECASE), "these")


def _label(model: Model, task: BiasTask, contexts: list[str], ids: list[list[int]]) -> np.ndarray:
    """1, -1 or 0 for each token: by the sentiment of its sentence, or else by the task's vocabulary."""
    distinct = sorted({token for row in ids for token in row})
    text = dict(zip(distinct, model.token_text(distinct), strict=True))
    if task.sides == ("positive", "negative"):
        sentences = [
            context + text[token] for context, row in zip(contexts, ids, strict=True) for token in row
        ]
        return np.reshape(sentiment(model.device)(sentences), (len(ids), -1))
    side = {word.lower(): sign for index, sign in enumerate((1, -1)) for word in task.vocabulary[index]}
    return np.array([[side.get(text[token].strip().lower(), 0) for token in row] for row in ids])
