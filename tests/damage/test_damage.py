import copy
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import matthews_corrcoef

import workbench as wb
from tests import tiny
from tests.tiny import edit_site
from workbench.activations import running
from workbench.damage.results import compare, score
from workbench.damage.suite import damage_suite
from workbench.edges.engine.applied import ablated
from workbench.models.hooks import has_hooks, read_sites

FILLERS = ["the", "a", "and", "to", "of", "that", "said", "was"]


def sentences(count, seed):
    rng = np.random.default_rng(seed)
    return [["The", *map(str, rng.choice(FILLERS, rng.integers(3, 9)))] for _ in range(count)]


def sets():
    """Planted answers: the last word gives acceptability, and names are entities."""
    cola = [
        {"sentence": " ".join([*words, ("bad", "good")[n % 2]]), "label": n % 2}
        for n, words in enumerate(sentences(200, 0))
    ]
    ner = [
        {"tokens": [*words, "Mary", "Zq", "and"], "tags": ["O"] * len(words) + ["B-person", "I-person", "O"]}
        for words in sentences(150, 1)
    ]
    text = [" ".join(words) for words in sentences(30, 2)]
    blimp = [
        {"sentence_good": good, "sentence_bad": good.rsplit(" ", 1)[0] + " he", "UID": "ab"[n % 2]}
        for n, good in enumerate(text)
    ]
    return {"texts": text, "cola": cola, "ner": ner, "blimp": blimp}


@pytest.fixture(scope="module")
def suite():
    return damage_suite(tiny.model(), **sets())


def flipped(model):
    return edit_site(model, "ln_final.hook_out", lambda x, _: -x)


def plain_loss(module, text):
    ids = torch.tensor([[0, *tiny.tokenizer().encode(text)]])
    with torch.no_grad():
        return float(module(ids, labels=ids).loss) * (ids.shape[1] - 1), ids.shape[1] - 1


@pytest.mark.parametrize("family", ["gpt2", "opt", "gemma2"])
def test_scores_match_transformers(family):
    data = sets()
    second = tiny.model(family, seed=1)
    found = wb.collateral_damage(tiny.model(family), second, texts=data["texts"], blimp=data["blimp"])
    for seed, read in enumerate((found.intact, found.changed)):
        module = tiny.hf_model(family, seed)
        loss, tokens = np.sum([plain_loss(module, text) for text in data["texts"]], 0)
        wins = [
            plain_loss(module, p["sentence_good"]) < plain_loss(module, p["sentence_bad"])
            for p in data["blimp"]
        ]
        assert read("perplexity") == pytest.approx(np.exp(loss / tokens), rel=1e-4)
        assert read("blimp") == pytest.approx(np.mean(wins))
    assert found.change("perplexity").value == pytest.approx(
        found.changed("perplexity") / found.intact("perplexity") - 1
    )
    assert "Skipped for want of data: CoLA, NER." in found.notes


def test_fixed_probes_break_and_refitted_ones_recover(suite):
    fixed, refitted = suite.measure(flipped), suite.measure(flipped, refit=True)
    for task in ("cola", "ner"):
        assert fixed.intact(task) > 0.7
        assert fixed.change(task).high < -0.5
        assert refitted.changed(task) == pytest.approx(fixed.intact(task), abs=0.03)


def test_doing_nothing_changes_nothing_and_says_so(suite):
    found = suite.measure(nullcontext())
    table = found.to_frame()
    assert (table["change"] == 0).all()
    # Errors too rare to be seen. Some of NER's 150 sentences repeat, and a fifth of the distinct ones is 29.
    assert table["high"].tolist() == pytest.approx([0, 3 / 30, 3 / 20, 3 / 29])
    assert any("changed no score" in note for note in found.notes)


@pytest.mark.parametrize("task", ["perplexity", "blimp"])
def test_a_model_that_gives_nan_gets_no_score(suite, task):
    with pytest.raises(wb.WorkbenchError, match="NaN or infinite"):
        suite.measure(edit_site(suite.model, "ln_final.hook_out", lambda x, _: x * torch.nan), tasks=task)


