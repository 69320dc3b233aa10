"""Watch or edit a site through hooks on the model's own modules. No hook outlives its `with` block."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor

from workbench.errors import WorkbenchError, check_count, warn
from workbench.inputs.prompts import is_structural
from workbench.models.edits import Edit, Entered, Place, SiteEdit, carrying, given_ends, given_rows
from workbench.models.families import family_of
from workbench.models.foreign import EditHook, foreign_changes
from workbench.models.model import Model
from workbench.models.points import HEAD_SITES, PATTERN, RESID_MID, RESID_PRE, RESULT, Enough, Site
from workbench.models.sites import AnyModel, SiteNames, input_point, resolve_site, resolve_sites, root_of
from workbench.runtime.kernels import upload

Hook = Callable[[Tensor], Tensor | None]
Wrap = Callable[[Any], Any]


@contextmanager
def hooked(
    model: AnyModel, site: str | Site, function: Hook, *, wrap: Wrap = lambda hook: hook, first: bool = False
) -> Iterator[None]:
    """Call `function` on a site's activation, after the hooks that are there or else `first`.

    It returns None to look, or a new tensor to edit. Each of torch's hooks goes through `wrap`.
    """
    site = site if isinstance(site, Site) else resolve_site(model, site)
    with ExitStack() as stack:
        if isinstance(model, Model):
            function = _in_our_layout(model, site, function, stack, wrap)
        hook = wrap(partial(_on_output, site, function))
        stack.enter_context(submodule_at(model, site.path).register_forward_hook(hook, prepend=first))
        yield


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
    """Whether anything but an edit of ours could be changing the model: a hook, or a replaced part."""
    return any(foreign_changes(root_of(model), model._loaded if isinstance(model, Model) else None))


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


def check_editable(model: AnyModel, site: Site) -> None:
    ignored = site.kind == PATTERN and isinstance(model, Model) and not family_of(model.config).pattern_hooks
    if ignored or site.kind == RESULT:
        raise WorkbenchError(
            f"{site.name} can be read but not edited in this model. Edit blocks.{site.layer}.attn.hook_z."
        )


def _in_our_layout(model: Model, site: Site, function: Hook, stack: ExitStack, wrap: Wrap) -> Hook:
    """Show `function` a [batch, position, ...] tensor, whatever layout the bridge has at that point."""
    anatomy, entering = model.anatomy, [torch.empty(0)]
    if site.layer is None or site.kind == RESID_PRE or not model.shape.opened:
        return function
    block = anatomy.blocks[site.layer]

    def remember(module: Any, inputs: Any, stream: Tensor) -> None:
        entering[0] = stream

    stack.enter_context(
        submodule_at(model, input_point(model, site.layer, "attn")).register_forward_hook(wrap(remember))
    )

    def adapted(raw: Tensor) -> Tensor | None:
        if site.kind == PATTERN:
            x = raw.transpose(1, 2)
        elif site.kind == RESID_MID:  # the bridge's point of this name is only the MLP's input
            x = entering[0] + raw
        else:
            x = raw.reshape(*entering[0].shape[:2], -1)
            x = x.unflatten(-1, (-1, anatomy.d_head)) if site.kind in HEAD_SITES else x
        if site.kind == RESULT:
            x = block.head_outputs(block.attn_out(x)[1])
        edited = function(site.part(x))
        if edited is None:
            return None
        check_editable(model, site)
        edited = site.with_part(x, edited)
        if site.kind == RESID_MID:
            return raw + (edited - x)
        return edited.transpose(1, 2) if site.kind == PATTERN else edited.reshape(raw.shape)

    return adapted


Positions = int | Sequence[int] | None


class Intervention:
    """Inside this block, the model has the edit: in calls, in generation and in every analysis."""

    def __init__(self, model: AnyModel, edit: Edit) -> None:
        self.model, self.edit = model, edit
        self._open: list[tuple[ExitStack, Entered]] = []

    def __enter__(self) -> Self:
        entered = Entered(self.edit, self)
        with ExitStack() as stack:
            self._attach(stack, entered)
            stack.enter_context(carrying(root_of(self.model), entered))
            self._open.append((stack.pop_all(), entered))
        return self

    def __exit__(self, failure: Any, *_: Any) -> None:
        stack, entered = self._open.pop()
        stack.close()
        if failure is None and entered.reached is not None and not entered.reached:
            warn(f"The {self.edit.description} changed nothing: no input reached those positions.")

    def __repr__(self) -> str:
        return f"Intervention({self.edit.description})"

    def _attach(self, stack: ExitStack, entered: Entered) -> None:
        edit, tracker = self.edit, Tracker(self.model)
        assert isinstance(edit, SiteEdit)
        sequential = isinstance(self.model, Model) or edit.positions is not None or edit.skip > 0

        def apply(site: Site, x: Tensor) -> Tensor:
            return entered.apply(x, site, tracker.place(site.name, x) if sequential else None)

        self._before_calls(stack, tracker.begin)
        for site in edit.sites:
            check_editable(self.model, site)
            stack.enter_context(hooked(self.model, site, partial(apply, site), wrap=self._hook))

    def _before_calls(self, stack: ExitStack, function: Any) -> None:
        stack.enter_context(self._runner.register_forward_pre_hook(self._hook(function), with_kwargs=True))

    @property
    def _runner(self) -> torch.nn.Module:
        """The module that every call and every step of generation goes through."""
        return self.model.bridge.original_model if isinstance(self.model, Model) else self.model

    def _hook(self, function: Any) -> EditHook:
        return EditHook(function, id(root_of(self.model)), self.edit.description)


class Tracker:
    """Follows a model's calls, so that positions keep their meaning through generation with a cache."""

    def __init__(self, model: AnyModel) -> None:
        self._bos_id = getattr(getattr(model, "tokenizer", None), "bos_token_id", None)
        self._ids: Tensor | None = None
        self._mask: Tensor | None = None
        self._past = 0
        self._ends: Tensor | None = None

    def begin(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        cache, mask = kwargs.get("past_key_values"), kwargs.get("attention_mask")
        ids = kwargs.get("input_ids", args[0] if args else None)
        self._ids = ids if isinstance(ids, Tensor) else None
        self._mask = mask if isinstance(mask, Tensor) and mask.ndim == 2 else None
        self._past = 0 if cache is None else int(cache.get_seq_length())

    def place(self, name: str, x: Tensor) -> Place:
        if x.ndim < 3 or (self._ids is not None and self._ids.shape[:2] != x.shape[:2]):
            raise WorkbenchError(
                f"{name} has the shape {list(x.shape)}, not [batch, position, ...]. Leave out positions."
            )
        batch, width = x.shape[:2]
        real = x.new_ones(batch, self._past + width, dtype=torch.bool) if self._mask is None else self._mask
        real = real.to(x.device, torch.bool)
        at = (real.cumsum(1) * real - 1)[:, -width:]
        if not self._past:
            self._ends = real.sum(1) if (ends := given_ends()) is None else upload(ends, x.device)
        ids = self._ids.to(x.device) if self._ids is not None and self._ids.ndim == 2 else None
        structural = is_structural(-2 if ids is None else ids, at, self._bos_id)
        return Place(
            at, None if self._ends is None else self._ends.to(x.device), ids, structural, given_rows()
        )


def where(
    model: AnyModel,
    sites: SiteNames,
    positions: Positions = None,
    skip: int = 0,
    heads: Positions = None,
    units: Positions = None,
) -> dict[str, Any]:
    """The fields that every `SiteEdit` has, checked."""
    check_count("skip", skip, 0)
    found = tuple(resolve_sites(model, sites))
    headless = [site.name for site in found if site.kind not in HEAD_SITES or site.head is not None]
    if heads is not None and headless:
        raise WorkbenchError(f"{headless[0]} has no heads. Use a site such as 'blocks.0.attn.hook_z'.")
    choices = {"positions": positions, "heads": heads, "units": units}
    listed = {name: as_positions(chosen, name) for name, chosen in choices.items()}
    return {"sites": found, "skip": int(skip)} | {name: each and tuple(each) for name, each in listed.items()}


def as_positions(positions: Any, option: str = "positions") -> list[int] | None:
    if positions is None:
        return None
    positions = positions.tolist() if hasattr(positions, "tolist") else positions
    listed = list(positions) if isinstance(positions, list | tuple | range | set) else [positions]
    if not listed or not all(isinstance(at, Integral) and not isinstance(at, bool) for at in listed):
        raise WorkbenchError(f"{option} takes a whole number or a list of them, not {positions!r}.")
    return sorted(set(map(int, listed)))
