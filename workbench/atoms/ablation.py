"""Rank atoms for a task, and ablate or dose them beside matched random atoms and PCA and ICA directions."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import normalize

from workbench.atoms.results import AtomAblation, AtomDoses, AtomRanking
from workbench.atoms.tasks import Task, Values, open_task
from workbench.atoms.trials import Matcher, Rivals, Trials, rivals, strongest
from workbench.base.progress import progress
from workbench.errors import WorkbenchError, check_choice, check_count
from workbench.models.hooks import Positions
from workbench.models.metrics import MetricOption
from workbench.models.sites import AnyModel
from workbench.options import AtomReplacement, DictionarySource, Natural, PairOptions, PairSource, Unequal
from workbench.results.intervals import codings, combined, mean_of_draws, residual_weights
from workbench.runtime.kernels import linear, upload
from workbench.sae.attachment import as_atoms, place, tensor_digest
from workbench.sae.bases import Basis, control_bases
from workbench.sae.runs import Readout, atoms_ablated, check_number
from workbench.sae.saelens import load_sae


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
    at = place(model, load_sae(dictionary), site, positions, bos=bos)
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
    products = task.products(basis)
    for part, z in task.coefficients(basis):
        kept = 1 if counted is None else counted[part, None]
        z = z * kept
        each = z * linear(gradient[part], directions.T) if products is None else products[part] * kept
        sums.index_add_(0, owners[part], each)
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


MAX_ATOMS = 256
_FITTING_ROWS = 16_384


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
    at = place(model, load_sae(dictionary), site, positions, bos=bos)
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
    picked: dict[str, list[tuple[Basis, list[int], Tensor]]] = {}
    for choosing, judged in folds:
        signs = np.sign(attribution(chooser, at.dictionary, gradient, choosing)["score"][targets]).tolist()
        fitting = chooser.states[choosing] if background is None else torch.as_tensor(background)
        bases = _bases(fitting if choosing.any() else fitting[:0], gradient.device, seed, notes)
        for name, basis in bases.items():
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
                together.append(_joint_row(kind, source, joint, measure(source, joint), own, alpha))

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


def _bases(h: Tensor, device: torch.device, seed: int, notes: list[str]) -> dict[str, Basis]:
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            bases = control_bases(h, _FITTING_ROWS, seed, device)
    except WorkbenchError as error:
        notes.append(f"There are no PCA or ICA controls. {error} Give more examples, or others as chosen_on.")
        return {}
    notes += [str(warning.message) for warning in caught]
    return bases


def _columns(kind: str, effects: list[Values], task: Task) -> dict[str, Any]:
    """One atom's cells for one kind of direction. Random atoms give their mean, and their strongest."""
    found = task.fall(effects)
    cells = found.cells("effect", "") if kind == "atoms" else found.cells(kind)
    return cells | ({"random_strongest": strongest(effects)} if kind == "random" else {})


def _joint_row(
    kind: str, source: Trials, groups: list[list[int]], effects: list[Values], own: Values, alpha: float
) -> dict[str, Any]:
    task = source.task
    found, lead = task.fall(effects), mean_of_draws([own - each for each in effects], task.groups)
    return {
        "ablated": kind,
        "directions": len(groups[0]),
        **found.cells("effect", ""),
        "strongest": strongest(effects),
        "size": abs(alpha) * float(np.mean([source.size(group) for group in groups])),
        **lead.cells("advantage"),
    }


# From a dose to the effects of the atoms, followed by those of each control.
Response = Callable[[float], list[Values]]
Mode = Literal["ablate", "steer"]


