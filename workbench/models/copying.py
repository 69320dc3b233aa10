"""Our copy of a model that is in memory. The user's object is only read."""

import copy
from typing import Any

import torch

from workbench.errors import WorkbenchError
from workbench.models.adapters import adapted_layers, merged
from workbench.models.foreign import hooks_on
from workbench.models.model import Outline
from workbench.models.shapes import empty_model

_LEAST_LEFT = 0.95  # of an adapter, after rounding


class AdapterRoundedAway(Exception):
    """The type is too coarse to hold what an adapter changes. The argument is the share that is lost."""


def is_bridge(source: Any) -> bool:
    return isinstance(source, torch.nn.Module) and "original_model" in vars(source)


def check_wrappers(given: torch.nn.Module, inner: torch.nn.Module) -> None:
    """Refuse a hook on what the copy leaves behind: an adapter's layers, and the wrappers around `inner`."""
    kept = set(inner.modules()).difference(*(layer.modules() for layer in adapted_layers(inner).values()))
    for name, module in given.named_modules():
        for hook in () if module in kept else hooks_on(name or type(given).__name__, module):
            raise WorkbenchError(
                f"The analyses would not see {hook}, since they run on a copy without wrappers and with "
                "adapters merged. Remove the hook, or write the change into the weights."
            )


def check_copyable(source: Any) -> None:
    """Refuse a transformers model that is not what its configuration and its weights say."""
    if any("_original_component" in name for name, _ in source.named_modules()):
        raise WorkbenchError("transformer-lens has wrapped this model. Pass its bridge instead.")
    if any(weight.is_meta for weight in source.parameters()):
        raise WorkbenchError(
            "Some of this model's weights are offloaded or not loaded, so it cannot be copied. "
            "Give its name or folder instead."
        )
    adapted, present = adapted_layers(source), dict(source.named_modules(remove_duplicate=False))
    for name, usual in empty_model(source.config).named_modules():
        part = present.get(name)
        if not name or any(f"{name}.".startswith(f"{path}.") for path in adapted):
            continue
        # Accelerate wraps `forward`, and the copy is freed of that.
        forward = getattr(part, "_old_forward", getattr(part, "forward", None))
        if type(part) is not type(usual) or getattr(forward, "__self__", None) is not part:
            raise WorkbenchError(
                f"This model's {name} is not transformers' own {type(usual).__name__}: it or its forward was "
                "replaced, and the analyses would not see that. Write the change into the weights, or undo "
                "it."
            )


def copy_model(source: Any, outline: Outline) -> Any:
    """Each weight goes straight to its device and type, adapters merged, so no third copy is held."""
    from accelerate.hooks import remove_hook_from_module

    inner = source.original_model if is_bridge(source) else source
    places, adapted = outline.placement.by_module(outline.shape), adapted_layers(inner)
    copies: dict[int, Any] = {}
    sizes = torch.zeros(2, dtype=torch.float64)
    for path, device in places.items():
        mine = {name: layer for name, layer in adapted.items() if f"{name}.".startswith(f"{path}.")}
        for name, layer in mine.items():
            copies[id(layer)], size = merged(name, layer, device, outline.dtype)
            sizes += size
        for name, weight in inner.get_submodule(path).named_parameters(prefix=path):
            if id(weight) not in copies and not name.startswith(tuple(f"{other}." for other in mine)):
                moved = weight.detach().to(device, outline.dtype, copy=True)
                copies[id(weight)] = torch.nn.Parameter(moved, requires_grad=False)
    if sizes[1] < _LEAST_LEFT * sizes[0]:
        raise AdapterRoundedAway(1 - float(sizes[1] / sizes[0]))
    whole = copy.deepcopy(source, copies)
    module = remove_hook_from_module(whole.original_model if is_bridge(whole) else whole, recurse=True)
    for path, device in places.items():  # the buffers keep their precision: rotary frequencies need float32
        module.get_submodule(path).to(device)
    if is_bridge(whole):
        whole.cfg.device, whole.cfg.dtype = str(outline.device), outline.dtype
        return whole
    vars(module).pop("peft_config", None)
    vars(module).pop("forward", None)  # as torch.compile wraps it, it would run the original
    module._hf_peft_config_loaded = False
    if module.get_input_embeddings().weight is not module.get_output_embeddings().weight:
        module.config.tie_word_embeddings = False
    module.set_attn_implementation("eager")
    return module
