"""The logit lens against transformers' hidden states."""

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from tests.edges import planted

PROMPT = "The king gave the book to"


def plain_lens(family, ids):
    module = tiny.hf_model(family)
    body = getattr(module.base_model, "decoder", module.base_model)
    norm = next(
        getattr(body, name)
        for name in ("ln_f", "norm", "final_layer_norm", "final_layernorm")
        if hasattr(body, name)
    )
    with torch.no_grad():
        out = module(torch.tensor([ids]), output_hidden_states=True)
        states = module.get_output_embeddings()(norm(out.hidden_states[1]))
    cap = getattr(module.config, "final_logit_softcapping", None)
    return torch.cat([cap * torch.tanh(states / cap) if cap else states, out.logits])


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_prompts_lens_is_the_read_out_of_each_hidden_state(family):
    model = tiny.model(family)
    table, shares = (
        wb.logit_lens(model, PROMPT).to_frame(),
        plain_lens(family, model.encode(PROMPT)).softmax(2),
    )
    np.testing.assert_allclose(table["probability"], shares.amax(2).flatten(), atol=1e-5)
    assert list(table["prediction"]) == model.token_text(shares.argmax(2).flatten().tolist())
    final = shares.take_along_dim(shares[-1:].argmax(2, keepdim=True), 2)
    np.testing.assert_allclose(table["final_probability"], final.flatten(), atol=1e-5)


def test_the_lens_of_pairs_is_the_metric_at_each_spans_last_token():
    model, words = tiny.model("llama"), ("nurse", "kind king", "good kind queen")
    pairs = [(f"The {word} said that", "The person said that", " she", " he") for word in words]
    table = (
        wb.logit_lens(model, pairs, template="The {word} said that").to_frame().set_index(["span", "layer"])
    )
    she, he = (model.tokenize(word)[0] for word in (" she", " he"))
    for side, column in (("clean", 0), ("corrupted", 1)):
        logits = torch.stack([plain_lens("llama", model.encode(pair[column]))[:, -3:] for pair in pairs])
        expected = (logits[..., she] - logits[..., he]).mean(0)
        np.testing.assert_allclose(table[side]["{word}"], expected[:, 0], atol=1e-5)
        np.testing.assert_allclose(table[side]["last"], expected[:, 2], atol=1e-5)
    assert table["difference"]["start"].abs().max() < 1e-6 < table["difference"]["last"].abs().min()


def test_long_answers_are_read_as_a_whole():
    pairs = [(a, b, " she was kind", " he said") for a, b, _, _ in tiny.PAIRS]
    found = wb.logit_lens(tiny.model(), pairs)
    assert found.table["clean"].iloc[-1] == pytest.approx(
        wb.sweep_heads(tiny.model(), pairs).clean.mean(), abs=1e-4
    )
    assert "<img" in found._repr_html_()


def test_it_says_what_a_planted_model_predicts(tmp_path):
    model = planted.copier()
    assert "predicts ' king'" in wb.logit_lens(model, ["The king said that", "The"]).summary()
    (tmp_path / "pairs.csv").write_text(
        "clean,corrupted,answer,wrong\n"
        + "".join(",".join(list(pair.values())[:4]) + "\n" for pair in planted.PAIRS)
    )
    assert "can be read from layer 0 on" in wb.logit_lens(model, str(tmp_path / "pairs.csv")).summary()


def test_a_chat_and_token_ids_are_prompts():
    model, chat = tiny.chat_model(), [{"role": "user", "content": "The king"}]
    by_chat, by_ids = (wb.logit_lens(model, given) for given in (chat, torch.tensor(model.encode(chat))))
    assert by_chat.table.equals(by_ids.table)
    assert "<img" in by_chat._repr_html_()


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (PROMPT, {"metric": "log-odds"}, "are for pairs"),
        (tiny.PAIRS, {"metric": "kl"}, "no gradient"),
        ([list(range(1, 60))] * 2000, {}, "over the limit of 200,000"),
        ("", {}, "is empty"),
        ([], {}, "no prompt"),
        ("lost/pairs.csv", {}, "lost/pairs.csv"),
    ],
)
def test_bad_input_is_named(prompts, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.logit_lens(tiny.model(), prompts, **options)


def test_the_headline_is_about_every_pair_where_some_end_in_the_change():
    pairs = [
        *tiny.PAIRS[:2],
        *((f"John met the {a}", "John met the king", " she", " he") for a in planted.WORDS[:3]),
    ]
    last = wb.logit_lens(tiny.model(), pairs).table.iloc[-1]
    gap = wb.explain(tiny.model(), pairs, nodes="m0").estimates["gap"].value
    assert (last["span"], last["difference"]) == ("read-out", pytest.approx(gap, abs=1e-5))
    assert abs(gap) > 1e-2


def test_a_prompt_may_end_like_a_file_and_a_missing_one_is_not_drawn():
    found = wb.logit_lens(tiny.model(), "The book is king.json")
    with pytest.raises(wb.WorkbenchError, match="from 0 to 0, not 3"):
        found.plot(3)
