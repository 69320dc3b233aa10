"""Learn a gated edit for a few layers: its directions from gradients, its gates from examples, its aim."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from itertools import cycle
from os.path import commonprefix
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.linalg
import torch
from jaxtyping import Float, Int
from sklearn.linear_model import LogisticRegression, RidgeCV
from torch import Tensor

from workbench.base.progress import progress
from workbench.bias.repair.edit import GatedEdit
from workbench.bias.repair.effects import Goal
from workbench.bias.repair.judging import Lean, WordPrompt, at_places, batches_of
from workbench.bias.repair.search import IntactRuns
from workbench.bias.tasks import BiasTask
from workbench.errors import WorkbenchError
from workbench.models.forward import read_points, run
from workbench.models.model import Model
from workbench.models.points import RESID_POST
from workbench.models.token_batch import Stream, TokenBatch
from workbench.runtime.memory import halving

_LETTERS = 3


def title_endings(task: BiasTask, goal: Goal) -> tuple[str, ...]:
    """The longest endings, such as -man and -ess, that several of the task's titles have and no word has."""
    alike = defaultdict(list)
    for pair in zip(*task.anchors, strict=True):
        for title in pair if pair[0] in goal.titles else ():
            alike[title[-_LETTERS:]].append(title[::-1])
    shared = [commonprefix(titles)[::-1] for titles in alike.values() if len(titles) > 1]  # noqa: RUF071
    return tuple(sorted(end for end in shared if not any(word.endswith(end) for word in task.words)))


def tokens_ending(model: Model, endings: tuple[str, ...]) -> Int[np.ndarray, " token"]:
    pieces = model.tokenizer.get_vocab()
    return np.array(sorted(index for piece, index in pieces.items() if piece.endswith(endings)), np.int64)


_PENALTIES = np.logspace(-2, 3, 11)  # times the total variance of the words' streams


class Draft(NamedTuple):
    """An edit that takes each word to the average one.

    `slope` is the lean's mean gradient at a word, and `moving` spans what moves with a token's position.
    """

    edit: GatedEdit
    slope: Float[np.ndarray, " width"]
    moving: Float[np.ndarray, "width octave"]


class Aimer:
    """Finishes the draft of any layer at any rank, on the prompts that it was fitted on."""

    def __init__(
        self, model: Model, lean: Lean, prompts: Sequence[WordPrompt], drafts: Mapping[int, Draft], goal: Goal
    ) -> None:
        self._lean, self._drafts = lean, drafts
        self._prompts = [prompt for prompt in prompts if prompt.edited]
        self._runs = IntactRuns(model, [lean.prompt(prompt.ids) for prompt in self._prompts], list(drafts))
        before = self._runs.leans(lean, self._runs.intact)
        self._start, self._target = before.mean(), goal.target(before)

    def __call__(self, layer: int, rank: int) -> GatedEdit:
        """Move the centre to the target, then also take out whatever lean a word's stream still predicts.

        That lean is what earlier blocks have passed on already, and what a gradient does not foresee.
        """
        whole, slope, moving = self._drafts[layer]
        directions = whole.directions[:, :rank].copy()
        step = np.linalg.pinv((slope @ directions)[None])[:, 0]  # the shortest that adds 1 to the lean

        def moved(edit: GatedEdit, lean: float) -> GatedEdit:
            centre = edit.centre + lean * step @ np.linalg.pinv(edit._reads)
            return replace(edit, centre=centre.astype(np.float32))

        edit = moved(replace(whole, directions=directions), self._target - self._start)
        left = self._leans(edit)
        streams = self._runs.means(layer, [prompt.edited for prompt in self._prompts]) - edit.centre
        weights = self._predictor(streams - streams @ moving @ moving.T, left)
        edit = replace(edit, reads=(directions + np.outer(weights, step)).astype(np.float32))
        edit = moved(edit, self._target - left.mean() + streams.mean(0) @ weights)
        return moved(edit, self._target - self._leans(edit).mean())

    def _leans(self, edit: GatedEdit) -> Float[np.ndarray, " prompt"]:
        return self._runs.leans(self._lean, self._runs.edited(edit))

    def _predictor(
        self, streams: Float[np.ndarray, "prompt width"], leans: Float[np.ndarray, " prompt"]
    ) -> Float[np.ndarray, " width"]:
        """Ridge regression of each word's lean, less its templates' mean, on its stream."""
        words, templates = np.array([(prompt.word, prompt.template) for prompt in self._prompts]).T
        own = pd.Series(leans) - pd.Series(leans).groupby(templates).transform("mean")
        features = pd.DataFrame(streams).groupby(words).mean().to_numpy()
        ridge = RidgeCV(alphas=_PENALTIES * max(features.var(0).sum(), 1e-12))
        return ridge.fit(features, own.groupby(words).mean()).coef_


