"""A family's record describes a model rightly, or the model is refused."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

import workbench as wb
from tests import tiny
from workbench.models import probe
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

    read = probe.read_anatomy
    monkeypatch.setattr(probe, "read_anatomy", short)
    with pytest.raises(wb.WorkbenchError, match="late positions"):
        load(tiny.hf_model())


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_every_family_conforms_and_is_in_the_manuals_table(family):
    module = tiny.hf_model(family)
    found = wb.conformance(module)
    assert found.passed, found.summary()
    assert found.table.error.max() < 1e-4
    assert len(found.table) == (2 if family == "mamba" else 5)
    assert f"| `{module.config.model_type}` |" in (Path(__file__).parents[2] / "docs/models.md").read_text()


def test_every_record_has_a_tiny_model():
    assert {kind.model_type for kind, _ in tiny.CONFIGS.values()} == {*FAMILIES, "mamba"}


def test_the_conformance_check_names_what_differs(monkeypatch, cli, model_folder):
    assert cli("conformance", "--model", model_folder)[0] == 0
    wrong = replace(FAMILIES["gpt2"], score_scale=lambda config, layer, d_head: d_head**-0.5 / (1 + layer))
    monkeypatch.setitem(FAMILIES, "gpt2", wrong)
    status, out, _ = cli("conformance", "--model", model_folder)
    assert status == 1
    assert "first differs in layer 1" in out
    assert "check of edge gradients" in out
    assert "check of hooked logits" not in out


@pytest.mark.real
def test_rounding_in_pythias_attention_does_not_fail_it():
    found = wb.conformance("EleutherAI/pythia-70m", device="cpu")
    assert found.passed, found.summary()


@pytest.mark.parametrize(
    ("narrow", "wide", "passed", "note"),
    [
        (1.003, 1, True, "differ by 3.0e-03"),
        (1.003, 1.003, False, "judged in float64"),
        (1.003, None, False, "could not be compared in float64: no room"),
        (1.01, 1, False, "not autograd's"),
    ],
)
def test_float64_excuses_only_a_small_difference_that_it_does_not_share(
    narrow, wide, passed, note, monkeypatch
):
    def skewed(model, *given, **options):
        if (factor := narrow if model.dtype == torch.float32 else wide) is None:
            raise wb.WorkbenchError("no room")
        scores = wb.attribute(model, *given, **options)
        return replace(scores, score=scores.score * factor)

    monkeypatch.setattr("workbench.edges.conformance.attribute", skewed)
    found = wb.conformance(tiny.model())
    assert found.passed == passed
    assert note in found.summary()


@pytest.mark.parametrize("family", tiny.EXPERTS)
def test_a_mixture_of_experts_has_no_gates_or_neurons(family):
    model = tiny.model(family)
    for call in (
        lambda: wb.decompose_gates(model, ["The nurse said that"], skip=1),
        lambda: wb.trace_gates(model, tiny.PAIRS, edges="m0->m1"),
        lambda: wb.breakdown(model, tiny.PAIRS, by="neuron"),
        lambda: wb.zero_ablate(model, "blocks.0.mlp.hook_post"),
    ):
        with pytest.raises(wb.WorkbenchError, match="mixture of experts"):
            call()


@pytest.mark.parametrize(("family", "name"), [("mixtral", "experts.down_proj"), ("gpt-oss", "sinks")])
def test_experts_and_sinks_are_part_of_a_models_identity(family, name):
    module = tiny.hf_model(family)
    next(weight for path, weight in module.named_parameters() if path.endswith(name)).data[0] += 1
    assert load(module).identity["weights"] != tiny.model(family).identity["weights"]


IDS = torch.tensor([[0, 300, 17, 41, 350, 9, 288]])


def test_the_text_part_of_a_multimodal_checkpoint_is_taken(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = tiny.hf_model("gemma3")
    config = hf.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision | {"image_size": 32})
    whole = hf.Gemma3ForConditionalGeneration(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    for source in (whole, tmp_path):
        torch.testing.assert_close(load(source)(IDS), whole(IDS).logits.detach(), atol=1e-4, rtol=0)
    assert wb.conformance(tmp_path).passed


def test_the_packed_weights_of_gpt_oss_are_unpacked(tmp_path):
    """MXFP4 has two 4-bit floats in a byte, the first in its low half, and a power of two for every 32."""
    module, generator = tiny.hf_model("gpt-oss", intermediate_size=32), torch.Generator().manual_seed(0)
    values = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
    weights = {name: weight.clone() for name, weight in module.state_dict().items()}
    for name, weight in module.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            codes = torch.randint(16, (len(weight), weight.shape[2], 1, 32), generator=generator)
            powers = torch.randint(-5, -2, codes.shape[:3], generator=generator)
            weight.data = (values[codes] * 2.0 ** powers[..., None]).flatten(2).mT.contiguous()
            del weights[name]
            weights[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
            weights[f"{name}_scales"] = (powers + 127).to(torch.uint8)
    config = module.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    torch.testing.assert_close(load(tmp_path)(IDS), module(IDS).logits.detach(), atol=1e-4, rtol=0)
