"""Where the output changes when an atom is ablated, against PCA, ICA and matched random atoms."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.atoms.alignment_results import Footprints
from workbench.atoms.correlations import Codes, HeldOut, standardized
from workbench.atoms.rows import Rows, read_rows
from workbench.errors import WorkbenchError, check_count, warn
from workbench.models.sites import AnyModel
from workbench.options import DictionarySource, ModelSource, Natural, Texts
from workbench.results.bootstrap import Bootstrap, too_few
from workbench.results.intervals import SHARE
from workbench.sae.attachment import as_atoms, place
from workbench.sae.bases import Basis, control_bases, draw_matches
from workbench.sae.dictionary import Dictionary
from workbench.sae.runs import check_number

_MOST = 0.8
_BINS = 512


def esf80(sizes: Float[np.ndarray, " points"]) -> float:
    """NaN where nothing changes."""
    running = np.cumsum(np.sort(sizes.astype(np.float64))[::-1])
    if not running[-1] > 0:
        return np.nan
    return float(np.searchsorted(running, _MOST * running[-1] * (1 - 1e-12)) + 1) / len(sizes)


def resampled_esf80(
    sizes: Float[np.ndarray, " points"],
    units: Int[np.ndarray, " points"],
    counts: Float[np.ndarray, "draws units"],
) -> Float[np.ndarray, " draws"]:
    """ESF80 of each bootstrap sample of units.

    Points are pooled into bins of neighbouring rank, a few percent wide, and ESF80 is interpolated within the
    bin where the sum crosses 80%. A sample then costs a small matrix product instead of a sort.
    """
    order = np.argsort(-sizes)
    bins = (np.log1p(np.arange(len(sizes))) / np.log1p(len(sizes)) * _BINS).astype(int)
    cells, shape = units[order] * _BINS + bins, (counts.shape[1], _BINS)
    mass, points = (
        counts @ np.bincount(cells, weights, minlength=shape[0] * _BINS).reshape(shape).cumsum(1)
        for weights in (sizes[order], None)
    )
    wanted = _MOST * mass[:, -1] * (1 - 1e-12)
    draws, crossing = np.arange(len(counts)), (mass >= wanted[:, None]).argmax(1)
    mass_before, points_before = (np.where(crossing > 0, a[draws, crossing - 1], 0) for a in (mass, points))
    with np.errstate(invalid="ignore"):  # a sample in which nothing changes has no ESF80
        inside = (wanted - mass_before) / (mass[draws, crossing] - mass_before)
    return np.ceil(points_before + inside * (points[draws, crossing] - points_before)) / points[:, -1]


def proportional(sizes: Float[np.ndarray, " points"], activation: Float[np.ndarray, " points"]) -> bool:
    """Whether a footprint is a multiple of |activation|, as it must be under a linear read-out."""
    first, second = sizes.astype(np.float64), np.abs(activation)
    scale = np.linalg.norm(first) * np.linalg.norm(second)
    return bool(scale > 0 and first @ second / scale > 1 - 1e-7)


MAX_VALUES = 200_000_000  # ablations times rows
FITTING_ROWS = 4096  # of the default PCA and ICA


def atom_footprints(
    model: AnyModel | ModelSource,
    dictionary: DictionarySource,
    inputs: Texts,
    *,
    atoms: Sequence[int] | None = None,
    concepts: Mapping[str, Any] | None = None,
    site: str | None = None,
    readout: Callable[[Any], Tensor] | None = None,
    alpha: float = 1.0,
    controls: Natural = 10,
    baselines: Mapping[str, Basis] | None = None,
    grid: Sequence[int] | None = None,
    groups: Any = None,
    bos: bool | None = None,
    seed: Natural = 0,
) -> Footprints:
    """Ablate atoms one by one, as h - alpha z_k d_k, and measure how local the change in the output is.

    Name the `atoms`, or give `concepts` as for `align_atoms`: each concept's best atom is then chosen on half
    of the input and judged on the other half. It is set beside `controls` random atoms of like mean
    activation and decoder norm, and beside the component of each of the `baselines` (by default PCA and
    ICA) that correlates most with the concept, or with the named atom.

    `readout` maps the model's output to a tensor with a value or a vector for each row or each example. The
    default is the output itself; for a language model, the next-token probabilities. Intervals resample tiles
    of the `grid`, or `groups`.
    """
    if (atoms is None) == (concepts is None):
        raise WorkbenchError("Give either atoms=[...] or concepts={...}, to say whose footprints to measure.")
    check_number("alpha", alpha)
    if alpha == 0:
        raise WorkbenchError("alpha=0 changes nothing. Use 1 to ablate.")
    check_count("controls", controls)
    check_count("seed", seed, 0)
    rows = read_rows(model, dictionary, inputs, site=site, bos=bos)
    layout = rows.layout(grid, groups)
    codes = Codes(rows.basis, rows.h)
    named = {} if atoms is None else {f"atom {k}": k for k in as_atoms(atoms, len(rows.basis.directions))}
    columns = {} if named else rows.concepts(concepts)
    if len(named or columns) * (controls + 3) * layout.rows > MAX_VALUES:
        raise WorkbenchError(
            f"These footprints would hold over {MAX_VALUES:,} values. Give fewer atoms or less input."
        )
    columns |= {name: _activation(codes, atom) for name, atom in named.items()}
    bases = {"atom": rows.basis, **_baselines(baselines, rows, seed)}
    coded = {kind: codes if kind == "atom" else Codes(basis, rows.h) for kind, basis in bases.items()}

    # For each target: the index chosen in each basis, the matched atoms, and the rows that judge them.
    chosen, judged = {}, {}
    activity, norms = torch.from_numpy(codes.activity()), rows.basis.directions.norm(dim=1)
    generator = torch.Generator().manual_seed(seed)
    for name, column in columns.items():
        if atoms is None:
            fits = {kind: HeldOut(each, name, column, layout, seed) for kind, each in coded.items()}
            best, judged[name] = {kind: int(fit.ranking[0]) for kind, fit in fits.items()}, fits["atom"].held
        else:
            best = {kind: int(np.abs(each.correlations(column)).argmax()) for kind, each in coded.items()}
            best["atom"], judged[name] = named[name], np.ones(layout.rows, dtype=bool)
        chosen[name] = {kind: [index] for kind, index in best.items()}
        chosen[name]["matched"] = draw_matches(activity, norms, best["atom"], controls, (), generator)

    sizes: dict[tuple[str, int], np.ndarray] = {}
    for kind, basis in bases.items():
        kinds = ("atom", "matched") if kind == "atom" else (kind,)
        wanted = sorted({index for picks in chosen.values() for each in kinds for index in picks[each]})
        measured, starts = rows.change_sizes(basis, wanted, readout, float(alpha))
        sizes |= {(each, index): size for index, size in zip(wanted, measured, strict=True) for each in kinds}

    table, notes, fields = [], [], []
    for name, picks in chosen.items():
        footprints = {kind: [sizes[kind, index] for index in indices] for kind, indices in picks.items()}
        own = np.add.reduceat(np.abs(codes.of(picks["atom"])[0]), starts)
        measures = _measure(footprints, own, judged[name][starts], layout.units[starts], seed)
        table += [{"target": name, "atom": picks["atom"][0], **row} for row in measures]
        fields.append([footprints[kind][0] for kind in bases])
        notes += too_few(
            len(np.unique(layout.units[starts][judged[name][starts]])), "held-out groups", repr(name)
        )
        if np.isnan(measures[0]["esf80"]):
            notes.append(
                f"Ablating the atom of {name!r} changes nothing where it is judged: it has no ESF80."
            )
            warn(notes[-1])

    options = {
        "alpha": float(alpha),
        "controls": controls,
        "grid": layout.grid,
        "atoms": [*named.values()] or None,
        "readout": None if readout is None else getattr(readout, "__name__", type(readout).__name__),
    }
    return Footprints(
        provenance=rows.provenance([*columns.values(), layout.units], options, seed),
        notes=(*rows.notes, *notes),
        table=pd.DataFrame(table),
        chosen=chosen,
        bases=tuple(bases),
        fields=np.array(fields, dtype=np.float32),
        grid=layout.grid if len(layout.grid or ()) == 2 and len(starts) == layout.rows else None,
    )


def _baselines(given: Mapping[str, Basis] | None, rows: Rows, seed: int) -> Mapping[str, Basis]:
    if given is None:
        return control_bases(rows.h, FITTING_ROWS, seed)
    if not isinstance(given, Mapping) or {"atom", "matched"} & set(given):
        raise WorkbenchError(
            "baselines maps names other than 'atom' and 'matched' to dictionaries or components."
        )
    for name, basis in given.items():
        if not hasattr(basis, "directions") or basis.directions.shape[1] != rows.width:
            raise WorkbenchError(
                f"The baseline {name!r} must be a dictionary or components of width {rows.width}."
            )
    return {
        name: place(rows.model, basis, rows.site).dictionary if isinstance(basis, Dictionary) else basis
        for name, basis in given.items()
    }


def _activation(codes: Codes, atom: int) -> np.ndarray:
    """A named atom's own activation, which takes the place of a concept."""
    activation = codes.of([atom])[0]
    if np.ptp(activation) == 0:
        raise WorkbenchError(f"Atom {atom} is the same on every row. Give inputs on some of which it fires.")
    return standardized(activation)


