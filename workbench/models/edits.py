"""Edits: frozen records of a change to a model, and the list of those that a model carries.

An edit is defined once. Our own pass applies it through `Edited`, and `hooks.Intervention` in ordinary calls.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.base.hashing import digest
from workbench.errors import WorkbenchError
from workbench.inputs.prompts import Row, chosen_tokens
from workbench.models.points import FINAL, OUTSIDE, PATTERN, QKV, RESID_PRE, SUMS, Point, Site
from workbench.runtime.kernels import upload
from workbench.runtime.tensor_hash import weights_hash

# By matrix: `a3` is the output of a layer's attention, and `m3` that of its MLP.
Factors = Mapping[str, tuple[Float[Tensor, "inner rank"], Float[Tensor, "rank width"]]]

_suspended: ContextVar[bool] = ContextVar("suspended", default=False)
_rows: ContextVar[Sequence[Row | None] | None] = ContextVar("rows", default=None)
_ends: ContextVar[Sequence[int] | None] = ContextVar("ends", default=None)
_carried: WeakKeyDictionary[torch.nn.Module, "Edits"] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Place:
    """Which token each column of an activation is. Positions count from a row's first token; padding is -1.

    `rows` says where each prompt comes from. Without it, they are the user's own batch in its order.
    """

    positions: Int[Tensor, "batch position"]
    ends: Int[Tensor, " batch"] | None  # the prompts' lengths
    ids: Int[Tensor, "batch position"] | None
    structural: Bool[Tensor, "batch position"]
    rows: Sequence[Row | None] | None = None
    _chosen: dict[Any, Tensor] = field(default_factory=dict)

    def chosen(
        self, positions: Sequence[int] | None, skip: int, device: torch.device
    ) -> Bool[Tensor, "batch position"]:
        if (key := (positions and tuple(positions), skip, device)) not in self._chosen:
            if positions and positions[0] < 0 and self.ends is None:
                raise WorkbenchError("Negative positions need the prompt to run inside the `with` block.")
            ends = None if self.ends is None else self.ends[:, None]
            self._chosen[key] = chosen_tokens(self.positions, ends, self.structural, positions, skip).to(
                device
            )
        return self._chosen[key]


@dataclass(frozen=True, eq=False, kw_only=True)
class Edit(ABC):
    """Its fields are all that it does, so they are what is hashed. None of them changes once it is made."""

    @property
    @abstractmethod
    def description(self) -> str: ...

    @cached_property
    def digest(self) -> str:
        return digest([type(self).__name__, [_content(getattr(self, each.name)) for each in fields(self)]])


@dataclass(frozen=True, eq=False, kw_only=True)
class SiteEdit(Edit):
    """Replaces each site's activation by `change` of it: at `positions`, or at those from `skip` on.

    `heads` chooses among a site's heads, and `units` along its last axis. What is not chosen passes bit for
    bit. A token's new value may depend on no other token, which lets a shared prefix run once.
    """

    label: ClassVar[str]  # what goes before the sites' names
    sites: tuple[Site, ...]
    positions: tuple[int, ...] | None = None
    skip: int = 0
    heads: tuple[int, ...] | None = None
    units: tuple[int, ...] | None = None

    @abstractmethod
    def change(self, x: Tensor, site: Site, place: Place | None) -> Tensor:
        """The new value at every position. A plain module's site may have no positions, and so no place."""

    @property
    def causal(self) -> bool:
        """Whether, at a pattern, it gives no weight to a key that the query cannot see."""
        return False

    @property
    def by_row(self) -> bool:
        """Whether equal prompts may be edited differently."""
        return False

    @property
    def description(self) -> str:
        names = [site.name for site in self.sites]
        listed = ", ".join(names) if len(names) < 5 else f"{names[0]} and {len(names) - 1} more sites"
        choices = {"heads": self.heads, "units": self.units, "positions": self.positions}
        only = [
            f"{name} {list(chosen)}" if len(chosen) < 9 else f"{len(chosen):,} {name}"
            for name, chosen in choices.items()
            if chosen
        ]
        return f"{self.label} {listed}" + (f" ({', '.join(only)})" if only else "")

    def apply(self, x: Tensor, site: Site, place: Place | None) -> Tensor:
        edited = self.change(x, site, place).to(x)
        for name, axis, chosen in (("heads", 2, self.heads), ("units", -1, self.units)):
            if chosen is not None:
                if chosen[0] < 0 or chosen[-1] >= x.shape[axis]:
                    raise WorkbenchError(
                        f"{site.name} has {name} 0 to {x.shape[axis] - 1}, not {list(chosen)}."
                    )
                index = upload(chosen, x.device)
                edited = x.index_copy(axis, index, edited.index_select(axis, index))
        if place is None:
            return edited
        return torch.where(per_token(place.chosen(self.positions, self.skip, x.device), x), edited, x)


