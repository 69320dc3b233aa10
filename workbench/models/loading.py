"""Load a model by name, from a folder or from memory, and check that our pass computes what it does."""

import copy
import os
import warnings
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, get_args

import torch

from workbench.errors import WorkbenchError, check_choice, warn
from workbench.models.closed import Shell
from workbench.models.copying import (
    Adapter,
    AdapterRoundedAway,
    adapted_layers,
    check_copyable,
    check_wrappers,
    copy_model,
    find_adapter,
    is_bridge,
    text_part,
    unwrapped,
)
from workbench.models.families import MULTIMODAL, by_row, check_supported, is_packed, short_limit
from workbench.models.foreign import parts_of, refuse_patched_code
from workbench.models.hub import load_pretrained, quiet_transformers, revision_of
from workbench.models.model import SMALLER, Model, Outline
from workbench.models.placement import DeviceMapOption, Shape, follow, pick_device, place
from workbench.models.precision import exactly
from workbench.models.probe import Judge, Probe, check_model
from workbench.options import LoadOptions, ModelSource, Precision, Rule
from workbench.runtime.memory import is_out_of_memory

__all__ = ["load_like", "load_model", "load_weights", "outline_model", "pick_device"]

Source = Annotated[str | os.PathLike[str] | torch.nn.Module, Rule(reads="model")]
_MORE_ROOM = "Spread it over GPUs with device_map='auto', or free some memory."


def load_model(
    source: Source,
    *,
    device: str | torch.device | None = None,
    device_map: DeviceMapOption | None = None,
    dtype: Precision | torch.dtype | None = None,
    revision: str | None = None,
    tokenizer: ModelSource = None,
) -> Model:
    """Load a causal language model or an adapter from a Hugging Face name, a folder or memory.

    A `transformers` model, a PEFT model or a transformer-lens bridge is copied, so yours is never changed. An
    adapter is merged into the copy in float32. `device` defaults to CUDA, then MPS, then the CPU, and `dtype`
    to float32. `device_map` spreads the layers over several GPUs instead: `"auto"`, a list such as `[0, 1]`,
    or a dict from module name to GPU. `tokenizer` is a tokenizer or the name of one; by default it is the
    model's own. A model that does not fit is refused before its weights are fetched, and so is, afterwards,
    one whose logits or residual sum the workbench cannot reproduce.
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
    precision = str(dtype or LoadOptions.dtype).removeprefix("torch.")
    check_choice("dtype", precision, get_args(Precision))
    source, config, origins = find_source(source, revision)
    check_supported(config)
    if isinstance(source, transformers.PreTrainedModel):
        check_copyable(source)
    shape = Shape.of(config)
    placement = place(shape, getattr(torch, precision), device, device_map)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_pretrained(transformers.AutoTokenizer, os.path.expanduser(tokenizer))
    elif tokenizer is None:
        tokenizer = copy.deepcopy(source.tokenizer) if is_bridge(source) else None
        tokenizer = _own_tokenizer(origins) if tokenizer is None else tokenizer
    origin = origins[0][0]
    name = Path(origin).resolve().name if origin and os.path.isdir(origin) else origin
    name = name or type(source.original_model if is_bridge(source) else source).__name__
    name += " with an adapter" * (isinstance(source, torch.nn.Module) and bool(adapted_layers(source)))
    return Outline(source, config, tokenizer, name, revision, shape, placement, getattr(torch, precision))


def find_source(source: Any, revision: str | None) -> tuple[Any, Any, list[tuple[str, str | None]]]:
    """What to load, its configuration, and the names and revisions that it comes from."""
    import transformers

    if isinstance(source, str | os.PathLike):
        name = os.path.expanduser(source)
        try:
            return name, _as_loaded(_config(name, revision)), [(name, revision)]
        except WorkbenchError as error:
            if not isinstance(error.__cause__, ValueError) or not (adapter := find_adapter(name, revision)):
                raise
        try:
            config = _as_loaded(_config(adapter.base, adapter.base_revision))
        except WorkbenchError as error:
            raise WorkbenchError(f"{name} is an adapter of another model. {error}") from error
        return adapter, config, [(name, revision), (adapter.base, adapter.base_revision)]
    given, source = source, getattr(source, "_orig_mod", source)  # as torch.compile wraps it
    inner = source.original_model if is_bridge(source) else (source := unwrapped(source))
    if not isinstance(inner, transformers.PreTrainedModel) or inner.get_output_embeddings() is None:
        raise WorkbenchError(
            f"Cannot load a {type(source).__name__}. Give a Hugging Face name, a folder, a causal language "
            "model such as AutoModelForCausalLM returns, a PEFT model or a transformer-lens bridge."
        )
    refuse_patched_code(given)
    if not is_bridge(source):
        source = text_part(inner)
        check_wrappers(given, source)
        return source, source.config, [(inner.name_or_path, None)]
    return source, inner.config, [(inner.name_or_path, None)]


def _config(name: str, revision: str | None) -> Any:
    from transformers import AutoConfig

    return load_pretrained(AutoConfig, name, revision=revision)


def _as_loaded(config: Any) -> Any:
    """A checkpoint's configuration once its text part is taken and its weights are unpacked."""
    if is_packed(config):
        del config.quantization_config
    return config.text_config if config.model_type in MULTIMODAL else config


