"""SAELens's SAEs as dictionaries, and dictionaries as SAELens's SAEs."""

import copy
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from workbench.atoms.dictionary import CONFIG, WEIGHTS, Dictionary
from workbench.errors import WorkbenchError, suggest
from workbench.loading import load_result
from workbench.results.files import MANIFEST
from workbench.results.provenance import provenance

# Those that rebuild their own input as a sum of decoder rows. Transcoders and temporal SAEs do not.
_ADDITIVE = ("standard", "gated", "jumprelu", "topk", "abstopk", "matching_pursuit")
_MAX_CONFIG_BYTES = 2**20


def load_sae(source: Any, sae_id: str | None = None) -> Dictionary:
    """A dictionary from a folder, from a SAELens release and `sae_id`, or from a `sae_lens.SAE`.

    Every analysis calls this on its `dictionary` argument, so it takes a folder or an SAE as well.
    """
    if isinstance(getattr(source, "dictionary", source), Dictionary):
        return getattr(source, "dictionary", source)
    if not isinstance(source, str | os.PathLike):
        return _adopt(source, type(source).__name__)
    if sae_id is not None:
        return _adopt(_download(str(source), sae_id), f"{source}/{sae_id}")
    folder = Path(source).expanduser()
    if (folder / MANIFEST).is_file():
        return load_sae(load_result(folder))
    if not (folder / CONFIG).is_file() or not (folder / WEIGHTS).is_file():
        raise WorkbenchError(
            f"{source} is not a folder with {CONFIG} and {WEIGHTS}. Check the path; for a SAELens release, "
            "give its sae_id too, as in wb.load_sae('gpt2-small-res-jb', 'blocks.8.hook_resid_pre')."
        )
    return _adopt(_read(folder), folder.resolve().name)


def lens_config(config: dict[str, Any]) -> dict[str, Any]:
    """The whole of SAELens's config, with its defaults and its version spelled out."""
    from sae_lens import SAEConfig

    return SAEConfig.from_dict(config).to_dict()


def build_sae(config: dict[str, Any], weights: dict[str, np.ndarray], device: Any = "cpu") -> Any:
    from sae_lens import SAE

    # On the meta device nothing is drawn from the user's random stream.
    with _quiet(), torch.inference_mode(False):
        sae = SAE.from_dict(copy.deepcopy(config) | {"device": "meta"})
        sae.load_state_dict({name: torch.tensor(value) for name, value in weights.items()}, assign=True)
        return sae.to(device).eval()


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence SAELens's advice on weight processing, which the analyses check for themselves."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*This SAE has non-empty model_from_pretrained_kwargs")
        yield


def _download(release: str, sae_id: str) -> Any:
    from sae_lens import SAE
    from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

    known = get_pretrained_saes_directory()
    if release not in known and "/" not in release:
        raise WorkbenchError(f"SAELens knows no release {release!r}.{suggest(release, known)}")
    try:
        with _quiet():
            return SAE.from_pretrained(release, sae_id)
    except Exception as error:  # the hub, its HTTP client and each release's loader raise their own kinds
        raise WorkbenchError(
            f"Cannot load {sae_id!r} of the release {release!r}: {error} "
            "Check both names and the network, or download the SAE and give its folder."
        ) from error


def _read(folder: Path) -> Any:
    from sae_lens import SAE

    if (folder / CONFIG).stat().st_size > _MAX_CONFIG_BYTES:
        raise WorkbenchError(f"{folder / CONFIG} is over the limit of 1 MB, so it is not an SAE's config.")
    scaler = folder / "activation_scaler.json"
    try:
        with _quiet():
            sae = SAE.load_from_disk(folder, dtype="float32")
        # A checkpoint from the middle of a SAELens run keeps its input scale in a file of its own.
        factor = json.loads(scaler.read_bytes())["scaling_factor"] if scaler.is_file() else None
    except Exception as error:  # SAELens checks nothing, so a bad file fails in any way
        raise WorkbenchError(
            f"SAELens cannot open the SAE in {folder} ({type(error).__name__}: {error}). Copy it again; if "
            "it is a BatchTopK or Matryoshka SAE in training form, export it with save_inference_model."
        ) from error
    if factor is not None and sae.cfg.normalize_activations == "expected_average_only_in":
        sae.fold_activation_norm_scaling_factor(factor)
    return sae


def _adopt(given: Any, name: str) -> Dictionary:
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
    if given.cfg.normalize_activations in ("expected_average_only_in", "covariance_whitening"):
        raise WorkbenchError(
            f"This SAE was trained on inputs normalised by {given.cfg.normalize_activations!r}, and that is "
            "not folded into its weights, so it would misread raw activations. Use the SAE that the end of "
            "training wrote, or call sae.fold_activation_norm_scaling_factor(factor) first."
        )
    config = json.loads(json.dumps(given.cfg.to_dict(), default=str)) | {"dtype": "float32"}
    sae = build_sae(config, _arrays(given))
    if config.get("rescale_acts_by_decoder_norm"):
        sae.fold_W_dec_norm()
        config["rescale_acts_by_decoder_norm"] = False
    weights = _arrays(sae)
    if not all(np.isfinite(value).all() for value in weights.values()):
        raise WorkbenchError(f"The SAE {name} has NaN or infinite weights. Use an earlier checkpoint of it.")
    made_for = {"model": config["metadata"].get("model_name")}
    return Dictionary(
        provenance=provenance(made_for, data=None, options={"source": name}),
        config=config | {"device": "cpu"},
        weights=weights,
        log=pd.DataFrame(columns=["step", "loss", "unexplained", "l0", "dead"], dtype=float),
    )


def _arrays(sae: Any) -> dict[str, np.ndarray]:
    return {
        name: np.array(value.float().cpu().numpy(), order="C") for name, value in sae.state_dict().items()
    }
