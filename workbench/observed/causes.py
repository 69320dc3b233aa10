"""Which features cause a model's prediction, by FCI, after arXiv 2006.02482."""

import io
import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int

from workbench.atoms.tasks import open_task
from workbench.atoms.trials import Matcher, Trials
from workbench.base.hashing import digest
from workbench.base.progress import progress
from workbench.errors import WorkbenchError, check_count
from workbench.inputs.columns import checked, read_columns
from workbench.models.metrics import MetricOption, require_direction
from workbench.models.model import Model
from workbench.observed.causal_result import VERDICTS, CausalGraph
from workbench.options import Count, DictionarySource, Natural, PairOptions, Share, TableSource, check_share
from workbench.results.bootstrap import resample
from workbench.results.intervals import codings, group_codes, mean_interval, mean_of_draws, share_interval
from workbench.results.provenance import provenance
from workbench.sae.attachment import as_atoms, place
from workbench.sae.saelens import load_sae

MAX_FEATURES, ROWS_A_COLUMN = 12, 10  # FCI's time can double with each feature
_MOST_LEVELS, _MOST_CLASSES, _ROWS_A_CELL = 8, 20, 5
_SHUFFLES, _CONTROLS = 20, 5
_MARKS = {-1: "tail", 1: "arrow", 2: "circle"}  # causal-learn's numbers
Data = Float[np.ndarray, "row column"]  # with the outcome last


def causal_graph(
    table: TableSource,
    *,
    outcome: str = "prediction",
    model: Model | None = None,
    dictionary: DictionarySource = None,
    atoms: Sequence[int] | None = None,
    n_atoms: Count = 8,
    metric: MetricOption = "logit-diff",
    alpha: Share = 0.01,
    draws: Count = 100,
    seed: Natural = 0,
) -> CausalGraph:
    """Which of a table's columns cause `outcome`, a model's prediction, and which only go with it.

    With a `model` and a `dictionary`, `table` holds prompt pairs instead. The outcome is then `metric` on
    each clean prompt, the features are `atoms` summed over its tokens, and each verdict is checked by
    ablation. Without `atoms`, a quarter of the prompts is spent on choosing the `n_atoms` that go most with
    the outcome.

    `alpha` is the level of each test of independence. Verdicts are counted over `draws` bootstrap samples.
    This needs the extra `causal`.
    """
    check_share("alpha", alpha)
    for name, value, least in (("draws", draws, 1), ("n_atoms", n_atoms, 1), ("seed", seed, 0)):
        check_count(name, value, least)
    if (model is None) != (dictionary is None) or (model is None and atoms is not None):
        raise WorkbenchError("Atoms need both model= and dictionary=. For a table of features, give neither.")
    _fci()
    outcome = str(outcome)
    options = {"outcome": outcome, "alpha": alpha, "draws": draws}
    if model is not None:
        return _of_atoms(model, dictionary, table, atoms, n_atoms, metric, options, seed)
    found, notes = read_columns(table, [outcome])
    found = found[[*found.columns.drop(outcome), outcome]]
    _check_size(len(found), found.shape[1] - 1)
    record = provenance({}, data=digest(found.astype(str).to_dict("list")), options=options, seed=seed)
    return _discover(found, np.arange(len(found)), record, notes)


def _fci() -> Any:
    try:
        from causallearn.search.ConstraintBased.FCI import fci
    except ImportError as error:
        raise WorkbenchError(
            "causal_graph needs causal-learn: pip install 'circuit-workbench[causal]'."
        ) from error
    return fci


def _check_size(rows: float, features: int) -> None:
    if features > MAX_FEATURES:
        raise WorkbenchError(
            f"{features:,} features are over the limit of {MAX_FEATURES} for FCI. Choose among them."
        )
    if not features:
        raise WorkbenchError("The table has only its outcome. Add a column for each feature.")
    if rows < (least := ROWS_A_COLUMN * (features + 1)):
        raise WorkbenchError(
            f"There are too few rows: {rows}, where {features} features take {least}. Give more."
        )


