"""Rank every atom for a task with one backward pass."""

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.atoms.controls import Basis
from workbench.atoms.placement import place
from workbench.atoms.ranking_result import AtomRanking
from workbench.atoms.runs import Readout
from workbench.atoms.tasks import Task, open_task
from workbench.errors import WorkbenchError
from workbench.kernels import linear
from workbench.models.intervention import Positions
from workbench.models.metrics import MetricOption
from workbench.models.sites import AnyModel
from workbench.options import AtomReplacement, DictionarySource, PairOptions, PairSource, Unequal
from workbench.results.intervals import codings, combined, residual_weights


@torch.inference_mode(False)
@torch.no_grad()
def rank_atoms(
    model: AnyModel,
    dictionary: DictionarySource,
    pairs: PairSource,
    *,
    metric: MetricOption = "logit-diff",
    replacement: AtomReplacement = "zero",
    positions: Positions = None,
    site: str | None = None,
    readout: Readout = None,
    bos: bool | None = None,
    unequal: Unequal = PairOptions.unequal,
) -> AtomRanking:
    """Estimate, to first order, how far the metric would fall if each atom were ablated.

    A score is z_k (d_k . gradient), summed over positions and averaged over pairs. With
    `replacement="counterfactual"`, z_k goes to its value on the corrupted prompt instead of to zero. For any
    other `torch.nn.Module`, `pairs` is its input and `readout` turns its output into one number an example.
    Scores are estimates: check the leaders with `ablate_atoms`, on other pairs.
    """
    if metric == "kl":
        raise WorkbenchError("The KL divergence has no gradient at the clean run. Rank with another metric.")
    at = place(model, dictionary, site, positions, bos=bos)
    encoding = PairOptions.of(locals())
    task = open_task(at, pairs, metric=metric, readout=readout, replacement=replacement, encoding=encoding)
    table = attribution(task, at.dictionary, task.gradient())
    task.check_precision(
        lambda part: attribution(part, at.dictionary, part.gradient())["score"].tolist(), "the atoms' scores"
    )
    return AtomRanking(
        provenance=task.provenance({}),
        notes=(*at.dictionary.caveats, *task.notes),
        table=table.iloc[np.argsort(-table["score"].abs(), kind="stable")].reset_index(drop=True),
        metric=task.label,
        baseline=task.level(task.baseline),
        examples=len(task.baseline),
    )


def attribution(
    task: Task,
    basis: Basis,
    gradient: Float[Tensor, "rows width"],
    counted: Bool[Tensor, " rows"] | None = None,
) -> pd.DataFrame:
    """A row for each direction: its score with an interval, its mean |coefficient| and its share of rows."""
    if not gradient.isfinite().all():
        raise WorkbenchError(
            "The metric's gradient is NaN or infinite. Check it, and run the model in float32."
        )
    examples, directions = len(task.baseline), basis.directions.to(gradient)
    levels = codings(task.groups, examples)
    cells = torch.from_numpy(levels[-1])  # the finest coding, of which the others' groups are made
    owners = cells.to(gradient.device)[task.owners]
    sums = gradient.new_zeros(int(cells.max()) + 1, len(directions))
    size, active = gradient.new_zeros(2, len(directions))
    for part, z in task.coefficients(basis):
        z = z if counted is None else z * counted[part, None]
        sums.index_add_(0, owners[part], z * linear(gradient[part], directions.T))
        size += z.abs().sum(0)
        active += (z != 0).sum(0)
    totals = sums.cpu().double()
    score = totals.sum(0) / examples
    residuals = totals.addr_(cells.bincount().double(), score, alpha=-1)

    def margin(codes: np.ndarray) -> np.ndarray:
        groups = torch.from_numpy(codes[np.unique(levels[-1], return_index=True)[1]])
        summed = residuals.new_zeros(codes.max() + 1, len(directions)).index_add_(0, groups, residuals)
        return np.sqrt(residual_weights(np.bincount(codes)) @ summed.square_().numpy())

    half = combined(list(map(margin, levels)))
    return pd.DataFrame(
        {
            "atom": range(len(directions)),
            "score": score.numpy(),
            "low": score.numpy() - half,
            "high": score.numpy() + half,
            "activation": size.cpu().double().numpy() / len(task.states),
            "active": active.cpu().double().numpy() / len(task.states),
        }
    )
