"""Write a repair as a transformers folder or as a PEFT adapter. Neither needs this package to open."""

import json
import os
import re
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

from workbench.base.files import atomic_folder, files_in
from workbench.bias.repair.low_rank import LowRank
from workbench.errors import WorkbenchError
from workbench.models.copying import CONFIG, WEIGHTS, plain_copy, save_plain
from workbench.models.edits import edits_on
from workbench.models.families import MULTIMODAL
from workbench.models.hub import load_pretrained
from workbench.models.low_rank import like_weight, output_module
from workbench.models.model import Model
from workbench.models.placement import empty_model
from workbench.runtime import ranks

# It marks a folder as ours to overwrite, and lists the files that doing so removes.
_MARKER, _FORMAT = "repair.json", {"format": "circuit-workbench/repaired-model", "version": 1}
_TEXT_ONLY = "- The base model also reads images. This folder has only its language model.\n"


def save(
    model: Model, change: LowRank, card: str, path: str | os.PathLike[str], *, adapter: bool, overwrite: bool
) -> None:
    model.anatomy.require_no_hooks()
    for entered in edits_on(model.bridge).entered:
        raise WorkbenchError(
            f"The model is inside the {entered.edit.description}. Save the repair outside the `with` block."
        )

    def write() -> None:
        if model._checkpoint == os.path.abspath(os.path.expanduser(path)):
            raise WorkbenchError(f"{path} is the model that was repaired. Choose another folder.")
        with atomic_folder(path, overwrite=overwrite, marker=_MARKER) as folder:
            (_write_adapter if adapter else _write_merged)(model, change, folder)
            lost = _TEXT_ONLY * (not adapter and _is_multimodal(model))
            (folder / "README.md").write_text(card + lost, encoding="utf-8", errors="replace")
            (folder / _MARKER).write_text(json.dumps(_FORMAT | {"files": files_in(folder)}), encoding="utf-8")

    ranks.on_main(write, "saving the model")


def _is_multimodal(model: Model) -> bool:
    """Whether it is the text part of its checkpoint."""
    from transformers import AutoConfig

    name = model._checkpoint
    return (
        name is not None
        and load_pretrained(AutoConfig, name, revision=model.revision).model_type in MULTIMODAL
    )


def _paths(model: Model, change: LowRank) -> dict[str, str]:
    """Each changed matrix's module in the plain transformers model."""
    usual = dict(empty_model(model.config).named_parameters())
    wrapped = model.bridge.original_model.named_parameters(remove_duplicate=False)
    named = ((name.replace("._original_component", ""), weight) for name, weight in wrapped)
    paths = {id(weight): name.removesuffix(".weight") for name, weight in named if name in usual}
    return {matrix: paths[id(output_module(model, matrix).weight)] for matrix in change.reads}


@torch.no_grad()
def _write_merged(model: Model, change: LowRank, folder: Path) -> None:
    plain = plain_copy(model)
    for matrix, path in _paths(model, change).items():
        layer = plain.get_submodule(path)
        reads, writes = (like_weight(model, matrix, part[matrix]) for part in (change.reads, change.writes))
        (layer.weight.T if isinstance(layer, torch.nn.Linear) else layer.weight).addmm_(reads, writes)
    save_plain(plain, model, folder)


def _write_adapter(model: Model, change: LowRank, folder: Path) -> None:
    body = "model.language_model." if _is_multimodal(model) else "model."
    paths = {matrix: re.sub(r"^model\.", body, path) for matrix, path in _paths(model, change).items()}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model._checkpoint,
        "revision": model.revision if model._checkpoint else None,
        "target_modules": list(paths.values()),
        "r": change.rank,
        "lora_alpha": change.rank,  # so that the product is added as it is
        "fan_in_fan_out": not isinstance(output_module(model, next(iter(paths))), torch.nn.Linear),
        "inference_mode": True,
    }
    arrays = {
        f"base_model.model.{path}.{name}.weight": np.ascontiguousarray(part[matrix].T)
        for matrix, path in paths.items()
        for name, part in (("lora_A", change.reads), ("lora_B", change.writes))
    }
    (folder / CONFIG).write_text(json.dumps(settings, indent=1) + "\n", encoding="utf-8")
    (folder / WEIGHTS).write_bytes(safetensors.numpy.save(arrays, {"format": "pt"}))
    if model.tokenizer is not None:
        model.tokenizer.save_pretrained(folder)
