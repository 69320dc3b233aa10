"""Watch or change a site through a hook on the model's own modules. No hook outlives its `with` block."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.models.families import family_of
from workbench.models.foreign import foreign_changes
from workbench.models.model import Model
from workbench.models.points import HEAD_SITES, PATTERN, RESID_MID, RESID_PRE, RESULT, Enough, Site
from workbench.models.sites import AnyModel, SiteNames, resolve_site, resolve_sites, root_of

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
    if site.layer is None or site.kind == RESID_PRE:
        return function
    block = anatomy.blocks[site.layer]

    def remember(module: Any, inputs: Any, stream: Tensor) -> None:
        entering[0] = stream

    stack.enter_context(
        submodule_at(model, f"blocks.{site.layer}.ln1.hook_in").register_forward_hook(wrap(remember))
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
