import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from tests.plain import counterfactual, plain_metric, plain_run
from workbench.edges.engine.patching import patched
from workbench.edges.engine.plans import PatchPlan
from workbench.edges.engine.setup import batch_pairs
from workbench.edges.graph import Graph
from workbench.options import PatchOptions

pytestmark = pytest.mark.filterwarnings("ignore:Replacing every edge", "ignore:The metric is lower")


def one_batch(model, pairs=tiny.PAIRS, **options):
    batches = batch_pairs(model, pairs, "logit-diff", PatchOptions(batch_size=len(pairs), **options))
    return batches.batch(range(len(pairs))), Graph.of(model.anatomy), batches.metric.pairs.rows


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_graded_patching_agrees_with_brute_force(family):
    model = tiny.model(family)
    batch, graph, pairs = one_batch(model, [tiny.PAIRS[1], *tiny.PAIRS[3:]])
    shares = torch.rand(len(graph), generator=torch.Generator().manual_seed(0))
    named = dict(zip(graph.names(np.arange(len(graph))), shares.tolist(), strict=True))
    expected = torch.tensor([plain_metric(model, pair, named, counterfactual(model, pair)) for pair in pairs])
    assert (expected - batch.measure(batch.clean.end)).abs().max() > 0.02
    torch.testing.assert_close(
        batch.measure(patched(batch, PatchPlan.dense(graph, shares))), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("replacement", ["counterfactual", "mean", "zero"])
def test_sparse_plans_agree_with_the_dense_one_in_value_and_gradient(family, replacement):
    batch, graph, _ = one_batch(tiny.model(family, "float64"), replacement=replacement)
    rng = np.random.default_rng(0)
    for count in (1, 2, 5, 60):
        for replaces_rest in (False, True):
            edges = rng.choice(len(graph), count, replace=False)
            shares = torch.tensor(rng.random(count), requires_grad=True)
            whole = torch.full((len(graph),), float(replaces_rest), dtype=torch.float64).index_put(
                (torch.tensor(edges),), shares
            )
            plans = (
                PatchPlan.sparse(graph, edges, shares, replaces_rest=replaces_rest),
                PatchPlan.dense(graph, whole),
            )
            sparse, dense = (batch.measure(patched(batch, plan)) + 0 * shares.sum() for plan in plans)
            torch.testing.assert_close(sparse, dense)
            torch.testing.assert_close(
                *(torch.autograd.grad(value.sum(), shares) for value in (sparse, dense))
            )
            assert sparse.abs().max() > 0.01 or replacement == "zero"


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_the_gradient_of_a_graded_mask_matches_finite_differences(family):
    batch, graph, _ = one_batch(tiny.model(family, "float64"))
    shares = torch.rand(
        len(graph), dtype=torch.float64, generator=torch.Generator().manual_seed(1)
    ).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x: batch.measure(patched(batch, PatchPlan.dense(graph, x))), shares, fast_mode=True
    )


@pytest.mark.parametrize("family", ["gpt2", "neox", "gemma2"])
@pytest.mark.parametrize("replacement", ["mean", "zero"])
def test_mean_and_zero_replacement_agree_with_brute_force(family, replacement):
    model = tiny.model(family)
    _, graph, pairs = one_batch(model, tiny.PAIRS[2:4])
    runs = [plain_run(model, ids)[1] for pair in pairs for ids in (pair.clean, pair.corrupted)]
    means = {name: torch.cat([run[name][0, 1:] for run in runs]).mean(0) for name in runs[0]}
    names = list(graph.names(np.arange(0, len(graph), 3)))
    expected = []
    for pair, own in zip(pairs, runs[::2], strict=True):
        other = {
            name: torch.cat([x[:, :1], means[name].expand_as(x[:, 1:])], 1) * (replacement == "mean")
            for name, x in own.items()
        }
        expected.append(plain_metric(model, pair, dict.fromkeys(names, 1), other))
    found = wb.evaluate(
        model, tiny.PAIRS[2:4], wb.Circuit.from_edges(model, names), mode="remove", replacement=replacement
    )
    assert found.value == pytest.approx(np.mean(expected), abs=1e-4)
    assert abs(found.value - found.clean) > 0.01
