"""Faults reported against similar tools, on the inputs that showed them."""

import gc
import warnings

import numpy as np
import pytest
import torch
import transformers as hf

import workbench as wb
from tests import tiny
from tests.plain import counterfactual, plain_metric
from tests.sae.text import SITE, dictionary
from tests.tiny import edit_site
from workbench.activations import capture
from workbench.models.hooks import hooked, read_sites
from workbench.models.pairs import encode_pairs
from workbench.sae.evaluation import Tally

IDS = torch.tensor([[0, 7, 300, 12, 45, 99]])


def padded(rows, side):
    def pad(row):
        fill = [0] * (max(map(len, rows)) - len(row))
        return fill + row if side == "left" else row + fill

    return {"input_ids": [pad(row) for row in rows], "attention_mask": [pad([1] * len(row)) for row in rows]}


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_short_and_a_long_prompt_are_the_same_alone_and_padded(side):
    model, rows = tiny.model(), [[0, 7, 300, 12], [0, *range(260, 270)]]
    batch, seen = {key: torch.tensor(value) for key, value in padded(rows, side).items()}, []
    with hooked(model, SITE, seen.append):
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"])
    for number, row in enumerate(rows):
        real = batch["attention_mask"][number].bool()
        torch.testing.assert_close(seen[0][number, real], read_sites(model, [row], SITE)[SITE][0])
        torch.testing.assert_close(logits[number, real], model([row])[0], atol=1e-5, rtol=0)
    pairs = [(row, [0, 5, *row[2:]], 20, 21) for row in rows]
    alone = np.array([wb.attribute(model, [pair]).score for pair in pairs])
    assert (np.abs(alone).max(1) > 0.01).all()
    together = wb.attribute(model, pairs if side == "left" else pairs[::-1], batch_size=2).score
    np.testing.assert_allclose(together, alone.mean(0), atol=2e-5)


def test_each_query_head_of_a_grouped_llama_has_its_own_key_and_value_score():
    model, pairs = tiny.model("llama", "float64", num_key_value_heads=2), tiny.PAIRS[:1]
    scores, pair = wb.attribute(model, pairs, method="eap"), encode_pairs(model, pairs).rows[0]
    other, edges = counterfactual(model, pair), [f"m0->a1.h{n}<{port}>" for port in "kv" for n in range(4)]
    expected = np.array(
        [
            (
                plain_metric(model, pair, {edge: -0.003}, other)
                - plain_metric(model, pair, {edge: 0.003}, other)
            )
            / 0.006
            for edge in edges
        ]
    )
    found = np.array([scores[edge] for edge in edges])
    assert np.allclose(found, expected, rtol=5e-3, atol=2e-4)
    # The comparison can fail: by a flipped sign, by zeros, or by the heads that share keys changing places.
    for wrong in (-found, 0 * found, found[[1, 0, 3, 2, 5, 4, 7, 6]]):
        assert not np.allclose(wrong, expected, rtol=5e-3, atol=2e-4)