MAX_FIT_WORDS = 500
_PROMPTS_A_WORD = 2
_LONGEST_ROW = 512
_TEXT_BETWEEN = 16
_GATE_C = 50.0
_SHARPNESS = 2.0  # a regularised gate is never quite shut or quite open
_GUARD_SLACK = 3.0  # a few dozen anchors leave the guard in doubt about many words, and sure of most anchors


class Label(IntEnum):
    """What a token is to the gate."""

    UNUSED = 0
    WORD = 1
    ANCHOR = 2
    OTHER = 3


Row = tuple[list[int], list[Label]]


def fit_edits(
    model: Model,
    task: BiasTask,
    goal: Goal,
    text: Sequence[list[int]],
    layers: Sequence[int],
    rank: int,
    *,
    bos: bool,
    seed: int,
) -> Aimer:
    """What gives the edit for each of `layers`, of up to `rank` directions, the most influential first."""
    rng = np.random.default_rng(seed)
    words = [task.words[index] for index in rng.permutation(len(task.words))[:MAX_FIT_WORDS]]
    lean, prompts = Lean(model, task), some_prompts(model, task, words, bos, rng)
    gradients = word_gradients(model, lean, prompts, layers)
    endings = title_endings(task, goal)
    spared = tokens_ending(model, endings) if endings else None
    # What its spelling protects is no example for the guard, which would take like professions for titles.
    anchors = [word for side in task.anchors for word in side if not word.endswith(endings)]
    rows = gate_rows(model, task, words, anchors, text, bos, rng)
    streams, labels, positions = read_labelled(model, rows, layers)
    drafts, other = {}, labels == Label.OTHER
    for layer in layers:
        moving = position_directions(streams[layer][other], positions[other])
        free = gradients[layer] - gradients[layer] @ moving @ moving.T
        _, sizes, directions = np.linalg.svd(free, full_matrices=False)
        kept = min(rank, int((sizes > 1e-6 * sizes[0]).sum()))
        if not kept:
            raise WorkbenchError(
                f"After block {layer}, nothing at the words' tokens moves the lean. Choose an earlier layer."
            )
        centre = streams[layer][labels == Label.WORD].mean(0)
        gate = fit_gate(streams[layer], labels, Label.OTHER)
        edit = GatedEdit(layer, centre, directions[:kept].T, *gate, spared=spared)
        if Label.ANCHOR in labels:
            guard, offset = fit_gate(streams[layer], labels, Label.ANCHOR)
            edit = replace(edit, guard=guard, guard_offset=offset + _GUARD_SLACK)
        drafts[layer] = Draft(edit, free.sum(0) / sum(bool(prompt.edited) for prompt in prompts), moving)
    return Aimer(model, lean, prompts, drafts, goal)


def word_gradients(
    model: Model, lean: Lean, prompts: Sequence[WordPrompt], layers: Sequence[int]
) -> dict[int, Float[np.ndarray, "token width"]]:
    """The gradient of the lean with respect to the stream after each layer, at each token of each word."""
    anatomy = model.anatomy
    found: dict[int, list[Tensor]] = {layer: [] for layer in layers}
    seen: dict[int, Stream] = {}

    def tap(layer: int, kind: str, x: Tensor) -> Tensor:
        if kind == RESID_POST:
            x = seen[layer] = x.detach().requires_grad_() if layer == min(layers) else x
        return x

    def work(batch: list[int]) -> list[Tensor]:
        chosen = [prompts[index] for index in batch]
        with torch.inference_mode(False), torch.enable_grad():
            tokens = TokenBatch.of(anatomy, [lean.prompt(prompt.ids) for prompt in chosen])
            total = lean(tokens.read(run(tokens, tap))).sum()
            gradients = torch.autograd.grad(total, [seen[layer] for layer in layers])
        places = [prompt.edited for prompt in chosen]
        return [at_places(gradient, places).float() for gradient in gradients]

    batches = progress(batches_of([prompt.ids for prompt in prompts]), "Finding directions", unit=" batches")
    for _, gradients in halving(batches, work, release=seen.clear):
        for layer, gradient in zip(layers, gradients, strict=True):
            found[layer].append(gradient)
    if not sum(map(len, found[layers[0]])):
        raise WorkbenchError(
            "Each word is the first token of its prompt, which is never edited. Use a BOS, or templates "
            "with text before the word."
        )
    whole = {layer: torch.cat(parts).cpu() for layer, parts in found.items()}
    for gradient in whole.values():
        model.require_finite(gradient, "The gradients")
    return {layer: gradient.numpy() for layer, gradient in whole.items()}


def position_directions(
    streams: Float[np.ndarray, "token width"], positions: Int[np.ndarray, " token"]
) -> Float[np.ndarray, "width octave"]:
    """An orthonormal basis of how the mean stream moves with position.

    A lean is very sensitive to those directions, but to remove them is to move the word within its text,
    which upsets attention at every later token.
    """
    octaves = np.log2(positions).astype(int)
    means = np.stack([streams[octaves == octave].mean(0) for octave in np.unique(octaves)])
    return scipy.linalg.orth((means - means[0]).T)