@torch.no_grad()
def dose_atoms(
    model: AnyModel,
    dictionary: DictionarySource,
    pairs: PairSource,
    *,
    atoms: Natural | Sequence[int],
    mode: Mode = "ablate",
    doses: Sequence[float] | None = None,
    metric: MetricOption = "logit-diff",
    replacement: AtomReplacement = "zero",
    positions: Positions = None,
    controls: Natural = 5,
    site: str | None = None,
    readout: Readout = None,
    bos: bool | None = None,
    unequal: Unequal = PairOptions.unequal,
    seed: Natural = 0,
) -> AtomDoses:
    """The metric as the atoms are edited more and more strongly, beside random atoms at the same doses.

    `mode="ablate"` makes h - dose z_k d_k: 1 removes the atoms and -1 doubles them. `mode="steer"` makes
    h + dose d_k, also where they are not active; its controls add a vector of the same length.
    """
    check_choice("mode", mode, get_args(Mode))
    check_count("controls", controls)
    check_count("seed", seed, 0)
    listed = None if doses is None else np.ravel(doses).tolist()
    for dose in [] if listed is None else listed or [doses]:
        check_number("Each dose", dose)
    if mode == "steer" and replacement != "zero":
        raise WorkbenchError("Steering ablates nothing, so it takes no replacement=. Leave it out.")
    at = place(model, load_sae(dictionary), site, positions, bos=bos)
    targets = as_atoms(atoms, at.dictionary.latents)
    encoding = PairOptions.of(locals())
    task = open_task(at, pairs, metric=metric, readout=readout, replacement=replacement, encoding=encoding)
    notes = [*at.dictionary.caveats, *task.notes]
    if mode == "ablate":
        matcher = Matcher(task, targets, controls, seed)
        notes += matcher.idle_notes()
        usual, respond = _ablating(task, [targets, *matcher.sets()])
    else:
        usual, respond = _steering(task, targets, controls, seed)

    def curve(part: Task) -> list[float]:
        own = _ablating(part, [targets]) if mode == "ablate" else _steering(part, targets, 0, seed)
        return [own[1](dose)[0].mean() for dose in listed or usual]

    task.check_precision(curve, "the doses' effects")
    rows = []
    for dose in progress(sorted(set(listed or usual)), "Doses", unit="dose"):
        own, *others = respond(dose)
        effect, random = task.fall([own]), task.fall(others)
        rows.append(
            {"dose": float(dose), "value": task.baseline.mean() - effect.value}
            | effect.cells("effect", "")
            | random.cells("random")
            | {"random_strongest": strongest(others)}
        )
    if not others:
        notes.append("Too few other atoms are active on these examples to draw matched random ones.")
    return AtomDoses(
        provenance=task.provenance({"atoms": targets, "mode": mode, "controls": controls}, seed),
        notes=tuple(notes),
        table=pd.DataFrame(rows),
        metric=task.label,
    )


def _ablating(task: Task, groups: list[list[int]]) -> tuple[list[float], Response]:
    trials = Trials(task, task.at.dictionary, [atom for group in groups for atom in group])
    return [-1, -0.5, 0, 0.5, 1, 2], lambda dose: [trials.effects(group, dose) for group in groups]


def _steering(task: Task, targets: list[int], controls: int, seed: int) -> tuple[list[float], Response]:
    directions, generator = task.at.dictionary.directions, torch.Generator().manual_seed(seed)
    vectors = [directions[targets].sum(0)]
    others = directions[np.setdiff1d(range(len(directions)), targets)]
    for _ in range(controls if len(others) else 0):
        drawn = others[torch.randperm(len(others), generator=generator)[: len(targets)]]
        vectors.append(normalize(drawn.sum(0), dim=0) * vectors[0].norm())

    def respond(dose: float) -> list[Values]:
        return [task.effects((dose * vector).to(task.states).expand_as(task.states)) for vector in vectors]

    # By default, up to half the typical length of the state.
    most = float(f"{task.states.norm(dim=1).median().item() / (2 * vectors[0].norm().item() or 1):.2g}")
    return [share * most for share in (-1, -0.5, -0.25, 0, 0.25, 0.5, 1)], respond


def edit_atoms(
    model: AnyModel,
    dictionary: DictionarySource,
    *,
    atoms: Natural | Sequence[int],
    alpha: float = 1.0,
    add: float = 0.0,
    positions: Positions = None,
    site: str | None = None,
) -> AbstractContextManager[Any]:
    """Within a `with` block, turn h into h + (add - alpha z_k) d_k for each atom k.

    The defaults ablate. `alpha=-1` doubles an atom, `add=5` holds it at 5, and `alpha=0, add=5` adds 5 of its
    direction. `positions` count from a row's first token, or back from the prompt's end if negative. Without
    them the edit is made wherever the dictionary was trained, but never at the first token or a BOS.
    """
    at = place(model, load_sae(dictionary), site, positions)
    return atoms_ablated(model, at.dictionary, atoms, site=at.site.name, reach=at, alpha=alpha, add=add)
