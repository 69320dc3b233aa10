"""Which atoms track a concept, beyond what a search over all atoms finds by chance."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from workbench.atoms.alignment_results import LEADER_COLUMNS, PAIR_COLUMNS, Alignment
from workbench.atoms.correlations import Codes, HeldOut, Layout, null_maxima
from workbench.atoms.rows import read_rows
from workbench.errors import WorkbenchError, check_count, warn
from workbench.models.sites import AnyModel
from workbench.options import DictionarySource, ModelSource, Natural, Texts
from workbench.results.bootstrap import too_few

MAX_PERMUTATIONS = 100_000
_UNMOVED = 0.05  # a null that leaves the concept as it is more often than this cannot be beaten


def align_atoms(
    model: AnyModel | ModelSource,
    dictionary: DictionarySource,
    inputs: Texts,
    concepts: Mapping[str, Any],
    *,
    site: str | None = None,
    grid: Sequence[int] | None = None,
    groups: Any = None,
    null: Literal["shift", "swap", "shuffle"] | None = None,
    permutations: Natural = 999,
    top: Natural = 3,
    bos: bool | None = None,
    seed: Natural = 0,
) -> Alignment:
    """Correlate every atom with each concept, and find each concept's bilateral pair.

    `model` is a loaded language model with texts or token ids as `inputs`, or any `torch.nn.Module` with the
    tensor that it takes. A concept has one number for each row of activations (a point, a token) or for each
    example. For a language model it may also be a function of a token's text, or a set of words.

    Atoms are chosen on half of the input, and `r` is measured on the other half. `p` compares an atom with
    the largest |r| of any atom under `permutations` rearrangements of the concept. Say how the rows depend on
    each other, or every atom looks significant: `grid` is the shape of a smooth field or a time series, and
    `groups` labels rows that belong together (by default, the texts or examples). `null` is "shift", "swap"
    or "shuffle", and by default the one that fits. A concept that it cannot move has no `p`.
    """
    check_count("permutations", permutations, 19)
    check_count("top", top)
    check_count("seed", seed, 0)
    if permutations > MAX_PERMUTATIONS:
        raise WorkbenchError(f"permutations must be at most {MAX_PERMUTATIONS:,}, not {permutations:,}.")
    rows = read_rows(model, dictionary, inputs, site=site, bos=bos)
    layout = rows.layout(grid, groups, null)
    columns = rows.concepts(concepts)
    codes = Codes(rows.basis, rows.h)

    leaders, pairs, notes, correlations, nulls = [], [], [], [], []
    for name, concept in columns.items():
        notes += _neighbours(name, concept, layout, null)
        fits = HeldOut(codes, name, concept, layout, seed)
        overall = codes.correlations(concept)
        maxima, remarks = _null(codes, name, concept, layout, null, permutations, seed)
        for atom in fits.ranking[:top]:
            beaten = np.sum(maxima >= abs(overall[atom]) - 1e-9)
            chance = np.quantile(maxima, 0.95, method="higher")
            p = np.nan if np.isnan(chance) else (1 + beaten) / (1 + permutations)
            leaders.append(
                (name, atom, *fits.correlation(atom), fits.selection[atom], overall[atom], chance, p)
            )
        pairs += [{"concept": name, **pair} for pair in [fits.pair()] if pair]
        notes += remarks + too_few(len(np.unique(layout.units[fits.held])), "held-out groups", repr(name))
        correlations.append(overall)
        nulls.append(maxima)

    options = {"grid": layout.grid, "null": layout.null, "permutations": permutations, "top": top}
    return Alignment(
        provenance=rows.provenance([*columns.values(), layout.units], options, seed),
        notes=(*rows.notes, *notes),
        concepts=tuple(columns),
        leaders=pd.DataFrame(leaders, columns=LEADER_COLUMNS),
        pairs=pd.DataFrame(pairs, columns=PAIR_COLUMNS),
        correlations=np.array(correlations, dtype=np.float32),
        null_maxima=np.array(nulls, dtype=np.float32),
        null=layout.describe(),
        rows=layout.rows,
    )


def _null(
    codes: Codes, name: str, concept: np.ndarray, layout: Layout, asked: str | None, draws: int, seed: int
) -> tuple[np.ndarray, list[str]]:
    """The null's maxima. Groups have two nulls, and by default a concept gets the one that moves it."""
    maxima, unchanged = null_maxima(codes, concept, layout, draws, seed)
    if unchanged <= _UNMOVED:
        return maxima, []
    cause = f"{unchanged:.0%} of the {layout.describe()} leave {name!r} as it is"
    other = None if layout.groups is None else {"swap": "shift", "shift": "swap"}.get(layout.null)
    if other and asked is None:
        layout = replace(layout, null=other)
        maxima, unchanged = null_maxima(codes, concept, layout, draws, seed)
        if unchanged <= _UNMOVED:
            return maxima, [f"{cause}, so its null is {layout.describe()} instead."]
    fix = f"Try null={other!r}." if other and asked else "Give input in which it varies more."
    return maxima * np.nan, [f"{cause}, so it cannot be tested and has no p. {fix}"]


def _neighbours(name: str, concept: np.ndarray, layout: Layout, asked: str | None) -> list[str]:
    """Rows are shuffled despite signs that they depend on each other only on the user's word."""
    neighbours = float(np.mean(concept[1:] * concept[:-1]))  # the concept is standardised
    if layout.null != "shuffle" or neighbours <= max(0.1, 4 / np.sqrt(layout.rows)):
        return []
    cause = (
        f"Neighbouring rows of {name!r} correlate at {neighbours:.2f}, and shuffling destroys that, so p is "
        "too small unless the rows are independent and merely sorted."
    )
    if asked is None:
        raise WorkbenchError(f"{cause} Give grid= or groups=; or, if they are, null='shuffle'.")
    warn(cause)
    return [cause]
