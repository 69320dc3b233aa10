"""Which model something was computed with, down to one bit of one weight."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

from workbench.kernels import host_by_default
from workbench.results.provenance import digest

_INCIDENTAL = ("transformers_version", "_name_or_path", "output_attentions", "use_cache")
_PIECE = 1 << 26  # bytes that go to the host at a time
_ROW = 4096
_known: dict[str, str] = {}  # the hashes of weights on an accelerator, by their `_summary` there


def weights_hash(tensors: Sequence[Tensor]) -> str:
    """128 bits of XXH3 over every shape, type and byte. It is the same on any device."""
    shapes = repr([(tuple(tensor.shape), tensor.dtype) for tensor in tensors])
    # Bringing a large model to the host takes many passes' time, so that is done once for each state of it.
    key = shapes + _summary(tensors) if any(tensor.device.type != "cpu" for tensor in tensors) else None
    if key in _known:
        return _known[key]
    total = xxhash.xxh3_128(shapes.encode())
    for tensor in tensors:
        for piece in _bytes(tensor).split(_PIECE):
            total.update(piece.cpu().numpy())
    return total.hexdigest() if key is None else _known.setdefault(key, total.hexdigest())


def identify(model: Any) -> dict[str, Any]:
    """`Model.identity` or its like for any module, with a hash of its settings as `layout`."""
    config, plain = getattr(model, "config", None), isinstance(model, torch.nn.Module)
    settings = config.to_dict() if config is not None and hasattr(config, "to_dict") else {}
    listed = sorted((key, str(value)) for key, value in settings.items() if key not in _INCIDENTAL)
    layout = digest(
        [listed, [(type(m).__name__, m.extra_repr()) for m in model.modules()] if plain else None]
    )
    if not plain:
        return model.identity | {"layout": layout}
    return {
        "model": type(model).__name__,
        "revision": None,
        "weights": weights_hash([*model.parameters(), *model.buffers()]),
        "dtype": str(next(model.parameters(), torch.empty(0)).dtype).removeprefix("torch."),
        "layout": layout,
    }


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
    return identify(model) | {"weights": weights.hexdigest()[:16], "checksum": sums.hexdigest()[:16]}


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


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _summary(tensors: Sequence[Tensor]) -> str:
    """A hash of exact sums of each row's bits, every column under a random factor of its own."""
    sums = []
    for tensor in tensors:
        for piece in _bytes(tensor).split(_PIECE):
            rows = (
                torch.nn.functional.pad(piece, (0, -len(piece) % (4 * _ROW))).view(torch.int32).view(-1, _ROW)
            )
            sums.append((rows * _factors(rows.device)).sum(1).to(tensors[0].device))
    return hashlib.sha256(torch.cat(sums).cpu().numpy().tobytes()).hexdigest()


@functools.cache
@host_by_default()
def _factors(device: torch.device) -> Tensor:
    return (torch.randint(2**61, (_ROW,), generator=torch.Generator().manual_seed(0)) * 2 + 1).to(device)