def _own_tokenizer(origins: list[tuple[str, str | None]]) -> Any:
    """The first that has one. An adapter often has none, and for such a folder transformers makes one up."""
    from transformers import AutoTokenizer

    files = ("tokenizer.json", "tokenizer.model", "vocab.json")
    for origin, revision in origins:
        if origin and (not os.path.isdir(origin) or any(Path(origin, name).is_file() for name in files)):
            with suppress(*[WorkbenchError] * (origin != origins[-1][0])):
                return load_pretrained(AutoTokenizer, origin, revision=revision)
    return None


def load_like(model: Model, source: Source, **options: Any) -> Model:
    """Load another model in the same precision and on the same devices."""
    devices = model.placement.devices
    where: dict[str, Any] = {"device_map": devices} if len(devices) > 1 else {"device": model.device}
    return load_model(source, dtype=model.dtype, **where, **options)


def load_weights(outline: Outline, judge: Judge = check_model) -> Model:
    outline.memory_plan(f"Loading {outline.name}").check()
    source, revision = outline.source, None
    try:
        if isinstance(source, Adapter):
            base = _read_weights(source.base, source.base_revision, dtype="auto")
            revision = revision_of(source.name, source.revision)
            source = text_part(unwrapped(source.attach(base)))
        elif isinstance(source, str):
            source, revision = _read_placed(outline), revision_of(source, outline.revision)
            if not adapted_layers(
                unwrapped(source)
            ):  # transformers attaches one that lies beside the weights
                model, name = _wrap(source, outline, revision, judge), outline.source
                model._checkpoint = os.path.abspath(name) if os.path.isdir(name) else name
                return model
        return _wrap(_copy(source, outline), outline, revision, judge)
    except (RuntimeError, MemoryError, WorkbenchError) as error:
        if not is_out_of_memory(error.__cause__ or error):
            raise
    raise WorkbenchError(f"The device ran out of memory while {outline.name} was loading. {SMALLER}")


def _copy(source: Any, outline: Outline) -> Any:
    try:
        return copy_model(source, outline)
    except AdapterRoundedAway as lost:
        warn(
            f"{outline.dtype} would round away {lost.args[0]:.0%} of this adapter, so the model is loaded "
            "in float32."
        )
    outline._dtype = torch.float32
    outline.memory_plan(f"Loading {outline.name} in float32, which its adapter needs", _MORE_ROOM).check()
    return copy_model(source, outline)


