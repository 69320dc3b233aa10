"""Models with known answers. Their norms' epsilon is so large that the norms do nothing."""

import functools

import torch
from sae_lens import StandardSAE, StandardSAEConfig

import workbench as wb
from tests import tiny

EDGE = "input->a1.h2<v>"
WIDTH = 32
MEAN, FIRST, SECOND, HIDDEN, SIGN, OUT = 0, 3, 7, 12, 20, 31
DECOYS = [14, 15, 16, 17]
SIDES = {"up": ["nurse", "teacher", "clerk", "queen"], "down": ["doctor", "pilot", "farmer", "king"]}
ENDINGS = ["said that", "was kind because", "met", "gave the book to"]
TEXTS = ["a book is so good and kind", "Mary and John met Tom and Anna"]
GATE, DECOY_GATE = 5, 11


def pairs():
    """One side's words go against 'person' and the other's against 'people', with the answers swapped."""
    stand_ins = {"up": ("person", " she", " he"), "down": ("people", " he", " she")}
    return wb.read_pairs(
        {
            "clean": f"The {word} {ending}",
            "corrupted": f"The {stand_ins[side][0]} {ending}",
            "answer": stand_ins[side][1],
            "wrong": stand_ins[side][2],
            "side": side,
        }
        for side, words in SIDES.items()
        for word in words
        for ending in ENDINGS
    )


@functools.cache
def model(through="edge"):
    """Only head 2 of layer 1 moves anything: it averages over positions, and writes she - he.

    Through the `edge`, it reads the word's axes FIRST, SECOND, HIDDEN and MEAN, in the shares 45, 20, 10 and
    25%. Through the `gate`, it reads only what gate GATE of MLP 0 writes. That gate is turned on by one
    side's words and off by the other's. DECOY_GATE is turned on by every word, and nothing reads it.
    """
    plain = tiny.hf_model("llama", rms_norm_eps=1e12, tie_word_embeddings=False)
    ids = {word: tiny.tokenizer().encode(f" {word}")[0] for word in tiny.WORDS.split()}
    embedding, (first, second) = plain.model.embed_tokens.weight, plain.model.layers
    with torch.no_grad():
        for weight in plain.parameters():
            weight.fill_(1e6 if weight.ndim == 1 else 0)
        embedding[:, MEAN] = 5
        embedding[ids["person"], SIGN], embedding[ids["people"], SIGN] = -2, 2
        for sign, words in zip((1, -1), SIDES.values(), strict=True):
            for number, word in enumerate(words):
                embedding[ids[word], [FIRST, SECOND, HIDDEN, MEAN]] += sign * (1 + number / 4)
                embedding[ids[word], DECOYS] = 1.5
                embedding[ids[word], SIGN] = 2 * sign
        plain.lm_head.weight[ids["she"], OUT] = 1
        second.self_attn.o_proj.weight[OUT, 16] = 1
        if through == "edge":
            shares = torch.tensor([0.45, 0.2, 0.1, 0.25])
            second.self_attn.v_proj.weight[16, [FIRST, SECOND, HIDDEN, MEAN]] = shares
        else:
            second.self_attn.v_proj.weight[16, 25] = 1
            first.mlp.up_proj.weight[:, MEAN] = 0.2
            first.mlp.gate_proj.weight[GATE, SIGN] = 1
            first.mlp.gate_proj.weight[DECOY_GATE, [DECOYS[0], MEAN]] = torch.tensor([2, -0.1])
            first.mlp.down_proj.weight[25, GATE] = first.mlp.down_proj.weight[26, DECOY_GATE] = 1
    return wb.load_model(plain, tokenizer=tiny.tokenizer(), device="cpu")


def dictionary(site="blocks.1.hook_resid_pre"):
    """Atom k is axis k upwards, and atom WIDTH + k the same axis downwards. None has the axis HIDDEN."""
    axes = torch.eye(WIDTH)
    axes[HIDDEN] = 0
    sae = StandardSAE(StandardSAEConfig(d_in=WIDTH, d_sae=2 * WIDTH))
    sae.W_dec.data = torch.cat([axes, -axes])
    sae.W_enc.data = sae.W_dec.data.T.clone()
    sae.cfg.metadata.hook_name = site
    return wb.load_sae(sae)
