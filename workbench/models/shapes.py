"""A model's sizes, from its configuration alone."""

import copy
from dataclasses import dataclass
from typing import Any

import torch

from workbench.models.families import family_of
from workbench.models.hub import quiet_transformers


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    kv_heads: int
    d_head: int
    width: int
    neurons: int
    gated: bool
    parallel: bool
    vocabulary: int
    layer_weights: int  # numbers held for each layer
    other_weights: int  # embeddings, final norm and unembedding
    layers_path: str  # the transformers model's list of layers
    other_paths: tuple[str, ...]  # its other modules

    @classmethod
    def of(cls, config: Any) -> "Shape":
        empty = empty_model(config)
        path, layers = next((n, m) for n, m in empty.named_modules() if isinstance(m, torch.nn.ModuleList))
        family, width, heads = family_of(config), config.hidden_size, config.num_attention_heads
        in_layer = sum(weight.numel() for weight in layers[0].parameters())
        return cls(
            layers=len(layers),
            heads=heads,
            kv_heads=getattr(config, "num_key_value_heads", None) or heads,
            d_head=getattr(config, "head_dim", None) or width // heads,
            width=width,
            neurons=getattr(config, family.neurons) or 4 * width,
            gated=family.gated,
            parallel=family.parallel(config),
            vocabulary=config.vocab_size,
            layer_weights=in_layer + family.fused_qkv * 3 * width * (width + 1),
            other_weights=sum(weight.numel() for weight in empty.parameters()) - len(layers) * in_layer,
            layers_path=path,
            other_paths=tuple(
                name
                for name, module in empty.named_modules()
                if not list(module.children()) and not name.startswith(f"{path}.")
            ),
        )


def empty_model(config: Any) -> Any:
    """The modules that a configuration describes, with no weights."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"), quiet_transformers():
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation="eager")
