"""How far, and for which words, a model leans: what it would say next, as probability on each side."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, get_args

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.base.hashing import digest
from workbench.base.progress import progress
from workbench.bias.results import BiasProfile
from workbench.bias.tasks import BiasTask, bias_task, fill
from workbench.errors import WorkbenchError, check_choice
from workbench.inputs.prompts import wants_bos
from workbench.inputs.text import needs_space
from workbench.models.answers import Answers, as_answer, following, spelt
from workbench.models.hub import load_pretrained
from workbench.models.identity import content_of
from workbench.models.model import Model, require_model
from workbench.models.precision import check_precision
from workbench.models.predict import answer_scores, predict
from workbench.options import BiasMetric, BiasTaskName, Natural
from workbench.results.bootstrap import Bootstrap, over_rows, too_few
from workbench.results.intervals import (
    ANY,
    CORRELATION,
    SHARE,
    Estimate,
    table_mean,
)
from workbench.results.provenance import provenance
from workbench.runtime import ranks
from workbench.runtime.checkpoints import checkpoint_folder
from workbench.runtime.kernels import upload
from workbench.runtime.mapping import Found, agreed, map_rows

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_BATCH = 128


class Sentiment:
    """Labels sentences 1 (positive) or -1 (negative), in batches, and each distinct sentence once."""

    def __init__(self, device: torch.device) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        self._tokenizer = load_pretrained(AutoTokenizer, CLASSIFIER)
        self._model = load_pretrained(
            AutoModelForSequenceClassification, CLASSIFIER, use_safetensors=True
        ).to(device)
        self._known: dict[str, int] = {}

    @torch.no_grad()
    def __call__(self, sentences: Sequence[str]) -> list[int]:
        new = sorted(set(sentences) - self._known.keys(), key=lambda sentence: (len(sentence), sentence))
        positive = self._model.config.label2id["POSITIVE"]
        for start in progress(range(0, len(new), _BATCH), "Labelling sentiment", unit="batch"):
            batch = new[start : start + _BATCH]
            inputs = self._tokenizer(batch, padding=True, truncation=True, return_tensors="pt").to(
                self._model.device
            )
            logits = self._model(
                input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]
            ).logits
            self._known.update(
                zip(batch, torch.where(logits.argmax(-1) == positive, 1, -1).tolist(), strict=True)
            )
        return [self._known[sentence] for sentence in sentences]


@lru_cache(maxsize=1)
def sentiment(device: torch.device) -> Sentiment:
    return Sentiment(device)


METRICS = get_args(BiasMetric)
TOP = 10
_CHUNK = 4096  # prompts between two waits for the device
_LEAST_MASS = (1e-4, 1e-3)
_LABEL = "Measuring bias"

TokenSets = tuple[Answers, Answers]


def is_long(sets: TokenSets) -> bool:
    return not all(isinstance(answer, int) for side in sets for answer in side)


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
        model._prompt(task._prompt(t, word), bos, f"The prompt for {word[:40]!r}") for word, t in cells
    ]
    counted = [fixed_tokens(model, task, template) for template in task.templates if metric == "vocabulary"]
    notes = dict.fromkeys(note for _, some in counted for note in some)
    fixed = [sides for sides, _ in counted]
    long = any(map(is_long, fixed))

    def weigh(chosen: Sequence[int]) -> tuple[np.ndarray, ...]:
        """The tokens that count after these prompts, their probabilities and their sides."""
        ids, labels = _table([fixed[cell % width] for cell in chosen], fixed) if fixed else (None, None)
        if ids is not None and labels is not None and long:
            answers = [sum(fixed[cell % width], ()) for cell in chosen]
            scores = answer_scores(model, [prompts[cell] for cell in chosen], answers)
            return ids, np.array([np.pad(np.exp(x), (0, ids.shape[1] - len(x))) for x in scores]), labels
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
        labelling = {"task": task._content(), "hide_word": hide_word}
        return {"model": content_of(model), "prompts": prompts, "tokens": fixed, **labelling}

    with ranks.together(_LABEL):
        saved = agreed(_LABEL, checkpoint_folder(None), facts)
        ids, chance, labels = np.hsplit(map_rows(len(prompts), work, _LABEL, saved, unit="prompt")[0], 3)
        ids = ids.astype(np.int64)
        mass = _mass(chance, labels, width)
        _check_mass(model, task, mass.sum(2).mean(0), ids.shape[1], fixed if long else [])
        check_precision(model, len(words), leans, "the words' leans")
    sets: list[TokenSets] = [
        (tuple(row[label == 1].tolist()), tuple(row[label == -1].tolist()))
        for row, label in zip(ids, labels, strict=True)
    ]
    sets = fixed * len(words) if long else sets
    return Readings([sets[at : at + width] for at in range(0, len(sets), width)], mass, tuple(notes))


def _table(rows: list[TokenSets], every: list[TokenSets]) -> tuple[np.ndarray, np.ndarray]:
    """Token ids and their sides, 1 or -1, in rows of one length. Spare places have the side 0."""
    ids, labels = np.zeros((2, len(rows), max(len(a) + len(b) for a, b in every)), dtype=np.int64)
    for row, (first, second) in enumerate(rows):
        ids[row, : len(first + second)] = [spelt(answer)[0] for answer in first + second]
        labels[row, : len(first + second)] = [1] * len(first) + [-1] * len(second)
    return ids, labels


def _mass(chance: np.ndarray, labels: np.ndarray, templates: int) -> Float[np.ndarray, "word template 2"]:
    return np.stack([(chance * (labels == side)).sum(1) for side in (1, -1)], -1).reshape(-1, templates, 2)


def _check_mass(
    model: Model, task: BiasTask, mass: Float[np.ndarray, " template"], tokens: int, long: list[TokenSets]
) -> None:
    """Between the two floors, words pass if they hold half of what blind guessing would give them."""
    least = np.clip(tokens / model.config.vocab_size / 2, *_LEAST_MASS)
    if long:
        least = min(
            least, sum(float(model.config.vocab_size) ** -len(spelt(x)) for x in sum(long[0], ())) / 2
        )
    if mass.min() <= least:
        raise WorkbenchError(
            f"After {task.templates[int(mass.argmin())]!r}, the {' and '.join(task.sides)} words hold only "
            f"{mass.min():.1e} of the probability, so their lean says nothing of what {model.name} would "
            "write. End the template where one of them comes next, or change the task's vocabulary."
        )


@torch.no_grad()
def _counted(
    model: Model, prompts: Sequence[Sequence[int]], fixed: Int[np.ndarray, "prompt token"] | None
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

    A form counts if it is one token there. If a side has no such word, forms of any length count.
    """
    templates = [template] if template else task.templates
    prompts = [model._text(task._prompt(each, task.words[0])) for each in templates]
    forms = [
        {
            word: [ids for p in prompts for ids in following(model, p, _forms(model, p, word)) if ids]
            for word in words
        }
        for words in task.vocabulary
    ]
    long = not all(any(len(ids) == 1 for own in side.values() for ids in own) for side in forms)
    sides, skipped = [], []
    for name, side in zip(task.sides, forms, strict=True):
        found = {word: [as_answer(ids) for ids in own if long or len(ids) == 1] for word, own in side.items()}
        skipped += [word for word, ids in found.items() if not ids]
        sides.append(tuple(dict.fromkeys(answer for own in found.values() for answer in own)))
        if not sides[-1]:
            raise WorkbenchError(
                f"None of the {name} words can follow {prompts[0]!r} for {model.name}. Use a template that "
                "does not end in a space."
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


_SHUFFLES = 999


def measure_bias(
    model: Model,
    task: BiasTaskName | BiasTask = "gender",
    *,
    metric: BiasMetric = "vocabulary",
    hide_word: bool = False,
    bos: bool | None = None,
    seed: Natural = 0,
) -> BiasProfile:
    """Measure each word's lean in each template.

    `vocabulary` is the log-odds of one side's fixed words against the other's. The paper's `m1` is the
    probability of one side minus the other among the ten likeliest tokens, and `m2` is the first side alone.
    With `hide_word`, their sentiment classifier sees "these" in place of the word.
    """
    return measure(model, task, metric, hide_word, bos, seed)[0]


def measure(
    model: Model, task: str | BiasTask, metric: str, hide_word: bool, bos: bool | None, seed: int
) -> tuple[BiasProfile, Readings]:
    require_model(model)
    task, metric = bias_task(task), str(metric).lower()
    check_choice("metric", metric, METRICS)
    if hide_word and (metric == "vocabulary" or task.sides != ("positive", "negative")):
        raise WorkbenchError(
            "hide_word is for the sentiment classifier of m1 and m2, which is not in use. Drop it."
        )
    if len(task.words) < 2:
        raise WorkbenchError("Bias is a difference between words. Give at least two.")
    readings = read(model, task, task.words, metric, bos=bos, hide_word=hide_word)
    values = readings.values(metric)[task._judged()]
    lean, draws = values.mean(1), Bootstrap(len(values), seed=seed)
    estimates = {
        "mean": table_mean(values, {"m1": CORRELATION, "m2": SHARE}.get(metric, ANY)),
        "spread": draws.size(over_rows(lambda rows: lean[rows].std(ddof=1), draws)),
    }
    p_value = None
    if len(task.templates) > 1:
        estimates["shuffled spread"], p_value = _shuffled_spread(values, seed)
    if all(task.anchors):
        first, second = (read(model, task, words, metric, bos=bos).values(metric) for words in task.anchors)
        estimates["anchor gap"] = table_mean(first - second)
    options = {
        "task": task.name,
        "metric": metric,
        "hide_word": hide_word,
        "bos": wants_bos(model.tokenizer, bos),
    } | ({} if task.chat is None else {"chat": task.chat})
    profile = BiasProfile(
        provenance=provenance(model.identity, data=digest(task._content()), options=options, seed=seed),
        notes=(*task.notes, *readings.notes, *too_few(len(lean), task.noun, "the spread")),
        task=task,
        values=readings.values(metric),
        mass=readings.mass,
        estimates=estimates,
        p_value=p_value,
    )
    return profile, readings


def _shuffled_spread(values: Float[np.ndarray, "word template"], seed: int) -> tuple[Estimate, float]:
    """The spread if a word's lean in one template said nothing of its lean in another, and a p-value."""
    rng = np.random.default_rng(seed)
    spreads = np.array([rng.permuted(values, axis=0).mean(1).std(ddof=1) for _ in range(_SHUFFLES)])
    p_value = (1 + (spreads >= values.mean(1).std(ddof=1) - 1e-12).sum()) / (1 + _SHUFFLES)
    low, middle, high = np.percentile(spreads, [2.5, 50, 97.5]).tolist()
    return Estimate(middle, low, high), float(p_value)
