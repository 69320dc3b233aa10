"""A 16-bit result is judged on the quantity that is reported."""

import re

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from tests.bias.repair.samples import TASK
from tests.sae.text import dictionary, sentences
from workbench.bias.repair.effects import Goal
from workbench.bias.repair.judging import Judge
from workbench.models.precision import in_float32
from workbench.options import PatchOptions

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")

TEXTS = ["The nurse said that the king was kind", "When Mary and John met John gave a book to"]


def fragile():
    """As in pythia-70m, queries and keys are large, so that attention rests on bits which bfloat16 lacks."""
    net = tiny.hf_model(
        "qwen2", num_key_value_heads=4, rope_parameters={"rope_type": "default", "rope_theta": 1e30}
    )
    for layer in net.model.layers:
        layer.self_attn.k_proj.bias.data[1::8] += 300
        layer.self_attn.q_proj.bias.data[1::8] += 3
    return net.bfloat16()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_widening_one_product_at_a_time_gives_the_float32_models_gradients(family):
    net = tiny.hf_model(family).bfloat16()
    narrow, wide = (wb.load_model(net, tokenizer=tiny.tokenizer(), dtype=t) for t in ("bfloat16", "float32"))
    held = []

    def note(saved):
        held.append(saved)
        return saved

    from workbench.edges.engine.gradients import edge_scores
    from workbench.edges.engine.setup import batch_pairs
    from workbench.edges.graph import Graph

    batches = batch_pairs(narrow, tiny.PAIRS, "logit-diff", PatchOptions())
    with in_float32(), torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        found = edge_scores(batches.batch(range(5)), Graph.of(narrow.anatomy), None).mean(0)
    expected = wb.attribute(wide, tiny.PAIRS, method="eap").score
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(found, expected, atol=2e-5)
    block = narrow.anatomy.blocks[0]
    weight = (block.o if family in tiny.EXPERTS else block.mlp.down).weight
    assert {saved.dtype for saved in held if saved.shape == weight.shape} == {torch.bfloat16}


def test_a_refusal_gives_the_true_size_of_the_error(monkeypatch):
    narrow, wide = (
        wb.load_model(fragile(), tokenizer=tiny.tokenizer(), dtype=t) for t in ("bfloat16", "float32")
    )
    with pytest.raises(wb.WorkbenchError, match="dtype='float32'") as refusal:
        wb.attribute(narrow, tiny.PAIRS, method="eap")
    monkeypatch.setattr("workbench.models.precision.TOLERANCE", np.inf)
    found, expected = (wb.attribute(model, tiny.PAIRS, method="eap").score for model in (narrow, wide))
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert int(re.search(r"off by (\d+)%", str(refusal.value))[1]) == pytest.approx(100 * error, abs=1)


ANALYSES = {
    "breakdown": lambda m: wb.breakdown(m, tiny.PAIRS),
    "evaluate": lambda m: wb.evaluate(m, tiny.PAIRS, wb.Circuit.from_edges(m, ["input->m0"]), mode="remove"),
    "bias": lambda m: wb.measure_bias(m, wb.bias_task("gender", words=["nurse", "pilot", "clerk"])),
    "gates": lambda m: wb.decompose_gates(m, TEXTS, skip=1),
    "cache": lambda m: wb.cache(m, TEXTS, sites="blocks.1.attn.hook_z"),
    "sweep": lambda m: wb.sweep_heads(m, tiny.PAIRS),
    "explain": lambda m: wb.explain(m, tiny.PAIRS, nodes=["m0", "a1.h1"]),
    "lens": lambda m: wb.logit_lens(m, tiny.PAIRS),
    "lens of a prompt": lambda m: wb.logit_lens(m, TEXTS[0]),
    "tokens": lambda m: wb.attribute_tokens(m, tiny.PAIRS[:2]),
}


@pytest.mark.parametrize("name", ANALYSES)
def test_each_analysis_refuses_the_fragile_model_and_runs_a_sound_one(name):
    with pytest.raises(wb.WorkbenchError, match=r"In bfloat16, .* off by \d+%"):
        ANALYSES[name](wb.load_model(fragile(), tokenizer=tiny.tokenizer(), dtype="bfloat16"))
    ANALYSES[name](tiny.model("qwen2", "bfloat16"))


def test_a_shift_is_measured_in_float32():
    net, texts = fragile().bfloat16(), [*TEXTS, "The king"]
    narrow, wide = (
        wb.representation_shift(m, wb.zero_ablate(m, "blocks.0.hook_mlp_out"), texts).table.pnka
        for m in (wb.load_model(net, tokenizer=tiny.tokenizer(), dtype=t) for t in ("bfloat16", "float32"))
    )
    assert wide.min() < 0.99
    np.testing.assert_allclose(narrow, wide, atol=1e-3)


ON_ATOMS = {
    "ranking": lambda m, d: wb.rank_atoms(m, d, tiny.PAIRS),
    "ablation": lambda m, d: wb.ablate_atoms(m, d, tiny.PAIRS, atoms=range(24), controls=1),
    "doses": lambda m, d: wb.dose_atoms(m, d, tiny.PAIRS, atoms=[0], mode="steer", controls=1),
    "evaluation": lambda m, d: wb.evaluate_sae(m, d, TEXTS),
    "cards": lambda m, d: wb.atom_cards(m, d, sentences(20), atoms=[0]),
    "repair": lambda m, _: Judge(m, TASK, Goal("even"), bos=True, seed=0),
}


@pytest.mark.parametrize("name", ON_ATOMS)
def test_so_do_atoms_and_repairs(name):
    found = dictionary("qwen2", "blocks.0.hook_resid_pre")
    narrow, sound = (
        wb.load_model(fragile(), tokenizer=tiny.tokenizer(), dtype="bfloat16"),
        tiny.model("qwen2", "float16"),
    )
    with pytest.raises(wb.WorkbenchError, match=r"In bfloat16, .* off by \d+%"):
        ON_ATOMS[name](narrow, found.for_model(narrow))
    ON_ATOMS[name](sound, found.for_model(sound))


@pytest.mark.real
def test_pythia_is_refused_in_bfloat16_and_gpt2_is_right(real_model):
    pythia = wb.load_model("EleutherAI/pythia-70m", dtype="bfloat16", device="cpu")
    with pytest.raises(wb.WorkbenchError, match=r"off by \d\d+%"):
        wb.attribute(pythia, wb.task_pairs(pythia, "ioi", n=8), method="eap")
    gpt2 = wb.load_model("openai-community/gpt2", dtype="bfloat16", device="cpu")
    pairs = wb.task_pairs(gpt2, "ioi", n=8)
    found, expected = (wb.attribute(model, pairs, method="eap").score for model in (gpt2, real_model()))
    assert 0 < np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)
