"""Runs of a model that can be repeated with its state at one site shifted."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.activations.reading import evaluating
from workbench.atoms.edits import read_site
from workbench.atoms.placement import Placement
from workbench.atoms.reach import Reach
from workbench.errors import WorkbenchError
from workbench.kernels import upload
from workbench.memory import HOST
from workbench.models.anatomy import Anatomy, wide
from workbench.models.forward import Final, Resume, read_points, run
from workbench.models.hooks import hooked
from workbench.models.points import EMBED, FINAL, PATTERN, RESID_PRE, RESULT
from workbench.models.token_batch import TokenBatch, pad

Readout = Callable[[Any], Tensor] | None
Shift = Float[Tensor, "rows width"]


def shifted(at: Placement, x: Tensor, places: tuple[Tensor, ...], shift: Shift) -> Tensor:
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
        inside = reach.chosen(tokens, torch.full((len(rows),), rows.shape[1], device=rows.device))
        chosen &= inside.reshape(*inside.shape, *[1] * (rows.ndim - 3))
    return chosen


class TextPass:
    """A batch of prompts, run as far as the site. `states` holds its rows where the dictionary applies.

    `finish` goes on from the site's layer, so the layers before it run once however many edits are tried.
    `tokens`, `lengths` and `chosen` stay on the host, so that choosing rows never waits for a GPU.
    """

    def __init__(self, at: Placement, anatomy: Anatomy, prompts: Sequence[Sequence[int]]) -> None:
        if at.site.kind in (PATTERN, RESULT, FINAL):
            raise WorkbenchError(f"Atoms cannot be measured at {at.site.name}. Use a site inside a block.")
        self.at, self.anatomy, self.prompts = at, anatomy, prompts
        self._start = at.site.layer or 0, RESID_PRE
        with torch.no_grad():
            seen = read_points(TokenBatch.of(anatomy, prompts), [self._start, at.site.point])
        (self.tokens, self.lengths), self.entering = pad(prompts, HOST), seen[self._start]
        self.chosen = at.chosen(self.tokens, self.lengths)
        self.everywhere = at.rows(at.site.part(seen[at.site.point])).to(self.entering.device, torch.float32)

    @property
    def states(self) -> Float[Tensor, "rows width"]:
        return self.everywhere[places_of(self.chosen, self.everywhere.device)]

    def finish(self, shift: Shift | None = None, members: Sequence[int] | None = None) -> Final:
        """The final norm's output for the prompts in `members`, with `shift` added to their `states`."""
        return self._run(shift, members)[1]

    def answers(
        self, shift: Shift | None = None, members: Sequence[int] | None = None
    ) -> Float[Tensor, "readout width"]:
        """`finish`, at the read-out."""
        batch, final = self._run(shift, members)
        return batch.read(final)

    def _run(self, shift: Shift | None, members: Sequence[int] | None) -> tuple[TokenBatch, Final]:
        members = list(range(len(self.prompts)) if members is None else members)
        batch, site = TokenBatch.of(self.anatomy, [self.prompts[member] for member in members]), self.at.site
        longest, point = batch.ids.shape[1], site.point

        def tap(layer: int, kind: str, x: Tensor) -> Tensor:
            if shift is None or (layer, kind) != point:
                return x
            places = places_of(self.chosen[members, :longest], x.device)
            return site.with_part(x, shifted(self.at, site.part(x), places, shift))

        stream = self.entering[upload(members, self.entering.device), :longest]
        return batch, run(batch, tap, resume=None if site.kind == EMBED else Resume(*self._start, stream))


class ModulePass:
    """Any module on one batch of inputs. The site's first axis counts the examples."""

    def __init__(self, at: Placement, inputs: Any, readout: Readout) -> None:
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