@dataclass(frozen=True, eq=False, kw_only=True)
class OwnChange(SiteEdit):
    """An analysis's change to one run. As an edit, it acts on each reader's own sum under cut edges."""

    label = "change at"
    function: Callable[[Tensor], Tensor]

    def change(self, x: Tensor, site: Site, place: Place | None) -> Tensor:
        return self.function(x)


@dataclass(frozen=True, eq=False, kw_only=True)
class WeightEdit(Edit):
    """Adds the product of two factors to each output matrix. An `Anatomy` that is read inside it has that."""

    factors: Factors
    what: str

    @property
    def description(self) -> str:
        return self.what


class EdgeEdit(Edit):
    """Gives some nodes an input of their own, in place of the residual stream that all share."""

    @staticmethod
    @abstractmethod
    def merged(edits: Sequence[Any]) -> Any:
        """Nested edits as one. Its `wiring(anatomy, edited)` is a `forward.Wiring` for one run."""


@dataclass(eq=False)
class Entered:
    """An edit while its `with` block lasts. `reached` is None until it runs, then whether it met a token."""

    edit: Edit
    block: Any
    reached: Tensor | bool | None = None

    def apply(self, x: Tensor, site: Site, place: Place | None) -> Tensor:
        edit = self.edit
        assert isinstance(edit, SiteEdit)
        if place is None or (edit.positions is None and not edit.skip):
            self.reached = True
        else:
            met = place.chosen(edit.positions, edit.skip, place.positions.device).any()
            self.reached = met if self.reached is None else met | self.reached
        return edit.apply(x, site, place)


@dataclass(frozen=True, eq=False)
class Edits:
    """The edits that a model carries at one time, outermost first. At one point they apply in that order."""

    entered: tuple[Entered, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.entered)

    @property
    def record(self) -> dict[str, Any]:
        """What a model's identity, and so every provenance and every cache's key, holds of them."""
        edits = [{"description": each.edit.description, "digest": each.edit.digest} for each in self.entered]
        return {"edits": edits} if edits else {}

    @cached_property
    def points(self) -> dict[Point, list[tuple[Entered, Site]]]:
        found: dict[Point, list[tuple[Entered, Site]]] = {}
        for each in self.entered:
            for site in getattr(each.edit, "sites", ()):
                found.setdefault(site.point, []).append((each, site))
        return found

    @cached_property
    def sums(self) -> list[Point]:
        """The edited points that edges cross, in their order. The first stream is the input node's own."""
        found = [point for point in self.points if point[1] in SUMS and point != (0, RESID_PRE)]
        return sorted(found, key=lambda point: (point[0], SUMS.index(point[1])))

    @cached_property
    def cuts(self) -> Any:
        """The edits of edges, merged, or None."""
        edits = [each.edit for each in self.entered if isinstance(each.edit, EdgeEdit)]
        return edits[0].merged(edits) if edits else None

    @cached_property
    def weights(self) -> tuple[WeightEdit, ...]:
        return tuple(each.edit for each in self.entered if isinstance(each.edit, WeightEdit))

    @property
    def between_nodes(self) -> bool:
        """Whether anything acts between a node's output and the logits, and not only inside nodes."""
        return bool(self.sums) or self.cuts is not None or (OUTSIDE, FINAL) in self.points

    @property
    def by_row(self) -> bool:
        return any(getattr(each.edit, "by_row", False) for each in self.entered)

    @property
    def token_by_token(self) -> bool:
        """Whether a prompt can run in parts. An edit of a pattern may make a token attend to later ones."""
        at_patterns = (
            each for (_, kind), found in self.points.items() if kind == PATTERN for each, _ in found
        )
        return all(getattr(each.edit, "causal", False) for each in at_patterns)

    @property
    def positions(self) -> set[int]:
        """Those that any edit is confined to."""
        return {at for each in self.entered for at in getattr(each.edit, "positions", None) or ()}

    def require_sentences(self) -> None:
        if min(self.positions, default=0) < 0:
            raise WorkbenchError(
                "An edit at a negative position counts back from a prompt's end, and a whole sentence has no "
                "prompt. Leave out positions=, or count from the start."
            )

    def longest_prefix(self, length: int) -> int:
        """How many leading tokens of a prompt are edited alike whatever follows them."""
        return max(0, length + min([0, *self.positions])) * self.token_by_token


