"""Our copy of a model that is in memory, with any PEFT adapter merged. The user's object is only read."""

import copy
import json
import sys
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from workbench.errors import WorkbenchError
from workbench.models.families import MULTIMODAL
from workbench.models.foreign import hooks_on
from workbench.models.hub import load_pretrained, quiet_transformers, save_weights
from workbench.models.model import Model, Outline
from workbench.models.placement import empty_model

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@dataclass(frozen=True)
class Adapter:
    """A folder or a hub repository that holds an adapter, and the model that it was trained on."""

    name: str
    revision: str | None
    base: str
    base_revision: str | None

    @classmethod
    def from_pretrained(cls, name: str, *, revision: str | None = None, **options: Any) -> "Adapter":
        settings = json.loads(Path(_File.from_pretrained(name, CONFIG, revision, **options)).read_bytes())
        if not (base := settings.get("base_model_name_or_path")):
            raise WorkbenchError(
                f"the adapter's {CONFIG} names no base model. Set base_model_name_or_path there, or attach "
                "the adapter with peft and pass that model."
            )
        return cls(name, revision, base, settings.get("revision"))

    def attach(self, base: Any) -> Any:
        try:
            from peft import PeftModel
        except ImportError as error:
            raise WorkbenchError("An adapter needs peft. Run: pip install 'peft>=0.18'") from error
        try:
            load_pretrained(_File, self.name, file=WEIGHTS, revision=self.revision)  # or peft would unpickle
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*missing adapter keys")
                return PeftModel.from_pretrained(
                    base, self.name, revision=self.revision, torch_device=str(base.device)
                )
        except (WorkbenchError, ValueError, RuntimeError, KeyError, TypeError, OSError, UserWarning) as error:
            raise WorkbenchError(
                f"The adapter {self.name} cannot be attached to {self.base}: {str(error)[:300]} It needs "
                f"{WEIGHTS}, and the model that it was trained on. Or attach it with peft, and pass that "
                "model."
            ) from error


class _File:
    @staticmethod
    def from_pretrained(name: str, file: str, revision: str | None, **options: Any) -> str:
        from transformers.utils import cached_file

        local = options.get("local_files_only", False)
        if path := cached_file(name, file, revision=revision, local_files_only=local):
            return path
        raise OSError(f"there is no {file}")


def find_adapter(name: str, revision: str | None) -> Adapter | None:
    """The adapter at a name that has no model of its own."""
    try:
        return load_pretrained(Adapter, name, revision=revision)
    except WorkbenchError as error:
        if isinstance(error.__cause__, OSError):
            return None
        raise


def unwrapped(source: Any) -> Any:
    """The transformers model within a PEFT model. Refuses an adapter that is no change of weights."""
    for name, config in getattr(source, "peft_config", {}).items():
        reasons = {
            "adds tokens or a prefix to the input": config.is_prompt_learning or config.is_adaption_prompt,
            "is active only after certain tokens": getattr(config, "alora_invocation_tokens", None),
            "repeats layers": getattr(config, "layer_replication", None),
            "routes each token among several adapters": "XLORA" in str(config.peft_type)
            or getattr(config, "arrow_config", None),
        }
        for reason in (reason for reason, applies in reasons.items() if applies):
            raise _unmergeable(f"The adapter {name!r} ({type(config).__name__})", f"it {reason}")
    if _peft() and isinstance(source, _peft().PeftModel | _peft().PeftMixedModel):
        return source.base_model.model
    return source


def text_part(module: Any) -> Any:
    """The causal language model within a multimodal one, on the same weights. Any other model as it is."""
    if module.config.model_type not in MULTIMODAL:
        return module
    text = empty_model(module.config.text_config)
    text.model, text.lm_head = module.model.language_model, module.lm_head
    text.config, text.generation_config = text.model.config, module.generation_config
    return text


