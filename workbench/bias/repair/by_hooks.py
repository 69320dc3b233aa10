"""The repair by hooks: fit gated edits, choose one on the validation words, and judge it on the test."""

import pandas as pd

from workbench.bias.repair.baselines import TRADE_OFF_TOKENS, measure_trade_off
from workbench.bias.repair.edit import GatedEdit
from workbench.bias.repair.fitting import fit_edits
from workbench.bias.repair.job import Job
from workbench.bias.repair.results import BiasRepair
from workbench.bias.repair.search import RANKS, candidate_layers, choose
from workbench.errors import WorkbenchError

KL_LIMIT = 0.003


def gated_edit(job: Job, layer: int | None) -> tuple[GatedEdit, pd.DataFrame]:
    """The best edit within the limits, and what was tried."""
    shape = job.model.shape
    layers = candidate_layers(shape.layers) if layer is None else [int(layer)]
    ranks = [r for r in RANKS if r == 1 or 4 * r <= shape.width] if job.rank is None else [int(job.rank)]
    validate = job.validation(layers)
    fitted = fit_edits(
        job.model, job.parts.fit, job.goal, job.general.fit, layers, max(ranks), bos=job.bos, seed=job.seed
    )
    return choose(fitted, layers, ranks, validate, keep=job.keep, max_kl=job.max_kl)


def repair_by_hooks(job: Job, layer: int | None) -> BiasRepair:
    model, judge = job.model, job.judge
    edit, search = gated_edit(job, layer)
    after, estimates = judge(edit.applied(model))
    harm, trade_off, notes = job.suite.measure({"repair": edit}), pd.DataFrame(), []
    if job.rank is not None and edit.rank < job.rank:
        notes.append(f"The gradients span only {edit.rank} directions, so that is the rank.")
    if job.baselines:
        try:
            trade_off = measure_trade_off(
                model, edit, estimates, judge, job.parts.fit, job.general, bos=job.bos, seed=job.seed
            )
        except WorkbenchError as error:  # the repair is fitted and judged by now, and worth keeping
            notes.append(f"The blunter interventions could not be measured. {error}")
    return BiasRepair(
        **job.fields(search, harm, notes, layer=layer, trade_off_tokens=TRADE_OFF_TOKENS),
        edit=edit,
        after=after,
        estimates=estimates,
        trade_off=trade_off,
    )
