"""A model with recurrent layers gets all that needs only the stream between them."""

import pytest
import torch
import transformers as hf

import workbench as wb
from tests import tiny
from tests.analyses import FEW, SENTENCES, TEXTS

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")
SITE = "blocks.0.hook_resid_post"


@pytest.fixture(scope="module")
def model():
    return tiny.model("mamba")


@pytest.fixture(scope="module")
def plain():
    return tiny.hf_model("mamba").requires_grad_(False)


def test_the_cache_holds_what_leaves_a_layer(model, plain):
    states = []
    with plain.backbone.layers[0].register_forward_hook(lambda _, __, out: states.append(out[0, 1:])):
        for text in TEXTS[:3]:
            plain(torch.tensor([model.encode(text)]))
    torch.testing.assert_close(
        wb.cache(model, TEXTS[:3], sites=SITE)[SITE], torch.cat(states), atol=1e-4, rtol=1e-4
    )


def test_a_dictionary_is_trained_judged_and_ablated(model):
    sae = wb.train_sae(model, TEXTS, site=SITE, latents=16, k=4, steps=20, batch_size=32)
    ids = torch.tensor([model.encode(TEXTS[0])])
    with sae.applied(model):
        loss = torch.nn.functional.cross_entropy(model(ids)[0, 1:-1], ids[0, 2:])
    assert wb.evaluate_sae(model, sae, TEXTS[:1])["ce_spliced"].value == pytest.approx(float(loss), abs=1e-3)
    assert len(wb.atom_cards(model, sae, TEXTS, atoms=[0, 1]).cards) == 2
    atoms = wb.rank_atoms(model, sae, tiny.PAIRS).to_frame()["atom"][:2].tolist()
    ids, (she, he) = model.encode(tiny.PAIRS[0][0]), model.tokenize(" she he")
    with wb.edit_atoms(model, sae, atoms=atoms):
        change = -model(ids)[0, -1]
    change += model(ids)[0, -1]
    found = wb.ablate_atoms(model, sae, tiny.PAIRS[:1], atoms=atoms, controls=1).effect.value
    assert found == pytest.approx(float(change[she] - change[he]), abs=1e-4)
    assert abs(found) > 1e-3


def test_benchmarks_bias_and_generation_are_those_of_transformers(model, plain):
    ids = torch.tensor([model.encode(SENTENCES[0]["sent_more"])])
    found = wb.bias_benchmark(model, "crows-pairs", SENTENCES, bos=True).items["score 1"][0]
    assert found == pytest.approx(-float(plain(ids, labels=ids).loss), abs=1e-4)
    assert wb.measure_bias(model, FEW).estimates["spread"].value > 0
    expected = plain.generate(ids, max_new_tokens=3, do_sample=False)[0, -3:].tolist()
    assert model.generate(ids[0], max_new_tokens=3) == expected


@pytest.mark.parametrize(
    "call",
    [
        lambda m: wb.attribute(m, tiny.PAIRS),
        lambda m: wb.find_circuit(m, tiny.PAIRS),
        lambda m: wb.sweep_heads(m, tiny.PAIRS),
        lambda m: wb.zero_ablate(m, "a0.h0"),
        lambda m: wb.decompose_gates(m, TEXTS, skip=1),
        lambda m: wb.repair_bias(m),
    ],
)
def test_what_needs_the_inside_of_a_layer_is_refused(model, call):
    with pytest.raises(wb.WorkbenchError, match="a mamba model cannot be opened"):
        call(model)


def test_a_model_that_sees_later_tokens_is_refused():
    config = hf.BertConfig(
        **tiny.BASE | {"pad_token_id": 0, "intermediate_size": 8, "initializer_range": 0.5}
    )
    with pytest.raises(wb.WorkbenchError, match="attend to later"):
        wb.load_model(hf.AutoModelForCausalLM.from_config(config), tokenizer=tiny.tokenizer())


def test_damage_needs_no_final_norm(model):
    edit = wb.zero_ablate(model, SITE, units=range(16))
    assert wb.collateral_damage(model, edit, texts=TEXTS).change("perplexity").value != 0
    assert wb.representation_shift(model, edit, TEXTS).table["pnka"].max() < 0.999