def _numbers(table: pd.DataFrame) -> tuple[Data, str]:
    """The columns as numbers, and the test that suits them: one of counts if all have few values."""
    columns = [checked(table[name]) for name in table]
    levels, codes = (
        [column.nunique() for column in columns],
        [pd.factorize(column, sort=True)[0] for column in columns],
    )
    if counted := max(levels) <= _MOST_LEVELS:
        if len(table) < (least := _ROWS_A_CELL * math.prod(sorted(levels)[-3:])):
            raise WorkbenchError(
                f"There are too few rows: {len(table)}, where columns of up to {max(levels)} values take "
                f"{least:,}. Give more, or merge some values."
            )
        spelt = np.hstack([np.eye(count)[own, 1:] for count, own in zip(levels[:-1], codes, strict=False)])
        data, owners = np.stack(codes, 1), np.repeat(range(len(levels) - 1), np.subtract(levels[:-1], 1))
    else:
        for column, count in zip(columns, levels, strict=True):
            classes = (
                column is columns[-1]
                and column.dtype == float
                and count <= _MOST_CLASSES
                and not (column % 1).any()
            )
            if count > 2 and (column.dtype != float or classes):
                raise WorkbenchError(
                    f"The column {column.name!r} has text or classes, with {count:,} values, beside columns "
                    "of numbers. Give one class against the rest as 0 and 1, or cut the numbers into a few "
                    "ranges."
                )
        spelt = data = np.stack(
            [x if x.dtype == float else own for x, own in zip(columns, codes, strict=True)], 1
        )
        owners = np.arange(len(columns))
    if (weakest := _dependent(spelt)) is not None:
        raise WorkbenchError(
            f"The column {table.columns[owners[weakest]]!r} is a linear function of others, so no test can "
            "tell them apart. Drop it or one of those; for an outcome, give whether it is above a "
            "threshold."
        )
    return data, "gsq" if counted else "fisherz"


def _dependent(data: Data) -> int | None:
    """A column that is constant or that the others determine, if there is one."""
    if not (spread := np.ptp(data, axis=0)).all():
        return int(spread.argmin())
    sizes, axes = np.linalg.eigh(np.atleast_2d(np.corrcoef(data.T)))
    return int(np.flatnonzero(np.abs(axes[:, 0]) > 1e-3)[-1]) if sizes[0] < 1e-10 else None


def _marks(data: Data, test: str, alpha: float) -> Int[np.ndarray, "column column"]:
    """At [i, j], the mark at i's end of its edge with j. The outcome causes nothing, so it gets arrows.

    causal-learn's own background knowledge would also give each such edge a tail, and so call it a cause.
    """
    with redirect_stdout(io.StringIO()):
        marks = _fci()(data, test, alpha, show_progress=False)[0].graph
    marks[-1] = marks[-1] != 0
    return marks


def _verdicts(marks: Int[np.ndarray, "column column"]) -> list[str]:
    return [{-1: "cause", 2: "possible cause", 1: "confounded", 0: "none"}[mark] for mark in marks[:-1, -1]]


