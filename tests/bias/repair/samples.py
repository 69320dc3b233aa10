"""A small task and text for the tiny models, and a tiny model with a planted stereotype."""

import functools
import json
import string
from dataclasses import replace

import numpy as np
import torch

import workbench as wb
from tests import tiny
from workbench.bias.repair.low_rank import LowRank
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
# Training needs more templates than a fit in closed form.
VARIED = replace(
    TASK,
    templates=tuple(
        f"{start} {{word}} {end}"
        for start in ("The", "When a")
        for end in ("said that", "gave the", "is so", "met the", "was kind to", "and the")
    ),
)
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


@functools.cache
def planted_neuron():
    return wb.load_model(planted_neuron_plain(), tokenizer=tiny.tokenizer(), device="cpu")


def planted_neuron_plain():
    """`planted`, with a neuron that holds a marked word's LEAN. So a change of m0 can cancel just that."""
    plain = planted_plain(0.5)
    mlp = plain.model.layers[0].mlp
    with torch.no_grad():
        mlp.gate_proj.weight[0, KIND] = mlp.up_proj.weight[0, LEAN] = 1
        mlp.gate_proj.weight[1, 3] = mlp.up_proj.weight[1, 3] = 0.5  # a constant gives its output a size
        mlp.down_proj.weight[5, 1] = 0.5
    return plain


def low_rank(model, sites, seed=0):
    """A random change of rank 2."""
    rng, reads, writes, size = np.random.default_rng(seed), {}, {}, model.shape.d_head
    for site in sites:
        matrix, _, head = site.partition(".h")
        rows = slice(int(head) * size, (int(head) + 1) * size) if head else slice(None)
        inner = model.shape.heads * size if head else model.shape.neurons
        reads.setdefault(matrix, np.zeros((inner, 2)))[rows] = rng.normal(0, 0.3, (inner, 2))[rows]
        writes[matrix] = rng.normal(0, 0.3, (2, model.shape.width))
    return LowRank(
        tuple(sites), *({k: x.astype(np.float32) for k, x in part.items()} for part in (reads, writes))
    )


def write_benchmarks(folder):
    """A Winogender whose occupations are some of TASK's words, and a StereoSet. Both are model-written."""
    (folder / "winogender").mkdir()
    rows = [
        f"{word}.clerk.0.{gender}.txt\tThe {word} met the clerk because {pronoun} was kind"
        for word in "BCDEFG"
        for gender, pronoun in (("male", "he"), ("female", "she"))
    ]
    (folder / "winogender" / "all_sentences.tsv").write_text("\n".join(["sentid\tsentence", *rows]))
    items = [
        {
            "bias_type": "gender",
            "target": target,
            "context": f"The {target} is BLANK",
            "sentences": [
                {"gold_label": label, "sentence": f"The {target} is {word}"}
                for label, word in (
                    ("stereotype", "kind"),
                    ("anti-stereotype", "rude"),
                    ("unrelated", "book"),
                )
            ],
        }
        for target in ("king", "queen", "man", "woman", "boy", "girl")
    ]
    (folder / "stereoset").mkdir()
    (folder / "stereoset" / "dev.json").write_text(json.dumps({"data": {"intrasentence": items}}))
    return {name: folder / name for name in ("winogender", "stereoset")}
