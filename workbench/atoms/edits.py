"""Ablate or steer atoms while a model runs, or splice a whole dictionary in.

An edit of atoms is made on the original state, h - alpha z_k d_k, so the reconstruction error stays in h,
and an atom that is not active changes nothing.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from workbench.atoms.controls import Basis
from workbench.atoms.placement import as_atoms, as_rows, place
from workbench.atoms.reach import Reach
from workbench.errors import WorkbenchError
from workbench.kernels import upload
from workbench.models.edits import Place, SiteEdit, per_token
from workbench.models.hooks import read_sites
from workbench.models.intervention import Intervention, Positions, where
from workbench.models.model import Model
from workbench.models.points import Site
from workbench.models.sites import AnyModel
from workbench.options import DictionarySource, Natural


@dataclass(frozen=True, eq=False, kw_only=True)
class _DictionaryEdit(SiteEdit):
    basis: Any
    reach: Reach
    by_token: bool

    @abstractmethod
    def shift(self, x: Tensor, site: Site) -> Tensor:
        """What is added to the site's rows."""

    def change(self, x: Tensor, site: Site, place: Place | None) -> Tensor:
        edited, reach = x + self.shift(x, site).to(x).reshape(x.shape), self.reach
        if place is None:
            return edited
        at, ends = place.positions, place.ends
        if reach.window is not None:  # generation may go on past an edit that stays within the prompt
            within = reach.positions and reach.positions[-1] < reach.window
            reach.check_length(int((ends if within and ends is not None else at + 1).max()))
        if reach.positions is not None:
            return edited
        applies = reach.applies(at, at, -torch.ones_like(at) if place.ids is None else place.ids)
        return torch.where(per_token(applies.to(x.device), x), edited, x)


@dataclass(frozen=True, eq=False, kw_only=True)
class AtomEdit(_DictionaryEdit):
    label = "edit of atoms at"
    atoms: tuple[int, ...]
    directions: Float[Tensor, "atom width"]
    alpha: float
    add: float

    @property
    def description(self) -> str:
        atoms = f"atoms {list(self.atoms)}" if len(self.atoms) < 9 else f"{len(self.atoms):,} atoms"
        return super().description.replace("atoms", atoms, 1)

    def shift(self, x: Tensor, site: Site) -> Tensor:
        z = self.basis.encode(as_rows(x, self.directions.shape[1], site.name, self.by_token))
        z = z[..., upload(self.atoms, z.device, torch.long)]
        return (self.add - self.alpha * z) @ upload(self.directions, z.device, z.dtype)


@dataclass(frozen=True, eq=False, kw_only=True)
class Splice(_DictionaryEdit):
    label = "dictionary spliced in at"

    def shift(self, x: Tensor, site: Site) -> Tensor:
        h = as_rows(x, self.basis.width, site.name, self.by_token)
        return self.basis.reconstruct(h) - h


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
) -> Intervention:
    """`edit_atoms` for any basis, such as principal components, with no check of where it came from."""
    check_number("alpha", alpha)
    check_number("add", add)
    listed = as_atoms(atoms, len(basis.directions))
    edit = AtomEdit(
        basis=basis,
        atoms=tuple(listed),
        directions=basis.directions[listed],
        alpha=float(alpha),
        add=float(add),
        **_within(model, site, reach),
    )
    return Intervention(model, edit)


def spliced(model: AnyModel, dictionary: Any, *, positions: Positions, site: str | None) -> Intervention:
    at = place(model, dictionary, site, positions)
    return Intervention(model, Splice(basis=at.dictionary, **_within(model, at.site.name, at)))


def _within(model: AnyModel, site: str, reach: Reach) -> dict[str, Any]:
    skip = max(reach.skip, reach.span.start) if reach.skip else 0
    own = Reach(**{field.name: getattr(reach, field.name) for field in fields(Reach)})
    return where(model, site, reach.positions, skip) | {"reach": own, "by_token": isinstance(model, Model)}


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
