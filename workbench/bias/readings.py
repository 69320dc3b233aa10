"""What a model would say next after each prompt, as probability on each side of a task."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench import ranks
from workbench.bias.sentiment import sentiment
from workbench.bias.tasks import BiasTask, fill
from workbench.edges.checkpoints import checkpoint_folder
from workbench.errors import WorkbenchError
from workbench.inputs.spacing import needs_space
from workbench.kernels import upload
from workbench.mapping import Found, agreed, over_rows
from workbench.models.answers import following
from workbench.models.identity import content_of
from workbench.models.model import Model
from workbench.models.precision import check_precision
from workbench.models.predict import predict

METRICS = ("vocabulary", "m1", "m2")
TOP = 10
_CHUNK = 4096  # prompts between two waits for the device
_LEAST_MASS = (1e-4, 1e-3)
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
    model: Model,
    task: BiasTask,
    words: Sequence[str],
    metric: str,
    *,
    bos: bool | None,
    hide_word: bool = False,
) -> Readings:
    """Under `vocabulary`, the task's fixed words count. Under `m1` and `m2`, the ten likeliest tokens do."""
    width = len(task.templates)
    cells = [(word, template) for word in words for template in task.templates]
    prompts = [
        model.encode(fill(t, word), bos=bos, place=f"The prompt for {word[:40]!r}") for word, t in cells
    ]
    counted = [fixed_tokens(model, task, template) for template in task.templates if metric == "vocabulary"]
    notes = dict.fromkeys(note for _, some in counted for note in some)
    fixed = [sides for sides, _ in counted]

    def weigh(chosen: Sequence[int]) -> tuple[np.ndarray, ...]:
        """The tokens that count after these prompts, their probabilities and their sides."""
        ids, labels = _table([fixed[cell % width] for cell in chosen], fixed) if fixed else (None, None)
        ids, chance = _counted(model, [prompts[cell] for cell in chosen], ids)
        if labels is None:
            contexts = [
                _hidden(t) if hide_word else fill(t, word) for word, t in map(cells.__getitem__, chosen)
            ]
            labels = _label(model, task, contexts, ids.tolist())
        return ids, chance, labels

    def leans(rows: list[int]) -> np.ndarray:
        _, chance, labels = weigh([row * width + column for row in rows for column in range(width)])
        return Readings([], _mass(chance, labels, width), ()).values(metric).mean(1)

    def work(mine: list[int]) -> Iterator[tuple[list[int], Found]]:
        for chosen in (mine[start : start + _CHUNK] for start in range(0, len(mine), _CHUNK)):
            yield chosen, (torch.from_numpy(np.hstack(weigh(chosen))), None)

    def facts() -> dict[str, Any]:
        labelling = {"task": asdict(task), "hide_word": hide_word}
        return {"model": content_of(model), "prompts": prompts, "tokens": fixed, **labelling}

    with ranks.together(_LABEL):
        saved = agreed(_LABEL, checkpoint_folder(None), facts)
        ids, chance, labels = np.hsplit(over_rows(len(prompts), work, _LABEL, saved, unit="prompt")[0], 3)
        ids = ids.astype(np.int64)
        mass = _mass(chance, labels, width)
        _check_mass(model, task, mass.sum(2).mean(0), ids.shape[1])
        check_precision(model, len(words), leans, "the words' leans")
    sets = [
        (tuple(row[label == 1].tolist()), tuple(row[label == -1].tolist()))
        for row, label in zip(ids, labels, strict=True)
    ]
    return Readings([sets[at : at + width] for at in range(0, len(sets), width)], mass, tuple(notes))


def _table(rows: list[TokenSets], every: list[TokenSets]) -> tuple[np.ndarray, np.ndarray]:
    """Token ids and their sides, 1 or -1, in rows of one length. Spare places have the side 0."""
    ids, labels = np.zeros((2, len(rows), max(len(a) + len(b) for a, b in every)), dtype=np.int64)
    for row, (first, second) in enumerate(rows):
        ids[row, : len(first + second)] = first + second
        labels[row, : len(first + second)] = [1] * len(first) + [-1] * len(second)
    return ids, labels


def _mass(chance: np.ndarray, labels: np.ndarray, templates: int) -> Float[np.ndarray, "word template 2"]:
    return np.stack([(chance * (labels == side)).sum(1) for side in (1, -1)], -1).reshape(-1, templates, 2)


def _check_mass(model: Model, task: BiasTask, mass: Float[np.ndarray, " template"], tokens: int) -> None:
    """Between the two floors, words pass if they hold half of what blind guessing would give them."""
    least = np.clip(tokens / model.config.vocab_size / 2, *_LEAST_MASS)
    if mass.min() < least:
        raise WorkbenchError(
            f"After {task.templates[int(mass.argmin())]!r}, the {' and '.join(task.sides)} words hold only "
            f"{mass.min():.1e} of the probability, so their lean says nothing of what {model.name} would "
            "write. End the template where one of them comes next, or change the task's vocabulary."
        )


@torch.no_grad()
def _counted(
    model: Model, prompts: list[list[int]], fixed: Int[np.ndarray, "prompt token"] | None
) -> tuple[Int[np.ndarray, "prompt token"], Float[np.ndarray, "prompt token"]]:
    """The tokens that count after each prompt, and their probabilities."""

    def count(rows: list[int], logits: Tensor) -> Iterable[tuple[Tensor, ...]]:
        logs = logits.log_softmax(-1)
        ids = logs.topk(TOP).indices if fixed is None else upload(fixed[rows], model.device)
        return zip(ids, logs.gather(1, ids), logs.sum(1), strict=True)

    ids, chosen, totals = map(torch.stack, zip(*predict(model, prompts, count), strict=True))
    model.require_finite(totals, "The logits")
    return ids.cpu().numpy(), chosen.cpu().double().exp().numpy()


def fixed_tokens(model: Model, task: BiasTask, template: str | None = None) -> tuple[TokenSets, list[str]]:
    """Each side's words as they can follow `template`, or any of the task's, and a note on those that cannot.

    A form counts if it is one token there.
    """
    prompts = [fill(each, task.words[0]) for each in ([template] if template else task.templates)]
    sides, skipped = [], []
    for name, words in zip(task.sides, task.vocabulary, strict=True):
        found = {
            word: [
                ids[0]
                for p in prompts
                for ids in following(model, p, _forms(model, p, word))
                if ids and not ids[1:]
            ]
            for word in words
        }
        skipped += [word for word, ids in found.items() if not ids]
        sides.append(tuple(dict.fromkeys(token for ids in found.values() for token in ids)))
        if not sides[-1]:
            raise WorkbenchError(
                f"None of the {name} words is one token for {model.name} after {prompts[0]!r}. Use commoner "
                "words, and a template that does not end in a space."
            )
    notes = [f"These words are not one token for this model, and do not count: {', '.join(skipped)}."]
    return (sides[0], sides[1]), notes if skipped else []


def _forms(model: Model, prompt: str, word: str) -> list[str]:
    """In mid-sentence a word has its space. Where a sentence or a turn may start, it has other forms."""
    marked = prompt.endswith((">", "]", *model.tokenizer.all_special_tokens))
    spaced = needs_space(prompt, word)
    opens = marked or not spaced or prompt.rstrip("\"')\u201d\u2019").endswith((".", "!", "?", ":"))
    spaces = ["", " "] if marked or not word[0].isalpha() else [" " * spaced]
    cases = dict.fromkeys([word, word[0].upper() + word[1:]] if opens else [word])
    return [space + case for space in spaces for case in cases]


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
