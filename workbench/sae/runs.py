"""A model with its state at a dictionary's site changed: by an edit that it carries, or for one run.

An edit of atoms is made on the original state, h - alpha z_k d_k, so the reconstruction error stays in h,
and an atom that is not active changes nothing.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Real
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.activations.reading import evaluating
from workbench.errors import WorkbenchError
from workbench.models.anatomy import Anatomy, wide
from workbench.models.edits import Place, SiteEdit, per_token
from workbench.models.forward import Final, Resume, read_points, run
from workbench.models.hooks import Intervention, Positions, hooked, read_sites, where
from workbench.models.model import Model
from workbench.models.points import EMBED, FINAL, PATTERN, RESID_PRE, RESULT, Site
from workbench.models.sites import AnyModel
from workbench.models.token_batch import Prompts, TokenBatch, pad
from workbench.runtime.kernels import upload
from workbench.runtime.memory import HOST
from workbench.sae.attachment import Attachment, Reach, as_atoms, as_rows, place
from workbench.sae.bases import Basis

_WORTH_SCREENING = 32  # rows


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

    @cached_property
    def _screen(self) -> Any:
        return self.basis._screen(self.atoms) if hasattr(self.basis, "_screen") else None

    def shift(self, x: Tensor, site: Site) -> Tensor:
        h = as_rows(x, self.directions.shape[1], site.name, self.by_token)
        atoms = upload(self.atoms, h.device, torch.long)
        if h.shape[:-1].numel() < _WORTH_SCREENING or self._screen is None:
            z = self.basis.encode(h)[..., atoms]
        else:  # atoms are sparse, so most rows need no full encoding
            rows = self._screen.encode(h.detach())[..., : len(atoms)].any(-1).nonzero(as_tuple=True)
            found = self.basis.encode(h[rows])[..., atoms]
            z = found.new_zeros(*h.shape[:-1], len(atoms)).index_put(rows, found)
        return (self.add - self.alpha * z) @ upload(self.directions, z.device, z.dtype)


@dataclass(frozen=True, eq=False, kw_only=True)
class Splice(_DictionaryEdit):
    label = "dictionary spliced in at"

    def shift(self, x: Tensor, site: Site) -> Tensor:
        h = as_rows(x, self.basis.width, site.name, self.by_token)
        return self.basis.reconstruct(h) - h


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


Readout = Callable[[Any], Tensor] | None
Shift = Float[Tensor, "rows width"]
Rule = Callable[[Shift], Shift]  # the shift of any states


def shifted(at: Attachment, x: Tensor, places: tuple[Tensor, ...], shift: Shift) -> Tensor:
    """`x` with one row of `shift` added at each of `places`, which index its rows."""
    return x + torch.zeros_like(at.rows(x)).index_put(places, shift.to(x)).reshape(x.shape)


def places_of(mask: Tensor, device: torch.device) -> tuple[Tensor, ...]:
    """A mask on the host as indices on `device`."""
    return tuple(upload(mask.nonzero().T, device))


def module_chosen(reach: Reach, rows: Tensor, inputs: Any, site: str) -> Bool[Tensor, "*rows"]:
    """Which `rows` of a plain module's site a dictionary applies to."""
    sequential = reach.positions is not None or reach.skip > 0
    if rows.ndim < 2 + sequential or not rows.numel():
        needed = "[examples, position, width]" if sequential else "[examples, width]"
        raise WorkbenchError(
            f"{site} has the shape {list(rows.shape)}, not {needed}. Give a batch of inputs."
        )
    chosen = torch.ones(rows.shape[:-1], dtype=torch.bool, device=rows.device)
    if sequential:
        are_tokens = isinstance(inputs, Tensor) and inputs.shape == rows.shape[:2]
        tokens = inputs.to(rows.device) if are_tokens else rows.new_full(rows.shape[:2], -1)
        reach.check_length(length := rows.shape[1])
        at = torch.arange(length, device=rows.device)
        inside = reach.applies(at, torch.full_like(at, length), tokens).expand_as(tokens)
        chosen &= inside.reshape(*inside.shape, *[1] * (rows.ndim - 3))
    return chosen


