"""The SAEs of SAELens and of sparsify, as dictionaries.

A run's folder holds a `config.json`, and a folder for each SAE, named after the module whose output it
rebuilds. With several seeds, each SAE lies one level further down, in `seedN`.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from safetensors.torch import load_file

from workbench.base.files import MANIFEST
from workbench.errors import WorkbenchError, check_count
from workbench.models.sites import is_module_name
from workbench.options import Count, DictionarySource
from workbench.results.provenance import provenance
from workbench.results.records import load_result
from workbench.sae import metadata as releases
from workbench.sae.dictionary import CONFIG, WEIGHTS, Dictionary
from workbench.sae.metadata import build_sae, quiet_saelens

SPARSIFY_WEIGHTS, SPARSIFY_RUN = "sae.safetensors", "config.json"
_NAMES = {"encoder.weight": "W_enc", "encoder.bias": "b_enc", "W_dec": "W_dec", "b_dec": "b_dec"}


def module_folder(folder: Path) -> Path:
    return folder.parent if re.fullmatch(r"seed\d+", folder.name) else folder


def read_sparsify(
    folder: Path, settings: dict[str, Any], run: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A config and weights, from the SAE's own `settings` and those of its `run`, which may be empty."""
    stored = load_file(folder / SPARSIFY_WEIGHTS)
    activation, extra = settings.get("activation", "topk"), sorted(stored.keys() - _NAMES.keys())
    objections = {
        "it is a transcoder, which does not rebuild its own site": settings.get("transcode"),
        f"its activation is {activation}": activation != "topk",
        "its activations are signed": settings.get("signed"),
        f"it has weights that belong to no atom ({', '.join(extra)})": extra,
    }
    for objection, applies in objections.items():
        if applies:
            raise WorkbenchError(f"The SAE in {folder} cannot be used: {objection}. Use a plain TopK SAE.")
    weights = {ours: stored[theirs].float().numpy() for theirs, ours in _NAMES.items()}
    weights["W_enc"] = weights["W_enc"].T
    name, run = module_folder(folder).name, run if "sae" in run else {}  # a model's folder has a config too
    metadata = {
        "hook_name": name if name in run.get("hookpoints", ()) or is_module_name(name) else None,
        "model_name": run.get("model"),
        "context_size": run.get("ctx_len"),
        "exclude_special_tokens": run.get("exclude_tokens"),
        "workbench_tokenizer_bos": True,  # a window starts with a BOS only if the tokenizer puts one there
    }
    sizes = {"d_in": settings["d_in"], "d_sae": len(weights["W_dec"]), "k": settings["k"]}
    return {"architecture": "topk", "apply_b_dec_to_input": True, **sizes, "metadata": metadata}, weights


# Those that rebuild their own input as a sum of decoder rows. Transcoders and temporal SAEs do not.
_ADDITIVE = ("standard", "gated", "jumprelu", "topk", "abstopk", "matching_pursuit")
_MAX_CONFIG_BYTES = 2**20
_SCALED = "expected_average_only_in"


def load_sae(
    source: DictionarySource, sae_id: str | None = None, *, context: Count | None = None
) -> Dictionary:
    """A dictionary from a SAELens or sparsify folder, a release or repository and `sae_id`, or an SAE.

    Every analysis calls this on its `dictionary` argument, so it takes a folder or a `sae_lens.SAE` as well.
    `context` lets it be used on inputs of that many tokens, though it was trained on shorter windows.
    """
    found = _load(source, sae_id)
    if context is None:
        return found
    check_count("context", context, 2)
    longer = context > (found.config["metadata"].get("context_size") or context)
    return found._with(workbench_context=int(context)) if longer else found


def _load(source: Any, sae_id: str | None) -> Dictionary:
    if isinstance(getattr(source, "dictionary", source), Dictionary):
        return getattr(source, "dictionary", source)
    if not isinstance(source, str | os.PathLike):
        return _adopt(source, type(source).__name__)
    folder = Path(os.path.expanduser(source), sae_id or "").resolve()
    if sae_id is not None and not folder.is_dir():
        return _download(str(source), sae_id)
    if (folder / MANIFEST).is_file():
        return load_sae(load_result(folder))
    if not (folder / CONFIG).is_file() or not any(
        (folder / name).is_file() for name in (WEIGHTS, SPARSIFY_WEIGHTS)
    ):
        raise WorkbenchError(
            f"{source} is not a folder with {CONFIG} and {WEIGHTS} or {SPARSIFY_WEIGHTS}. Check the path; "
            "for a SAELens release or a sparsify run, give the sae_id too, as in "
            "wb.load_sae('gpt2-small-res-jb', 'blocks.8.hook_resid_pre') or wb.load_sae('run/', 'layers.3')."
        )
    return _adopt(_read(folder), folder.name, releases.on_disk(folder))


