"""Make transformer-lens's own tools right on our bridge, whose norms are not folded into the weights."""

import copy
from typing import Any

from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.utilities import Slice

from workbench.errors import WorkbenchError
from workbench.inputs.prompts import wants_bos
from workbench.models.anatomy import read_anatomy
from workbench.models.families import short_limit


class Cache(ActivationCache):
    """Its tools take a norm's gain to be in the next weights. Here it is applied with the norm's scale."""

    def apply_ln_to_stack(
        self,
        residual_stack: Tensor,
        layer: int | None = None,
        mlp_input: bool = False,
        pos_slice: Any = None,
        batch_slice: Any = None,
        has_batch_dim: bool = True,
        recompute_ln: bool = False,
    ) -> Tensor:
        scaled = super().apply_ln_to_stack(
            residual_stack, layer, mlp_input, pos_slice, batch_slice, has_batch_dim, recompute_ln
        )
        whole = recompute_ln and layer in (None, -1, self.model.cfg.n_layers)  # the norm itself has run
        return scaled if whole else scaled * self._gain(layer, mlp_input).to(scaled)

    def _stack_neuron_results_apply_ln_projected(
        self, layer: int, pos_slice: Slice, neuron_slice: Slice, project_2d: Tensor, mlp_input: bool = False
    ) -> Tensor:
        onto = project_2d * self._gain(layer, mlp_input).to(project_2d)[:, None]
        return super()._stack_neuron_results_apply_ln_projected(
            layer, pos_slice, neuron_slice, onto, mlp_input
        )

    def apply_slice_to_batch_dim(self, batch_slice: Any) -> ActivationCache:
        part = super().apply_slice_to_batch_dim(batch_slice)
        part.__class__ = Cache
        return part

    def _gain(self, layer: int | None, mlp_input: bool) -> Tensor:
        anatomy = read_anatomy(self.model, self.model.original_model.config)
        if layer is None or layer in (-1, anatomy.layers):
            return anatomy.final_norm.gain
        return (anatomy.blocks[layer].mlp_norm if mlp_input else anatomy.blocks[layer].attn_norm).gain


class Bridge(TransformerBridge):
    def forward(self, input: Any, *args: Any, **kwargs: Any) -> Any:
        """Where rotary tables depend on length, a row's padding must add none."""
        if short_limit(self.original_model.config) and not {"position_ids", "past_key_values"} & set(kwargs):
            if isinstance(input, list) and len(input) > 1 and kwargs.get("attention_mask") is None:
                sides = {name: kwargs.get(name) for name in ("prepend_bos", "padding_side")}
                input, kwargs["attention_mask"] = self._to_tokens_and_mask(input, **sides)
            if (mask := kwargs.get("attention_mask")) is not None and mask.ndim == 2:
                kwargs["position_ids"] = (mask.long().cumsum(1) - 1).clamp(min=0)
        return super().forward(input, *args, **kwargs)

    def run_with_cache(self, *args: Any, **kwargs: Any) -> Any:
        output, cache = super().run_with_cache(*args, **kwargs)
        if isinstance(cache, ActivationCache):
            cache.__class__ = Cache
        return output, cache

    def all_composition_scores(self, mode: str) -> Any:
        if not getattr(self, "_weights_processed", False):
            raise WorkbenchError(
                "Composition scores take the norms to be folded into the weights, and this model's are "
                "not. Load a second copy and call its bridge.enable_compatibility_mode(), or score the "
                "same paths on your prompts with wb.attribute."
            )
        return super().all_composition_scores(mode)


def equip(bridge: Any, tokenizer: Any) -> None:
    """Let a bridge take text, and give it the tokens that `Model.encode` gives.

    transformer-lens's own way fetches the tokenizer again, which loses tokens that were added in memory.
    """
    bridge.__class__ = Bridge
    if tokenizer is None:
        return
    own = copy.deepcopy(tokenizer)
    own.pad_token = own.pad_token or own.eos_token or own.bos_token
    bridge._tokenizer, ids = own, own.encode("a")
    bridge.cfg.tokenizer_prepends_bos = len(ids) > 1 and ids[0] == own.bos_token_id
    bridge.cfg.tokenizer_appends_eos = len(ids) > 1 and ids[-1] == own.eos_token_id
    bridge.cfg.default_prepend_bos = own.bos_token is not None and wants_bos(own, None)
