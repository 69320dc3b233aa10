"""Which atoms track a concept, beyond what a search over all atoms finds by chance."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from workbench.atoms.alignment_nulls import Layout
from workbench.atoms.alignment_result import LEADER_COLUMNS, PAIR_COLUMNS, Alignment
from workbench.atoms.alignment_rows import read_rows
from workbench.atoms.alignment_stats import Codes, HeldOut, null_maxima
from workbench.errors import WorkbenchError, check_count, warn

MAX_PERMUTATIONS = 100_000


def align_atoms(
    model: Any,
    dictionary: Any,
    inputs: Any,
    concepts: Mapping[str, Any],
    *,
    site: str | None = None,
    grid: Sequence[int] | None = None,
    groups: Any = None,
    null: str | None = None,
    permutations: int = 999,
    top: int = 3,
    bos: bool = True,
    seed: int = 0,
) -> Alignment:
    """Correlate every atom with each concept, and find each concept's bilateral pair.

    `model` is a loaded language model with texts or token ids as `inputs`, or any `torch.nn.Module` with the
    tensor that it takes. A concept has one number for each row of activations (a point, a token) or for each
    example. For a language model it may also be a function of a token's text, or a set of words.

    Atoms are chosen on half of the input, and `r` is measured on the other half. `p` compares an atom with
    the largest |r| of any atom under `permutations` rearrangements of the concept. Say how the rows depend on
    each other, or every atom looks significant: `grid` is the shape of a smooth field or a time series, and
    `groups` labels rows that belong together (by default, the texts or examples). `null` is "shift", "swap"
    or "shuffle", and by default the one that fits.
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
        fits = HeldOut(codes, name, concept, layout, seed)
        overall = codes.correlations(concept)
        maxima, unchanged = null_maxima(codes, concept, layout, permutations, seed)
        for atom in fits.ranking[:top]:
            beaten = np.sum(maxima >= abs(overall[atom]) - 1e-9)
            chance = np.quantile(maxima, 0.95, method="higher")
            p = (1 + beaten) / (1 + permutations)
            leaders.append(
                (name, atom, *fits.correlation(atom), fits.selection[atom], overall[atom], chance, p)
            )
        pairs += [{"concept": name, **pair} for pair in [fits.pair()] if pair]
        notes += _doubts(name, concept, layout, unchanged)
        correlations.append(overall)
        nulls.append(maxima)
    for note in notes:
        warn(note)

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


def _doubts(name: str, concept: np.ndarray, layout: Layout, unchanged: float) -> list[str]:
    """Signs that the null does not fit this concept."""
    if unchanged > 0.05:
        other = {"swap": "null='shift'", "shift": "null='swap' with more groups"}.get(layout.null)
        fix = f"Try {other}." if other and layout.grid is None else "Give input in which it varies more."
        return [
            f"{unchanged:.0%} of the {layout.describe()} leave {name!r} as it is, so no atom can beat this "
            "null. " + fix
        ]
    neighbours = float(np.mean(concept[1:] * concept[:-1]))  # the concept is standardised
    if layout.null == "shuffle" and neighbours > max(0.1, 4 / np.sqrt(layout.rows)):
        return [
            f"Neighbouring rows of {name!r} correlate at {neighbours:.2f}, and shuffling destroys that, so "
            "p is too small unless the rows are independent and merely sorted. Give grid= or groups=, and "
            "leave null unset."
        ]
    return []
