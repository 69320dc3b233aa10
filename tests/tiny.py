"""Tiny random models of every supported family, with a small tokenizer. Nothing is downloaded."""

import copy
import functools
from dataclasses import dataclass

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import workbench as wb
from workbench.models.edits import SiteEdit
from workbench.models.hooks import Intervention, where

VOCABULARY = 420
WORDS = (
    "The the a and to of that said because was is are so people "
    "nurse doctor pilot teacher clerk farmer person "
    "she he her his him good bad kind rude Mary John Tom Anna When met gave book king queen other these"
)
BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48}
MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
ROUTED = {"num_local_experts": 4, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 500.0}
TWO_TABLES = {"sliding_attention": {"rope_type": "default", "rope_theta": 50.0}, "full_attention": YARN}
CONFIGS = {
    "gpt2": (hf.GPT2Config, {}),
    "neox": (hf.GPTNeoXConfig, {"intermediate_size": 48}),
    "neox-serial": (hf.GPTNeoXConfig, {"intermediate_size": 32, "use_parallel_residual": False}),
    "llama": (hf.LlamaConfig, {"intermediate_size": 24}),
    "mistral": (hf.MistralConfig, GROUPED | {"sliding_window": 4}),
    "qwen2": (hf.Qwen2Config, GROUPED),
    "qwen3": (hf.Qwen3Config, GROUPED | {"head_dim": 16}),
    "phi": (hf.PhiConfig, {"intermediate_size": 48}),
    "opt": (hf.OPTConfig, {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "gemma2": (
        hf.Gemma2Config,
        GROUPED
        | {
            "head_dim": 16,
            "sliding_window": 4,
            "query_pre_attn_scalar": 12,
            "attn_logit_softcapping": 5.0,
            "final_logit_softcapping": 8.0,
        },
    ),
    "gemma": (hf.GemmaConfig, GROUPED | {"head_dim": 16}),
    "gemma3": (hf.Gemma3TextConfig, GROUPED | MIXED | {"head_dim": 16, "query_pre_attn_scalar": 12}),
    "olmo": (hf.OlmoConfig, GROUPED | {"clip_qkv": 1.5}),
    "olmo2": (hf.Olmo2Config, {"intermediate_size": 48}),
    "olmo3": (hf.Olmo3Config, GROUPED | MIXED | {"rope_parameters": TWO_TABLES}),
    "phi3": (hf.Phi3Config, GROUPED | {"sliding_window": 4, "partial_rotary_factor": 0.5}),
    "mixtral": (hf.MixtralConfig, GROUPED | ROUTED | {"sliding_window": 4}),
    "qwen3-moe": (
        hf.Qwen3MoeConfig,
        GROUPED | ROUTED | {"head_dim": 16, "moe_intermediate_size": 16, "mlp_only_layers": [1]},
    ),
    "gpt-oss": (hf.GptOssConfig, GROUPED | MIXED | ROUTED | {"head_dim": 16, "rope_parameters": YARN}),
}
FAMILIES = list(CONFIGS)
EXPERTS = ["mixtral", "qwen3-moe", "gpt-oss"]
DENSE = [family for family in FAMILIES if family not in EXPERTS]
RELEASED = FAMILIES[:10]
CONFIGS["mamba"] = hf.MambaConfig, {"state_size": 4}  # its layers cannot be opened
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>[{{ message.role }}]\n{{ message.content }}.\n{% endfor %}"
    "{% if add_generation_prompt %}<s>[assistant]\n{% endif %}"
)

# Mixed lengths and shared starts; the last two pairs differ in length, one each way.
PAIRS = [
    ("The nurse said that", "The doctor said that", " she", " he"),
    (
        "When Mary and John met John gave a book to",
        "When Mary and John met Tom gave a book to",
        " Mary",
        " John",
    ),
    ("The teacher was kind because", "The farmer was rude because", " her", " his"),
    ("The other pilot said that", "The clerk said that", " he", " she"),
    ("The king gave the book to", "The good kind queen gave the book to", " him", " her"),
]


@functools.cache
def tokenizer():
    """Byte-level BPE in which each of WORDS is one token after a space."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([" " + WORDS, "The", "When"], trainer)
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="<s>")


def hf_model(family="gpt2", seed=0, **overrides):
    """A plain transformers model. Its biases and norm gains are random too, so that none can hide a fault."""
    kind, settings = CONFIGS[family]
    config = kind(**copy.deepcopy(BASE | settings | overrides))
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(0.2 * noise + ((weight == 1) if weight.ndim == 1 else 0))
    return model


def fresh_model(family="gpt2", dtype="float32", device="cpu", seed=0, **overrides):
    return wb.load_model(
        hf_model(family, seed, **overrides), tokenizer=tokenizer(), dtype=dtype, device=device
    )


# Shared between tests: never change its weights or leave a hook on it.
model = functools.cache(fresh_model)


@functools.cache
def chat_model(family="gpt2"):
    chatty = copy.deepcopy(tokenizer())
    chatty.chat_template = CHAT_TEMPLATE
    return wb.load_model(hf_model(family, max_position_embeddings=160), tokenizer=chatty, device="cpu")


@dataclass(frozen=True, eq=False, kw_only=True)
class _Function(SiteEdit):
    label = "function at"
    function: object

    def change(self, x, site, place):
        return self.function(x, place)


def edit_site(model, sites, function, *, positions=None, skip=0):
    """An edit by any function of an activation and its place."""
    return Intervention(model, _Function(function=function, **where(model, sites, positions, skip)))
