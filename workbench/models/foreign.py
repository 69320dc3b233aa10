"""Changes to a model that are not edits of ours: somebody else's hooks, and replaced parts.

They are looked for directly. A probe prompt would miss one that acts late, or on one token.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules import module as every_module

from workbench.errors import WorkbenchError
from workbench.models.edits import suspended

Parts = dict[tuple[str, str], Any]

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks", "_backward_pre_hooks")
_PLUMBING = (
    "transformers.",
    "accelerate.",
    "peft.",
    "workbench.models.placement",
    "workbench.models.families",
    "workbench.models.closed",
    "transformer_lens.model_bridge.generalized_components.",
    "transformer_lens.model_bridge.component_setup",
)
_PASSING = ("forward", "max_seq_len_cached", "_output_capturing_hooks_installed", "_is_hf_initialized")
_LIBRARIES = ("torch", "transformers", "peft", "accelerate", "transformer_lens", "typing_extensions")
_HARMLESS = re.compile("_token_id$|^_?output_|use_cache|return_dict|name_or_path|version")  # of a config


@dataclass(frozen=True, eq=False)
class EditHook:
    """A hook of one of our edits. To any model but the one that carries the edit, it is somebody else's."""

    function: Callable[..., Any]
    carrier: int  # that model's id, which a copy of it does not have
    description: str

    def __call__(self, *args: Any) -> Any:
        return None if suspended() else self.function(*args)

    def __deepcopy__(self, memo: dict[int, Any]) -> "EditHook":
        return self


def parts_of(bridge: Any) -> Parts:
    """Each module with its code and its settings, to be compared later with what is there then."""
    found: Parts = {("the bridge", "compatibility mode"): bridge.compatibility_mode}
    for name, module in _modules(bridge):
        found[name, "module"] = module, module.forward
        if module is not bridge and not type(module).__module__.startswith("transformer_lens."):
            for key, value in vars(module).items():
                if (isinstance(value, int | float | str) or callable(value)) and key not in _PASSING:
                    found[name, key] = value
    configs = {"model.config": bridge._described, "the transformers config": bridge.original_model.config}
    for name, config in configs.items():
        found |= {
            (name, key): repr(value) for key, value in vars(config).items() if not _HARMLESS.search(key)
        }
    return found


def foreign_changes(root: torch.nn.Module, loaded: Parts | None = None) -> Iterator[str]:
    """Each thing that may be changing this module or bridge. `loaded` is what `parts_of` first gave."""
    if any(getattr(every_module, f"_global{kind}") for kind in _HOOKS):
        yield "a global hook on every torch module"
    for name, module in _modules(root):
        yield from hooks_on(name, module, root)
    now = {} if loaded is None else parts_of(root)
    for name, key in now | (loaded or {}):
        if now.get((name, key)) != (loaded or {}).get((name, key)):
            yield (
                f"a replaced module or forward at {name}" if key == "module" else f"a changed {key} of {name}"
            )


def hooks_on(name: str, module: torch.nn.Module, root: torch.nn.Module | None = None) -> Iterator[str]:
    """Those of one module's own hooks that may change it, and are no edit that `root` carries."""
    if not any(getattr(module, kind) for kind in _HOOKS):
        return
    # transformer-lens wraps each function that it adds, its own and the user's alike.
    handles = (*vars(module).get("fwd_hooks", ()), *vars(module).get("bwd_hooks", ()))
    wrapped = {handle.hook.id: handle.user_hook for handle in handles}
    for key, hook in (item for kind in _HOOKS for item in getattr(module, kind).items()):
        hook = wrapped.get(key, hook)
        home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        if isinstance(hook, EditHook):
            if hook.carrier != id(root) and not suspended():
                yield f"the {hook.description}, which was made on another object"
        elif not home.startswith(_PLUMBING):
            yield f"the hook on {name}"


def refuse_patched_code(root: torch.nn.Module) -> None:
    """Refuse a model in which other code has taken the place of a library's `forward`."""
    for name, module in _modules(root):
        code = [vars(module).get("forward")]
        if _from_library(type(module)):
            code.append(type(module).forward)
        if (hook := vars(module).get("_hf_hook")) is not None:  # Accelerate runs these inside `forward`
            code += map(type, getattr(hook, "hooks", [hook]))
        if not all(map(_from_library, code)):
            raise WorkbenchError(
                f"The forward of {name.replace('._original_component', '')} ({type(module).__name__}) was "
                "replaced, and the analyses would not see that. Write the change into the weights, or undo "
                "it."
            )


def _from_library(code: Any) -> bool:
    """A wrapper copies the name of what it wraps, so a function is known by its globals."""
    if code is None:
        return True
    function = getattr(code, "func", getattr(code, "__func__", code))
    kind = function if isinstance(function, type) else type(function)
    home = getattr(function, "__globals__", {}).get("__name__", kind.__module__)
    return home.partition(".")[0] in _LIBRARIES and _from_library(getattr(code, "__wrapped__", None))


def refuse_hooks(root: torch.nn.Module, loaded: Parts | None) -> None:
    """For an analysis that reads the weights, and runs none of the model's modules."""
    if edit := next(foreign_changes(root, loaded), None):
        raise WorkbenchError(
            f"This analysis would not see {edit.replace('._original_component', '')}, and would give the "
            "intact model's numbers. Run it outside the `with` block, remove the hook, or load the model "
            "again. To analyse a changed model, use an edit such as wb.patch, or write the change into its "
            "weights."
        )


def _modules(root: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """A bridge's own modules leave out the transformers model that it calls, which comes first here."""
    seen: set[torch.nn.Module] = set()
    if (inner := vars(root).get("original_model")) is not None:
        yield "the transformers model", inner
    for top in (root, inner) if inner is not None else (root,):
        for name, module in top.named_modules(memo=seen):
            if module is not inner:
                yield name or "the model", module
