"""Which model something was computed with, down to one bit of one weight."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import torch

from workbench.base.hashing import digest
from workbench.models.edits import edits_on
from workbench.models.families import wiring_settings
from workbench.runtime.tensor_hash import weights_hash

_INCIDENTAL = ("transformers_version", "_name_or_path", "output_attentions", "use_cache")  # in release 0.1


def identify(model: Any) -> dict[str, Any]:
    """`Model.identity` or its like for any module, with a hash of the settings that matter as `layout`."""
    config = getattr(model, "config", None)
    layout = _layout(model, wiring_settings(config) if hasattr(config, "to_dict") else {})
    if not isinstance(model, torch.nn.Module):
        return model.identity | {"layout": layout}
    return {
        "model": type(model).__name__,
        "revision": None,
        "weights": weights_hash([*model.parameters(), *model.buffers()]),
        "dtype": str(next(model.parameters(), torch.empty(0)).dtype).removeprefix("torch."),
        "layout": layout,
        **edits_on(model).record,
    }


def content_of(model: Any) -> dict[str, Any]:
    """All that decides what a model computes, whatever its name: for the key of a cache."""
    return {name: value for name, value in identify(model).items() if name not in ("model", "revision")}


def _layout(model: Any, settings: Mapping[str, Any]) -> str:
    plain = isinstance(model, torch.nn.Module)
    parts = [(type(part).__name__, part.extra_repr()) for part in model.modules()] if plain else None
    return digest([sorted((name, str(value)) for name, value in settings.items()), parts])


def identify_like(model: Any, recorded: Mapping[str, Any]) -> dict[str, Any]:
    """`identify`, in the terms of the file that holds `recorded`. In release 0.1, hashes had 16 digits."""
    return identify_as_released(model) if len(recorded.get("weights") or "") == 16 else identify(model)


def same_weights(model: Any, recorded: Mapping[str, Any]) -> bool:
    present = identify_like(model, recorded)
    return all(present.get(name) == recorded[name] for name in ("weights", "checksum") if name in recorded)


def identify_as_released(model: Any) -> dict[str, Any]:
    """What the files of release 0.1 hold: a hash of samples of the weights, and one of their sums."""
    plain, sums = isinstance(model, torch.nn.Module), hashlib.sha256()
    tensors = [*model.parameters(), *model.buffers()] if plain else list(model.bridge.parameters())
    for tensor in tensors:
        kind = {1: torch.uint8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
        bits = tensor.detach().reshape(-1).view(kind)
        if tensor.ndim > 1 and tensor.numel():
            table = bits.view(len(tensor), -1)
            bits = torch.cat([table.sum(0, dtype=kind), table.sum(1, dtype=kind)])
        sums.update(bits.cpu().numpy().tobytes())
    samples = hashlib.sha256()
    for tensor in tensors:
        samples.update(
            tensor.detach().flatten()[:: max(1, tensor.numel() // 251) | 1].float().cpu().numpy().tobytes()
        )
    weights = sums if plain else samples
    settings: dict[str, Any] = getattr(getattr(model, "config", None), "to_dict", dict)()
    layout = _layout(model, {name: value for name, value in settings.items() if name not in _INCIDENTAL})
    hashes = {"weights": weights.hexdigest()[:16], "checksum": sums.hexdigest()[:16], "layout": layout}
    return identify(model) | hashes


def tokenizer_state(tokenizer: Any) -> Any:
    """All that decides a fast tokenizer's ids and texts, or None where that cannot be read."""
    try:
        core = json.loads(tokenizer.backend_tokenizer.to_str())
    except Exception:  # a tokenizer written in Python, or the library's bare error for a part that is
        return None
    # Each call sets padding and truncation anew.
    core = {name: part for name, part in core.items() if name not in ("padding", "truncation")}
    settings = {
        name: x for name, x in vars(tokenizer).items() if isinstance(x, int | float | str) or callable(x)
    }
    settings.pop("name_or_path", None)
    return [digest([core, tokenizer.special_tokens_map, tokenizer.chat_template]), type(tokenizer), settings]
