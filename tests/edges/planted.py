"""A one-layer GPT-2 in which head 0 copies the third token, and nothing else does anything."""

import functools

import torch

import workbench as wb
from tests import tiny

WORDS = ["nurse", "doctor", "pilot", "teacher", "clerk", "farmer", "king", "queen", "book"]
PAIRS = [
    {
        "clean": f"The {word} said that",
        "corrupted": f"The {other} said that",
        "answer": f" {word}",
        "wrong": f" {other}",
        "template": "The {noun} said that",
    }
    for word, other in zip(WORDS, WORDS[1:] + WORDS[:1], strict=True)
]


@functools.cache
def copier(sign=1, previous=False):
    """The first 48 directions hold the token, and the next 16 its position. Head 1 writes nothing.

    With `previous`, head 0 looks one token back from wherever it is.
    """
    module = tiny.hf_model(hidden_size=128, num_attention_heads=2, num_hidden_layers=1)
    body, (block,) = module.transformer, module.transformer.h
    tokens = torch.randn(tiny.VOCABULARY, 48, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        for name, weight in module.named_parameters():
            weight.fill_(float("ln_" in name and "weight" in name))
        body.wte.weight[:, :48] = torch.nn.functional.normalize(tokens - tokens.mean(1, keepdim=True))
        body.wpe.weight[:16, 48:64] = torch.eye(16)
        reads, query = block.attn.c_attn.weight, block.attn.c_attn.bias
        query[0] = query[64] = 8
        reads[48 + 2, 128] = reads[48 + 2, 128 + 64] = 1
        if previous:
            query[0] = reads[48 + 2, 128] = 0
            reads[49:64, :15], reads[48:63, 128 : 128 + 15] = 2 * torch.eye(15), torch.eye(15)
        reads[:48, 256 : 256 + 48] = reads[:48, 256 + 64 : 256 + 112] = torch.eye(48)
        block.attn.c_proj.weight[:48, :48] = sign * torch.eye(48)
    return wb.load_model(module, tokenizer=tiny.tokenizer(), device="cpu")