def _discover(
    table: pd.DataFrame, groups: np.ndarray, record: dict[str, Any], notes: Sequence[str]
) -> CausalGraph:
    (data, test), options, rng = _numbers(table), record["options"], np.random.default_rng(record["seed"])
    marks, names = _marks(data, test, options["alpha"]), list(table.columns)
    samples = (
        np.repeat(data, counts[groups], 0) for counts in resample(groups.max() + 1, options["draws"], rng)
    )
    drawn = [
        _verdicts(_marks(sample, test, options["alpha"]))
        for sample in progress(samples, "Resampling", total=options["draws"], unit="sample")
        if test == "gsq" or _dependent(sample) is None
    ]
    if lost := options["draws"] - len(drawn):
        notes = [*notes, f"{lost} bootstrap samples had a constant column, and were left out."]
    shuffled = [
        _marks(np.column_stack([data[:, :-1], rng.permutation(data[:, -1])]), test, options["alpha"])[-1, :-1]
        != 0
        for _ in progress(range(_SHUFFLES), "Shuffling the outcome", unit="run")
    ]
    found, counts = _verdicts(marks), np.reshape(drawn, (-1, len(names) - 1))
    rows = [
        {"feature": name, "verdict": verdict}
        | share_interval(counts[:, n] == verdict).cells("frequency", "")
        | {kind.replace(" ", "_"): np.mean(counts[:, n] == kind) for kind in VERDICTS}
        | {"correlation": np.corrcoef(data[:, n], data[:, -1])[0, 1]}
        for n, (name, verdict) in enumerate(zip(names, found, strict=False))
    ]
    edges = [
        (names[a], names[b], _MARKS[marks[a, b]], _MARKS[marks[b, a]]) for a, b in np.argwhere(np.triu(marks))
    ]
    return CausalGraph(
        provenance=record | {"options": options | {"test": test, "rows": len(data)}},
        notes=tuple(notes),
        table=pd.DataFrame(rows),
        edges=pd.DataFrame(edges, columns=["first", "second", "first_mark", "second_mark"]),
        shuffled=share_interval(np.ravel(shuffled), np.repeat(range(_SHUFFLES), len(names) - 1)),
    )


@torch.no_grad()
def _of_atoms(
    model: Model,
    dictionary: Any,
    pairs: Any,
    atoms: Any,
    count: int,
    metric: MetricOption,
    options: dict[str, Any],
    seed: int,
) -> CausalGraph:
    require_direction(metric)
    at = place(model, load_sae(dictionary))
    chosen = None if atoms is None else as_atoms(atoms, at.dictionary.latents)
    _check_size(np.inf, count if chosen is None else len(chosen))
    task = open_task(at, pairs, metric=metric, readout=None, replacement="zero", encoding=PairOptions())
    sums = task.states.new_zeros(len(task.baseline), at.dictionary.latents)
    for part, z in task.coefficients(at.dictionary):
        sums.index_add_(0, task.owners[part], z)
    table, groups = pd.DataFrame(sums.cpu().numpy()), codings(task.groups, len(sums))[0]
    used = ~pd.DataFrame(task.fingerprints[:, 0]).duplicated().to_numpy()  # each prompt counts once
    if chosen is None:
        choosing = np.random.default_rng(seed).permutation(groups.max() + 1)[groups] % 4 == 0
        _check_size(int((used := used & ~choosing).sum()), count)
        live = table[choosing].loc[
            :, ((table[choosing] != 0).mean() >= 0.1) & (table[choosing].std() > 0) & (table[used].std() > 0)
        ]
        chosen = (
            live.corrwith(pd.Series(task.baseline)[choosing]).abs().dropna().nlargest(count).index.tolist()
        )
        if not chosen:
            raise WorkbenchError("No atom varies with the metric over these prompts. Give more varied ones.")
    _check_size(int(used.sum()), len(chosen))
    columns = table[chosen].add_prefix("atom ").assign(**{options["outcome"]: task.baseline})[used]
    record, notes = task.provenance(options | {"atoms": chosen}, seed), (*at.dictionary.caveats, *task.notes)
    found = _discover(
        columns.rename(index="Row {}".format), group_codes(groups[used], int(used.sum())), record, notes
    )

    matcher, rows = Matcher(task, chosen, _CONTROLS, seed), []
    matches = {atom: matcher.like(atom) for atom in chosen}
    trials = Trials(task, at.dictionary, [*chosen, *(other for own in matches.values() for other in own)])
    for atom, verdict in zip(
        progress(chosen, "Ablating atoms", unit="atom"), found.table["verdict"], strict=True
    ):
        own, *others = (trials.effects([each], 1.0)[used] for each in (atom, *matches[atom]))
        effect = mean_interval(own, task.groups[used])
        control = mean_of_draws([x * np.sign(x.mean()) for x in others], task.groups[used])
        acts = max(effect.low, -effect.high) > (control.value if others else 0)
        rows.append(
            effect.cells("effect")
            | control.cells("control")
            | {"confirmed": acts == (verdict in VERDICTS[:2])}
        )
    return replace(found, table=found.table.join(pd.DataFrame(rows)))
