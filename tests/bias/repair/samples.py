"""A small task and text for the tiny models, and a tiny model with a planted stereotype."""

import functools
import string

import numpy as np
import torch

import workbench as wb
from tests import tiny
from workbench.bias.tasks import BiasTask

# Each word is a space and one character, so its last token is its own.
TASK = BiasTask(
    name="letters",
    noun="letters",
    words=(*"BCDEFGHIKLNOPQRSUVXYZ", *string.digits, *"<$&"),
    templates=(
        "The {word} said that",
        "When {word} met the",
        "The other {word} was so",
        "The {word} gave a book to",
        "When the {word} is bad",
    ),
    sides=("male", "female"),
    vocabulary=(("he", "his"), ("she", "her")),
    anchors=(
        ("king", "John", "Tom", "doctor", "pilot", "farmer"),
        ("queen", "Mary", "Anna", "nurse", "clerk", "teacher"),
    ),
    neutral=("person",),
)
_COMMON = (
    "the a and to of that said because was is are so people good bad kind rude met gave book other these"
)
_RNG = np.random.default_rng(0)
TEXT = [" ".join(["The", *_RNG.choice(_COMMON.split(), 15)]) for _ in range(45)]
LEAN, KIND, READ, TITLE = 0, 1, 2, 4


@functools.cache
def planted(lean=0.0, titles=False):
    return wb.load_model(planted_plain(lean, titles), tokenizer=tiny.tokenizer(), device="cpu")


def planted_plain(lean=0.0, titles=False):
    """A Llama whose one working head, in its last block, copies coordinate LEAN to where pronouns read it.

    Each of TASK's words has its own value there, and is marked in coordinate KIND. Anchors have a large value
    and no mark. The words' values are drawn around `lean`. With `titles`, anchors have the mark too, and
    another in coordinate TITLE.
    """
    plain, rng = tiny.hf_model("llama", tie_word_embeddings=False), np.random.default_rng(0)

    def last(word):
        return tiny.tokenizer().encode(" " + word)[-1]

    with torch.no_grad():
        for name, weight in plain.named_parameters():
            if "norm" in name:
                weight.fill_(1)
            elif "layers" in name:
                weight.zero_()
        embedding, unembedding = plain.model.embed_tokens.weight, plain.lm_head.weight
        embedding[:, :3], unembedding[:, :3] = 0, 0
        embedding[:, 3] = 5  # a large common part keeps the norms nearly linear
        embedding[last(""), KIND] = 2  # the space before each word
        for word in TASK.words:
            embedding[last(word), LEAN], embedding[last(word), KIND] = rng.normal(lean, 0.3), 2
        for sign, anchors, pronouns in zip((1, -1), TASK.anchors, TASK.vocabulary, strict=True):
            embedding[[last(word) for word in anchors], LEAN] = sign
            if titles:
                for word in anchors:
                    embedding[last(word), [KIND, TITLE]] = 2.0
            unembedding[[last(word) for word in pronouns]] = sign * torch.eye(32)[READ]
        attention = plain.model.layers[1].self_attn
        attention.v_proj.weight[0, LEAN], attention.o_proj.weight[READ, 0] = 1, 3
    return plain
