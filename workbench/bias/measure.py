"""How far, and for which words, a model leans."""

from dataclasses import asdict

import numpy as np
from jaxtyping import Float

from workbench.bias.profile import BiasProfile
from workbench.bias.readings import METRICS, Readings, read
from workbench.bias.tasks import BiasTask, bias_task
from workbench.errors import WorkbenchError, check_choice
from workbench.hashing import digest
from workbench.inputs.bos import wants_bos
from workbench.models.model import Model, require_model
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
    }
    profile = BiasProfile(
        provenance=provenance(model.identity, data=digest(asdict(task)), options=options, seed=seed),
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
