"""The bias of held-out words in a changed model, against the same words in the intact one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.bias.pairs import EDGE_METRICS
from workbench.bias.readings import fixed_tokens
from workbench.bias.study.halves import columns
from workbench.bias.study.setups import Design, Setup
from workbench.kernels import upload
from workbench.models.metrics import Metric
from workbench.models.model import Model
from workbench.models.pairs import encode_pairs
from workbench.models.predict import predict
from workbench.progress import progress
from workbench.results.bootstrap import Bootstrap, over_rows
from workbench.results.intervals import Estimate, ratio_interval


@torch.no_grad()
def held_out_bias(model: Model, setups: Sequence[Setup], design: Design) -> pd.DataFrame:
    """A row for each held-out prompt.

    `bias` is the study's metric on the tokens that counted in the intact model, and `log_odds` is on the
    task's fixed vocabulary.
    """
    tables = []
    for setup in progress(setups, "Measuring held-out words", unit="set-up"):
        pairs = encode_pairs(model, setup.pairs[setup.held_out], bos=design.bos)
        values = _read(Metric(pairs, EDGE_METRICS[design.metric]), setup)
        cells = {"word": [pair.group for pair in pairs.sources], "bias": values[:, 0] - setup.zero}
        place = {"task": setup.task.name, "template": setup.template}
        tables.append(pd.DataFrame(place | cells | {"log_odds": values[:, 1]}))
    return pd.concat(tables, ignore_index=True)


def _read(metric: Metric, setup: Setup) -> Float[np.ndarray, "pair 2"]:
    model, prompts = metric.pairs.model, [pair.clean for pair in metric.pairs.rows]
    first, second = (
        upload(side, model.device) for side in fixed_tokens(model, setup.task, setup.template)[0]
    )

    def read(rows: list[int], logits: Tensor) -> Float[Tensor, "row 2"]:
        log_odds = logits[:, first].logsumexp(-1) - logits[:, second].logsumexp(-1)
        return torch.stack([metric.from_logits(logits, rows), log_odds], 1)

    values = torch.stack(predict(model, prompts, read)).cpu().double()
    model.require_finite(values, "The logits")
    return values.numpy()


def bias_change(before: pd.DataFrame, after: pd.DataFrame, seed: int) -> pd.DataFrame:
    """For each task, the shares by which its groups' bias and the spread of its words' log-odds fall.

    The first also falls when a model merely gets worse at the template; the second is about the stereotype.
    """
    rows = [
        {"task": task} | _change(old, after.loc[old.index], seed)
        for task, old in before.groupby("task", sort=False)
    ]
    return pd.DataFrame(rows)


def _change(old: pd.DataFrame, new: pd.DataFrame, seed: int) -> dict[str, Any]:
    words = old.word.to_numpy()
    fall = ratio_interval((old.bias - new.bias).to_numpy(), old.bias.abs().to_numpy(), words)
    tables = [
        part.pivot(index="word", columns="template", values="log_odds").to_numpy() for part in (old, new)
    ]

    def spread_left(rows: np.ndarray) -> float:
        was, now = (_spread(table[rows]) for table in tables)
        return now / was if was else np.nan

    draws = Bootstrap(len(tables[0]), seed=seed)
    left = draws.size(over_rows(spread_left, draws))
    spread = Estimate(1 - left.value, 1 - left.high, 1 - left.low)
    return {"words": len(tables[0])} | columns(fall, "fall", "") | columns(spread, "spread_fall", "spread_")


def _spread(table: np.ndarray) -> float:
    """The standard deviation across words within a template, pooled. A word may lack some templates."""
    return float(np.sqrt(np.nanmean(np.nanvar(table[:, ~np.isnan(table).all(0)], axis=0))))
