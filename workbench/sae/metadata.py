"""What we take from SAELens: its modules, and what its list of releases knows that an SAE's files do not."""

import copy
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, suggest

_STREAM_SITE = re.compile(r"hook_(resid_\w+|attn_out|mlp_out|embed)$|^blocks\.\d+\.((attn|mlp)\.)?hook_out$")
_BLOCK_INPUT = re.compile(r"^blocks\.\d+\.hook_in$")
FIT = "workbench_fit"  # in the metadata: all that had to be read from the model
PROCESSING = "model_from_pretrained_kwargs"
# Before this version SAELens trained on models with transformer-lens's default weight processing.
_FIRST_UNPROCESSED = (3, 19, 2)
_DEFAULT_PROCESSING = dict.fromkeys(("fold_ln", "center_writing_weights", "fold_value_biases"), True)


@dataclass(frozen=True)
class Listing:
    """One SAE of a release. `release` is SAELens's record of it."""

    release: Any
    sae_id: str

    @property
    def path(self) -> str:
        return self.release.saes_map[self.sae_id]

    @property
    def overrides(self) -> dict[str, Any]:
        return self.release.config_overrides or {}


def on_hub(source: str, sae_id: str) -> Listing | None:
    """By a release's name, or by its repository and the SAE's folder in it."""
    if source in (known := _releases()):
        return Listing(known[source], sae_id)
    if "/" not in source:
        raise WorkbenchError(f"SAELens knows no release {source!r}.{suggest(source, known)}")
    within = (one for one in _listings() if one.release.repo_id.lower() == source.lower())
    return next((one for one in within if sae_id in (one.path, one.sae_id)), None)


def on_disk(folder: Path) -> Listing | None:
    """By the names of a folder within a clone of a release's repository, or within the hub's cache."""
    owners, place = {part.rpartition("--")[2] for part in folder.parts}, folder.as_posix()
    within = (one for one in _listings() if one.release.repo_id.rpartition("/")[2] in owners)
    return next((one for one in within if place.endswith(f"/{one.path}")), None)


def in_memory(neuronpedia_id: str | None) -> Listing | None:
    """By the one mark that SAELens leaves on an SAE which it loads from a release."""
    marked = _listings() if neuronpedia_id else ()
    return next((one for one in marked if one.release.neuronpedia_id[one.sae_id] == neuronpedia_id), None)


def as_trained(config: dict[str, Any], listing: Listing | None) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The config with its model and weight processing spelled out, and a note of what was inferred."""
    metadata, notes = dict(config["metadata"]), []
    version = metadata.get("sae_lens_training_version")
    if listing is not None:
        config = config | {key: value for key, value in listing.overrides.items() if key in config}
        metadata |= {key: value for key, value in listing.overrides.items() if key == PROCESSING}
        # Some loaders name the base model of a distilled one, and some releases that of a chat model.
        if not str(metadata.get("model_name")).startswith(listing.release.model):
            metadata["model_name"] = listing.release.model
    elif version and tuple(map(int, re.findall(r"\d+", str(version)))) < _FIRST_UNPROCESSED:
        metadata[PROCESSING] = _DEFAULT_PROCESSING | (metadata.get(PROCESSING) or {})
    elif not version and PROCESSING not in metadata:
        place = metadata.get("model_name"), metadata.get("hook_name")
        alike = (one for one in _listings() if (one.release.model, one.sae_id) == place)
        if like := next((one for one in alike if PROCESSING in one.overrides), None):
            metadata[PROCESSING] = like.overrides[PROCESSING]
            notes.append(
                "This SAE is too old to record its weight processing, and is given that of the release "
                f"{like.release.release}, for the same model and site: {metadata[PROCESSING]}. If it was "
                f"trained on other weights, set {PROCESSING} in its config."
            )
    return config | {"metadata": metadata}, tuple(notes)


def _releases() -> dict[str, Any]:
    from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

    return get_pretrained_saes_directory()


def _listings() -> Iterator[Listing]:
    return (Listing(release, sae_id) for release in _releases().values() for sae_id in release.saes_map)


def in_stream(site: str | None) -> bool:
    """Whether a site is the residual stream, or something that is added to it."""
    return bool(site and (_STREAM_SITE.search(site) or _BLOCK_INPUT.search(site)))


def build_sae(config: dict[str, Any], weights: dict[str, np.ndarray], device: Any = "cpu") -> Any:
    import torch
    from sae_lens import SAE

    # On the meta device nothing is drawn from the user's random stream.
    with quiet_saelens(), torch.inference_mode(False):
        sae = SAE.from_dict(copy.deepcopy(config) | {"device": "meta"})
        sae.load_state_dict({name: torch.tensor(value) for name, value in weights.items()}, assign=True)
        return sae.to(device).eval()


@contextmanager
def quiet_saelens() -> Iterator[None]:
    """Silence SAELens's advice on weight processing, which the analyses check for themselves."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*This SAE has non-empty model_from_pretrained_kwargs")
        yield