def test_a_small_change_in_perplexity_is_not_rounded_away(suite):
    found = suite.measure(nullcontext(), tasks="perplexity")
    small = replace(found, table=found.table.assign(change=0.00014, low=-0.00017, high=0.00043))
    assert "+0.01 [-0.02, +0.04] per cent" in small.summary()


def test_every_form_of_one_intervention_agrees(suite):
    model = suite.model
    circuit = wb.Circuit.from_edges(model, ["m0->a1.h0<v>", "m1->logits"])
    patch = ablated(model, circuit)
    holder = type("Repair", (), {"applied": lambda self, model: patch})()
    found = suite.measure(
        {"circuit": circuit, "block": patch, "result": holder, "function": lambda _: patch},
        tasks="perplexity",
    )
    assert found.to_frame()["change"].nunique() == 1
    assert abs(found.change("perplexity", "block").value) > 0.01
    assert not has_hooks(model)
    controlled = wb.collateral_damage(model, circuit, texts=sets()["texts"])
    assert controlled.change("perplexity", "circuit") == found.change("perplexity", "circuit")
    assert controlled.change("perplexity", "random edges") != found.change("perplexity", "circuit")


def test_words_are_read_at_their_last_token(suite):
    task, model = suite._tasks["ner"], suite.model
    example = task.test[0]
    prefixes = [model.encode(" ".join(example.words[: n + 1])) for n in range(len(example.words))]
    expected = [read_sites(model, [ids], "ln_final.hook_out")["ln_final.hook_out"][0, -1] for ids in prefixes]
    assert len(prefixes[-1]) > len(prefixes) + 1  # some word has several tokens
    np.testing.assert_allclose(task._features(model, [example], ""), torch.stack(expected), atol=1e-4)
    guesses = np.array([1] + [0] * (len(example.words) - 4) + [1, 0, 0])  # one spurious span, one cut short
    assert task._count(example, guesses) == (0, 2, 1)


def test_the_intact_model_runs_once(tmp_path, monkeypatch):
    model = tiny.model()
    first = damage_suite(model, **sets(), cache=tmp_path).measure(flipped)
    labels, run = [], running._everywhere
    monkeypatch.setattr(running, "_everywhere", lambda *args: labels.append(args[-1]) or run(*args))
    again = damage_suite(model, **sets(), cache=tmp_path).measure(flipped)
    assert labels == ["Perplexity", "Minimal pairs", "Probing", "Probing"]
    assert again.to_frame().equals(first.to_frame())
    next(tmp_path.glob("cola*")).write_bytes(b"cut short")
    assert damage_suite(model, **sets(), cache=tmp_path).measure(flipped).to_frame().equals(first.to_frame())
    other = damage_suite(tiny.model(seed=1), texts=sets()["texts"], cache=tmp_path).measure(flipped)
    assert other.intact("perplexity") != first.intact("perplexity")


def test_scores_and_paired_intervals():
    rng = np.random.default_rng(0)
    truth = rng.integers(2, size=300)
    guess = np.where(rng.random(300) < 0.7, truth, 1)
    assert score("cola", np.eye(4)[2 * truth + guess].sum(0)) == pytest.approx(
        matthews_corrcoef(truth, guess)
    )
    assert score("ner", np.array([3.0, 4, 6])) == pytest.approx(2 / (4 / 3 + 6 / 3))
    before, after = truth.astype(float), truth * (rng.random(300) < 0.9)
    found = compare("blimp", *(np.stack([x, np.ones(300)], 1) for x in (before, after)), 0)
    assert found["high"] - found["low"] == pytest.approx(
        2 * 1.96 * (after - before).std() / 300**0.5, rel=0.15
    )
    assert found["high"] - found["low"] < (found["intact_high"] - found["intact_low"]) / 2


def test_saves_loads_and_opens_the_first_format(suite, tmp_path):
    found = suite.measure({"<b>$x$": flipped})
    loaded = wb.load_result(found.save(tmp_path / "out"))
    assert loaded.summary() == found.summary()
    assert loaded.details["paradigm"].tolist() == ["a", "b"]
    assert "<b>$x$" not in (tmp_path / "out" / "report.html").read_text()
    stored = wb.load_result(Path(__file__).parents[1] / "fixtures" / "collateral-damage-v1")
    assert stored.tasks == ("perplexity", "blimp", "cola", "ner")
    assert stored.change("cola").high < -0.5


