"""A family's record describes a model rightly, or the model is refused."""

from dataclasses import replace

import pytest
import torch

import workbench as wb
from tests import tiny
from workbench.models import loading
from workbench.models.families import FAMILIES, check_supported
from workbench.models.identity import identify


def load(module):
    return wb.load_model(module, tokenizer=tiny.tokenizer(), device="cpu")


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_record_covers_every_setting_that_its_family_has_by_default(family):
    config = tiny.CONFIGS[family][0]()
    check_supported(config)
    config.attention_gain = 0.5
    with pytest.raises(wb.WorkbenchError, match=r"attention_gain=0\.5.*delete it"):
        check_supported(config)


@pytest.mark.parametrize(
    ("family", "setting", "message"),
    [
        ("llama", {"sliding_window": 4096}, "sliding_window=4096"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("llama", {"is_causal": False}, "attend to later"),
    ],
)
def test_a_setting_that_changes_attention_is_refused(family, setting, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        load(tiny.hf_model(family, **setting))


def test_what_other_programs_leave_in_a_configuration_changes_nothing():
    notes = {"unsloth_version": "2025.1", "transformers.js_config": {"dtype": "q4"}, "is_llama_config": True}
    notes |= {"rope_interleaved": False, "sliding_window": None, "attention_dropout": 0.1}
    assert identify(load(tiny.hf_model("llama", **notes))) == identify(tiny.model("llama"))
    assert identify(load(tiny.hf_model("llama", rms_norm_eps=0.1))) != identify(tiny.model("llama"))


@pytest.mark.parametrize(
    ("family", "slides"),
    [("mistral", lambda config, layer: False), ("gemma2", lambda config, layer: layer % 2 == 1)],
)
def test_a_wrong_window_is_refused_though_it_is_far_longer_than_the_probe(family, slides, monkeypatch):
    module = tiny.hf_model(family, sliding_window=40)
    assert load(module).anatomy.blocks[0].window == 40
    monkeypatch.setitem(FAMILIES, family, replace(FAMILIES[family], slides=slides))
    with pytest.raises(wb.WorkbenchError, match="sliding windows"):
        load(module)


def test_a_description_that_fails_only_at_late_positions_is_refused(monkeypatch):
    def short(*arguments):
        anatomy = read(*arguments)
        return replace(anatomy, learned_positions=anatomy.learned_positions[torch.arange(64).clamp(max=32)])

    read = loading.read_anatomy
    monkeypatch.setattr(loading, "read_anatomy", short)
    with pytest.raises(wb.WorkbenchError, match="late positions"):
        load(tiny.hf_model())