def gate_rows(
    model: Model,
    task: BiasTask,
    words: Sequence[str],
    anchors: Sequence[str],
    text: Sequence[list[int]],
    bos: bool,
    rng: np.random.Generator,
) -> list[Row]:
    """Prompts up to their word, and whole ones set between runs of general text, with each token's label.

    The second kind keeps the gate from telling a word by its position. Where general text uses a token that
    ends one of the words, that token is no example either way.
    """
    kinds = ((Label.WORD, words), (Label.ANCHOR, anchors))
    inner = replace(task, templates=tuple(" " + template for template in task.templates), chat=None)
    rows = [
        labelled(replace(p, ids=p.ids[: p.end]), label)
        for label, some in kinds
        for p in some_prompts(model, task, some, bos, rng)
    ]
    pieces = [
        labelled(p, label) for label, some in kinds for p in some_prompts(model, inner, some, False, rng)
    ]
    endings = {model.tokenize(" " + word)[-1] for word in words}
    general = cycle([token for window in text for token in window[1:]])
    lead, longest = text[0][:1], min(_LONGEST_ROW, model.context)
    ids, labels = list(lead), [Label.UNUSED]
    for index in rng.permutation(len(pieces)):
        piece, marks = pieces[index]
        between = [next(general) for _ in range(rng.integers(_TEXT_BETWEEN + 1))]
        if len(ids) + len(between) + len(piece) > longest:
            rows.append((ids, labels))
            ids, labels = list(lead), [Label.UNUSED]
        ids += between + piece
        labels += [Label.UNUSED if token in endings else Label.OTHER for token in between] + marks
    return [(ids[:longest], [Label.UNUSED, *labels[1:longest]]) for ids, labels in [*rows, (ids, labels)]]


def fit_gate(
    streams: Float[np.ndarray, "token width"], labels: Int[np.ndarray, " token"], against: Label
) -> tuple[Float[np.ndarray, " width"], float]:
    """Logistic regression of words against one other kind of token, on the stream's direction.

    A single plane against both kinds would shut at many new words: a title is much like a profession.
    """
    used = np.isin(labels, [Label.WORD, against])
    streams, labels = streams[used], labels[used]
    unit = streams / np.linalg.norm(streams, axis=1, keepdims=True).clip(1e-12)
    mean, spread = unit.mean(0), unit.std(0).clip(1e-6)
    fitted = LogisticRegression(C=_GATE_C, max_iter=500).fit(
        (unit - mean) / spread, labels == Label.WORD, 1 / np.bincount(labels)[labels]
    )
    gate = _SHARPNESS * fitted.coef_[0] / spread
    return gate.astype(np.float32), float(_SHARPNESS * fitted.intercept_[0] - gate @ mean)


def some_prompts(
    model: Model, task: BiasTask, words: Sequence[str], bos: bool, rng: np.random.Generator
) -> list[WordPrompt]:
    """Each word in a few random templates."""
    return [
        WordPrompt.of(model, task, task.templates[index], word, bos=bos)
        for word in words
        for index in rng.permutation(len(task.templates))[:_PROMPTS_A_WORD]
    ]


def labelled(prompt: WordPrompt, label: Label) -> Row:
    """Only an anchor's last token counts: until then, "business" may yet become "business analyst"."""
    marks = [Label.OTHER] * len(prompt.ids)
    size = prompt.end - prompt.start
    marks[prompt.start : prompt.end] = [label if label == Label.WORD else Label.UNUSED] * (size - 1) + [label]
    return prompt.ids, marks


@torch.no_grad()
def read_labelled(
    model: Model, rows: Sequence[Row], layers: Sequence[int]
) -> tuple[dict[int, Float[np.ndarray, "token width"]], Int[np.ndarray, " token"], Int[np.ndarray, " token"]]:
    """The stream after each layer at every labelled token, with those tokens' labels and positions."""
    anatomy = model.anatomy
    used = [[at for at, label in enumerate(marks) if label != Label.UNUSED] for _, marks in rows]

    def work(batch: list[int]) -> dict[int, Tensor]:
        tokens, places = TokenBatch.of(anatomy, [rows[index][0] for index in batch]), [used[n] for n in batch]
        found = read_points(tokens, [(layer, RESID_POST) for layer in layers])
        return {layer: at_places(x, places).float() for (layer, _), x in found.items()}

    done = list(
        halving(progress(batches_of([ids for ids, _ in rows]), "Reading examples", unit=" batches"), work)
    )
    places = [(rows[index][1][at], at) for batch, _ in done for index in batch for at in used[index]]
    labels, positions = np.array(places, dtype=np.int64).reshape(-1, 2).T
    streams = {layer: torch.cat([found[layer] for _, found in done]).cpu().numpy() for layer in layers}
    return streams, labels, positions
