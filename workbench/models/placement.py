"""A model's sizes, from its configuration alone, and which device holds each of its parts.

Layers stay whole. The embeddings, the final norm and the unembedding share the *home* device, so token ids go
in and logits come out in one place, and tied weights are never split.
"""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from workbench.errors import WorkbenchError
from workbench.models.families import family_of
from workbench.models.hub import quiet_transformers
from workbench.runtime import ranks
from workbench.runtime.memory import free_memory


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    kv_heads: int
    d_head: int
    width: int
    neurons: int
    gated: bool
    experts: bool  # then `neurons` are those that one token meets
    opened: bool  # or else its heads and neurons are guesses, for estimates of memory
    parallel: bool
    vocabulary: int
    layer_weights: int  # numbers held for each layer
    other_weights: int  # embeddings, final norm and unembedding
    layers_path: str  # the transformers model's list of layers
    other_paths: tuple[str, ...]  # its other modules

    @classmethod
    def of(cls, config: Any) -> "Shape":
        empty = empty_model(config)
        family, width = family_of(config), config.hidden_size
        lists = (
            (name, part) for name, part in empty.named_modules() if isinstance(part, torch.nn.ModuleList)
        )
        path, layers = next((found for found in lists if len(found[1]) == config.num_hidden_layers), ("", []))
        if not layers:
            raise WorkbenchError(
                f"This {config.model_type} model has no one list of layers. Choose another checkpoint."
            )

        def size(name: str, otherwise: int) -> int:
            return value if isinstance(value := getattr(config, name, None), int) and value > 0 else otherwise

        heads = size("num_attention_heads", 1)
        kv_heads, d_head = size("num_key_value_heads", heads), size("head_dim", width // heads)
        neurons = size(family.neurons, 4 * width) * size("num_experts_per_tok", 1)
        in_layer = sum(weight.numel() for layer in layers for weight in layer.parameters()) // len(layers)
        copies = family.fused_qkv * (heads + 2 * kv_heads) * d_head + family.fused_gate * 2 * neurons
        return cls(
            layers=len(layers),
            heads=heads,
            kv_heads=kv_heads,
            d_head=d_head,
            width=width,
            neurons=neurons,
            experts=family.experts,
            opened=family.opened,
            gated=family.gated,
            parallel=family.parallel(config),
            vocabulary=config.vocab_size,
            layer_weights=in_layer + copies * (width + 1),
            other_weights=sum(weight.numel() for weight in empty.parameters()) - len(layers) * in_layer,
            layers_path=path,
            other_paths=tuple(
                name
                for name, module in empty.named_modules()
                if not list(module.children()) and not name.startswith(f"{path}.")
            ),
        )


def empty_model(config: Any) -> Any:
    """The modules that a configuration describes, with no weights."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"), quiet_transformers():
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation="eager")


Place = int | str | torch.device
DeviceMapOption = str | Sequence[Place] | Mapping[str, Place]

_NO_OFFLOAD = (
    "Offloaded weights exist only while their own module runs, and the analyses read them at other times. "
    "Use more GPUs, dtype='bfloat16', or device='cpu' for the whole model."
)


@dataclass(frozen=True)
class Placement:
    home: torch.device
    layers: tuple[torch.device, ...]

    @property
    def devices(self) -> tuple[torch.device, ...]:
        return tuple(dict.fromkeys((self.home, *self.layers)))

    def weight_bytes(self, shape: Shape, dtype: torch.dtype) -> dict[torch.device, int]:
        counts = Counter({self.home: shape.other_weights})
        for device in self.layers:
            counts[device] += shape.layer_weights
        return {device: count * dtype.itemsize for device, count in counts.items()}

    def by_module(self, shape: Shape) -> dict[str, torch.device]:
        """As Accelerate and transformers take it."""
        layers = {f"{shape.layers_path}.{number}": device for number, device in enumerate(self.layers)}
        return dict.fromkeys(shape.other_paths, self.home) | layers

    @contextmanager
    def running(self, plain: torch.nn.Module, shape: Shape) -> Iterator[None]:
        """In this block a transformers model whose weights lie this way can be called."""
        with ExitStack() as hooks:
            for path, device in self.by_module(shape).items() if len(self.devices) > 1 else ():
                hooks.enter_context(follow(plain.get_submodule(path), device))
            yield


def pick_device(device: str | torch.device | None) -> torch.device:
    """The device asked for, once it is known to work, or else the best one present.

    Under a launcher, each process takes its own GPU unless it is given a numbered one.
    """
    if device is None or (str(device) == "cuda" and ranks.device().type == "cuda"):
        device = ranks.device()
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise WorkbenchError(
            f"The device {str(device)!r} is not available here ({str(error).splitlines()[0][:120]}). "
            "Leave it out to use the best one present."
        ) from error


def place(
    shape: Shape, dtype: torch.dtype, device: str | torch.device | None, device_map: DeviceMapOption | None
) -> Placement:
    if device_map is None:
        return _spread(shape, dtype, [pick_device(device)])
    if device is not None:
        raise WorkbenchError("Give device or device_map, not both: a device map places every part.")
    if isinstance(device_map, Mapping):
        return _follow_map(shape, device_map)
    if device_map in ("auto", "balanced"):
        return _spread(shape, dtype, [pick_device(gpu) for gpu in ranks.devices()])
    listed = device_map.split(",") if isinstance(device_map, str) else device_map
    if not isinstance(listed, Sequence) or not listed:
        raise WorkbenchError(
            f"device_map is 'auto', GPUs such as [0, 1], or a dict from module to GPU, not {device_map!r}."
        )
    return _spread(shape, dtype, list(dict.fromkeys(_devices(listed))))


def follow(module: torch.nn.Module, device: torch.device) -> RemovableHandle:
    """Bring a module's inputs to its device, ahead of any other hook."""
    return module.register_forward_pre_hook(_Bring(device), with_kwargs=True, prepend=True)


@dataclass(frozen=True)
class _Bring:
    device: torch.device

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        from accelerate.utils import recursively_apply

        # Only tensors: a key-value cache keeps each layer's entries where that layer made them.
        return recursively_apply(partial(torch.Tensor.to, device=self.device), (args, kwargs))


def _devices(places: Sequence[Place]) -> list[torch.device]:
    names = [str(place).strip() for place in places]
    names = [f"cuda:{name}" if name.isdigit() else name for name in names]
    kinds = {name.partition(":")[0] for name in names}
    if kinds & {"disk", "meta"} or ("cpu" in kinds and len(kinds) > 1):
        raise WorkbenchError(f"This device_map offloads weights to the disk or the CPU. {_NO_OFFLOAD}")
    if unknown := kinds - {"cuda", "cpu", "mps"}:
        raise WorkbenchError(
            f"device_map has {min(unknown)!r}, which is no GPU. Give 'auto', or GPUs such as '0,1'."
        )
    return [pick_device(name) for name in names]


def _spread(shape: Shape, dtype: torch.dtype, devices: list[torch.device]) -> Placement:
    """Consecutive layers on each device, in proportion to the room that it has."""
    if len(devices) == 1:
        return Placement(devices[0], (devices[0],) * shape.layers)
    room = np.array([free_memory(device) for device in devices], dtype=float)
    room[0] -= shape.other_weights * dtype.itemsize
    ends = room.clip(min=1).cumsum()
    owners = np.searchsorted(ends / ends[-1], (np.arange(shape.layers) + 0.5) / shape.layers)
    return Placement(devices[0], tuple(devices[owner] for owner in owners))


def _follow_map(shape: Shape, device_map: Mapping[str, Place]) -> Placement:
    entries = dict(zip(device_map, _devices(list(device_map.values())), strict=True))

    def device_of(path: str) -> torch.device:
        inside = {device for name, device in entries.items() if name.startswith(f"{path}.")}
        above = sorted((name for name in entries if not name or f"{path}.".startswith(f"{name}.")), key=len)
        found = inside | {entries[name] for name in above[-1:]}
        if not found:
            raise WorkbenchError(f"device_map does not place {path}. Add it, or use device_map='auto'.")
        if len(found) > 1:
            raise WorkbenchError(f"device_map splits {path} between devices. Keep each layer on one.")
        return found.pop()

    layers = [f"{shape.layers_path}.{number}" for number in range(shape.layers)]
    for name in filter(None, entries):
        known = (f"{path}." for path in (*layers, *shape.other_paths))
        if not any(path.startswith(f"{name}.") or name.startswith(path) for path in known):
            raise WorkbenchError(
                f"device_map names {name!r}, which this model lacks. Its layers are {layers[0]} and so on."
            )
    return Placement(device_of(shape.other_paths[0]), tuple(map(device_of, layers)))
