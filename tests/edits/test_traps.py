"""The ways in which an edit could go wrong in the pass and still give a plausible number."""

from contextlib import nullcontext
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from tests.analyses import TEXTS, TRAINING
from tests.edits.kinds import KINDS, direction, inside, projected
from tests.edits.oracle import PAIRS, Oracle
from tests.plain import Plain
from workbench.bias.repair.edit import GatedEdit
from workbench.edges.engine.batches import PairBatches
from workbench.edges.engine.patching import patched
from workbench.edges.engine.plans import PatchPlan
from workbench.edges.graph import Graph
from workbench.models.forward import Resume, read_points, run, run_prefix
from workbench.models.metrics import Metric
from workbench.models.pairs import encode_pairs
from workbench.models.token_batch import TokenBatch

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")

STREAM, FINAL = "blocks.0.hook_resid_post", "ln_final.hook_out"


def difference(model, prompt, pair):
    logits = model(prompt)[0, -1]
    return float(logits[pair.answer[0]] - logits[pair.wrong[0]])


def batch_of(model, pairs=tiny.PAIRS):
    return PairBatches(Metric(encode_pairs(model, pairs))).batch(range(len(pairs)))


def test_no_edge_carries_what_an_edit_of_the_stream_removes():
    model = tiny.model()
    with wb.zero_ablate(model, STREAM, skip=1):
        for method in ("eap", "eap-ig", "exact"):
            options = {"edges": ["m0->logits", "input->m1"]} if method == "exact" else {}
            table = wb.attribute(model, PAIRS, method=method, **options).to_frame().set_index("edge")
            assert table.loc[["m0->logits", "input->m1"], "score"].abs().max() < 1e-5
    assert abs(wb.attribute(model, PAIRS, method="exact", edges=["m0->logits"]).score[0]) > 0.01


def spared(model):
    """An edit that knows its token, so that it acts otherwise on the corrupted prompt."""
    gated = GatedEdit(0, np.ones(32), np.eye(32)[:, :9], spared=np.array(model.tokenize(" doctor rude that")))
    return [gated.applied(model)], [], {}


def placed(site):
    """Unequal prompts have other tokens at one position."""
    return lambda model: ([wb.add_direction(model, site, 3 * direction(32), positions=[3, 4])], [], {})


@pytest.mark.parametrize("make", [*KINDS.values(), spared, placed(STREAM), placed(FINAL)])
def test_keeping_no_edge_is_the_edited_corrupted_run_and_keeping_all_the_clean_one(make):
    model = tiny.model("qwen2", "float64")
    graph = Graph.of(model.anatomy)
    with inside(make(model)[0]), torch.no_grad():
        batch = batch_of(model)
        for side, edges in (("corrupted", np.arange(0)), ("clean", np.arange(len(graph)))):
            expected = [difference(model, getattr(pair, side), pair) for pair in batch.metric.pairs.rows]
            sparse = PatchPlan.keeping(graph, edges, model.device)
            dense = PatchPlan.dense(graph, torch.full((len(graph),), float(side == "corrupted")))
            for plan in (sparse, dense):
                assert batch.measure(patched(batch, plan)).tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("family", "site"),
    [
        ("gpt2", "blocks.1.attn.hook_q"),  # the Jacobian by hand needs q as it was projected
        ("gpt2", "blocks.1.ln1.hook_out"),
        ("phi", "blocks.1.ln1.hook_out"),  # this norm feeds the MLP too
        ("gemma2", "blocks.0.attn.hook_z"),  # a post-norm's factor follows the edit
        ("qwen3", "blocks.1.attn.hook_k"),  # each query head has a copy of its group's keys
        ("llama", "blocks.0.hook_resid_mid"),
        ("gpt2", "hook_embed"),
    ],
)
def test_gradients_pass_through_an_edit_inside_a_node(family, site):
    model = tiny.model(family, "float64")
    blocks, edits, _ = projected(site)(model)
    with inside(blocks):
        found = wb.attribute(model, PAIRS, method="eap").score
    np.testing.assert_allclose(found, Oracle(model, edits).edge_scores(), atol=1e-5)
    assert np.abs(found - wb.attribute(model, PAIRS, method="eap").score).max() > 5e-3


