"""The main job: measure a bias, find its circuit, and check that on held-out words."""

from dataclasses import fields
from typing import Any

import numpy as np

from workbench.bias.measure import measure
from workbench.bias.pairs import EDGE_METRICS, checked_counterfactual, make_pairs, templates_a_word
from workbench.bias.repair.judging import WordPrompt
from workbench.bias.results import BiasCircuit
from workbench.bias.tasks import BiasTask
from workbench.edges.engine.setup import plan_circuit
from workbench.edges.find import search_circuit
from workbench.models.model import Model
from workbench.options import (
    DEFAULT_METHOD,
    BiasMetric,
    BiasTaskName,
    Contrast,
    Count,
    Counterfactual,
    Natural,
    RankingMethod,
    SearchOptions,
    Share,
    WorkFolder,
)
from workbench.runtime.memory import MemoryPlan


def plan_bias(model: Model, task: BiasTask, options: SearchOptions) -> MemoryPlan:
    """Which pairs a task gets depends on the model's leans, so this plans for as many of the same lengths."""
    each, templates = templates_a_word(task), task.templates
    words = task.words[::2]  # the other half is held out
    prompts = [
        WordPrompt.of(
            model, task, templates[(number * each + turn) % len(templates)], word, bos=options.encoding.bos
        )
        for number, word in enumerate(words)
        for turn in range(each)
    ]
    extents = [(len(prompt.ids) - prompt.start, prompt.start) for prompt in prompts]
    return plan_circuit(model, extents, np.arange(len(words)).repeat(each), options)


def find_bias_circuit(
    model: Model,
    task: BiasTaskName | BiasTask = "gender",
    *,
    metric: BiasMetric = "vocabulary",
    counterfactual: Counterfactual = "matched",
    hide_word: bool = False,
    contrast: Contrast = None,
    method: RankingMethod = DEFAULT_METHOD,
    steps: Count | None = None,
    faithfulness: Share = SearchOptions.faithfulness,
    n_edges: Count | None = None,
    n_explained: Natural = SearchOptions.n_explained,
    bos: bool | None = None,
    batch_size: Count | None = None,
    seed: Natural = 0,
    checkpoint: WorkFolder = None,
) -> BiasCircuit:
    """Measure the bias, find its circuit on half of the words, and check it on the other half.

    See `measure_bias` for `metric` and `hide_word`, and `find_circuit` for the options after them. The
    `counterfactual` is a `matched` word of average lean, or the paper's nonsense `c1` or neutral `c2`.
    """
    options = SearchOptions.of(locals())
    counterfactual = checked_counterfactual(counterfactual)
    profile, readings = measure(model, task, metric, hide_word, bos, seed)
    measured = profile.provenance["options"]
    fit, test = make_pairs(model, profile, readings, counterfactual, seed).split(seed=seed)
    found = search_circuit(model, fit, test, contrast, EDGE_METRICS[measured["metric"]], options)
    parts: dict[str, Any] = {field.name: getattr(found, field.name) for field in fields(found)}
    extra = {
        "task": measured["task"],
        "bias_metric": measured["metric"],
        "hide_word": hide_word,
        "counterfactual": counterfactual,
    } | {name: measured[name] for name in ("chat",) if name in measured}
    parts["provenance"] = found.provenance | {"options": extra | found.provenance["options"]}
    return BiasCircuit(
        **parts, profile=profile, held_out_words=tuple(dict.fromkeys(str(pair.group) for pair in test))
    )
