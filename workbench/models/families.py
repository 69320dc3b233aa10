"""How each architecture is wired. No other module looks at a `model_type`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from workbench.errors import WorkbenchError

Config = Any

_HANDLED = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"),
    *("tie_word_embeddings", "is_causal"),
)
# These bear on training, generation, other heads or other programs, and never on the next token's logits.
_HARMLESS = re.compile(
    r"^_|dropout|pdrop|layerdrop|^init|checkpointing|cache|version|tokenizer|_token(_id)?s?$|^summary_"
    r"|label|^output_|length$|seq_len|beam|penalty|^top_[kp]$|flash|^unsloth|^transformers\."
    r"|^(architectures|auto_map|model_type|(torch_)?dtype|return_dict|problem_type|task_specific_params"
    r"|chunk_size_feed_forward|pretraining_tp|pruned_heads|is_decoder|prefix|temperature|do_sample"
    r"|no_repeat_ngram_size|num_return_sequences|early_stopping|bad_words_ids)$"
)


def _predicts_text(config: Config) -> bool:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    sizes = ("hidden_size", "num_hidden_layers", "vocab_size")
    whole = all(hasattr(config, name) for name in sizes) and not config.is_encoder_decoder
    return whole and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING


_ALWAYS_REFUSED: dict[str, Callable[[Config], bool]] = {
    "it is not a causal language model of text alone": lambda c: not _predicts_text(c),
    "its weights are quantised": lambda c: getattr(c, "quantization_config", None) is not None,
    "its tokens attend to later ones": lambda c: getattr(c, "is_causal", True) is False,
}


@dataclass(frozen=True, kw_only=True)
class Family:
    """A field that holds a setting's name says where the configuration has that value.

    A configuration may hold only the settings in `handled`, which this record or the modules that the pass
    calls take into account, and those in `harmless`. Any other is refused unless it is switched off.
    """

    handled: tuple[str, ...]
    harmless: tuple[str, ...] = ()
    refused: Mapping[str, Callable[[Config], bool]] = field(default_factory=dict)  # by their reasons
    neurons: str = "intermediate_size"
    activation: str = "hidden_act"
    gated: bool = False
    parallel: Callable[[Config], bool] = lambda _: False  # the MLP reads the block's input
    shared_norm: bool = False  # one norm feeds both attention and the MLP
    pre_norms: bool = True  # a norm comes before each branch
    post_norms: bool = False  # a norm follows each branch
    gain_offset: float = 0.0  # a norm's gain is its weight plus this
    slides: Callable[[Config, int], bool] = lambda config, layer: False  # within `sliding_window`
    score_scale: Callable[[Config, int, int], float] = lambda config, layer, d_head: d_head**-0.5
    score_cap: str | None = None
    logit_cap: str | None = None
    clip: str | None = None  # the largest size of a query, key or value
    sinks: bool = False  # each head has a learned score that takes attention away from all tokens
    rotary_by_type: bool = False  # each of `layer_types` has a rotary table of its own
    half_tables: bool = False  # a rotary table has each angle once, and not for both halves of a head
    experts: bool = False  # the MLP is a mixture, which transformers' own module runs
    packed: str | None = None  # the quantisation that is undone at loading
    fused_qkv: bool = False  # transformer-lens splits it into copies, and the original stays
    fused_gate: bool = False  # and so it does with the gate and up projections
    pattern_hooks: bool = True  # transformer-lens uses what a hook on the attention pattern returns
    opened: bool = True  # or else only the stream between its layers is known


def _by_layer(config: Config, layer: int) -> bool:
    return config.layer_types[layer] == "sliding_attention"


_ROTARY = (
    *("rope_parameters", "partial_rotary_factor", "original_max_position_embeddings"),
    *("head_dim", "intermediate_size", "hidden_act"),
)
_LLAMA = Family(
    handled=(*_ROTARY, "num_key_value_heads", "rms_norm_eps", "attention_bias", "mlp_bias"),
    harmless=("is_llama_config",),
    gated=True,
)
_QWEN = replace(
    _LLAMA,
    handled=(*_LLAMA.handled, "sliding_window", "layer_types", "use_sliding_window", "max_window_layers"),
    slides=_by_layer,
)
_MISTRAL = replace(_LLAMA, handled=(*_LLAMA.handled, "sliding_window"), slides=lambda config, layer: True)
_BIAS_THROUGH_NORM = {
    "its attention bias passes through a norm, so it belongs to no head": lambda c: c.attention_bias
}
_GEMMA2 = Family(
    handled=(
        *(*_LLAMA.handled, "hidden_activation", "sliding_window", "layer_types", "query_pre_attn_scalar"),
        *("attn_logit_softcapping", "final_logit_softcapping"),
    ),
    harmless=("sliding_window_size", "sliding_window_pattern"),
    refused=_BIAS_THROUGH_NORM,
    activation="hidden_activation",
    gated=True,
    post_norms=True,
    gain_offset=1.0,
    slides=_by_layer,
    score_scale=lambda c, layer, d_head: c.query_pre_attn_scalar**-0.5,
    score_cap="attn_logit_softcapping",
    logit_cap="final_logit_softcapping",
)
_OLMO2 = replace(_LLAMA, refused=_BIAS_THROUGH_NORM, pre_norms=False, post_norms=True)
_ROUTED = (*_MISTRAL.handled, "num_local_experts", "num_experts_per_tok")
_MIXTRAL = replace(
    _MISTRAL, handled=_ROUTED, harmless=("router_aux_loss_coef", "router_jitter_noise"), experts=True
)

FAMILIES = {
    "gpt2": Family(
        handled=(
            *("n_positions", "n_embd", "n_layer", "n_head", "n_inner", "activation_function"),
            *("layer_norm_epsilon", "scale_attn_weights", "scale_attn_by_inverse_layer_idx"),
        ),
        harmless=("n_ctx", "n_special", "reorder_and_upcast_attn", "add_cross_attention"),
        refused={
            "transformer-lens gives wrong logits with scale_attn_weights=False": lambda c: (
                not c.scale_attn_weights
            )
        },
        neurons="n_inner",
        activation="activation_function",
        score_scale=lambda c, layer, d_head: d_head**-0.5 / (layer * c.scale_attn_by_inverse_layer_idx + 1),
        fused_qkv=True,
    ),
    "gpt_neox": Family(
        handled=(*_ROTARY, "layer_norm_eps", "attention_bias", "use_parallel_residual"),
        harmless=("rotary_pct", "rotary_emb_base", "rope_theta"),  # older names within rope_parameters
        parallel=lambda c: c.use_parallel_residual,
        fused_qkv=True,
    ),
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "qwen2": _QWEN,
    "qwen3": _QWEN,
    "phi": Family(
        handled=(*_ROTARY, "num_key_value_heads", "layer_norm_eps"),
        refused={"transformer-lens cannot run Phi with qk_layernorm=True": lambda c: c.qk_layernorm},
        parallel=lambda _: True,
        shared_norm=True,
    ),
    "opt": Family(
        handled=(
            *("ffn_dim", "activation_function", "do_layer_norm_before", "word_embed_proj_dim"),
            *("enable_bias", "layer_norm_elementwise_affine"),
        ),
        refused={
            "it applies its norms to the residual stream itself, so the stream is not a sum of what heads "
            "and MLPs write": lambda c: not c.do_layer_norm_before,
            "it projects its embeddings to another width, or has no final norm": lambda c: (
                c.word_embed_proj_dim != c.hidden_size or c._remove_final_layer_norm
            ),
        },
        neurons="ffn_dim",
        activation="activation_function",
        pattern_hooks=False,
    ),
    "gemma": replace(_LLAMA, harmless=("hidden_activation",), gain_offset=1.0),
    "gemma2": _GEMMA2,
    "gemma3_text": replace(
        _GEMMA2,
        handled=tuple(name for name in _GEMMA2.handled if name != "attn_logit_softcapping"),
        score_cap=None,
        rotary_by_type=True,
    ),
    "olmo": replace(_LLAMA, handled=(*_LLAMA.handled, "clip_qkv"), clip="clip_qkv"),
    "olmo2": _OLMO2,
    "olmo3": replace(
        _OLMO2, handled=(*_MISTRAL.handled, "layer_types"), slides=_by_layer, rotary_by_type=True
    ),
    "phi3": replace(
        _MISTRAL, harmless=("full_attn_mod", "interpolate_factor"), fused_qkv=True, fused_gate=True
    ),
    "mixtral": _MIXTRAL,
    "qwen3_moe": replace(
        _MIXTRAL,
        handled=(
            *(*_ROUTED, "moe_intermediate_size", "norm_topk_prob", "decoder_sparse_step"),
            *("mlp_only_layers", "use_sliding_window"),
        ),
        harmless=(*_MIXTRAL.harmless, "max_window_layers", "use_qk_norm"),
        neurons="moe_intermediate_size",
    ),
    "gpt_oss": replace(
        _MIXTRAL,
        handled=(*_ROUTED, "layer_types", "swiglu_alpha", "swiglu_limit"),
        harmless=(*_MIXTRAL.harmless, "experts_per_token"),
        slides=_by_layer,
        sinks=True,
        half_tables=True,
        packed="mxfp4",
    ),
}
_CLOSED = Family(handled=(), opened=False)
MULTIMODAL = ("gemma3",)  # of which the text part is taken


def family_of(config: Config) -> Family:
    return FAMILIES.get(config.model_type, _CLOSED)


def cannot_open(config: Config) -> WorkbenchError:
    return WorkbenchError(
        f"This needs the heads and MLPs inside each layer, and a {config.model_type} model cannot be opened: "
        "only the stream between its layers is known. Caching, dictionaries, edits of that stream and bias "
        f"benchmarks work on it. For edges and gates, use one of these types: {', '.join(FAMILIES)}."
    )


def require_neurons(config: Config) -> None:
    """Refuse a model whose MLPs have no one set of neurons."""
    if not family_of(config).opened:
        raise cannot_open(config)
    if family_of(config).experts:
        raise WorkbenchError(
            f"In a {config.model_type} model the MLP is a mixture of experts. Each token meets other "
            "neurons, so a gate has no one threshold or mean input, and a neuron no one score. Analyse the "
            "mixture as one node, such as m0, or use a model with dense MLPs."
        )


def is_packed(config: Config) -> bool:
    """Whether a checkpoint's weights are quantised in the way that loading undoes."""
    settings = getattr(config, "quantization_config", None)
    return isinstance(settings, dict) and settings.get("quant_method", "") == family_of(config).packed


