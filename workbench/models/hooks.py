"""Read and edit sites while a model runs. No hook outlives its `with` block."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from workbench.errors import WorkbenchError, check_count, warn
from workbench.kernels import upload
from workbench.models.edits import edits_of, interventions_suspended
from workbench.models.model import Model
from workbench.models.sites import (
    HEAD_SITES,
    PATTERN,
    AnyModel,
    Site,
    SiteNames,
    resolve_site,
    resolve_sites,
    root_of,
)

Hook = Callable[[Tensor], Tensor | None]
Positions = int | Sequence[int] | None


class Enough(Exception):
    """Raised in a hook to end the forward pass there."""


@dataclass(frozen=True)
class Place:
    """Where an edit is happening. Positions count from a row's first real token; padding is -1."""

    site: Site
    positions: Int[Tensor, "batch position"] | None
    prompt_lengths: Int[Tensor, " batch"] | None
    tokens: Int[Tensor, "batch position"] | None = None


@contextmanager
def hooked(model: AnyModel, site: str | Site, function: Hook) -> Iterator[None]:
    """Call `function` on a site's activation. It returns None to look, or a new tensor to edit."""
    site = site if isinstance(site, Site) else resolve_site(model, site)
    with ExitStack() as stack:
        if isinstance(model, Model):
            function = _in_our_layout(model, site, function, stack)
        module = submodule_at(model, site.path)
        stack.enter_context(module.register_forward_hook(partial(_on_output, site, function)))
        yield


@contextmanager
def edit_site(
    model: AnyModel,
    sites: SiteNames,
    edit: Callable[[Tensor, Place], Tensor],
    *,
    positions: Positions = None,
    skip: int = 0,
) -> Iterator[None]:
    """Replace each site's activation `x` by `edit(x, place)` at `positions`, or at those from `skip` on.

    Positions keep their meaning through generation with a key-value cache, and negative ones count from the
    end of the prompt. To skip any is to skip every BOS. What is not chosen passes bit for bit.
    """
    check_count("skip", skip, 0)
    found, tracker = resolve_sites(model, sites), PositionTracker(model, as_positions(positions), skip)
    tracker.edit_name = f"the intervention at {found[0].name}"

    def apply(site: Site, x: Tensor) -> Tensor:
        if interventions_suspended.get():
            return x
        place, chosen = tracker.locate(site, x)
        edited = edit(x, place)
        if not isinstance(edited, Tensor) or edited.shape != x.shape:
            raise WorkbenchError(f"An edit of {site.name} has to return a tensor of shape {list(x.shape)}.")
        edited = edited.to(x)
        return edited if chosen is None else torch.where(chosen[(..., *[None] * (x.ndim - 2))], edited, x)

    with ExitStack() as stack:
        stack.enter_context(_runner(model).register_forward_pre_hook(tracker.begin, with_kwargs=True))
        for site in found:
            _check_editable(model, site)
            stack.enter_context(hooked(model, site, partial(apply, site)))
        yield
    if tracker.calls and not tracker.touched:
        warn(f"The intervention at {found[0].name} changed nothing: no input reached those positions.")


@torch.no_grad()
def read_sites(
    model: AnyModel, inputs: Any, sites: SiteNames, *, checked: bool = True, **options: Any
) -> dict[str, Tensor]:
    """Each site's activation in `model(inputs, **options)`, which ends at the last of them.

    Hot loops, whose ids are valid and on the device, pass `checked=False`: the checks wait for the device.
    """
    wanted = resolve_sites(model, sites)
    found: dict[str, Tensor] = {}

    def note(name: str, x: Tensor) -> None:
        found[name] = x if isinstance(model, Model) else x.clone()  # the next layer may work in place
        if len(found) == len(wanted):
            raise Enough

    with ExitStack() as stack, suppress(Enough):
        for site in wanted:
            stack.enter_context(hooked(model, site, partial(note, site.name)))
        (model._run if isinstance(model, Model) and not checked else model)(inputs, **options)
    if missing := [site.name for site in wanted if site.name not in found]:
        raise WorkbenchError(f"{missing[0]} did not run on this input. Name a module that the model calls.")
    return {site.name: found[site.name] for site in wanted}


def has_hooks(model: AnyModel) -> bool:
    """Whether an edit, a hook or a replaced part could be changing the model."""
    return any(edits_of(root_of(model), model._loaded if isinstance(model, Model) else None))


def as_positions(positions: Any, option: str = "positions") -> list[int] | None:
    if positions is None:
        return None
    positions = positions.tolist() if hasattr(positions, "tolist") else positions
    listed = list(positions) if isinstance(positions, list | tuple | range | set) else [positions]
    if not listed or not all(isinstance(at, Integral) and not isinstance(at, bool) for at in listed):
        raise WorkbenchError(f"{option} takes a whole number or a list of them, not {positions!r}.")
    return sorted(set(map(int, listed)))


def _runner(model: AnyModel) -> torch.nn.Module:
    """The module that every call and every step of generation goes through."""
    return model.bridge.original_model if isinstance(model, Model) else root_of(model)


def submodule_at(model: AnyModel, path: str) -> Any:
    module: Any = root_of(model)
    for name in path.split("."):
        module = module._modules[name]
    return module


