"""Runs that recompute, score in parts, skip nodes or start from one another, against those that do not."""

import copy

import numpy as np
import pytest
import torch
import transformers as hf

import workbench as wb
from benchmarks.costs import Costs, meta_model
from tests import gpus, tiny
from tests.edits.kinds import KINDS, inside
from workbench.edges.engine import gradients
from workbench.edges.engine.batches import PairBatch
from workbench.edges.engine.patching import in_turn, keeping, patched, removing, run_plans
from workbench.edges.engine.plans import PatchPlan
from workbench.edges.engine.setup import batch_pairs
from workbench.edges.engine.sizes import EdgeJob, Sizes
from workbench.edges.explain.runs import Node, Trials
from workbench.edges.graph import Graph
from workbench.models.metrics import Metric
from workbench.models.pairs import encode_pairs
from workbench.options import PatchOptions

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")


def short_of_memory(monkeypatch):
    """Returns the list of the runs that went layer by layer."""
    calls, by_layer = [], gradients._score_by_layer
    monkeypatch.setattr(Sizes, "_is_short", lambda *_: True)
    monkeypatch.setattr(gradients, "TOKENS_AT_ONCE", 2)
    monkeypatch.setattr(gradients, "_score_by_layer", lambda *given: calls.append(1) or by_layer(*given))
    return calls


def assert_same(found, expected, tolerance=1e-4):
    assert abs(expected).max() > 1e-3
    assert abs(found - expected).max() < tolerance * abs(expected).max()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_recomputing_and_scoring_in_parts_change_no_score(family, monkeypatch):
    def scores():
        model, rule = tiny.model(family), "eap" if family in tiny.EXPERTS else "relp"
        found = [
            wb.attribute(model, tiny.PAIRS, per_pair=True, batch_size=3, **options).per_pair
            for options in ({"method": rule}, {"steps": 2})
        ]
        return [
            *found,
            wb.breakdown(model, tiny.PAIRS, by="position", method="eap").table["score"].to_numpy(),
        ]

    expected, calls = scores(), short_of_memory(monkeypatch)
    for found, wanted in zip(scores(), expected, strict=True):
        assert_same(found, wanted)
    assert calls


@pytest.mark.parametrize("name", KINDS)
def test_they_change_none_inside_an_edit(name, monkeypatch):
    model = tiny.model("qwen2")
    with inside(KINDS[name](model)[0]):
        expected = wb.attribute(model, tiny.PAIRS[:3], steps=2).score
        calls = short_of_memory(monkeypatch)
        assert_same(wb.attribute(model, tiny.PAIRS[:3], steps=2).score, expected)
        assert bool(calls) == (model.anatomy.edits().cuts is None)


@pytest.mark.parametrize("pool", ["mean", "last"])
def test_they_change_none_where_a_probe_is_the_metric(pool, monkeypatch):
    model, words = tiny.model("gpt2"), tiny.WORDS.split()
    labelled = [(f"The {a} {b}", a) for a in ("nurse", "doctor") for b in words]
    probe = wb.train_probe(model, labelled, site="blocks.1.hook_resid_post", pool=pool)
    expected = wb.attribute(model, tiny.PAIRS[:3], metric=probe, steps=2).score
    calls = short_of_memory(monkeypatch)
    assert_same(wb.attribute(model, tiny.PAIRS[:3], metric=probe, steps=2).score, expected)
    assert calls


