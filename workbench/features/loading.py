"""Published transcoders: a circuit-tracer folder, or a folder of SAELens's with one folder for each layer."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import yaml
from safetensors import SafetensorError
from safetensors.torch import load_file

from workbench.base.files import MANIFEST, load_json, read_bytes
from workbench.errors import WorkbenchError, check_choice
from workbench.features.transcoders import Transcoders
from workbench.options import TranscoderSource
from workbench.results.provenance import provenance
from workbench.results.records import load_result
from workbench.sae.dictionary import CONFIG, WEIGHTS
from workbench.sae.metadata import PROCESSING

Reads = Literal["input", "standardised", "stream"]
Weights = dict[str, np.ndarray]
_MAX_CONFIG_BYTES = 2**20
_NORMALIZED = "ln2.hook_normalized"
_INPUTS = {
    "mlp.hook_in": "input",
    "ln2.hook_out": "input",
    "hook_resid_mid": "stream",
    _NORMALIZED: "standardised",
}
_OUTPUTS = ("hook_mlp_out", "mlp.hook_out")
_CROSS_LAYER = (
    "{} holds a cross-layer transcoder, whose features write to every later layer. Those are not "
    "supported: use a set with one transcoder for each layer."
)


def load_transcoders(source: TranscoderSource, *, reads: Reads | None = None) -> Transcoders:
    """Transcoders from a folder: one that `save` wrote, circuit-tracer's, or one of SAELens folders.

    `reads` overrules what the files say of the input: the MLP's `input`, that input `standardised` with no
    gain or bias, or the residual `stream` before the norm. Cross-layer transcoders are refused.
    """
    if reads is not None:
        check_choice("reads", reads, get_args(Reads))
    found = _open(Path(source).expanduser()) if isinstance(source, str | os.PathLike) else source
    if not isinstance(found, Transcoders):
        raise WorkbenchError(
            f"Expected transcoders or their folder, not a {type(found).__name__}. See wb.train_transcoders."
        )
    return (
        found if reads is None else replace(found, metadata=found.metadata | {"reads": by_norm(reads, reads)})
    )


def by_norm(rms: str, layer: str | None) -> dict[str, str | None]:
    """What a transcoder reads in a model with each kind of norm. None is unknown."""
    return {"RMSNorm": rms, "LayerNorm": layer}


def _open(folder: Path) -> Any:
    if (folder / MANIFEST).is_file():
        return load_result(folder)
    configs = sorted(folder.glob(f"*/{CONFIG}"))
    if not configs and not (folder / "config.yaml").is_file():
        raise WorkbenchError(
            f"{folder} has neither circuit-tracer's config.yaml nor a folder with SAELens's {CONFIG} for "
            "each layer. Download the whole set, and give its folder."
        )
    try:
        layers, k, metadata = _saelens(configs) if configs else _circuit_tracer(folder)
        for weights in layers:
            _check(weights, layers[0]["W_dec"].shape[1], k)
    except WorkbenchError:
        raise
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        SafetensorError,
        yaml.YAMLError,
    ) as error:
        raise WorkbenchError(
            f"The transcoders in {folder} are damaged or incomplete ({type(error).__name__}: {error}). Copy "
            "them again."
        ) from error
    record = provenance(
        {"model": metadata["model_name"]}, data=None, options={"source": folder.resolve().name}
    )
    return Transcoders(provenance=record, weights=tuple(layers), k=k, metadata=metadata)


def _circuit_tracer(folder: Path) -> tuple[list[Weights], int | None, dict[str, Any]]:
    config = yaml.safe_load(read_bytes(folder / "config.yaml", _MAX_CONFIG_BYTES))
    if config["model_kind"] != "transcoder_set":
        raise WorkbenchError(_CROSS_LAYER.format(folder))
    if not (count := len(list(folder.glob("layer_*.safetensors")))):
        raise WorkbenchError(f"{folder} has no layer_0.safetensors. Download each layer's weights into it.")
    layers = [_arrays(folder / f"layer_{layer}.safetensors") for layer in range(count)]
    hook, metadata = _hooks(config["feature_input_hook"], config["feature_output_hook"], folder)
    # In the transformer-lens that circuit-tracer uses, a LayerNorm shows that point after its gain and bias.
    reads = by_norm(_INPUTS[hook], "input" if hook == _NORMALIZED else _INPUTS[hook])
    check_choice(f"activation in {folder}", config.get("activation", "relu"), ("relu", "jump_relu", "topk"))
    k = int(config["k"]) if config.get("activation") == "topk" else None
    return layers, k, metadata | {"reads": reads, "model_name": _name(config)}


def _saelens(files: list[Path]) -> tuple[list[Weights], int | None, dict[str, Any]]:
    layers, settings = {}, []
    for file in files:
        config = load_json(read_bytes(file, _MAX_CONFIG_BYTES), str(file))
        about, architecture = config | config.get("metadata", {}), config.get("architecture")
        if "transcoder" not in str(architecture) or config.get("normalize_activations", "none") != "none":
            raise WorkbenchError(
                f"{file.parent} is no transcoder of raw activations (its architecture is {architecture}). "
                "Give a folder with only those, one for each layer."
            )
        (layer, entry), (last, exit_) = (_split(about[name]) for name in ("hook_name", "hook_name_out"))
        if layer != last or re.search(r"(?<![a-z])clt(?![a-z])", str(about.get("neuronpedia_id"))):
            raise WorkbenchError(_CROSS_LAYER.format(file.parent))
        if layer in layers:
            raise WorkbenchError(f"{file.parent} is a second transcoder for layer {layer}. Move one away.")
        hook, metadata = _hooks(entry, exit_, file.parent)
        reads = by_norm(_INPUTS[hook], None if hook == _NORMALIZED else _INPUTS[hook])
        if (about.get(PROCESSING) or {}).get("fold_ln") and _INPUTS[hook] != "stream":
            reads = by_norm("standardised", "standardised")
        kept = {name: about.get(name) for name in ("context_size", "prepend_bos")}
        settings.append(metadata | kept | {"reads": reads, "model_name": _name(about)})
        weights = _arrays(file.parent / WEIGHTS)
        layers[layer] = weights | {"W_enc": np.ascontiguousarray(weights["W_enc"].T)}
    if any(own != settings[0] for own in settings):
        raise WorkbenchError(f"The transcoders in {files[0].parent.parent} are of several sets. Keep to one.")
    if missing := set(range(max(layers))) - set(layers):
        raise WorkbenchError(f"There is no transcoder for layer {min(missing)}. Download the whole set.")
    return [layers[layer] for layer in sorted(layers)], None, settings[0]


def _name(config: dict[str, Any]) -> str | None:
    return None if config.get("model_name") is None else str(config["model_name"])


def _split(hook: str) -> tuple[int, str]:
    _, layer, kind = hook.split(".", 2)
    return int(layer), kind


def _hooks(entry: str, exit_: str, place: Path) -> tuple[str, dict[str, Any]]:
    if entry not in _INPUTS or exit_ not in _OUTPUTS:
        raise WorkbenchError(
            f"{place} goes from {entry} to {exit_}. Use transcoders from one of {', '.join(_INPUTS)} to the "
            "MLP's output."
        )
    return entry, {"before_post_norm": exit_ == "mlp.hook_out"}


def _arrays(file: Path) -> Weights:
    return {
        name.removeprefix("activation_function."): x.float().numpy() for name, x in load_file(file).items()
    }


def _check(weights: Weights, width: int, k: int | None) -> None:
    latents = len(weights["b_enc"])
    shapes = {"W_enc": (latents, width), "W_dec": (latents, width), "b_enc": (latents,), "b_dec": (width,)}
    optional: dict[str, list[Any]] = {"W_skip": [(width, width)], "threshold": [(), (1,), (latents,)]}
    for name in shapes.keys() | weights.keys():
        if (
            weights[name].shape not in optional.get(name, [shapes.get(name)])
            or not np.isfinite(weights[name]).all()
        ):
            raise ValueError(
                f"{name} is unknown, not finite, or of the wrong shape {list(weights[name].shape)}"
            )
    if k is not None and not 0 < k <= latents:
        raise ValueError(f"k is {k}")