def lens_config(config: dict[str, Any]) -> dict[str, Any]:
    """The whole of SAELens's config, with its defaults and its version spelled out."""
    from sae_lens import SAEConfig

    return SAEConfig.from_dict(config).to_dict()


def _download(source: str, sae_id: str) -> Dictionary:
    from sae_lens import SAE

    listing = releases.on_hub(source, sae_id)
    names = (listing.release.release, listing.sae_id) if listing else (source, sae_id)
    try:
        with quiet_saelens():
            sae = SAE.from_pretrained(*names)
    except Exception as error:  # the hub, its HTTP client and each release's loader raise their own kinds
        raise WorkbenchError(
            f"Cannot load {sae_id!r} of the release {source!r}: {error} "
            "Check both names and the network, or download the SAE and give its folder, as sparsify's need."
        ) from error
    return _adopt(sae, f"{source}/{sae_id}", listing)


def _read(folder: Path) -> Any:
    from sae_lens import SAE

    try:
        settings = _settings(folder / CONFIG)
        if not (folder / WEIGHTS).is_file():
            run = _settings(module_folder(folder).parent / SPARSIFY_RUN)
            return build_sae(*read_sparsify(folder, settings, run))
        with quiet_saelens():
            sae = SAE.load_from_disk(folder, dtype="float32")
        # A checkpoint from the middle of a SAELens run keeps its input scale in a file of its own.
        factor = _settings(folder / "activation_scaler.json").get("scaling_factor")
    except WorkbenchError:
        raise
    except Exception as error:  # SAELens checks nothing, so a bad file fails in any way
        raise WorkbenchError(
            f"SAELens cannot open the SAE in {folder} ({type(error).__name__}: {error}). Copy it again; if "
            "it is a BatchTopK or Matryoshka SAE in training form, export it with save_inference_model."
        ) from error
    if factor is not None and sae.cfg.normalize_activations == _SCALED:
        sae.fold_activation_norm_scaling_factor(factor)
    return sae


def _settings(file: Path) -> dict[str, Any]:
    """Empty where there is no such file."""
    if file.is_file() and file.stat().st_size > _MAX_CONFIG_BYTES:
        raise WorkbenchError(f"{file} is over the limit of 1 MB, so it is not an SAE's config.")
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _adopt(given: Any, name: str, listing: releases.Listing | None = None) -> Dictionary:
    from sae_lens import SAE, TrainingSAE

    if not isinstance(given, SAE):
        raise WorkbenchError(
            f"Expected a dictionary, a folder or a sae_lens.SAE, not a {name} without one. "
            "Get one from wb.train_sae or wb.load_sae."
        )
    architecture = given.cfg.architecture()
    if isinstance(given, TrainingSAE):
        raise WorkbenchError("This SAE is in training form. Call save_inference_model, and give that folder.")
    if architecture not in _ADDITIVE:
        raise WorkbenchError(
            f"A {architecture} SAE does not rebuild its own site from its atoms, so they cannot be ablated "
            f"there. Use one of these architectures: {', '.join(_ADDITIVE)}."
        )
    listing = listing or releases.in_memory(given.cfg.metadata.neuronpedia_id)
    config = json.loads(json.dumps(given.cfg.to_dict(), default=str)) | {"dtype": "float32"}
    config, notes = releases.as_trained(config, listing)
    sae = build_sae(config, _arrays(given))
    factor = listing and listing.release.norm_scaling_factor.get(listing.sae_id)
    if factor and config["normalize_activations"] == _SCALED:
        sae.fold_activation_norm_scaling_factor(factor)
        config["normalize_activations"] = "none"
    if config["normalize_activations"] in (_SCALED, "covariance_whitening"):
        raise WorkbenchError(
            f"This SAE was trained on inputs normalised by {given.cfg.normalize_activations!r}, and that is "
            "not folded into its weights, so it would misread raw activations. Use the SAE that the end of "
            "training wrote, or call sae.fold_activation_norm_scaling_factor(factor) first."
        )
    if config.get("rescale_acts_by_decoder_norm"):
        sae.fold_W_dec_norm()
        config["rescale_acts_by_decoder_norm"] = False
    weights = _arrays(sae)
    if not all(np.isfinite(value).all() for value in weights.values()):
        raise WorkbenchError(f"The SAE {name} has NaN or infinite weights. Use an earlier checkpoint of it.")
    made_for = {"model": config["metadata"].get("model_name")}
    return Dictionary(
        provenance=provenance(made_for, data=None, options={"source": name}),
        notes=notes,
        config=config | {"device": "cpu"},
        weights=weights,
        log=pd.DataFrame(columns=["step", "loss", "unexplained", "l0", "dead"], dtype=float),
    )


def _arrays(sae: Any) -> dict[str, np.ndarray]:
    return {
        name: np.array(value.float().cpu().numpy(), order="C") for name, value in sae.state_dict().items()
    }
