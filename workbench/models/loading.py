"""Load a model by name, from a folder or from memory, and check it."""

import copy
import os
import warnings
from pathlib import Path
from typing import Any

import torch

from workbench.errors import WorkbenchError, check_choice
from workbench.memory import is_out_of_memory
from workbench.models.anatomy import check_supported
from workbench.models.checks import check_model, probe_tokens
from workbench.models.hub import load_pretrained, quiet_transformers, revision_of
from workbench.models.model import SMALLER, Model, Outline
from workbench.models.placement import DeviceMapOption, follow, pick_device, place
from workbench.models.shapes import Shape

__all__ = ["load_like", "load_model", "load_weights", "outline_model", "pick_device"]

Source = str | os.PathLike[str] | torch.nn.Module
_DTYPES = ("float32", "bfloat16", "float16", "float64")


def load_model(
    source: Source,
    *,
    device: str | torch.device | None = None,
    device_map: DeviceMapOption | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
) -> Model:
    """Load a causal language model from a Hugging Face name, a folder or a `transformers` model.

    A model from memory is copied, so yours is never changed. `device` defaults to CUDA, then MPS, then the
    CPU, and `dtype` to float32. `device_map` spreads the layers over several GPUs instead: `"auto"`, a list
    such as `[0, 1]`, or a dict from module name to GPU. `tokenizer` is a tokenizer or the name of one; by
    default it is the model's own. A model that does not fit is refused before its weights are fetched, and
    so is, afterwards, one whose logits or residual sum the workbench cannot reproduce.
    """
    return load_weights(
        outline_model(
            source, device=device, device_map=device_map, dtype=dtype, revision=revision, tokenizer=tokenizer
        )
    )


