import pytest
import torch
import transformers as hf

import workbench as wb
from tests import tiny
from workbench.models import anatomy
from workbench.models.forward import run, run_prefix
from workbench.models.predict import predict
from workbench.models.token_batch import TokenBatch

ROWS = [[1, 2, 3, 4, 5, 6, 7, 8, 9], [5, 6, 7], [9, 9, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 0]]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_way_of_running_gives_transformers_logits(family):
    model, plain = tiny.model(family), tiny.hf_model(family)
    expected = torch.stack([plain(torch.tensor([row])).logits[0, -1] for row in ROWS]).detach()
    parts, cuts = model.anatomy, [5, 0, 2, 5]
    tokens = TokenBatch.of(parts, ROWS, run_prefix(parts, ROWS, cuts))
    left = torch.tensor([[0] * (9 - len(row)) + row for row in ROWS])
    mask = torch.tensor([[0] * (9 - len(row)) + [1] * len(row) for row in ROWS])
    for found in (
        parts.logits(tokens.read(run(tokens))),
        torch.stack(predict(model, ROWS, lambda _, logits: logits)),
        model(left, attention_mask=mask)[:, -1],
    ):
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
    continued = plain.generate(torch.tensor(ROWS[:1]), max_new_tokens=4, do_sample=False)[0, 9:].tolist()
    assert model.generate(ROWS[0], max_new_tokens=4) == continued


def test_a_users_model_and_random_state_are_left_alone(tmp_path):
    plain = tiny.hf_model().train()
    keys, state = list(plain.state_dict()), torch.get_rng_state()
    model = wb.load_model(plain, dtype="float64", device="cpu")
    assert torch.equal(state, torch.get_rng_state())
    assert list(plain.state_dict()) == keys
    assert plain.training
    assert all(weight.requires_grad and weight.dtype == torch.float32 for weight in plain.parameters())
    assert torch.equal(model([[1, 2, 3]]), model([[1, 2, 3]]))  # no dropout
    plain.save_pretrained(tmp_path)
    with pytest.raises(wb.WorkbenchError, match="no tokenizer"):
        wb.load_model(tmp_path).encode("text")


def test_a_folder_loads_with_its_tokenizer_and_is_told_from_other_weights(model_folder):
    model = wb.load_model(model_folder, device="cpu")
    assert model.encode("The nurse") == tiny.model().encode("The nurse")
    assert model.identity["model"] == "tiny-gpt2"
    assert (
        model.identity["weights"]
        == tiny.model().identity["weights"]
        != tiny.model(seed=1).identity["weights"]
    )


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("opt", {"do_layer_norm_before": False}, "not a sum"),
        ("opt", {"word_embed_proj_dim": 16}, "another width"),
        ("gpt2", {"scale_attn_weights": False}, "wrong logits"),
        ("phi", {"qk_layernorm": True}, "qk_layernorm"),
    ],
)
def test_known_bad_layouts_are_refused(family, settings, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        tiny.fresh_model(family, **settings)


def test_a_model_that_we_misdescribe_is_refused(monkeypatch):
    monkeypatch.setitem(anatomy._FUSED_ACTIVATIONS, "gelu_new", torch.relu)
    with pytest.raises(wb.WorkbenchError, match="first differs in layer 0"):
        tiny.fresh_model()


def test_other_bad_sources_are_explained(tmp_path):
    tiny.hf_model().config.save_pretrained(tmp_path / "pickled")
    torch.save({}, tmp_path / "pickled" / "pytorch_model.bin")
    tiny.hf_model("llama").model.save_pretrained(tmp_path / "headless")
    hf.T5Config().save_pretrained(tmp_path / "t5")
    broken = tiny.hf_model()
    broken.transformer.ln_f.weight.data[0] = torch.nan
    cases = [
        (tmp_path / "missing", "is not a folder"),
        (tmp_path / "pickled", "pickled ones are never read"),
        (tmp_path / "headless", "would be left random"),
        (tmp_path / "t5", "not a causal language model"),
        (torch.nn.Linear(2, 2), "Cannot load a Linear"),
        (broken, "NaN"),
    ]
    for source, message in cases:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.load_model(source)
    with pytest.raises(wb.WorkbenchError, match="device 'cuda:99' is not available"):
        wb.load_model(broken, device="cuda:99")


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([[]], "empty"),
        ([[1] * 65], "limit of 64"),
        ([[420]], "outside"),
        ("text", "model.encode"),
        ([[0.5]], "whole numbers"),
    ],
)
def test_bad_token_ids_are_explained(tokens, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        tiny.model("llama")(tokens)


@pytest.mark.real
def test_pythia_is_causal_in_float32_and_refused_in_float16(real_model):
    model = real_model("EleutherAI/pythia-70m")
    ids = model.encode("The nurse said that she")
    assert model.dtype == torch.float32
    assert torch.equal(model(ids)[0, :-1], model([*ids[:-1], 99])[0, :-1])
    with pytest.raises(wb.WorkbenchError, match="dtype='float32'"):
        wb.load_model("EleutherAI/pythia-70m", dtype="float16", device="cpu")


@pytest.mark.real
def test_chat_text_gets_one_bos_and_an_answer_is_never_bos(real_model):
    model = real_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    pairs = wb.read_pairs([("<|im_start|>user\nThe nurse said", "user\nThe pilot said", " she", " he")])
    tokens = model.show_tokens(pairs, bos=True).groupby("side").token.apply(list)
    assert tokens["clean"][:2] == tokens["corrupted"][:2] == ["<|im_start|>", "user"]
    assert tokens["answer"] == [" she"]