def test_bad_input(suite):
    model = suite.model
    used = model.bridge.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", lambda x, hook: -x)])
    with used, pytest.raises(wb.WorkbenchError, match="outside the `with` block"):
        suite.measure(nullcontext())
    with flipped(model), pytest.raises(wb.WorkbenchError, match="edits changed"):
        suite.measure(nullcontext())
    for intervention, message in [
        (used, "works once"),
        (3.5, "no intervention"),
        (
            wb.Circuit.from_edges(model, ["m0->m1"]).applied(tiny.model(seed=1), replacement="zero"),
            "another loaded model",
        ),
        (tiny.model(hidden_size=16), "refit=True"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            suite.measure(intervention)
    with pytest.raises(wb.WorkbenchError, match="Pass ner="):
        damage_suite(model, texts=["The nurse"]).measure(flipped, tasks=["ner"])
    with pytest.raises(wb.WorkbenchError, match="one label"):
        damage_suite(model, texts=["The nurse"], cola=sets()["cola"][::2])


@pytest.mark.real
def test_gpt2_matches_transformers_on_public_files(real_model, shared):
    from transformers import AutoModelForCausalLM

    model, module = real_model(), AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    suite = damage_suite(model, data=shared / "data", max_tokens=150, max_examples=8, max_train=50)
    for name in ("perplexity", "blimp"):
        rows = suite._tasks[name].rows
        with torch.no_grad():
            expected = [
                float(module(x := torch.tensor([row]), labels=x).loss) * (len(row) - 1) for row in rows
            ]
        np.testing.assert_allclose(running.losses(model, rows, ""), expected, rtol=1e-4)


@pytest.mark.cuda
def test_cuda_matches_cpu(suite):
    found = damage_suite(tiny.fresh_model(device="cuda"), **sets()).measure(flipped).to_frame()
    expected = suite.measure(flipped).to_frame()
    np.testing.assert_allclose(
        found[["intact", "changed"]], expected[["intact", "changed"]], rtol=1e-3, atol=0.06
    )


def test_a_16_bit_model_has_the_damage_that_its_weights_have_in_float32():
    net = tiny.hf_model().bfloat16()
    narrow, wide = (
        wb.collateral_damage(
            wb.load_model(net, tokenizer=tiny.tokenizer(), dtype=dtype),
            lambda model: edit_site(model, "blocks.0.hook_mlp_out", lambda x, _: 0.99 * x),
            texts=sets()["texts"],
        ).change("perplexity")
        for dtype in ("bfloat16", "float32")
    )
    assert 1e-5 < abs(wide.value) < 1e-2
    assert narrow.value == pytest.approx(wide.value, rel=0.01)


def test_names_of_edges_are_scored_beside_both_controls():
    model, names, texts = tiny.model(), ["a0.h1->logits", "a1.h2->logits", "m0->logits"], sets()["texts"]
    found = wb.collateral_damage(model, names, texts=texts)
    assert found.interventions == ("circuit", "matched control", "random edges")
    assert found.table.change.nunique() == 3
    circuit = wb.Circuit.from_edges(model, names)
    assert found.table.equals(wb.collateral_damage(model, circuit, texts=texts).table)


def test_text_is_cut_to_the_windows_of_a_dictionary():
    model, texts = tiny.model(), [tiny.WORDS]
    found = wb.train_sae(model, texts, site="m0", context=8, latents=8, k=4, steps=2, batch_size=16)
    harm = wb.collateral_damage(model, wb.edit_atoms(model, found, atoms=range(8)), texts=texts)
    assert harm.provenance["options"]["context"] == 8
    assert harm.change("perplexity").value != 0


@pytest.mark.parametrize("added", [[], ["<|endoftext|>"]])
def test_no_chat_marker_starts_a_minimal_pair(added):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_special_tokens({"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"})
    tokenizer.add_tokens(added, special_tokens=True)
    model = wb.load_model(tiny.hf_model(vocab_size=430), tokenizer=tokenizer)
    rows = damage_suite(model, texts=sets()["texts"], blimp=sets()["blimp"])._tasks["blimp"].rows
    assert {tokenizer.decode(row[:1]) for row in rows} == set(added or ["\n"])
