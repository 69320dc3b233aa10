"""The many ways to give a model, brought to one."""

import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import torch

import workbench
from workbench.errors import WorkbenchError
from workbench.models.copying import is_bridge
from workbench.models.model import Model, require_model
from workbench.models.sites import resolve_sites

_EDITS = ("zero_ablate", "mean_ablate", "patch", "add_direction", "project_out", "edit_atoms")
_INPUTS = ("texts", "pairs", "inputs", "reference", "source")


def is_language_model(given: Any) -> bool:
    """A transformers model, a PEFT model or a bridge."""
    return isinstance(given, torch.nn.Module) and (
        is_bridge(given) or hasattr(given, "get_output_embeddings")
    )


def as_model(given: Any) -> Model:
    """A loaded model as it is, the one that a bridge belongs to, or else a copy on the given one's device."""
    if own := _owner(given):
        return own
    if isinstance(given, str | os.PathLike):
        return workbench.load_model(given)
    if not is_language_model(given):
        return require_model(given)
    devices = list(dict.fromkeys(str(weight.device) for weight in given.parameters() if not weight.is_meta))
    where: dict[str, Any] = (
        {"device_map": devices} if len(devices) > 1 else {"device": next(iter(devices), None)}
    )
    return workbench.load_model(given, **where)


def model_to_edit(given: Any) -> Model:
    """An edit of a copy would leave the object that the user goes on to call as it was."""
    if own := _owner(given):
        return own
    if is_language_model(given) or isinstance(given, str | os.PathLike):
        raise WorkbenchError(
            f"This edit would act on our copy of the model, and never on the {type(given).__name__} that "
            "you gave. Make the copy with `model = wb.load_model(yours)`, then edit and call that."
        )
    return require_model(given)


def module_to_edit(given: Any, site: str | None) -> Any:
    """`model_to_edit`, or any other module that has this site."""
    plain = isinstance(given, torch.nn.Module) and (
        not is_language_model(given) or _as_module(given, {"site": site})
    )
    return given if plain else model_to_edit(given)


def model_for(function: Callable[..., Any], option: str, arguments: Mapping[str, Any]) -> Any:
    """What a public function works on. One that takes any torch module keeps it if given its paths."""
    given, parameters = arguments[option], inspect.signature(function).parameters
    if (wanted := parameters[option].annotation) is Any or torch.nn.Module in get_args(wanted):
        others = {name: value for name, value in arguments.items() if name != option}
        named = isinstance(given, str | os.PathLike) and (option == "model" or _names_model(given, others))
        if "texts" in parameters and others.get("texts") is None:
            others["texts"] = "the built-in text"
        if not named and (not is_language_model(given) or _as_module(given, others)):
            return given
    return (model_to_edit if function.__name__ in _EDITS else as_model)(given)


def _names_model(path: str | os.PathLike[str], arguments: Mapping[str, Any]) -> bool:
    """For an option that takes the folder of a store as well."""
    folder = Path(path).expanduser()
    return any(folder.glob("*config.json")) if folder.is_dir() else arguments.get("texts") is not None


def _owner(given: Any) -> Model | None:
    if isinstance(given, Model):
        return given
    owner = vars(given).get("_owner", lambda: None)() if is_bridge(given) else None
    return owner if owner is not None and owner.bridge is given else None


def _as_module(given: torch.nn.Module, arguments: Mapping[str, Any]) -> bool:
    """Whether the sites are paths of its modules, and the input needs no tokenizer or comes with one."""
    sites: Any = (
        arguments.get("sites") or arguments.get("site") or getattr(arguments.get("dictionary"), "site", None)
    )
    with suppress(WorkbenchError):
        resolve_sites(given, sites)
        text = any(_is_text(arguments[name]) for name in _INPUTS if name in arguments)
        return not text or arguments.get("tokenizer") is not None
    return False


def _is_text(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_text, value[:1]))
    return isinstance(value, str | os.PathLike) or type(value).__name__ in ("Pairs", "Corpus")
