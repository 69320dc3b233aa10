"""Ablate or steer atoms while a model runs.

An edit is made on the original state, h - alpha z_k d_k, so the dictionary's reconstruction error stays in h,
and an atom that is not active changes nothing.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from workbench.atoms.controls import Basis
from workbench.atoms.placement import as_atoms, as_rows, place
from workbench.atoms.reach import Reach
from workbench.errors import WorkbenchError
from workbench.kernels import upload
from workbench.models.hooks import Place, Positions, edit_site, read_sites
from workbench.models.model import Model
from workbench.models.sites import AnyModel
from workbench.options import DictionarySource, Natural


def edit_atoms(
    model: AnyModel,
    dictionary: DictionarySource,
    *,
    atoms: Natural | Sequence[int],
    alpha: float = 1.0,
    add: float = 0.0,
    positions: Positions = None,
    site: str | None = None,
) -> AbstractContextManager[None]:
    """Within a `with` block, turn h into h + (add - alpha z_k) d_k for each atom k, in calls and generation.

    The defaults ablate. `alpha=-1` doubles an atom, `add=5` holds it at 5, and `alpha=0, add=5` adds 5 of its
    direction. `positions` count from a row's first token, or back from the prompt's end if negative. Without
    them the edit is made wherever the dictionary was trained, but never at the first token or a BOS.
    """
    at = place(model, dictionary, site, positions)
    return atoms_ablated(model, at.dictionary, atoms, site=at.site.name, reach=at, alpha=alpha, add=add)


def atoms_ablated(
    model: AnyModel,
    basis: Basis,
    atoms: int | Sequence[int],
    *,
    site: str,
    reach: Reach,
    alpha: float = 1.0,
    add: float = 0.0,
) -> AbstractContextManager[None]:
    """`edit_atoms` for any basis, such as principal components, with no check of where it came from."""
    check_number("alpha", alpha)
    check_number("add", add)
    listed = as_atoms(atoms, len(basis.directions))
    directions, by_token = basis.directions[listed], isinstance(model, Model)

    def edit(x: Tensor, place: Place) -> Tensor:
        z = basis.encode(as_rows(x, directions.shape[1], site, by_token))
        z = z[..., upload(listed, z.device)]
        edited = x + ((add - alpha * z) @ upload(directions, z.device, z.dtype)).to(x).reshape(x.shape)
        at, prompts = place.positions, place.prompt_lengths
        if at is None:
            return edited
        if reach.window is not None:  # generation may go on past an edit that stays within the prompt
            within = reach.positions and reach.positions[-1] < reach.window
            reach.check_length(int((prompts if within and prompts is not None else at + 1).max()))
        if reach.positions is not None:
            return edited
        tokens = place.tokens if place.tokens is not None and place.tokens.ndim == 2 else -torch.ones_like(at)
        return torch.where(reach.applies(at, at, tokens.to(at))[(..., *[None] * (x.ndim - 2))], edited, x)

    skip = max(reach.skip, reach.span.start) if reach.skip else 0
    block = edit_site(model, site, edit, positions=reach.positions, skip=skip)
    vars(block)["window"] = reach.window  # for a caller that cuts text
    return block


def read_site(model: AnyModel, inputs: Any, site: str) -> torch.Tensor:
    """The activation at one site during `model(inputs)`."""
    try:
        (found,) = read_sites(model, inputs, site).values()
    except (TypeError, AttributeError) as error:
        if isinstance(inputs, Tensor):
            raise
        raise WorkbenchError(
            f"This {type(model).__name__} cannot run on a {type(inputs).__name__} ({error}). A plain module "
            "takes its input tensor. For text or pairs, pass a language model from wb.load_model."
        ) from error
    return found


def check_number(option: str, value: object) -> None:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise WorkbenchError(f"{option} must be a finite number, not {value!r}.")