def outline_model(
    source: Source,
    *,
    device: str | torch.device | None = None,
    device_map: DeviceMapOption | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
) -> Outline:
    """All of `load_model` that needs no weights: enough to tokenize a job and to plan its memory."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # in a notebook without ipywidgets, the first import of tqdm warns
        import tqdm.auto  # noqa: F401
    import transformers

    if isinstance(source, Model):
        raise WorkbenchError("This model is loaded already. Use it as it is.")
    if device_map is None:
        device = pick_device(device)
    precision = str(dtype or "float32").removeprefix("torch.")
    check_choice("dtype", precision, _DTYPES)
    if isinstance(source, str | os.PathLike):
        source = origin = os.path.expanduser(source)
        config = load_pretrained(transformers.AutoConfig, origin, revision=revision)
    elif isinstance(source, transformers.PreTrainedModel) and source.get_output_embeddings() is not None:
        _check_copyable(source)
        origin, config = source.name_or_path, source.config
    else:
        raise WorkbenchError(
            f"Cannot load a {type(source).__name__}. Give a Hugging Face name, a folder, or a causal "
            "language model such as AutoModelForCausalLM returns."
        )
    check_supported(config)
    shape = Shape.of(config)
    placement = place(shape, getattr(torch, precision), device, device_map)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_pretrained(transformers.AutoTokenizer, os.path.expanduser(tokenizer))
    elif tokenizer is None and origin and _has_tokenizer(origin):
        tokenizer = load_pretrained(transformers.AutoTokenizer, origin, revision=revision)
    name = Path(origin).resolve().name if origin and os.path.isdir(origin) else origin
    name = name or type(source).__name__
    return Outline(source, config, tokenizer, name, revision, shape, placement, getattr(torch, precision))


def load_like(model: Model, source: Source, **options: Any) -> Model:
    """Load another model in the same precision and on the same devices."""
    devices = model.placement.devices
    where: dict[str, Any] = {"device_map": devices} if len(devices) > 1 else {"device": model.device}
    return load_model(source, dtype=model.dtype, **where, **options)


def load_weights(outline: Outline) -> Model:
    outline.memory_plan(f"Loading {outline.name}").check()
    try:
        if isinstance(outline.source, str):
            return _wrap(_read_weights(outline), outline, revision_of(outline.source, outline.revision))
        return _wrap(_copy(outline), outline, None)
    except (RuntimeError, MemoryError, WorkbenchError) as error:
        if not is_out_of_memory(error.__cause__ or error):
            raise
    raise WorkbenchError(f"The device ran out of memory while {outline.name} was loading. {SMALLER}")


def _read_weights(outline: Outline) -> Any:
    from accelerate.hooks import remove_hook_from_module
    from transformers import AutoModelForCausalLM

    # With a map, each weight goes straight to its GPU, and the host never holds the whole model.
    direct = outline.device.type == "cuda"
    module, report = load_pretrained(
        AutoModelForCausalLM,
        outline.source,
        revision=outline.revision,
        dtype=outline.dtype,
        attn_implementation="eager",
        use_safetensors=True,
        output_loading_info=True,
        device_map=outline.placement.by_module(outline.shape) if direct else None,
    )
    if missing := sorted(report["missing_keys"]):
        raise WorkbenchError(
            f"{outline.source} has no weights for {', '.join(missing[:3])}, which would be left random. "
            "Use a complete causal language model."
        )
    return remove_hook_from_module(module, recurse=True) if direct else module.to(outline.device)


def _check_copyable(source: Any) -> None:
    if any("_original_component" in name for name, _ in source.named_modules()):
        raise WorkbenchError(
            "transformer-lens has already wrapped this model. Load it again by name or folder."
        )
    if any(weight.is_meta for weight in source.parameters()):
        raise WorkbenchError(
            "Some of this model's weights are offloaded or not loaded, so it cannot be copied. "
            "Give its name or folder instead."
        )


def _copy(outline: Outline) -> Any:
    """Each weight is copied straight to its device and precision, so no third copy is ever held."""
    from accelerate.hooks import remove_hook_from_module

    source, places = outline.source, outline.placement.by_module(outline.shape)
    copies: dict[int, Any] = {}
    for path, device in places.items():
        for weight in source.get_submodule(path).parameters():
            if id(weight) not in copies:
                moved = weight.detach().to(device, outline.dtype, copy=True)
                copies[id(weight)] = torch.nn.Parameter(moved, requires_grad=False)
    module = remove_hook_from_module(copy.deepcopy(source, copies), recurse=True)
    for path, device in places.items():  # the buffers keep their precision: rotary frequencies need float32
        module.get_submodule(path).to(device)
    module.set_attn_implementation("eager")
    return module


def _has_tokenizer(origin: str) -> bool:
    """Given a folder with no tokenizer, transformers makes up an empty one."""
    files = ("tokenizer.json", "tokenizer.model", "vocab.json")
    return not os.path.isdir(origin) or any(os.path.isfile(os.path.join(origin, name)) for name in files)


def _wrap(module: Any, outline: Outline, revision: str | None) -> Model:
    module.eval().requires_grad_(False)
    vars(module).pop("hf_device_map", None)  # Accelerate's hooks are gone: the bridge would go round them
    config, placement, name = copy.deepcopy(module.config), outline.placement, outline.name
    tokens = probe_tokens(config.vocab_size, config.max_position_embeddings)
    with torch.no_grad(), placement.running(module, outline.shape):
        expected = module(tokens.to(placement.home), use_cache=False).logits
    # The bridge initialises layers before it fills them, which would move a seeded script's generator.
    with quiet_transformers(), torch.random.fork_rng(devices=[]):
        from transformer_lens.model_bridge.sources import build_bridge_from_module

        bridge = build_bridge_from_module(
            module, type(module).__name__, hf_config=module.config, model_name=name
        )
    bridge.eval().requires_grad_(False)
    for weight in bridge.parameters():  # split from a fused matrix, they would be copied on every use
        if weight.ndim == 2 and not (weight.is_contiguous() or weight.T.is_contiguous()):
            weight.data = weight.data.contiguous()
    if len(placement.devices) > 1:
        for part, device in (
            *zip(bridge.blocks, placement.layers, strict=True),
            (bridge.ln_final, placement.home),
        ):
            follow(part, device)
    model = Model(bridge, config, outline.tokenizer, name, revision)
    model.shape = outline.shape
    check_model(model, tokens, expected)
    return model
