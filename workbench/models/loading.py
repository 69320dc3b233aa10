"""Load a model by name, from a folder or from memory, and check it."""

import copy
import os
from pathlib import Path
from typing import Any

import torch

from workbench.errors import WorkbenchError, check_choice
from workbench.models.anatomy import check_supported
from workbench.models.checks import check_model, probe_tokens
from workbench.models.hub import load_pretrained, quiet_transformers, revision_of
from workbench.models.model import Model

_DTYPES = ("float32", "bfloat16", "float16", "float64")


def load_model(
    source: str | os.PathLike[str] | torch.nn.Module,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
) -> Model:
    """Load a causal language model from a Hugging Face name, a folder or a `transformers` model.

    A model from memory is copied, so yours is never changed. `device` defaults to CUDA, then MPS, then the
    CPU, and `dtype` to float32. `tokenizer` is a tokenizer or the name of one; by default it is the model's
    own. A model whose logits or residual sum the workbench cannot reproduce is refused.
    """
    import transformers

    if isinstance(source, Model):
        raise WorkbenchError("This model is loaded already. Use it as it is.")
    place = pick_device(device)
    precision = str(dtype or "float32").removeprefix("torch.")
    check_choice("dtype", precision, _DTYPES)
    if isinstance(source, str | os.PathLike):
        origin = os.path.expanduser(source)
        config = load_pretrained(transformers.AutoConfig, origin, revision=revision)
        check_supported(config)
        module = _read_weights(origin, revision, getattr(torch, precision))
        commit = revision_of(origin, revision)
    elif isinstance(source, transformers.PreTrainedModel) and source.get_output_embeddings() is not None:
        check_supported(source.config)
        origin, module, commit = source.name_or_path, _copy(source, getattr(torch, precision)), None
    else:
        raise WorkbenchError(
            f"Cannot load a {type(source).__name__}. Give a Hugging Face name, a folder, or a causal "
            "language model such as AutoModelForCausalLM returns."
        )
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_pretrained(transformers.AutoTokenizer, os.path.expanduser(tokenizer))
    elif tokenizer is None and origin and _has_tokenizer(origin):
        tokenizer = load_pretrained(transformers.AutoTokenizer, origin, revision=revision)
    name = Path(origin).resolve().name if origin and os.path.isdir(origin) else origin
    return _wrap(module.to(place), tokenizer, name or type(module).__name__, commit)


def pick_device(device: str | torch.device | None) -> torch.device:
    """The device asked for, once it is known to work, or else the best one present."""
    if device is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.get_default_device()
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise WorkbenchError(
            f"The device {str(device)!r} is not available here ({str(error).splitlines()[0][:120]}). "
            "Leave it out to use the best one present."
        ) from error


def _read_weights(origin: str, revision: str | None, dtype: torch.dtype) -> Any:
    from transformers import AutoModelForCausalLM

    module, report = load_pretrained(
        AutoModelForCausalLM,
        origin,
        revision=revision,
        dtype=dtype,
        attn_implementation="eager",
        use_safetensors=True,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise WorkbenchError(
            f"{origin} has no weights for {', '.join(missing[:3])}, which would be left random. "
            "Use a complete causal language model."
        )
    return module


def _copy(source: Any, dtype: torch.dtype) -> Any:
    if any("_original_component" in name for name, _ in source.named_modules()):
        raise WorkbenchError(
            "transformer-lens has already wrapped this model. Load it again by name or folder."
        )
    module = copy.deepcopy(source)
    for weight in module.parameters():  # not the buffers: rotary frequencies have to stay in float32
        weight.data, weight.grad = weight.data.to(dtype), None
    module.set_attn_implementation("eager")
    return module


def _has_tokenizer(origin: str) -> bool:
    """Given a folder with no tokenizer, transformers makes up an empty one."""
    files = ("tokenizer.json", "tokenizer.model", "vocab.json")
    return not os.path.isdir(origin) or any(os.path.isfile(os.path.join(origin, name)) for name in files)


def _wrap(module: Any, tokenizer: Any, name: str, revision: str | None) -> Model:
    module.eval().requires_grad_(False)
    config = copy.deepcopy(module.config)
    tokens = probe_tokens(config.vocab_size, config.max_position_embeddings)
    with torch.no_grad():
        expected = module(tokens.to(module.device), use_cache=False).logits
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
    model = Model(bridge, config, tokenizer, name, revision)
    check_model(model, tokens, expected)
    return model