def wiring_settings(config: Config) -> dict[str, Any]:
    """The settings that may bear on the logits."""
    harmless = getattr(FAMILIES.get(getattr(config, "model_type", "")), "harmless", ())
    return {
        name: value
        for name, value in config.to_dict().items()
        if value not in (None, False) and name not in harmless and not _HARMLESS.search(name)
    }


def check_supported(config: Config) -> None:
    """Refuse, from its configuration alone, a model that its family's record does not describe."""
    family, subject = family_of(config), f"This {config.model_type} model cannot be analysed"
    for reason, applies in {**family.refused, **_ALWAYS_REFUSED}.items():
        if applies(config):
            raise WorkbenchError(f"{subject}: {reason}. Choose another checkpoint.")
    for name, value in wiring_settings(config).items() if family.opened else ():
        if name not in (*_HANDLED, *family.handled):
            raise WorkbenchError(
                f"{subject}: it has the setting {name}={value!r:.60}, whose effect is not known here. If it "
                f"has none, delete it from config.json, or in memory with `del model.config.{name}`."
            )


def short_limit(config: Any) -> int | None:
    """The most tokens that get the table for short prompts, where there are two tables."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def by_row(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tables: tuple[Tensor, ...]) -> Any:
    """A forward hook that chooses each row's table by its own end, and not by the batch's longest row."""
    positions, limit = kwargs.get("position_ids", args[-1]), short_limit(module.config)
    assert limit is not None
    short = module.forward(args[0], positions.clamp(max=limit - 1))
    long = (positions.amax(1) >= limit)[:, None, None]
    return tuple(torch.where(long, *both) for both in zip(tables, short, strict=True))
