"""The SAEs that EleutherAI's sparsify saves, in SAELens's terms.

A run's folder holds a `config.json`, and a folder for each SAE, named after the module whose output it
rebuilds. With several seeds, each SAE lies one level further down, in `seedN`.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file

from workbench.errors import WorkbenchError
from workbench.models.sites import is_module_name

WEIGHTS, RUN = "sae.safetensors", "config.json"
_NAMES = {"encoder.weight": "W_enc", "encoder.bias": "b_enc", "W_dec": "W_dec", "b_dec": "b_dec"}


def module_folder(folder: Path) -> Path:
    return folder.parent if re.fullmatch(r"seed\d+", folder.name) else folder


def read_sparsify(
    folder: Path, settings: dict[str, Any], run: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A config and weights, from the SAE's own `settings` and those of its `run`, which may be empty."""
    stored = load_file(folder / WEIGHTS)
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
