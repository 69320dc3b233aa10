import random

import numpy as np
import pytest
import torch
import transformers

import workbench as wb
from tests import tiny
from workbench.bias.study import training
from workbench.bias.study.training import Training, plain_copy, prepare_text, train

TEXTS = ["The nurse said that he was kind"] * 40
QUICK = {"lr": 1e-2, "context": 16}


def chance_of_he(model):
    return float(model(model.encode("The nurse said that"))[0, -1].softmax(-1)[model.tokenize(" he")[0]])


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_plain_copy_has_the_weights_that_were_loaded(family):
    found, wanted = plain_copy(tiny.model(family)).state_dict(), tiny.hf_model(family).state_dict()
    assert found.keys() == wanted.keys()
    assert all(torch.equal(found[name], wanted[name]) for name in wanted)


def test_the_copy_learns_and_nothing_else_changes(tmp_path, capsys):
    model = tiny.model()
    before = model.identity, chance_of_he(model)
    states = random.getstate(), np.random.get_state()[1].copy(), torch.get_rng_state()
    tuned = wb.fine_tune(model, TEXTS, epochs=8, path=tmp_path / "tuned", **QUICK)
    assert capsys.readouterr() == ("", "")
    assert chance_of_he(tuned) > 0.3 > 10 * before[1]
    assert (model.identity, chance_of_he(model)) == before
    assert random.getstate() == states[0]
    assert (np.random.get_state()[1] == states[1]).all()
    assert torch.equal(torch.get_rng_state(), states[2])
    assert wb.load_model(tmp_path / "tuned").identity["weights"] == tuned.identity["weights"]
    with pytest.raises(wb.WorkbenchError, match="already holds"):
        wb.fine_tune(model, TEXTS, path=tmp_path / "tuned")


def test_a_later_process_that_trains_alone_saves_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.distributed.mixin._is_torch_distributed_initialized", lambda: True)
    monkeypatch.setattr("transformers.distributed.mixin._get_torch_distributed_rank", lambda: 1)
    tuned = wb.fine_tune(tiny.model(), TEXTS, path=tmp_path / "tuned", **QUICK)
    assert wb.load_model(tmp_path / "tuned").identity["weights"] == tuned.identity["weights"]


def test_a_step_equals_one_of_plain_adam():
    model, plain = tiny.model("llama"), tiny.hf_model("llama")
    options = Training(epochs=1, lr=1e-3, context=12)
    lessons = prepare_text(model, TEXTS[:2], options)
    assert sorted(map(len, lessons.train)) == [5, 12]  # so one row is padded
    losses = [
        plain(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in (torch.tensor([w]) for w in lessons.train)
    ]
    (sum(losses) / 15).backward()
    torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
    torch.optim.Adam(plain.parameters(), 1e-3).step()
    for found, wanted in zip(train(model, lessons, options)[0].parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(found, wanted, atol=5e-5, rtol=0)


def test_the_seed_decides_the_result():
    runs = [wb.fine_tune(tiny.model(), TEXTS[:8], epochs=1, seed=seed, **QUICK) for seed in (0, 0, 1)]
    first, again, other = (run.identity["weights"] for run in runs)
    assert first == again != other


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_lora_changes_linear_layers_by_its_rank_and_nothing_else(family):
    pytest.importorskip("peft")
    options = Training(lora=2, **QUICK)
    module, record = train(tiny.model(family), prepare_text(tiny.model(family), TEXTS, options), options)
    assert isinstance(module, transformers.PreTrainedModel)
    assert record["loss_after"] < record["loss_before"] - 0.1
    for name, old in tiny.hf_model(family).named_parameters():
        change = (module.get_parameter(name) - old).detach()
        if old.ndim == 2 and (".h." in name or ".layers." in name):
            assert torch.linalg.matrix_rank(change, rtol=1e-4) == 2
        else:
            assert not change.any()


def test_lora_without_peft_says_what_to_install(monkeypatch):
    monkeypatch.setattr(training, "find_spec", lambda name: None)
    with pytest.raises(wb.WorkbenchError, match="pip install peft"):
        wb.fine_tune(tiny.model(), TEXTS, lora=4)


def test_windows_hold_the_text_once_with_one_bos_each():
    lessons = prepare_text(tiny.model(), TEXTS, Training(context=11, max_tokens=200))
    assert (len(lessons.train), len(lessons.held_out)) == (18, 2)
    assert all(len(ids) == 11 and ids[0] == 0 and 0 not in ids[1:] for ids in lessons.train)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (None, {}, "Give the text"),
        ("missing.txt", {}, "no file"),
        (["The"], {"bos": False}, "too few tokens"),
        (TEXTS, {"epochs": 0}, "epochs"),
        (TEXTS, {"lr": -1}, "lr"),
        (TEXTS, {"lora": True}, "rank"),
        (TEXTS, {"lr": 1e30}, "diverged"),
    ],
)
def test_bad_input_is_refused(texts, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.fine_tune(tiny.model(), texts, **options)


@pytest.mark.cuda
def test_cuda_trains_as_the_cpu_does():
    cpu, cuda = (wb.fine_tune(tiny.fresh_model("llama", device=at), TEXTS, **QUICK) for at in ("cpu", "cuda"))
    assert cuda.device.type == "cuda"
    assert chance_of_he(cuda) == pytest.approx(chance_of_he(cpu), rel=0.05)