def _on_output(site: Site, function: Hook, module: Any, inputs: Any, output: Any) -> Any:
    parts = list(output.values()) if isinstance(output, dict) else output
    x = parts[0] if isinstance(parts, tuple | list) and parts else output
    if not isinstance(x, Tensor):
        raise WorkbenchError(f"{site.name} returns a {type(x).__name__}, not a tensor. Name a part of it.")
    edited = function(x)
    if edited is None or x is output:
        return edited
    if isinstance(output, dict):
        return type(output)(**{**output, next(iter(output)): edited})
    return getattr(output, "_make", type(output))([edited, *output[1:]])


def _check_editable(model: AnyModel, site: Site) -> None:
    ignored = site.kind == PATTERN and isinstance(model, Model) and model.config.model_type == "opt"
    if ignored or site.kind == "attn.hook_result":
        raise WorkbenchError(
            f"{site.name} can be read but not edited in this model. Edit blocks.{site.layer}.attn.hook_z."
        )


def _in_our_layout(model: Model, site: Site, function: Hook, stack: ExitStack) -> Hook:
    """Show `function` a [batch, position, ...] tensor, whatever layout the bridge has at that point."""
    anatomy, entering = model.anatomy, [torch.empty(0)]
    if site.layer is None or site.kind == "hook_resid_pre":
        return function
    block = anatomy.blocks[site.layer]

    def remember(module: Any, inputs: Any, stream: Tensor) -> None:
        entering[0] = stream

    stack.enter_context(
        submodule_at(model, f"blocks.{site.layer}.ln1.hook_in").register_forward_hook(remember)
    )

    def adapted(raw: Tensor) -> Tensor | None:
        if site.kind == PATTERN:
            x = raw.transpose(1, 2)
        elif site.kind == "hook_resid_mid":  # the bridge's point of this name is only the MLP's input
            x = entering[0] + raw
        else:
            x = raw.reshape(*entering[0].shape[:2], -1)
            x = x.unflatten(-1, (-1, anatomy.d_head)) if site.kind in HEAD_SITES else x
        if site.kind == "attn.hook_result":
            x = torch.einsum("bphe,hew->bphw", block.attn_out(x)[1].to(x), block.head_weights(anatomy.heads))
        edited = function(site.part(x))
        if edited is None:
            return None
        _check_editable(model, site)
        edited = site.with_part(x, edited)
        if site.kind == "hook_resid_mid":
            return raw + (edited - x)
        return edited.transpose(1, 2) if site.kind == PATTERN else edited.reshape(raw.shape)

    return adapted


class PositionTracker:
    """Follows the model's calls, to know which token each column of an activation belongs to."""

    edit_name: str  # for an analysis that refuses it

    def __init__(self, model: AnyModel, positions: list[int] | None, skip: int) -> None:
        self.wanted, self.skip, self.calls = positions, skip, 0
        self.sequential = isinstance(model, Model) or positions is not None or skip > 0
        self.bos_id = getattr(getattr(model, "tokenizer", None), "bos_token_id", None)
        self.ids: Tensor | None = None
        self.mask: Tensor | None = None
        self.past = 0
        self.prompt_lengths: Tensor | None = None
        self.touched: Tensor | bool = False

    def begin(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if interventions_suspended.get():
            return
        cache, mask = kwargs.get("past_key_values"), kwargs.get("attention_mask")
        self.ids = kwargs.get("input_ids", args[0] if args else None)
        self.mask = mask if isinstance(mask, Tensor) and mask.ndim == 2 else None
        self.past = 0 if cache is None else int(cache.get_seq_length())
        self.calls += 1

    def locate(self, site: Site, x: Tensor) -> tuple[Place, Bool[Tensor, "batch position"] | None]:
        if not self.sequential:
            self.touched = True
            return Place(site, None, None), None
        if x.ndim < 3 or (isinstance(self.ids, Tensor) and self.ids.shape[:2] != x.shape[:2]):
            raise WorkbenchError(
                f"{site.name} has the shape {list(x.shape)}, not [batch, position, ...]. Leave out positions."
            )
        batch, width = x.shape[:2]
        real = x.new_ones(batch, self.past + width, dtype=torch.bool) if self.mask is None else self.mask
        real = real.to(x.device, torch.bool)
        at = (real.cumsum(1) * real - 1)[:, -width:]
        if not self.past:
            self.prompt_lengths = real.sum(1)
        if self.wanted is None:
            chosen = at >= self.skip
            if self.skip and self.bos_id is not None and self.ids is not None:
                chosen &= self.ids.to(x.device) != self.bos_id
        else:
            wanted = upload(self.wanted, x.device)
            if self.wanted[0] < 0:
                if self.prompt_lengths is None:
                    raise WorkbenchError("Negative positions need the prompt to run inside the `with` block.")
                wanted = torch.where(wanted < 0, wanted + self.prompt_lengths.to(x.device)[:, None], wanted)
            chosen = (at[..., None] == wanted.unsqueeze(-2)).any(-1) & (at >= 0)
        self.touched = chosen.any() | (
            self.touched.to(x.device) if isinstance(self.touched, Tensor) else self.touched
        )
        return Place(site, at, self.prompt_lengths, self.ids), chosen
