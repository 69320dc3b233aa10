"""The same architecture with the random weights that training would start from."""

import copy

import torch

from workbench.models.hub import quiet_transformers
from workbench.models.loading import load_model
from workbench.models.model import Model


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