def _read_placed(outline: Outline) -> Any:
    from accelerate.hooks import remove_hook_from_module

    # With a map, each weight goes straight to its GPU, and the host never holds the whole model.
    places, name, revision = outline.placement.by_module(outline.shape), outline.source, outline.revision
    direct = outline.device.type == "cuda" and _config(name, revision).model_type not in MULTIMODAL
    module = text_part(
        _read_weights(name, revision, dtype=outline.dtype, device_map=places if direct else None)
    )
    for path, device in {} if direct else places.items():
        module.get_submodule(path).to(device)
    for weight in module.parameters():  # those that were unpacked are in bfloat16
        weight.data = weight.data.to(outline.dtype)
    return remove_hook_from_module(module, recurse=True)


def _read_weights(name: str, revision: str | None, **options: Any) -> Any:
    from transformers import AutoModelForCausalLM, Mxfp4Config

    if is_packed(_config(name, revision)):
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You passed `quantization_config`")
        module, report = load_pretrained(
            AutoModelForCausalLM,
            name,
            revision=revision,
            attn_implementation="eager",
            use_safetensors=True,
            output_loading_info=True,
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise WorkbenchError(
            f"{name} has no weights for {', '.join(missing[:3])}, which would be left random. "
            "Use a complete causal language model."
        )
    refuse_patched_code(module)
    return module


def _wrap(whole: Any, outline: Outline, revision: str | None, judge: Judge) -> Model:
    """`whole` is a transformers model or a bridge, and is ours to change."""
    module = whole.original_model if is_bridge(whole) else whole
    module.eval().requires_grad_(False)
    vars(module).pop("hf_device_map", None)  # Accelerate's hooks are gone: the bridge would go round them
    if outline.shape.experts:  # the one way that runs in every type, on every device, and backwards
        module.set_experts_implementation("eager")
    config = copy.deepcopy(module.config)
    with outline.placement.running(module, outline.shape), exactly(outline):
        probe = Probe.of(module, outline)
    bridge = _bridge(whole, module, outline) if outline.shape.opened else _shell(module, outline)
    model = Model(bridge, config, outline.tokenizer, outline.name, revision)
    model.shape = outline.shape
    bridge._owner, bridge._described = weakref.ref(model), config
    judge(model, probe)
    model._loaded = parts_of(bridge)
    return model


def _shell(module: Any, outline: Outline) -> Shell:
    for path, device in outline.placement.by_module(outline.shape).items():
        if len(outline.placement.devices) > 1:
            follow(module.get_submodule(path), device)
    return Shell(module, outline.shape.layers_path).eval()


def _bridge(whole: Any, module: Any, outline: Outline) -> Any:
    placement, name = outline.placement, outline.name
    # The bridge initialises layers before it fills them, which would move a seeded script's generator.
    with quiet_transformers(), torch.random.fork_rng(devices=[]):
        from transformer_lens.model_bridge.sources import build_bridge_from_module

        from workbench.models.bridge import equip

        bridge = whole
        if whole is module:
            bridge = build_bridge_from_module(
                module, type(module).__name__, hf_config=module.config, model_name=name
            )
        equip(bridge, outline.tokenizer)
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
    if short_limit(module.config):
        bridge.rotary_emb.original_component.register_forward_hook(by_row, with_kwargs=True)
    return bridge


def random_twin(model: Model, seed: int) -> Model:
    """Made on the CPU, so that a seed gives one twin on any device. The user's generator is not moved."""
    from transformers import AutoModelForCausalLM

    config = copy.deepcopy(model.config)
    config.name_or_path = ""  # or its tokenizer would be fetched
    with torch.random.fork_rng(devices=[]), quiet_transformers():
        torch.default_generator.manual_seed(int(seed))
        module = AutoModelForCausalLM.from_config(config, dtype=model.dtype, attn_implementation="eager")
    if len(model.placement.devices) == 1:
        return load_model(module, device=model.device, dtype=model.dtype)
    return load_model(module, device_map=model.placement.by_module(model.shape), dtype=model.dtype)
