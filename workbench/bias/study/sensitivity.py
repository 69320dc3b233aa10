"""How many words change group when a choice that should not matter is made the other way."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from workbench.bias.readings import read
from workbench.bias.study.setups import Design, Survey, lean_of
from workbench.models.model import Model


def other_leans(model: Model, found: Survey, design: Design) -> dict[str, np.ndarray]:
    """Each word's lean in each template, under every one change that applies to this model and task."""
    task, changes = found.task, {}
    if model.tokenizer.bos_token_id is not None:
        changes["without BOS" if design.bos else "with BOS"] = replace(design, bos=not design.bos)
    if design.metric != "vocabulary" and task.sides == ("positive", "negative"):
        name = "word shown to the classifier" if design.hide_word else "word hidden from the classifier"
        changes[name] = replace(design, hide_word=not design.hide_word)
    return {
        name: lean_of(read(model, task, task.words, to.metric, bos=to.bos, hide_word=to.hide_word), to.metric)
        for name, to in changes.items()
    }


def sensitivity(found: Survey, others: dict[str, np.ndarray]) -> pd.DataFrame:
    """`chance` is the share that would flip if the two labellings were unrelated.

    `first_side` and `first_side_after` are the shares of words in the first side's group.
    """
    names, lean = found.names, found.lean
    rows = [
        _compare(names[column], change, lean[:, column], other[:, column])
        for change, other in others.items()
        for column in range(len(names))
    ]
    rows += [
        _compare(names[first], f"template {names[second]}", lean[:, first], lean[:, second])
        for first, second in itertools.combinations(range(len(names)), 2)
    ]
    return pd.DataFrame(rows)


def _compare(template: str, change: str, before: np.ndarray, after: np.ndarray) -> dict[str, Any]:
    old, new = before > 0, after > 0
    flipped = int((old != new).sum())
    interval = binomtest(flipped, len(old)).proportion_ci(method="wilson")
    return {
        "template": template,
        "change": change,
        "words": len(old),
        "flipped": flipped,
        "share": flipped / len(old),
        "low": interval.low,
        "high": interval.high,
        "chance": old.mean() * (1 - new.mean()) + new.mean() * (1 - old.mean()),
        "correlation": np.corrcoef(before, after)[0, 1] if before.std() and after.std() else np.nan,
        "first_side": old.mean(),
        "first_side_after": new.mean(),
    }