def test_an_edit_of_one_key_head_reaches_each_of_its_query_heads():
    model = tiny.model("qwen2")
    with wb.zero_ablate(model, "blocks.1.attn.hook_k", heads=1):
        scores = wb.attribute(model, PAIRS, method="eap").to_frame().set_index("edge")["score"]
    assert [scores[f"m0->a1.h{head}<k>"] == 0 for head in range(4)] == [False, False, True, True]


@pytest.mark.parametrize("positions", [1, -1, -4, [0, -6], None])
def test_a_shared_prefix_is_edited_as_each_whole_prompt_would_be(positions):
    model = tiny.model()
    with wb.add_direction(model, "m0", 3 * direction(32), positions=positions), torch.no_grad():
        batch = batch_of(model)
        for side in ("clean", "corrupted"):
            expected = [difference(model, getattr(pair, side), pair) for pair in batch.metric.pairs.rows]
            assert batch.measure(getattr(batch, side).end).tolist() == pytest.approx(expected, abs=1e-4)
    assert max(batch.tokens.cuts) >= 4  # sharing goes on


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
@pytest.mark.parametrize("kind", ["zero", "patch", "add"])
def test_an_edit_of_a_pattern_finds_its_keys_after_a_shared_prefix(family, kind):
    model, site = tiny.model(family), "blocks.0.attn.hook_pattern"
    pairs = [tiny.PAIRS[0], ("The king said that", "The king said to", " she", " he")]
    edit = {
        "zero": lambda: wb.zero_ablate(model, site, units=[1, 3], heads=[0, 2]),
        "patch": lambda: wb.patch(model, site, "When Mary met John"),
        "add": lambda: wb.add_direction(model, site, torch.linspace(0, 1, 5)),  # attends to later tokens
    }[kind]()
    with edit, torch.no_grad():
        batch = batch_of(model, pairs)
        for side in ("clean", "corrupted"):
            expected = [difference(model, getattr(pair, side), pair) for pair in batch.metric.pairs.rows]
            assert batch.measure(getattr(batch, side).end).tolist() == pytest.approx(expected, abs=1e-4)
    assert batch.tokens.cuts == ([0, 0] if kind == "add" else [2, 4])