def _measure(
    footprints: dict[str, list[np.ndarray]], own: np.ndarray, judged: np.ndarray, units: np.ndarray, seed: int
) -> list[dict[str, Any]]:
    """A row for each control. All footprints share the bootstrap samples, so the differences are paired."""
    if judged.sum() < 2:
        raise WorkbenchError("A footprint needs a read-out at several points. Give more examples.")
    rng = np.random.default_rng(seed)
    units = np.unique(units[judged], return_inverse=True)[1]
    draws = Bootstrap(np.bincount(units), seed=seed)

    def with_samples(sizes: np.ndarray) -> np.ndarray:
        return np.append(esf80(sizes[judged]), resampled_esf80(sizes[judged], units, draws.weights[1:]))

    target, measures = with_samples(footprints["atom"][0]), []
    for kind in [kind for kind in footprints if kind != "atom"]:
        each = np.array([with_samples(sizes) for sizes in footprints[kind]]).reshape(-1, len(target))
        each = each[np.isfinite(each[:, 0])]  # a control that changes nothing has no footprint to compare
        if len(each):  # the matched atoms are a random draw too
            each[:, 1:] = np.take_along_axis(each[:, 1:], rng.integers(len(each), size=each[:, 1:].shape), 0)
        control = np.ma.masked_invalid(each).mean(0).filled(np.nan) if len(each) else target * np.nan
        share, lead = draws.estimate(target, SHARE), draws.estimate(control - target, (-1, 1))
        measures.append(
            {
                "esf80": target[0],
                "esf80_low": share.low,
                "esf80_high": share.high,
                "own_esf80": esf80(own[judged]),
                "linear": proportional(footprints["atom"][0], own),
                "mean_change": float(footprints["atom"][0][judged].mean()),
                "control": kind,
                "controls": len(each),
                "control_esf80": control[0],
                "ratio": control[0] / target[0],
                "advantage": lead.value,
                "low": lead.low,
                "high": lead.high,
            }
        )
    return measures
