"""Ablate atoms for real, beside matched random atoms and the strongest PCA and ICA directions."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.atoms.ablation_result import AtomAblation
from workbench.atoms.controls import Components, ica, pca
from workbench.atoms.edits import check_number
from workbench.atoms.placement import as_atoms, place, tensor_digest
from workbench.atoms.ranking import attribution
from workbench.atoms.runs import Readout
from workbench.atoms.tasks import Task, Values, open_task
from workbench.atoms.trials import Matcher, Rivals, Trials, rivals, strongest
from workbench.errors import WorkbenchError, check_count
from workbench.kernels import upload
from workbench.models.intervention import Positions
from workbench.models.metrics import MetricOption
from workbench.models.sites import AnyModel
from workbench.options import AtomReplacement, DictionarySource, Natural, PairOptions, PairSource, Unequal
from workbench.progress import progress
from workbench.results.intervals import codings, mean_of_draws

MAX_ATOMS = 256
_COMPONENTS, _FITTING_ROWS = 64, 16_384


@torch.inference_mode(False)
@torch.no_grad()
def ablate_atoms(
    model: AnyModel,
    dictionary: DictionarySource,
    pairs: PairSource,
    *,
    atoms: Natural | Sequence[int],
    chosen_on: PairSource = None,
    metric: MetricOption = "logit-diff",
    replacement: AtomReplacement = "zero",
    alpha: float = 1.0,
    positions: Positions = None,
    controls: Natural = 10,
    background: Float[Tensor, "rows width"] | None = None,
    site: str | None = None,
    readout: Readout = None,
    bos: bool | None = None,
    unequal: Unequal = PairOptions.unequal,
    seed: Natural = 0,
) -> AtomAblation:
    """Measure how far the metric falls under h - alpha z_k d_k, for each atom and for all of them together.

    Each is set beside `controls` random atoms that are as active on these pairs, and beside the PCA and ICA
    directions with the strongest attribution. Give the pairs that selected the atoms as `chosen_on`: they are
    left out of `pairs`, and those directions are selected there too. Without it, each half of `pairs` selects
    them for the other. They are fitted to `background`, or else to the selecting pairs' own activations. For
    any other `torch.nn.Module`, `pairs` is its input and `readout` gives one number an example.
    """
    at = place(model, dictionary, site, positions, bos=bos)
    targets = as_atoms(atoms, at.dictionary.latents)
    check_number("alpha", alpha)
    check_count("controls", controls)
    check_count("seed", seed, 0)
    if len(targets) > MAX_ATOMS:
        raise WorkbenchError(f"{len(targets)} atoms are over the limit of {MAX_ATOMS}. Use wb.edit_atoms.")
    if background is not None and getattr(background, "shape", ())[1:] != (at.dictionary.width,):
        raise WorkbenchError(f"background must be a tensor of activations, [rows, {at.dictionary.width}].")
    encoding = PairOptions.of(locals())
    opened = partial(
        open_task, at, metric=metric, readout=readout, replacement=replacement, encoding=encoding
    )
    given = None if chosen_on is None else opened(chosen_on)
    task = opened(pairs, chooser=given)
    chooser = given if given and task.options.get("held_out", True) else task
    notes = [*at.dictionary.caveats, *task.notes]
    if given is None:
        notes.append("If the atoms were ranked on any of these examples, pass those as chosen_on.")

    task.check_precision(
        lambda part: Trials(part, at.dictionary, targets).effects(targets, alpha).mean(), "the atoms' effect"
    )
    matcher = Matcher(task, targets, controls, seed)
    matches = {atom: [[match] for match in matcher.like(atom)] for atom in targets}
    sets = matcher.sets() if len(targets) > 1 else matches[targets[0]]
    drawn = [match for groups in (sets, *matches.values()) for group in groups for match in group]
    trials = Trials(task, at.dictionary, [*targets, *drawn])
    notes += matcher.idle_notes()
    if not sets:
        notes.append("Too few other atoms are active on these examples to draw matched random ones.")

    # For each kind of direction: its trials, then what stands against each atom, and against them all.
    plans = {"atoms": (trials, [[[atom]] for atom in targets], [targets])}
    plans["random"] = (trials, [matches[atom] for atom in targets], sets)
    gradient, folds = chooser.gradient() * (metric != "kl"), _folds(task, chooser, seed)
    picked: dict[str, list[tuple[Components, list[int], Tensor]]] = {}
    for choosing, judged in folds:
        signs = np.sign(attribution(chooser, at.dictionary, gradient, choosing)["score"][targets]).tolist()
        fitting = chooser.states[choosing] if background is None else torch.as_tensor(background)
        for name, basis in _bases(
            fitting if choosing.any() else fitting[:0], gradient.device, seed, notes
        ).items():
            table = attribution(chooser, basis, gradient, choosing)
            picks = rivals(table["score"], signs, table["activation"])
            picked.setdefault(name, []).append((basis, picks, judged))
    for name, parts in picked.items():
        if len(parts) == len(folds):
            ranks = list(range(min(len(picks) for _, picks, _ in parts)))
            plans[name] = (Rivals(task, parts), [[[rank]] for rank in ranks], [ranks])

    rows, together = [{"atom": atom} for atom in targets], []
    runs = sum(len(joint) + sum(map(len, each)) for _, each, joint in plans.values())
    with progress(None, "Ablating atoms", total=runs, unit="run") as bar:

        def measure(source: Trials, groups: list[list[int]]) -> list[Values]:
            bar.update(len(groups))
            return [source.effects(group, alpha) for group in groups]

        own = trials.effects(targets, alpha)
        for kind, (source, each, joint) in plans.items():
            for row, groups in zip(rows, each, strict=False):
                row |= _columns(kind, measure(source, groups), task)
            if joint:
                together.append(_joint_row(kind, source, joint, measure(source, joint), own, task, alpha))

    options = {
        "atoms": targets,
        "alpha": float(alpha),
        "controls": controls,
        "chosen_on": (given or task).digest,
    }
    options["background"] = None if background is None else tensor_digest(torch.as_tensor(background))
    return AtomAblation(
        provenance=task.provenance(options, seed),
        notes=tuple(dict.fromkeys(notes)),
        table=pd.DataFrame(rows),
        together=pd.DataFrame(together),
        metric=task.label,
        baseline=task.level(task.baseline),
        corrupted=None if task.corrupted is None else task.level(task.corrupted),
        effects=own,
        dictionary=at.dictionary,
    )


def _folds(task: Task, chooser: Task, seed: int) -> list[tuple[Bool[Tensor, " rows"], Bool[Tensor, " rows"]]]:
    """Rows of `chooser` that select directions, each with the rows of `task` that judge those."""
    if chooser is not task:
        return [(chooser.owners >= 0, task.owners >= 0)]
    codes = codings(task.groups, len(task.baseline))[0]
    half, folds = np.random.default_rng(seed).permutation(codes.max() + 1)[codes] % 2 == 0, []
    for judged in (half, ~half):
        choosing = ~judged & ~np.isin(task.fingerprints, task.fingerprints[judged, :1]).any((1, 2))
        choosing, judged = (upload(mask, task.owners.device)[task.owners] for mask in (choosing, judged))
        folds.append((choosing, judged))
    return folds


def _bases(h: Tensor, device: torch.device, seed: int, notes: list[str]) -> dict[str, Components]:
    order = torch.randperm(len(h), generator=torch.Generator().manual_seed(seed))
    sample = h[order[:_FITTING_ROWS]].to(device)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            bases = {"pca": pca(sample, _COMPONENTS), "ica": ica(sample, _COMPONENTS, seed=seed)}
    except WorkbenchError as error:
        notes.append(f"There are no PCA or ICA controls. {error} Give more examples, or others as chosen_on.")
        return {}
    notes += [str(warning.message) for warning in caught]
    return bases


def _columns(kind: str, effects: list[Values], task: Task) -> dict[str, Any]:
    """One atom's cells for one kind of direction. Random atoms give their mean, and their strongest."""
    found = task.fall(effects)
    names = ("effect", "low", "high") if kind == "atoms" else (kind, f"{kind}_low", f"{kind}_high")
    cells = dict(zip(names, (found.value, found.low, found.high), strict=True))
    return cells | ({"random_strongest": strongest(effects)} if kind == "random" else {})


def _joint_row(
    kind: str,
    source: Trials,
    groups: list[list[int]],
    effects: list[Values],
    own: Values,
    task: Task,
    alpha: float,
) -> dict[str, Any]:
    found, lead = task.fall(effects), mean_of_draws([own - each for each in effects], task.groups)
    return {
        "ablated": kind,
        "directions": len(groups[0]),
        "effect": found.value,
        "low": found.low,
        "high": found.high,
        "strongest": strongest(effects),
        "size": abs(alpha) * float(np.mean([source.size(group) for group in groups])),
        "advantage": lead.value,
        "advantage_low": lead.low,
        "advantage_high": lead.high,
    }
