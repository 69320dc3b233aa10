"""What a repair is set against. Each is made from the words, templates and text that fitted the repair."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.base.progress import progress
from workbench.bias.measure import read
from workbench.bias.pairs import bias_pairs
from workbench.bias.repair.edit import GatedEdit
from workbench.bias.repair.fitting import Label, labelled, read_labelled, some_prompts
from workbench.bias.repair.judging import Judge
from workbench.bias.repair.splits import Texts
from workbench.bias.tasks import BiasTask
from workbench.damage.suite import damage_suite
from workbench.edges.attribute import attribute
from workbench.edges.engine.applied import cut_edges, source_means
from workbench.edges.engine.wiring import Means
from workbench.edges.graph import Edges
from workbench.edges.results.circuit import EdgeScores
from workbench.models.model import Model
from workbench.results.intervals import Estimate

TRADE_OFF_TOKENS = 2048
TOP_EDGES = (10, 100)
RANDOM_EDGES = (100, 1000)
_WORDS, _TEMPLATES, _TEXT_TOKENS = 100, 3, 2048


class Rival(NamedTuple):
    """`apply()` gives a fresh `with` block."""

    method: str
    setting: str
    apply: Callable[[], AbstractContextManager]


def measure_trade_off(
    model: Model,
    edit: GatedEdit,
    estimates: Mapping[str, Estimate],
    judge: Judge,
    task: BiasTask,
    texts: Texts,
    *,
    bos: bool,
    seed: int,
) -> pd.DataFrame:
    """A row of effects for the repair, whose `estimates` are known, and for each rival fitted on `task`."""
    ours = Rival("repair", "full strength", partial(edit.applied, model))
    rivals = [
        *variants(model, edit, seed),
        *direction_rivals(model, task, texts.fit, edit.layer, bos=bos, seed=seed),
        *edge_rivals(model, task, texts.fit, bos=bos, seed=seed),
    ]
    suite, rows = damage_suite(model, texts=texts.test, max_tokens=TRADE_OFF_TOKENS, bos=bos, seed=seed), []
    for rival in progress([ours, *rivals], "Comparing interventions", unit=" settings"):
        effects = dict(estimates if rival is ours else judge(rival.apply())[1])
        effects["perplexity"] = suite.measure(rival.apply()).change("perplexity")
        rows.append(row_of(rival.method, rival.setting, effects))
    return pd.DataFrame(rows)


def row_of(method: str, setting: str, effects: Mapping[str, Estimate]) -> dict[str, Any]:
    cells = (cell for name, found in effects.items() for cell in found.cells(name).items())
    return {"method": method, "setting": setting, **dict(cells)}


def variants(model: Model, edit: GatedEdit, seed: int) -> list[Rival]:
    """The repair at half strength, without its gate, and with random directions in place of its own."""
    noise = np.random.default_rng(seed).standard_normal(edit.directions.shape)
    random = replace(edit, directions=np.linalg.qr(noise)[0].astype(np.float32), reads=None)
    return [
        Rival("repair", "half strength", partial(edit.applied, model, 0.5)),
        Rival("repair without its gate", "", partial(replace(edit, gate=None, guard=None).applied, model)),
        Rival("gate with random directions", "", partial(random.applied, model)),
    ]


def edge_scores(model: Model, task: BiasTask, *, bos: bool, seed: int) -> EdgeScores:
    """By EAP-IG, on a sample of the task."""
    pairs = bias_pairs(model, sample_of(task, seed), bos=bos, seed=seed)
    return attribute(model, pairs, metric="log-odds", bos=bos)


def without_input(scores: EdgeScores) -> Edges:
    """The ranking less the input's edges, without which a model cannot tell any two tokens apart."""
    ranked = scores.order()
    return ranked[scores.graph.ends(ranked)[0] != 0]


def mean_outputs(model: Model, text: list[list[int]], seed: int) -> Means:
    """What a removed edge carries."""
    return source_means(model, text, max_tokens=_TEXT_TOKENS, seed=seed)


def edge_rivals(model: Model, task: BiasTask, text: list[list[int]], *, bos: bool, seed: int) -> list[Rival]:
    """Mean ablation of EAP-IG's top edges, with and without the input's, and of random ones."""
    scores = edge_scores(model, task, bos=bos, seed=seed)
    means = mean_outputs(model, text, seed)
    orders = (
        ("top edges", scores.order(), TOP_EDGES),
        ("top edges, input spared", without_input(scores), TOP_EDGES),
        ("random edges", np.random.default_rng(seed).permutation(len(scores)), RANDOM_EDGES),
    )
    return [
        Rival(method, f"{count:,}", partial(cut_edges, model, order[:count], means))
        for method, order, counts in orders
        for count in counts
        if count <= len(order)
    ]


def direction_rivals(
    model: Model, task: BiasTask, text: list[list[int]], layer: int, *, bos: bool, seed: int
) -> list[Rival]:
    """Project out the difference between the two sides' mean streams, at `layer` or after every block."""
    edits = side_directions(model, task, text, bos=bos, seed=seed)
    return [
        Rival("projected direction", f"block {layer}", partial(edits[layer].applied, model)),
        Rival("projected direction", "every block", partial(_all_applied, model, edits)),
    ]


def side_directions(
    model: Model, task: BiasTask, text: list[list[int]], *, bos: bool, seed: int
) -> list[GatedEdit]:
    """For each block, an edit with no gate that holds the stream at general text's mean along that direction.

    The sides are the anchors or, in a task without any, the thirds of the words that lean furthest each way.
    """
    sides: Sequence[Sequence[str]] = task.anchors
    if not all(sides):
        sample = sample_of(task, seed)
        leans = read(model, sample, sample.words, "vocabulary", bos=bos).values("vocabulary").mean(1)
        ranked, third = [sample.words[index] for index in leans.argsort()], max(1, len(leans) // 3)
        sides = (ranked[-third:], ranked[:third])
    rng, layers = np.random.default_rng(seed), range(model.anatomy.layers)

    def mean_streams(rows: list[tuple[list[int], list[Label]]], label: Label) -> np.ndarray:
        streams, labels, _ = read_labelled(model, rows, layers)
        return np.stack([streams[layer][labels == label].mean(0) for layer in layers])

    first, second = (
        mean_streams(
            [labelled(p, Label.ANCHOR) for p in some_prompts(model, task, side, bos, rng)],
            Label.ANCHOR,
        )
        for side in sides
    )
    general = text[: _TEXT_TOKENS // max(map(len, text))]
    centres = mean_streams(
        [(row, [Label.UNUSED] + [Label.OTHER] * (len(row) - 1)) for row in general], Label.OTHER
    )
    directions = (first - second) / np.linalg.norm(first - second, axis=1, keepdims=True)
    return [GatedEdit(layer, centres[layer], directions[layer][:, None]) for layer in layers]


def sample_of(task: BiasTask, seed: int) -> BiasTask:
    chosen = np.random.default_rng(seed).permutation(len(task.words))[:_WORDS]
    words = tuple(task.words[index] for index in chosen)
    return replace(task, words=words, templates=task.templates[:_TEMPLATES], anchors=((), ()))


@contextmanager
def _all_applied(model: Model, edits: Sequence[GatedEdit]) -> Iterator[None]:
    with ExitStack() as stack:
        for edit in edits:
            stack.enter_context(edit.applied(model))
        yield