class TextPass:
    """A batch of prompts, run as far as the site. `states` holds its rows where the dictionary applies.

    `finish` goes on from the site's layer, so the layers before it run once however many edits are tried.
    `tokens`, `lengths` and `chosen` stay on the host, so that choosing rows never waits for a GPU.
    A chat template's tokens are among the `states` only with `template`.
    """

    def __init__(self, at: Attachment, anatomy: Anatomy, prompts: Prompts, *, template: bool = False) -> None:
        if at.site.kind in (PATTERN, RESULT, FINAL):
            raise WorkbenchError(f"Atoms cannot be measured at {at.site.name}. Use a site inside a block.")
        self.at, self.anatomy, self.prompts = at, anatomy, prompts
        self._start = at.site.layer or 0, RESID_PRE
        with torch.no_grad():
            seen = read_points(TokenBatch.of(anatomy, prompts), [self._start, at.site.point])
        (self.tokens, self.lengths), self.entering = pad(prompts, HOST), seen[self._start]
        self.chosen = at.chosen_in(list(map(anatomy.prompt, prompts)), template=template)
        self.everywhere = at.rows(at.site.part(seen[at.site.point])).to(self.entering.device, torch.float32)

    @property
    def states(self) -> Float[Tensor, "rows width"]:
        return self.everywhere[places_of(self.chosen, self.everywhere.device)]

    def finish(self, shift: Shift | None = None, rule: Rule | None = None) -> Final:
        """The final norm's output, with `shift` added to the `states`.

        Under cut edges each reader has states of its own. A shift that depends on them needs its `rule`.
        """
        return self._run(shift, None, rule)[1]

    def answers(
        self, shift: Shift | None = None, members: Sequence[int] | None = None, rule: Rule | None = None
    ) -> Float[Tensor, "readout width"]:
        """`finish`, at the read-out of the prompts in `members`."""
        batch, final = self._run(shift, members, rule)
        return batch.read(final)

    def _run(
        self, shift: Shift | None, members: Sequence[int] | None, rule: Rule | None
    ) -> tuple[TokenBatch, Final]:
        members = list(range(len(self.prompts)) if members is None else members)
        batch, site = TokenBatch.of(self.anatomy, [self.prompts[member] for member in members]), self.at.site
        longest, point = batch.ids.shape[1], site.point

        def tap(layer: int, kind: str, x: Tensor) -> Tensor:
            if shift is None or (layer, kind) != point:
                return x
            places = places_of(self.chosen[members, :longest], x.device)
            return site.with_part(x, shifted(self.at, site.part(x), places, shift))

        def follow(x: Tensor) -> Tensor:
            assert rule is not None
            places = places_of(self.chosen[members, :longest], x.device)
            return shifted(self.at, x, places, rule(self.at.rows(x)[places].float()))

        if rule is not None and batch.edits.cuts is not None:
            return batch, run(batch.changing(site, follow))
        stream = self.entering[upload(members, self.entering.device), :longest]
        return batch, run(batch, tap, resume=None if site.kind == EMBED else Resume(*self._start, stream))


class ModulePass:
    """Any module on one batch of inputs. The site's first axis counts the examples."""

    def __init__(self, at: Attachment, inputs: Any, readout: Readout) -> None:
        assert isinstance(at.model, torch.nn.Module)
        self.at, self.module, self.inputs, self.readout = at, at.model, inputs, readout
        with evaluating(self.module):
            rows = at.rows(read_site(self.module, inputs, at.site.name))
        self.chosen = module_chosen(at, rows, inputs, at.site.name)
        self.everywhere, self.states = rows, rows[self.chosen].float()

    def finish(self, shift: Shift | None = None) -> Float[Tensor, "examples outputs"]:
        """The read-out, with `shift` added to `states`."""
        calls: list[bool] = []

        def edit(x: Tensor) -> Tensor | None:
            if calls:
                raise WorkbenchError(
                    f"{self.at.site.name} runs more than once a call. Name a layer that runs once."
                )
            calls.append(True)
            # The copy lets the next layer work in place without harm to the gradient.
            return None if shift is None else shifted(self.at, x, (self.chosen,), shift).clone()

        with evaluating(self.module), hooked(self.module, self.at.site, edit):
            output = self.module(self.inputs)
        value = output if self.readout is None else self.readout(output)
        if not isinstance(value, Tensor) or value.shape[:1] != self.chosen.shape[:1]:
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise WorkbenchError(
                f"The read-out gave {found} for {len(self.chosen)} examples. Pass a readout= that turns the "
                "model's output into a tensor with an entry for each example."
            )
        return wide(value.reshape(len(value), -1))
