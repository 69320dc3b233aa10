import pytest
import torch

import workbench as wb
from tests import tiny


@pytest.fixture(scope="session")
def many_pairs():
    subjects = ["nurse", "doctor", "pilot", "teacher", "clerk", "farmer", "king", "queen"]
    endings = ["said that", "was kind because", "gave the book to", "met Mary and"]
    return wb.read_pairs(
        [(f"The {word} {end}", f"The person {end}", " she", " he") for end in endings for word in subjects]
    )


@pytest.fixture(scope="session")
def planted():
    """A model in which only head 2 of layer 1 moves anything between positions, and no MLP writes.

    Its attention is uniform, so the behaviour is exactly input->a1.h2<v> followed by a1.h2->logits.
    """
    plain = tiny.hf_model("llama")
    with torch.no_grad():
        for number, layer in enumerate(plain.model.layers):
            layer.mlp.down_proj.weight.zero_()
            layer.self_attn.q_proj.weight.zero_()
            layer.self_attn.k_proj.weight.zero_()
            layer.self_attn.o_proj.weight.mul_((torch.arange(32) // 8 == 2) * number)
    return wb.load_model(plain, tokenizer=tiny.tokenizer(), device="cpu")


@pytest.fixture(scope="session")
def planted_pairs():
    endings = [
        "said that",
        "was kind because",
        "gave the book to",
        "met Mary and",
        "is so",
        "said so",
        "was the",
        "met",
    ]
    return wb.read_pairs([(f"The nurse {end}", f"The pilot {end}", " she", " he") for end in endings])
