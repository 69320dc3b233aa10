"""The planner's estimates against tensors counted one by one, and the commands' dry runs."""

import copy
import re

import pytest
import torch
import transformers as hf

import workbench as wb
from benchmarks.costs import Costs, meta_model
from tests import gpus, tiny
from workbench.edges.engine.batches import PairBatch
from workbench.edges.engine.gradients import edge_scores
from workbench.edges.engine.patching import patched
from workbench.edges.engine.plans import PatchPlan
from workbench.edges.engine.setup import plan_circuit
from workbench.edges.engine.sizes import EdgeJob, Sizes, extents
from workbench.edges.graph import Graph
from workbench.models.loading import outline_model
from workbench.models.metrics import Metric
from workbench.models.pairs import encode_pairs
from workbench.options import SearchOptions

SHAPES = {
    "llama": (hf.LlamaConfig(num_hidden_layers=4, num_key_value_heads=8), torch.bfloat16, 16, 16),
    "long": (hf.OPTConfig(num_hidden_layers=4), torch.float32, 400, 0),
    "long prefix": (hf.OPTConfig(num_hidden_layers=4), torch.float32, 2, 400),
}


def pairs_of(count, rest, start):
    return [
        ([n] * start + [n + 500] * rest, [n] * start + [n + 700] * rest, 5, 6) for n in range(3, count + 3)
    ]


def run(job, batch, graph):
    if job.kind == "gradients":
        return edge_scores(batch, graph, job.steps)
    shares = torch.zeros(len(graph), device="meta", requires_grad=job.kind == "learning")
    values = batch.clean_logits.sum() + batch.measure(patched(batch, PatchPlan.dense(graph, shares))).sum()
    return values.backward() if shares.requires_grad else values


@pytest.mark.parametrize("name", SHAPES)
def test_the_estimate_is_close_to_the_counted_peak_and_not_under_it(name):
    config, dtype, rest, start = SHAPES[name]
    model = meta_model(copy.deepcopy(config), dtype)
    pairs = encode_pairs(model, pairs_of(32, rest, start))
    ratios = {}
    for job in (EdgeJob("gradients"), EdgeJob("gradients", 2), EdgeJob(), EdgeJob("learning")):
        with Costs() as costs:
            run(job, PairBatch(Metric(pairs), list(range(32)), None), Graph.of(model.anatomy))
        ratios[job] = Sizes(model).batch(job, extents(pairs, "counterfactual"))[model.device] / costs.peak
    assert all(0.95 < ratio < 2 for ratio in ratios.values()), ratios


@pytest.fixture(scope="module")
def folder_7b(tmp_path_factory):
    """Llama-2-7B's configuration and a tokenizer, with no weights."""
    folder = tmp_path_factory.mktemp("planning") / "seven"
    hf.LlamaConfig().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("free", "batches"), [(80e9, 2), (24e9, 7)])
def test_eap_on_7b_is_planned_within_40_gb_or_what_the_card_has(folder_7b, free, batches):
    with gpus.simulated(1, free):
        model = outline_model(folder_7b, dtype="bfloat16")
        pairs = encode_pairs(model, pairs_of(128, 16, 16))
        plan = plan_circuit(
            model, extents(pairs, "counterfactual"), pairs.groups, SearchOptions(method="eap"), search=False
        )
        plan.check()
    assert 13.5e9 < plan.total(model.device) < min(40e9, 0.9 * free)
    assert plan.facts[0].startswith(f"scoring: {batches} batches")


def test_dry_runs_read_no_weights_and_write_nothing(cli, folder_7b, tmp_path):
    circuit = ["circuit", tmp_path / "pairs.csv", "--model", folder_7b, "--out", tmp_path / "run"]
    circuit[1].write_text("clean,corrupted,answer,wrong\n" + "\n".join(map(",".join, tiny.PAIRS)))
    with gpus.simulated(2, 20e9):
        status, out, _ = cli(*circuit, "--dry-run", "--dtype", "bfloat16", "--device-map", "auto")
        assert (status, "1,592,881 edges" in out) == (0, True)
        assert re.findall(r"on (cuda:\d): .* of 20 GB free\n  weights in bfloat16", out) == [
            "cuda:0",
            "cuda:1",
        ]
        for dry in (["--dry-run"], []):
            status, out, error = cli(*circuit, *dry)
            assert (status, "weights in float32" in out) == (1, bool(dry))
            assert re.search(r"GB of memory on cuda:0, and 20 GB is free.*bfloat16", error)
        bias = ["bias", "--model", folder_7b, "--dry-run", "--dtype", "bfloat16", "--device-map", "0,1"]
        status, out, _ = cli(*bias, "--method", "learned", "--batch-size", 2)
        assert (status, "learning: " in out) == (0, True)
        status, out, error = cli(*bias, "--study", "--fine-tune", "counter-stereotypes")
        assert (status, "the copy in training" in error) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["pairs.csv"]


def test_scores_do_not_depend_on_how_many_layers_or_steps_are_scored_together(monkeypatch):
    model = tiny.fresh_model("phi", "float64", num_hidden_layers=5)
    expected = wb.attribute(model, tiny.PAIRS[:2], steps=3).score
    monkeypatch.setattr("workbench.edges.engine.gradients.layers_at_once", lambda layers: 3)
    monkeypatch.setattr("workbench.edges.engine.gradients.STEPS_AT_ONCE", 2)
    assert abs(expected).max() > 0.01
    assert wb.attribute(model, tiny.PAIRS[:2], steps=3).score == pytest.approx(expected, abs=1e-12)
