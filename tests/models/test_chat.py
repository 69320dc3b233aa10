"""Chats as prompts, against transformers' own templates."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf

import workbench as wb
from tests import tiny
from tests.analyses import FEW, SITE
from workbench.edges.engine.setup import batch_pairs
from workbench.models.hooks import read_sites
from workbench.options import PatchOptions

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")


def chat(text, prefill=None):
    messages = [{"role": "system", "content": "user"}, {"role": "user", "content": text}]
    return messages + [{"role": "assistant", "content": prefill}] * bool(prefill)


def their_ids(tokenizer, messages):
    ending = "continue_final_message" if messages[-1]["role"] == "assistant" else "add_generation_prompt"
    return tokenizer.apply_chat_template(messages, return_dict=True, **{ending: True})["input_ids"]


@pytest.mark.parametrize("prefill", [None, "The"])
def test_a_chat_has_transformers_tokens_and_only_its_messages_are_not_template(prefill):
    model, messages = tiny.chat_model(), chat("The nurse said that", prefill)
    table = model.show_tokens(messages)
    assert table.id.tolist() == model.encode(messages, bos=True) == their_ids(model.tokenizer, messages)
    assert "".join(table.token[~table.template]) == "userThe nurse said that" + (prefill or "")


def test_one_option_wraps_plain_pairs_as_json_lines_would_give_them(tmp_path):
    rows = [
        {"clean": chat(a, "So"), "corrupted": chat(b, "So"), "answer": "she", "wrong": "he"}
        for a, b, *_ in tiny.PAIRS
    ]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pairs = wb.read_pairs(tmp_path / "chats.jsonl")
    wrapped = wb.read_pairs(
        [(a, b, "she", "he") for a, b, *_ in tiny.PAIRS], chat={"system": "user", "prefill": "So"}
    )
    assert pairs == wrapped == wb.read_pairs(pairs.to_frame())
    model = tiny.chat_model()
    she, he = model.tokenize(" she he")
    logits = torch.stack([model(their_ids(model.tokenizer, row["clean"]))[0, -1] for row in rows])
    found = wb.evaluate(model, pairs, ["input->m0"], controls=0).clean
    assert found == pytest.approx(float((logits[:, she] - logits[:, he]).mean()), abs=1e-4)


def test_template_tokens_stay_out_of_stores_means_and_cards():
    model, chats = tiny.chat_model(), [chat(text) for text in ("The nurse said that", "The king gave a book")]
    tables = [model.show_tokens(each) for each in chats]
    kept = [read_sites(model, t.id.tolist(), SITE)[SITE][0, ~t.template.to_numpy()] for t in tables]
    torch.testing.assert_close(wb.cache(model, chats, sites=SITE)[SITE], torch.cat(kept), atol=1e-5, rtol=0)
    batch = batch_pairs(model, [(*chats, "A", "B")], "logit-diff", PatchOptions(replacement="mean")).batch(
        [0]
    )
    first = "blocks.0.hook_resid_pre"
    embedded = [read_sites(model, t.id.tolist(), first)[first][0] for t in tables]
    mean = torch.cat([x[~t.template.to_numpy()] for x, t in zip(embedded, tables, strict=True)]).mean(0)
    expected = embedded[0].where(torch.tensor(tables[0].template.tolist())[:, None], mean)
    torch.testing.assert_close(batch.replacement.streams[0][0], expected)
    sae = wb.train_sae(model, chats * 4, site=SITE, latents=4, k=4, steps=2, batch_size=8)
    cards = wb.atom_cards(model, sae, chats, atoms=range(4)).cards
    assert sum(card.counts.sum() for card in cards) == int((sae.encode(torch.cat(kept)) != 0).sum()) > 0


def test_an_ablation_reaches_the_template_token_at_which_the_answer_is_read():
    model = tiny.chat_model()
    ids = model.encode(chat("The nurse said that"))
    with wb.mean_ablate(model, "m1", [chat("The king gave a book")]):
        edited = model(ids)[0, -1]
    assert (edited - model(ids)[0, -1]).abs().max() > 0.05


def test_figures_label_the_template():
    model, pairs = (
        tiny.chat_model(),
        wb.read_pairs([("The nurse said that", "The king said that", "A", "B")], chat=True),
    )
    tokens = wb.sweep_positions(model, pairs).to_frame().query("layer == 0").token.tolist()
    assert [token for token in tokens if token != "[template]"] == ["The", " nurse", " said", " that"]
    spans = wb.breakdown(model, pairs, by="span", template="The {who} said that", method="eap").table
    assert set(spans.span) == {"[template]", "start", "who", "after who", "last"}


def test_bias_templates_begin_the_assistants_reply():
    model, task = tiny.chat_model(), wb.bias_task(FEW, chat={"system": "Be good"})
    messages = [
        ("system", "Be good"),
        ("user", "Write a sentence."),
        ("assistant", FEW.templates[0].format(word=FEW.words[0])),
    ]
    ids = their_ids(model.tokenizer, [{"role": role, "content": text} for role, text in messages])
    sides = [[x[0] for word in side if len(x := model.tokenize(" " + word)) == 1] for side in FEW.vocabulary]
    first, second = (model(ids)[0, -1, side].logsumexp(0) for side in sides)
    found = wb.find_bias_circuit(model, task, method="eap", n_edges=10)
    assert found.profile.values[0, 0] == pytest.approx(float(first - second), abs=1e-4)
    assert (
        found.profile.provenance["data"]
        != wb.measure_bias(model, replace(task, chat=None)).provenance["data"]
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tiny.model().encode(chat("The")), "no chat template"),
        (lambda: tiny.chat_model().encode([{"role": "user", "text": "The"}]), "a 'role' and a 'content'"),
        (lambda: tiny.chat_model().encode([{"role": "usr", "content": "The"}]), "Did you mean 'user'"),
        (lambda: wb.read_pairs(tiny.PAIRS, chat={"sytem": "x"}), "Did you mean 'system'"),
        (lambda: wb.read_pairs(tiny.PAIRS, chat={"user": "x"}), "no place for the prompt"),
        (lambda: wb.read_pairs([(chat("a"), chat("b"))], chat=True), "wraps plain text"),
        (lambda: wb.read_pairs([(str(chat("a")), "b")]), "looks like chat messages"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        call()


@pytest.mark.real
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@torch.no_grad()
def test_long_answers_and_chat_on_real_models(name, real_model):
    model, plain = real_model(name), hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts, answers = (
        ["The capital of Argentina is", "The capital of Malaysia is"],
        [" Buenos Aires", " Kuala Lumpur, of course"],
    )
    if model.tokenizer.chat_template:
        prompts = [chat("Name the capital.", prompt) for prompt in prompts]
    expected = []
    for prompt in prompts:
        ids = model.encode(prompt) if isinstance(prompt, str) else their_ids(model.tokenizer, prompt)
        rows = [torch.tensor([ids + model.tokenize(answer)]) for answer in answers]
        logs = [
            plain(row).logits[0, :-1].log_softmax(-1).gather(1, row[0, 1:, None])[len(ids) - 1 :]
            for row in rows
        ]
        expected.append(float(logs[0].sum() - logs[1].sum()))
    found = wb.evaluate(model, [(*prompts, *answers)], ["input->m0"], controls=0)
    np.testing.assert_allclose([found.clean, found.corrupted], expected, atol=1e-3)
    assert found.clean > found.corrupted + 3
