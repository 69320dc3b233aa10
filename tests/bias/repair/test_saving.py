"""A repair in the weights as an edit, as a transformers folder and as a PEFT adapter."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from peft import AutoPeftModelForCausalLM, PeftModel

import workbench as wb
from tests import tiny
from tests.bias.repair.samples import TEXT, low_rank, planted_neuron, planted_neuron_plain
from workbench.bias.repair.weights.circuit import possible_sites
from workbench.bias.repair.weights.saving import save
from workbench.models.forward import run
from workbench.models.token_batch import TokenBatch

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")

IDS = torch.tensor([[0, 7, 300, 12, 45, 99, 8]])


@pytest.mark.parametrize("family", tiny.FAMILIES)
@torch.no_grad()
def test_the_folder_and_the_adapter_give_the_edits_logits(family, tmp_path):
    model = tiny.model(family)
    dense = ["m0", "m1"] * (family in tiny.DENSE)
    change, intact = low_rank(model, ["a0.h1", "a1.h0", "a1.h3", *dense]), model(IDS)
    with change.applied(model):
        edited, anatomy = model(IDS), model.anatomy
        own = anatomy.logits(run(TokenBatch.of(anatomy, IDS.tolist())))
    assert (edited - intact).abs().max() > 0.1
    for adapter in (False, True):
        save(model, change, "A card.", tmp_path / str(adapter), adapter=adapter, overwrite=False)
    folder = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "False", attn_implementation="eager")
    adapted = PeftModel.from_pretrained(tiny.hf_model(family), tmp_path / "True")
    for logits in (own, folder(IDS).logits, adapted(IDS).logits):
        torch.testing.assert_close(logits, edited, atol=1e-4, rtol=0)
    assert torch.equal(model(IDS), intact)
    assert set(dense) <= set(possible_sites(model))


@pytest.mark.parametrize(
    ("family", "dtype"), [("olmo2", "float32"), ("phi", "float32"), ("llama", "bfloat16")]
)
def test_edges_inside_the_edit_are_those_of_the_saved_model(family, dtype, tmp_path, monkeypatch):
    def measured(model):
        cut = wb.Circuit.from_edges(model, ["a0.h1->m1", "m0->logits"]).applied(model, replacement="zero")
        with cut:
            scores = wb.attribute(model, tiny.PAIRS, method="eap")
            exact = wb.attribute(model, tiny.PAIRS, method="exact", edges=["a0.h1->logits", "m0->a1.h0<v>"])
            return np.concatenate([scores.score, exact.score, model(IDS)[0, -1, :20].float()])

    monkeypatch.setattr("workbench.models.precision.TOLERANCE", 10)
    model = tiny.model(family, dtype)
    change = low_rank(model, ["a0.h1", "m0", "a1.h0"])
    save(model, change, "", tmp_path, adapter=False, overwrite=False)
    with change.applied(model):
        found = measured(model)
    expected, close = measured(wb.load_model(tmp_path)), 1e-4 if dtype == "float32" else 0.15
    np.testing.assert_allclose(found, expected, atol=close)
    assert np.abs(measured(model) - expected).max() > 2 * close


def test_parts_that_were_read_outside_the_edit_are_refused_inside_it():
    anatomy = (model := tiny.model()).anatomy
    with low_rank(model, ["m0"]).applied(model), pytest.raises(wb.WorkbenchError, match="other side"):
        TokenBatch.of(anatomy, IDS.tolist())


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    module, folder = planted_neuron_plain(), tmp_path_factory.mktemp("base")
    module.generation_config.eos_token_id = [0, 5]
    module.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("adapter", [False, True])
def test_the_command_writes_a_folder_with_its_card(cli, in_weights, base, tmp_path, adapter):
    in_weights.save(tmp_path / "repair")
    command = [
        "save-model",
        tmp_path / "repair",
        "--model",
        base,
        "--out",
        tmp_path / "out",
        *["--adapter"] * adapter,
    ]
    assert cli(*command)[0] == 0
    opened = (AutoPeftModelForCausalLM if adapter else hf.AutoModelForCausalLM).from_pretrained(
        tmp_path / "out"
    )
    ids = hf.AutoTokenizer.from_pretrained(tmp_path / "out")(
        "<s>The Z said that", return_tensors="pt"
    ).input_ids
    with in_weights.applied(model := planted_neuron()), torch.no_grad():
        torch.testing.assert_close(opened(ids).logits, model(ids), atol=1e-4, rtol=0)
    assert opened.generation_config.eos_token_id == [0, 5]
    card, distance = (tmp_path / "out" / "README.md").read_text("utf-8"), in_weights.evidence.iloc[0]
    assert f"| Distance from even odds | {distance['before']:.2f} [" in card
    assert "Two grammatical genders in English" in card
    assert "already holds" in cli(*command)[2]
    assert cli(*command, "--overwrite")[0] == 0


def test_what_cannot_be_saved_is_refused(in_weights, repair, tmp_path):
    model, out = planted_neuron(), tmp_path / "out"
    with pytest.raises(wb.WorkbenchError, match="has other weights"):
        in_weights.save_pretrained(tiny.model("llama"), out)
    with pytest.raises(wb.WorkbenchError, match="method='weights'"):
        repair.save_pretrained(tiny.model(), out)
    with in_weights.applied(model), pytest.raises(wb.WorkbenchError, match="outside the `with` block"):
        in_weights.save_pretrained(model, out)
    inside = replace(in_weights, provenance=in_weights.provenance | {"edits": [{"description": "patch"}]})
    with pytest.raises(wb.WorkbenchError, match="fitted inside the patch"):
        inside.save_pretrained(model, out)
    assert not out.exists()
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(wb.WorkbenchError, match="files that are not a result"):
        in_weights.save_pretrained(model, tmp_path, overwrite=True)


def test_overwriting_leaves_no_earlier_weights_and_spares_the_base(in_weights, tmp_path):
    in_weights.save_pretrained(planted_neuron(), tmp_path)
    with pytest.raises(wb.WorkbenchError, match="is the model that was repaired"):
        save(wb.load_model(tmp_path), in_weights.edit, "", tmp_path, adapter=True, overwrite=True)
    in_weights.save_pretrained(planted_neuron(), tmp_path, adapter=True, overwrite=True)
    assert [file.name for file in tmp_path.glob("*.safetensors")] == ["adapter_model.safetensors"]


def test_the_adapter_of_a_multimodal_checkpoint_fits_that_checkpoint(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = tiny.hf_model("gemma3")
    config = hf.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision | {"image_size": 32})
    whole = hf.Gemma3ForConditionalGeneration(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "base")
    change = low_rank(model := wb.load_model(tmp_path / "base"), ["m0", "a1.h0"])
    save(model, change, "", tmp_path / "out", adapter=True, overwrite=False)
    with change.applied(model), torch.no_grad():
        found = PeftModel.from_pretrained(whole, tmp_path / "out")(IDS).logits
        torch.testing.assert_close(found, model(IDS), atol=1e-4, rtol=0)


def test_a_recipe_saves_the_repair_and_goes_on_with_the_saved_model(in_weights, base, tmp_path):
    in_weights.save(tmp_path / "repair")
    (tmp_path / "recipe.toml").write_text(
        f"""version = 1
[steps.model]
run = "load_model"
source = {json.dumps(str(base))}
[steps.repair]
run = "load_result"
path = "repair"
[steps.saved]
run = "@repair.save_pretrained"
model = "@model"
[steps.damage]
run = "collateral_damage"
intervention = "@saved"
texts = {json.dumps(TEXT[:5])}
"""
    )
    found = wb.read_recipe(tmp_path / "recipe.toml").run(cache=tmp_path / "cache")
    assert found["damage"].changed("perplexity") == pytest.approx(in_weights.damage.changed("perplexity"))
    assert len(list((tmp_path / "cache").rglob("repaired/README.md"))) == 1