def test_the_last_position_stays_the_prompts_end_when_tokens_follow():
    model, ids = tiny.model(), [0, 7, 300, 12, 45, 99]
    prompt = model.anatomy.prompt(ids).read_at([3, 4, 5])
    prompt.end = 4
    with wb.zero_ablate(model, "m0", positions=-1):
        batch = TokenBatch.of(model.anatomy, [prompt])
        found = model.anatomy.logits(batch.read(run(batch)))
    with wb.zero_ablate(model, "m0", positions=3):
        torch.testing.assert_close(found, model(ids)[0, 3:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("hook", [False, True])
def test_a_source_for_each_row_follows_its_row_through_sorting_and_batching(hook):
    model, sources = tiny.model(), [f"The {word}" for word in ("king", "book", "good", "met", "queen")]
    texts, rows = [pair[0] for pair in tiny.PAIRS], encode_pairs(model, tiny.PAIRS).rows
    alone = {"clean": [], "corrupted": [], "cache": []}
    for source, text, pair in zip(sources, texts, rows, strict=True):
        with wb.patch(model, STREAM, source, positions=[1, 2]):
            for side in ("clean", "corrupted"):
                alone[side].append(difference(model, getattr(pair, side), pair))
            alone["cache"].append(wb.cache(model, [text], sites=FINAL)[FINAL])
    watching = model.bridge.hooks(fwd_hooks=[(FINAL, lambda x, hook: x)]) if hook else nullcontext()
    with wb.patch(model, STREAM, sources, positions=[1, 2]):
        sweep, edges = (
            wb.sweep_heads(model, tiny.PAIRS),
            wb.evaluate(model, tiny.PAIRS, ["m0->m1"], batch_size=2),
        )
        with watching:
            store = wb.cache(model, texts, sites=FINAL, batch_tokens=16)
        with pytest.raises(wb.WorkbenchError, match="5 sources, and this run has 2 rows"):
            wb.attribute(model, PAIRS)
        with pytest.raises(wb.WorkbenchError, match="makes its own prompts"):
            wb.measure_bias(model, wb.bias_task("gender", words=["nurse", "pilot"]))
    torch.testing.assert_close(store[FINAL], torch.cat(alone["cache"]), atol=1e-4, rtol=0)
    for side in ("clean", "corrupted"):
        assert getattr(sweep, side) == pytest.approx(alone[side], abs=1e-4)
        assert edges.estimates[side].value == pytest.approx(np.mean(alone[side]), abs=1e-4)


def test_a_cut_edge_scores_nothing_except_where_the_cut_spares_a_token():
    model, edges = tiny.model(), ["m0->a1.h1<v>", "m0->m1"]
    pairs = [(" nurse said that", " king said that", " she", " he")]
    with wb.Circuit.from_edges(model, edges).applied(model, replacement="zero"):
        for method, options in (("eap", {}), ("exact", {"edges": edges})):
            with_bos, without = (
                wb.attribute(model, pairs, method=method, bos=bos, **options)
                .to_frame()
                .set_index("edge")["score"]
                for bos in (True, False)
            )
            assert with_bos[edges].abs().max() < 1e-6
            assert abs(without[edges[0]]) > 1e-3  # the first token differs, and is never cut


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_of_two_cuts_of_one_edge_the_inner_wins(order):
    model, ids = tiny.model(), [0, 7, 300, 12]
    circuit = wb.Circuit.from_edges(model, ["m0->logits"])
    blocks = [circuit.applied(model, texts=TEXTS), circuit.applied(model, replacement="zero")]
    with blocks[order[0]]:
        outer = model(ids)
        with blocks[order[1]]:
            found, passed = model(ids), model.anatomy.logits(run(TokenBatch.of(model.anatomy, [ids])))
        assert torch.equal(model(ids), outer)
    with blocks[order[1]]:
        torch.testing.assert_close(found, model(ids))
    torch.testing.assert_close(found, passed, atol=1e-4, rtol=0)
    assert (found - outer).abs().max() > 0.01


@pytest.mark.parametrize("kind", ["hook_resid_pre", "hook_resid_post"])
def test_a_restart_makes_no_edit_twice(kind):
    model, ids, point = tiny.model(), [0, 7, 300, 12], (int(kind == "hook_resid_pre"), kind)
    sites = ["blocks.0.hook_resid_post", "blocks.1.hook_resid_pre"]
    with wb.add_direction(model, sites, 3 * direction(32)):
        batch = TokenBatch.of(model.anatomy, [ids])
        final = run(batch, resume=Resume(*point, read_points(batch, [point])[point]))
        torch.testing.assert_close(model.anatomy.logits(final), model(ids), atol=1e-4, rtol=0)


def test_a_module_that_the_pass_calls_does_not_fire_the_edit_again():
    model, ids, vector = tiny.model("llama"), [0, 7, 300, 12], direction(32)
    expected = Plain(model, [("hook_embed", lambda x, ids: x + vector)]).run(ids).logits
    hooked = replace(model.anatomy, embedding=model.bridge.embed)
    with wb.add_direction(model, "hook_embed", vector):
        found = hooked.logits(run(TokenBatch.of(hooked, [ids])))[0]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_generation_on_hooks_and_the_pass_after_a_prefix_agree(kind):
    model, prompt = tiny.model("mistral", "float64"), [0, 7, 300, 12, 45, 99, 31]
    steps, cut = (1, 3) if kind == "patch" else (3, 5)  # the patch counts from the prompt's end
    with inside(KINDS[kind](model)[0]):
        new = model.generate(prompt, max_new_tokens=steps)
        whole = [prompt + new[:-1]]
        final = run(TokenBatch.of(model.anatomy, whole, run_prefix(model.anatomy, whole, [cut])))
        torch.testing.assert_close(model.anatomy.logits(final), model(whole)[:, cut:], atol=1e-5, rtol=0)
    assert model.anatomy.logits(final)[0, -steps:].argmax(-1).tolist() == new


def test_an_edit_is_a_frozen_record_of_values_taken_when_it_was_made():
    model, ids, vector = tiny.model(), [0, 7, 300, 12], direction(32)
    source = {"m0": torch.ones(1, 4, 32)}
    with wb.zero_ablate(model, "a0.h1"):
        mean = wb.mean_ablate(model, "m0", TEXTS)
    blocks = [wb.add_direction(model, "m1", vector), wb.patch(model, "m0", source)]
    with inside(blocks):
        before = model(ids)
    vector += 1
    source["m0"] += 1
    with inside(blocks):
        assert torch.equal(model(ids), before)
    assert mean.edit.digest == wb.mean_ablate(model, "m0", TEXTS).edit.digest
    with pytest.raises(FrozenInstanceError):
        mean.edit.skip = 2


def test_edits_that_differ_have_different_records():
    model = tiny.model("qwen2", "float64")
    makers = [make for kind, make in KINDS.items() if kind != "nested"]
    blocks = [block for make in makers for block in make(model)[0]]
    blocks += [
        wb.zero_ablate(model, "a0.h1", **options) for options in ({"skip": 1}, {"positions": 2}, {"units": 0})
    ]
    blocks += [wb.add_direction(model, "m0", direction(32), scale=scale) for scale in (1, 1.001)]
    assert len({block.edit.digest for block in blocks}) == len(blocks)
    again = [block for make in makers for block in make(model)[0]]
    assert [block.edit.digest for block in again] == [block.edit.digest for block in blocks[: len(again)]]


def test_every_cache_is_keyed_on_the_edits(tmp_path):
    model = tiny.model()
    edits = [nullcontext(), wb.zero_ablate(model, "a0.h1"), wb.zero_ablate(model, "a0.h2")]

    def figures(folder):
        scores = wb.attribute(model, PAIRS, checkpoint=folder and folder / "edges").score
        damage = wb.collateral_damage(model, wb.zero_ablate(model, "m1"), texts=TEXTS, cache=folder)
        pipeline = wb.Pipeline()
        pipeline.step("sweep", wb.sweep_heads, model, PAIRS)
        sweep = pipeline.run(cache=folder / "steps")["sweep"] if folder else wb.sweep_heads(model, PAIRS)
        return [scores.sum(), damage.table["intact"][0], sweep.effects.sum()]

    found = []
    for edit in edits:
        with edit:
            found.append(figures(tmp_path))
            assert found[-1] == figures(tmp_path) == pytest.approx(figures(None))
    assert all(len(set(column)) == 3 for column in zip(*found, strict=True))


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("job", ["store", "gates", "training"])
def test_saved_work_is_taken_up_only_inside_the_same_edits(job, first, tmp_path):
    model = tiny.model()
    edits = [nullcontext(), wb.zero_ablate(model, "a0.h1"), wb.zero_ablate(model, "a0.h2")]
    work = {
        "store": lambda: wb.cache(model, TEXTS, sites=FINAL, path=tmp_path / "work"),
        "gates": lambda: wb.decompose_gates(
            model, TEXTS, skip=2, sample_tokens=20, checkpoint=tmp_path / "work"
        ),
        "training": lambda: wb.train_sae(model, TEXTS, site=FINAL, checkpoint=tmp_path / "work", **TRAINING),
    }[job]
    with edits.pop(first):
        work(), work()
    for other in edits:
        with other, pytest.raises(wb.WorkbenchError, match=r"edits|data was"):
            work()


def test_results_made_from_edited_results_keep_their_edits(tmp_path):
    model = tiny.model()
    intact = wb.attribute(model, PAIRS).top(5)
    with wb.zero_ablate(model, "a0.h1"):
        scores, named = wb.attribute(model, PAIRS), wb.Circuit.from_edges(model, ["m0->m1"])
        scan = wb.scan_gates([model], TEXTS, skip=2, twin=False)
    assert "edits" not in named.provenance
    for result in (wb.load_result(scores.save(tmp_path / "scores")), scores.top(5), scan):
        assert "zero ablation of blocks.0.attn.hook_z.h1" in result.summary()
    assert "zero ablation of blocks.0.attn.hook_z.h1" in wb.overlap([intact, scores.top(5)]).summary()


def test_fine_tuning_refuses_an_edit_that_its_weights_could_not_hold():
    model = tiny.model()
    with wb.zero_ablate(model, "m0"), pytest.raises(wb.WorkbenchError, match="cannot hold the zero ablation"):
        wb.fine_tune(model, TEXTS)
