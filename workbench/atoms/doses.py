"""How a behaviour follows the strength of an edit."""

from collections.abc import Callable, Sequence
from typing import Literal, get_args

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import normalize

from workbench.atoms.doses_result import AtomDoses
from workbench.atoms.edits import check_number
from workbench.atoms.placement import as_atoms, place
from workbench.atoms.runs import Readout
from workbench.atoms.tasks import Task, Values, open_task
from workbench.atoms.trials import Matcher, Trials, strongest
from workbench.errors import WorkbenchError, check_choice, check_count
from workbench.models.intervention import Positions
from workbench.models.metrics import MetricOption
from workbench.models.sites import AnyModel
from workbench.options import AtomReplacement, DictionarySource, Natural, PairOptions, PairSource, Unequal
from workbench.progress import progress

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
    at = place(model, dictionary, site, positions, bos=bos)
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
            | {"effect": effect.value, "low": effect.low, "high": effect.high}
            | {"random": random.value, "random_low": random.low, "random_high": random.high}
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
