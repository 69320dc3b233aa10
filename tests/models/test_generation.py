"""A batch of prompts gets what each would get alone."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from scipy import stats

import workbench as wb
from tests import tiny
from tests.edits.kinds import KINDS, inside

PROMPTS = ["The nurse said that", "The king gave the book to", "The pilot was so", "When Mary met John"]


@pytest.mark.parametrize("kind", [None, "patch", "pattern", "nested"])
@pytest.mark.parametrize("temperature", [0, 1.5])
def test_a_batch_gives_each_prompt_what_it_gets_alone(kind, temperature):
    model, options = (
        tiny.model("qwen2", "float64"),
        {"max_new_tokens": 6, "temperature": temperature, "seed": 3},
    )
    prompts = [model.encode(prompt) for prompt in PROMPTS]
    with inside(KINDS[kind](model)[0]) if kind else nullcontext():
        together = model.generate(prompts, **options)
        assert together == [model.generate(prompt, **options) for prompt in prompts]
    assert not kind or together != model.generate(prompts, **options)


def test_each_row_of_a_patch_reaches_its_own_prompt():
    model, sources = (
        tiny.model(dtype="float64"),
        ["The queen is a", "The good clerk said so", "The book was bad"],
    )
    with wb.patch(model, "m0", sources, positions=-1):
        together = model.generate(PROMPTS[:3], max_new_tokens=3)
    for prompt, source, found in zip(PROMPTS, sources, together, strict=False):
        with wb.patch(model, "m0", source, positions=-1):
            assert found == model.generate(prompt, max_new_tokens=3)


@pytest.mark.parametrize("top_p", [1.0, 0.5])
def test_samples_follow_the_models_distribution(top_p):
    model, count = tiny.model(), 3000
    ids, before = model.encode(PROMPTS[0]), torch.get_rng_state()
    drawn = model.generate([ids] * count, max_new_tokens=1, temperature=0.4, top_p=top_p, seed=range(count))
    assert torch.equal(before, torch.get_rng_state())
    chance, order = (model(ids)[0, -1].double() / 0.4).softmax(-1).sort(descending=True)
    kept = int((chance.cumsum(0) - chance < top_p).sum())
    counts = np.bincount([each[0] if each else 0 for each in drawn], minlength=len(order))[order]
    assert counts[kept:].sum() == 0
    expected, common = (chance[:kept] / chance[:kept].sum() * count).numpy(), min(kept - 1, 8)
    observed, expected = ([*x[:common], x[common:].sum()] for x in (counts[:kept], expected))
    assert stats.chisquare(observed, expected).pvalue > 0.01


def test_a_chat_is_answered_as_transformers_answers_it():
    model, messages = tiny.chat_model(), [{"role": "user", "content": PROMPTS[0]}]
    ids = torch.tensor([model.encode(messages)])
    new = tiny.hf_model(max_position_embeddings=160).generate(ids, max_new_tokens=4, do_sample=False)
    expected = model.tokenizer.decode(new[0, ids.shape[1] :])
    assert model.generate(messages, max_new_tokens=4) == expected
    assert model.generate(PROMPTS[:1], max_new_tokens=4, chat=True) == [expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_p": 0.5}, "Give a temperature"),
        ({"temperature": -1}, "above 0"),
        ({"seed": [1, 2]}, "2 seeds for 4"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        tiny.model().generate(PROMPTS, **options)