def adapted_layers(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """The outermost modules that an adapter has wrapped, by path."""
    found = {name: part for name, part in module.named_modules() if _is_adapted(part)}
    return {
        name: part for name, part in found.items() if not any(name.startswith(f"{other}.") for other in found)
    }


@torch.no_grad()
def merged(
    path: str, layer: Any, device: torch.device, dtype: torch.dtype
) -> tuple[torch.nn.Module, torch.Tensor]:
    """A plain copy of a layer with its active adapters added in float32, and then put in `dtype`.

    Also the change's squared size, and its product with what is left of it after rounding.
    """
    layer = copy.deepcopy(layer).to(device, torch.promote_types(dtype, torch.float32)).eval()
    before = {name: weight.clone() for name, weight in _innermost(layer).named_parameters()}
    try:
        plain = _plain(layer)
    except (NotImplementedError, ValueError, RuntimeError, TypeError) as error:
        raise _unmergeable(f"The adapter at {path}", str(error)[:200] or "peft has no way to") from error
    sizes = torch.zeros(2)
    for name, weight in plain.named_parameters():
        old = before.get(name, weight)
        change, left = weight - old, weight.to(dtype).to(old.dtype) - old.to(dtype)
        sizes += torch.stack([change.square().sum(), (change * left).sum()]).cpu()
    return plain.to(dtype).requires_grad_(False), sizes


def _plain(layer: Any) -> torch.nn.Module:
    """The layer with every adapter in it merged, from the inside out. It must compute what it did."""
    if not _is_adapted(layer):
        for name, part in layer.named_children():
            setattr(layer, name, _plain(part))
        return layer
    probe, active = _probe(_innermost(layer)), not layer.disable_adapters
    expected = None if probe is None else layer(probe)
    if "base_layer" in layer._modules:
        layer.base_layer = _plain(layer.base_layer)
    if hasattr(layer, "unload_and_optionally_merge_module"):
        plain = _plain(
            layer.unload_and_optionally_merge_module(merge=active, safe_merge=True, adapter_names=None)
        )
    else:
        if layer.merged and not active:
            layer.unmerge()
        elif active and not layer.merged:
            layer.merge(adapter_names=layer.active_adapters)
        plain = layer.get_base_layer()  # merging may have exchanged it
    if expected is not None and not (plain(probe) - expected).norm() <= 1e-4 * expected.norm():
        raise ValueError("the merged layer computes something else")
    return plain


def _innermost(layer: Any) -> Any:
    while _is_adapted(layer):
        layer = layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer.original_module
    return layer


def _probe(layer: Any) -> torch.Tensor | None:
    """An input for an embedding, a linear layer or a norm. A larger part is checked by its layers."""
    if (weight := getattr(layer, "weight", None)) is None or "Positional" in type(layer).__name__:
        return None
    if isinstance(layer, torch.nn.Embedding):
        return torch.arange(min(len(weight) // 2, 256), device=weight.device)[None]
    width = getattr(layer, "in_features", len(weight))
    return torch.randn(1, 8, width, generator=torch.Generator().manual_seed(0)).to(weight)


def _is_adapted(part: torch.nn.Module) -> bool:
    peft = _peft()
    return peft is not None and isinstance(
        part, peft.tuners.tuners_utils.BaseTunerLayer | peft.utils.other.AuxiliaryTrainingWrapper
    )


def _unmergeable(which: str, reason: str) -> WorkbenchError:
    return WorkbenchError(
        f"{which} cannot be merged into the weights, which the analyses read: {reason}. Use an adapter that "
        "changes weights, such as LoRA, or analyse the base model."
    )


def _peft() -> Any:
    """No model has an adapter before peft is imported."""
    return sys.modules.get("peft")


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


def plain_copy(model: Model) -> Any:
    """The transformers model inside the bridge, in at least float32 so that small updates count."""
    from transformers import AutoModelForCausalLM

    dtype = torch.promote_types(model.dtype, torch.float32)
    # On one device it is built there: at 7B, each rank would otherwise take 27 GB of the host's memory.
    with model.device if len(model.placement.devices) == 1 else nullcontext():
        module = AutoModelForCausalLM.from_config(
            copy.deepcopy(model.config), dtype=dtype, attn_implementation="eager"
        )
    if model.shape.experts:
        module.set_experts_implementation("eager")
    wrapped = model.bridge.original_model.named_parameters(remove_duplicate=False)
    weights = {name.replace("._original_component", ""): weight for name, weight in wrapped}
    for path, device in model.placement.by_module(model.shape).items():
        module.get_submodule(path).to(device)
    with torch.no_grad(), model.placement.running(module.eval(), model.shape):
        for name, weight in module.named_parameters():
            weight.copy_(weights[name])
        ids = torch.arange(min(8, model.context), device=model.device)[None]
        ours, theirs = module(ids, use_cache=False).logits.float(), model(ids).float()
    if (ours - theirs).std() > (0.01 if dtype == model.dtype else 0.3) * theirs.std():
        raise WorkbenchError(
            "A hook or an edit to the bridge's weights is changing this model's output, and a plain "
            "copy would lose that. Use the model as it was loaded."
        )
    return module


def save_plain(module: Any, model: Model, folder: Path) -> None:
    """A `plain_copy` with the model's tokenizer, and its settings for generation, such as a chat's stops."""
    with quiet_transformers():
        save_weights(module, folder)
        model.bridge.original_model.generation_config.to_json_file(folder / "generation_config.json")
        if model.tokenizer is not None:
            model.tokenizer.save_pretrained(folder)