def test_a_single_pair_that_runs_out_of_memory_is_recomputed(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    expected = wb.attribute(tiny.model(), tiny.PAIRS[:1], method="eap").score
    monkeypatch.setattr(gradients, "_add_run", exhausted)
    assert_same(wb.attribute(tiny.model(), tiny.PAIRS[:1], method="eap").score, expected)
    monkeypatch.setattr(gradients, "_score_by_layer", exhausted)
    with pytest.raises(wb.WorkbenchError, match="on a single pair"):
        wb.attribute(tiny.model(), tiny.PAIRS[:1], method="eap")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("frozen", [False, True])
@torch.no_grad()
def test_a_trial_with_no_change_has_no_effect_at_all(dtype, frozen):
    model = tiny.model("gpt2", dtype)
    node = Node.of(model.anatomy, 2)
    trials = Trials(Metric(encode_pairs(model, tiny.PAIRS)), [0, 1, 2], [node])
    change = torch.ones(3, 20, model.shape.d_head)
    assert trials.total(node, change, frozen=frozen).abs().min() > 1e-3
    assert not trials.total(node, 0 * change, frozen=frozen).any()


@pytest.mark.parametrize("kind", gpus.KINDS)
def test_recomputing_follows_the_layers_over_devices(kind, monkeypatch):
    expected = wb.attribute(tiny.model("qwen2"), tiny.PAIRS, method="eap").score
    short_of_memory(monkeypatch)
    with gpus.devices(kind, 2):
        model = wb.load_model(tiny.hf_model("qwen2"), tokenizer=tiny.tokenizer(), device_map="auto")
        assert_same(wb.attribute(model, tiny.PAIRS, method="eap").score, expected, 1e-3)


def test_a_prompt_that_fits_only_by_recomputing_is_scored_and_a_longer_one_refused(monkeypatch):
    model = tiny.fresh_model(
        "llama", num_hidden_layers=12, intermediate_size=1024, max_position_embeddings=2048
    )
    pair = [([1] + [5] * 299, [1] + [6] * 299, 7, 8)]
    expected = wb.attribute(model, pair, method="eap").score
    stored, lean = (
        Sizes(model).batch(EdgeJob(kind), [(299, 1)])[model.device] for kind in ("scoring", "recomputing")
    )
    assert lean < stored / 2
    monkeypatch.setattr("workbench.runtime.memory.free_memory", lambda device=None: int(0.7 * stored))
    assert_same(wb.attribute(model, pair, method="eap").score, expected)
    with pytest.raises(wb.WorkbenchError, match="1,999 tokens to patch"):
        wb.attribute(model, [([1] + [5] * 1999, [1] + [6] * 1999, 7, 8)], method="eap")


@pytest.mark.parametrize("steps", [None, 2])
def test_the_counted_peak_of_a_long_prompt_is_linear_and_within_the_estimate(steps):
    model = meta_model(copy.deepcopy(hf.LlamaConfig(num_hidden_layers=12, max_position_embeddings=8192)))

    def peak(length, kind):
        batch = PairBatch(Metric(encode_pairs(model, [([5] * length, [6] * length, 7, 8)])), [0], None)
        batch.recomputes = kind == "recomputing"
        with Costs() as costs:
            gradients.edge_scores(batch, Graph.of(model.anatomy), steps)
        estimate = Sizes(model).batch(EdgeJob(kind, steps), [(length, 0)])[model.device]
        assert 0.95 < estimate / costs.peak < 2
        return costs.peak

    stored = peak(1024, "gradients")
    assert stored < 2.1 * peak(512, "gradients")
    assert peak(1024, "recomputing") < 0.75 * stored


SETS = [
    ["input->m0", "a2.h1->logits"],
    ["m1->m2"],
    ["input->m0"],
    ["input->m0", "m0->a2.h1<v>", "a1.h0->m2"],
    [],
    ["input->m0", "m0->a2.h1<v>", "a0.h3->logits"],
    ["input->m0", "a0.h1->a1.h0<q>"],
    ["input->m0"],
    ["input->a0.h0<k>", "m2->logits"],
]


def test_a_plan_starts_where_it_first_differs_from_the_one_before():
    graph = Graph(3, 4, False, 32)
    plans = [PatchPlan.removing(graph, graph.index(names), torch.device("cpu")) for names in SETS]
    assert in_turn(plans) == [(4, 0), (8, 0), (2, 0), (7, 3), (6, 1), (3, 1), (5, 2), (0, 2), (1, 0)]


@pytest.mark.parametrize("family", ["gpt2", "phi", "gemma2", "mixtral"])
@pytest.mark.parametrize("replacement", ["counterfactual", "mean"])
@pytest.mark.parametrize("site", [None, "a1.h2", "blocks.1.hook_resid_pre", "ln_final.hook_out"])
def test_plans_in_turn_give_what_each_gives_alone_with_every_node_run(family, replacement, site):
    model = tiny.model(family, "float64" if family != "mixtral" else "float32", num_hidden_layers=3)
    with inside([tiny.edit_site(model, site, lambda x, _: x.tanh())] if site else []):
        batches = batch_pairs(model, tiny.PAIRS, "logit-diff", PatchOptions(replacement=replacement))
        graph, batch = Graph.of(model.anatomy), batches.batch(range(len(tiny.PAIRS)))
        sets = [graph.index(names) for names in [*SETS, ["input->a1.h2<v>", "a1.h2->m2", "m2->logits"]]]
        found = run_plans(batches, removing(batches, sets) + keeping(batches, sets), "").values
        shares = [torch.zeros(len(graph)).index_fill(0, torch.from_numpy(edges), 1) for edges in sets]
        plans = [PatchPlan.dense(graph, x) for x in (*shares, *(1 - x for x in shares))]
        expected = np.stack([batch.measure(patched(batch, plan)).numpy() for plan in plans], 1)
    assert np.ptp(expected[:, : len(sets)], axis=1).max() > 0.01
    assert_same(found, expected)


def test_an_edge_that_carries_nothing_has_no_effect_at_all():
    plain = tiny.hf_model("neox-serial")
    plain.gpt_neox.layers[0].mlp.dense_4h_to_h.weight.data.zero_()
    model, edges = wb.load_model(plain, tokenizer=tiny.tokenizer()), ["m0->m1", "m0->logits", "a0.h0->m1"]
    each = wb.attribute(model, tiny.PAIRS, method="exact", edges=edges, per_pair=True).per_pair
    assert not each[:, :2].any()
    assert abs(each[:, 2]).max() > 0.01