def test_gemma_2s_writers_sum_to_its_final_residual():
    model, plain, final = tiny.model("gemma2"), tiny.hf_model("gemma2"), []
    with plain.model.norm.register_forward_pre_hook(lambda _, inputs: final.append(inputs[0])):
        plain(IDS)
    found = read_sites(model, IDS, "*")
    total = found["blocks.0.hook_resid_pre"]
    for layer in range(2):
        total = (
            total + found[f"blocks.{layer}.attn.hook_result"].sum(2) + found[f"blocks.{layer}.hook_mlp_out"]
        )
    assert plain.model.layers[0].post_attention_layernorm.weight.std() > 0.1
    torch.testing.assert_close(total, final[0].detach(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["bloom", "gptj"])
def test_a_family_whose_wiring_we_do_not_describe_has_no_edges(family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "rotary_dim": 4}
    config = hf.AutoConfig.for_model(family, vocab_size=tiny.VOCABULARY, **sizes)
    model = wb.load_model(
        hf.AutoModelForCausalLM.from_config(config), tokenizer=tiny.tokenizer(), device="cpu"
    )
    with pytest.raises(wb.WorkbenchError, match=f"a {family} model cannot be opened"):
        wb.attribute(model, tiny.PAIRS)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_gradients_at_z_q_k_and_v_match_finite_differences_with_frozen_weights(family):
    model, generator = tiny.model(family, "float64"), torch.Generator().manual_seed(0)
    assert not any(weight.requires_grad for weight in model.bridge.parameters())
    for site in (f"blocks.0.attn.hook_{name}" for name in "zqkv"):
        direction = torch.randn(read_sites(model, IDS, site)[site].shape, generator=generator).double()

        def moved(step, site=site, direction=direction):
            with edit_site(model, site, lambda x, _: x + step * direction):
                return model(IDS)[0, -1, 20]

        step = torch.zeros((), dtype=torch.float64, requires_grad=True)
        (gradient,) = torch.autograd.grad(moved(step), step)
        assert abs(gradient) > 2e-3, site
        assert float(gradient) == pytest.approx(
            float(moved(0.002) - moved(-0.002)) / 0.004, rel=0.01, abs=3e-4
        )


@pytest.mark.parametrize("neurons", [16, 32, 48])
@pytest.mark.parametrize(("family", "setting"), [("gpt2", "n_inner"), ("llama", "intermediate_size")])
def test_mlp_weights_give_the_cached_gate_and_up_values(family, setting, neurons):
    model = tiny.fresh_model(
        family, **{setting: neurons}, **({"mlp_bias": True} if family == "llama" else {})
    )
    block, found = model.anatomy.blocks[1], read_sites(model, IDS, "blocks.1.*")
    for part, name in [(block.mlp.gate, "hook_pre"), (block.mlp.up, "hook_pre_linear")][
        : 1 + (family == "llama")
    ]:
        assert part.weight.shape == (32, neurons)
        expected = found["blocks.1.ln2.hook_out"] @ part.weight + part.bias
        torch.testing.assert_close(found[f"blocks.1.mlp.{name}"], expected, atol=1e-5, rtol=0)


def live_tensors():
    with warnings.catch_warnings(action="ignore"):
        return [item for item in gc.get_objects() if type(item) is torch.Tensor]


def test_fifty_caching_batches_in_grad_mode_keep_no_graph_and_no_more_memory(tmp_path, monkeypatch):
    def write_at_once(shards, write):  # another thread would hold a shard at one count and not at the other
        for shard in shards:
            write(shard)

    monkeypatch.setattr(capture, "SHARD_TOKENS", 16)
    monkeypatch.setattr(capture, "write_behind", write_at_once)
    plain, calls, live = tiny.hf_model(), [], {}
    assert all(weight.requires_grad for weight in plain.parameters())

    def count(*_):
        calls.append(1)
        if len(calls) in (10, 50):
            gc.collect()
            live[len(calls)] = len(live_tensors())

    rows = np.random.default_rng(0).integers(1, 400, (50, 16)).tolist()
    with torch.enable_grad(), plain.transformer.wte.register_forward_hook(count):
        store = wb.cache(plain, rows, sites="transformer.h.0", batch_tokens=16, path=tmp_path / "acts")
        memory = wb.cache(plain, rows[:2], sites="transformer.h.0")
    assert live[50] <= live[10]
    assert not store["transformer.h.0"].requires_grad
    assert memory["transformer.h.0"].grad_fn is None


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_ragged_batch_keeps_the_same_rows_under_padding_on_either_side(side):
    rows = [[0, 5, 0, 6, 7], [0, 8], [0, 10, 11]]
    store, expected = (wb.cache(tiny.model(), given, sites=SITE) for given in (padded(rows, side), rows))
    assert store.index()["token"].tolist() == [5, 6, 7, 8, 10, 11]
    assert torch.equal(store[SITE], expected[SITE])


def test_on_gemma_2_an_active_atom_moves_the_site_by_its_decoded_part_and_an_idle_one_by_nothing():
    model, found = tiny.model("gemma2"), dictionary("gemma2")
    ids = torch.tensor([model.encode(tiny.PAIRS[1][0])])
    h, logits = read_sites(model, ids, SITE)[SITE][0], model(ids)
    codes = found.encode(h)
    idle, active = int(codes.sum(0).argmin()), int(codes[1:].sum(0).argmax())
    assert not codes[:, idle].any()
    for nothing in ({"atoms": idle}, {"atoms": active, "alpha": 0}):
        with wb.edit_atoms(model, found, **nothing):
            assert torch.equal(model(ids), logits)
    with wb.edit_atoms(model, found, atoms=active):
        edited = read_sites(model, ids, SITE)[SITE][0]
        assert (model(ids) - logits).abs().max() > 0.01
    torch.testing.assert_close((h - edited)[1:], codes[1:, active, None] * found.directions[active])


@pytest.mark.parametrize("batch_size", [1, 7, 200])
def test_explained_variance_does_not_depend_on_the_batch_size(batch_size):
    found = dictionary()
    h = torch.randn(200, 32, generator=torch.Generator().manual_seed(0)) + torch.linspace(-2, 2, 200)[:, None]
    tally = Tally(found, 200, torch.tensor(torch.inf))
    for rows in torch.arange(200).split(batch_size):
        tally.add(h[rows], rows)
    expected = 1 - (found.reconstruct(h) - h).square().sum() / (h - h.mean(0)).square().sum()
    assert abs(expected) > 0.01
    assert tally.measures()["variance_explained"].value == pytest.approx(float(expected), abs=1e-5)