@dataclass(frozen=True, eq=False)
class Edited:
    """A model's edits at the tokens of one run."""

    edits: Edits
    place: Place
    kv_heads: int

    def __call__(self, point: Point, x: Float[Tensor, "batch position ..."]) -> Tensor:
        """Keys and values may come with a copy for each query head. Then each copy is edited."""
        if point not in self.edits.points:
            return x
        if point[1] in QKV[1:] and x.shape[2] > self.kv_heads:
            copies = x.unflatten(2, (self.kv_heads, -1)).unbind(3)
            return torch.stack([self(point, copy) for copy in copies], 3).flatten(2, 3)
        for each, site in self.edits.points[point]:
            x = site.with_part(x, each.apply(site.part(x), site, self.place))
        return x

    def each(self, point: Point, copies: Float[Tensor, "copy batch position width"]) -> Tensor:
        return torch.stack([self(point, x) for x in copies]) if point in self.edits.points else copies


_NONE = Edits()


def edits_on(root: torch.nn.Module | None) -> Edits:
    return _NONE if root is None or _suspended.get() else _carried.get(root, _NONE)


@contextmanager
def carrying(root: torch.nn.Module, entered: Entered) -> Iterator[None]:
    _carried[root] = Edits((*_carried.get(root, _NONE).entered, entered))
    try:
        yield
    finally:
        _carried[root] = Edits(tuple(each for each in _carried[root].entered if each is not entered))


@contextmanager
def unedited() -> Iterator[None]:
    """Switch off every enclosing edit of ours, to make a reference run."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


def suspended() -> bool:
    return _suspended.get()


def given_rows() -> Sequence[Row | None] | None:
    return _rows.get()


def given_ends() -> Sequence[int] | None:
    return _ends.get()


@contextmanager
def numbered(rows: Sequence[Row | None] | None, ends: Sequence[int] | None = None) -> Iterator[None]:
    """Say where the rows of the calls in this block come from, for an analysis that has sorted them.

    `ends` are the prompts' lengths, where the rows go on past them.
    """
    tokens = _rows.set(rows), _ends.set(ends)
    try:
        yield
    finally:
        _rows.reset(tokens[0])
        _ends.reset(tokens[1])


def among(values: Tensor, listed: Any) -> Tensor:
    """`torch.isin`, without its wait for the device."""
    return (values[..., None] == upload(listed, values.device, torch.long)).any(-1)


def per_token(mask: Bool[Tensor, "batch position"], like: Tensor) -> Tensor:
    """A mask that broadcasts against an activation."""
    return mask[(..., *[None] * (like.ndim - 2))]


def _content(value: Any) -> Any:
    """What JSON can hold of a field, with hashes for its numbers."""
    if isinstance(value, np.ndarray | Tensor):
        return weights_hash([torch.tensor(value) if isinstance(value, np.ndarray) else value])
    if isinstance(value, Mapping):
        return {key: _content(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_content, value))
    if is_dataclass(value):
        kept = getattr(value, "_hashed", None) or [each.name for each in fields(value)]
        return {name: _content(getattr(value, name)) for name in kept}
    return value
