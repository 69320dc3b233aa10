import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from tests.plain import Plain
from tests.tiny import edit_site
from workbench.edges.engine.applied import ablated, cut_edges, source_means
from workbench.edges.graph import Graph
from workbench.models.edits import unedited
from workbench.models.hooks import has_hooks, read_sites

TEXTS = ["The nurse said that she was kind", "When Mary and John met the king gave a book to the queen"]
IDS = [0, 17, 300, 41, 0, 350, 9, 288]


def carried(graph, edges, means):
    return dict(zip(graph.names(edges), means[graph.ends(edges)[0]], strict=True))


def random_edges(model, count, seed=0):
    graph = Graph.of(model.anatomy)
    return graph, np.random.default_rng(seed).permutation(len(graph))[:count]


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("count", [6, 45, 1000])
def test_matches_brute_force(family, count):
    model = tiny.model(family)
    graph, edges = random_edges(model, count, count)
    means = source_means(model, TEXTS)
    expected = Plain(model, cuts=carried(graph, edges, means)).run(IDS).logits[None]
    before = model(IDS)
    with cut_edges(model, edges, means):
        found = model(IDS)
    assert (expected - before).abs().max() > 0.02
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)
    rounding = 1e-5 * model.shape.experts  # an expert's batch changes with the other tokens' routes
    torch.testing.assert_close(found[:, 0], before[:, 0], atol=rounding, rtol=0)
    assert torch.equal(model(IDS), before)
    assert not has_hooks(model)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_generation_and_padding(family):
    model = tiny.model(family)
    patch = cut_edges(model, random_edges(model, 45)[1], means=source_means(model, TEXTS))
    prompt = model.encode("The nurse said that")
    with patch:
        new = model.generate(prompt, max_new_tokens=8)
    with patch:
        whole = model(prompt + new)
        padded = model([[5, 5, *prompt, *new]], attention_mask=torch.tensor([[0, 0] + [1] * whole.shape[1]]))
        _, cache = model.bridge(torch.tensor([prompt]), return_type="logits_and_cache")
        rest, _ = model.bridge(torch.tensor([new]), return_type="logits_and_cache", past_key_values=cache)
    assert whole[0, len(prompt) - 1 : -1].argmax(-1).tolist() == new
    assert (whole - model(prompt + new))[0, -1].abs().max() > 0.02
    torch.testing.assert_close(padded[:, 2:], whole, atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(rest, whole[:, len(prompt) :], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_agrees_with_evaluate_under_zero(family):
    model = tiny.model(family)
    graph, edges = random_edges(model, 30)
    circuit, (clean, _, answer, wrong) = wb.Circuit.from_edges(model, graph.names(edges)), tiny.PAIRS[0]
    pairs = wb.read_pairs([dict(zip(("clean", "corrupted", "answer", "wrong"), tiny.PAIRS[0], strict=True))])
    expected = wb.evaluate(model, pairs, circuit, mode="remove", replacement="zero")
    with ablated(model, circuit, replacement="zero", skip=0):
        logits = model(model.encode(clean))[0, -1]
    found = float(logits[model.tokenize(answer)[0]] - logits[model.tokenize(wrong)[0]])
    assert found == pytest.approx(expected.value, abs=1e-3)
    assert found != pytest.approx(expected.clean, abs=1e-2)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_means_leave_out_first_tokens_and_padding(family):
    model = tiny.model(family)
    texts = [*TEXTS, TEXTS[1].removesuffix(" queen")]
    runs = [Plain(model).run(model.encode(text)).outputs for text in texts]
    expected = [torch.cat([outputs[name][0, 1:] for outputs in runs]).mean(0) for name in runs[0]]
    torch.testing.assert_close(source_means(model, texts), torch.stack(expected), atol=1e-5, rtol=1e-4)


def test_reads_a_source_after_other_edits():
    model = tiny.model()
    patch = ablated(model, wb.Circuit.from_edges(model, ["m1->logits"]), replacement="zero")
    with patch:
        alone = model(IDS)
        with edit_site(model, "blocks.1.hook_mlp_out", lambda x, _: 3 * x, skip=1):
            torch.testing.assert_close(model(IDS), alone, atol=1e-4, rtol=1e-4)
        with unedited():
            intact = model(IDS)
    assert torch.equal(intact, model(IDS))
    assert not torch.allclose(intact, alone, atol=0.01)


def test_nothing_stays_behind_after_an_error():
    model = tiny.model("qwen2")
    patch, before = (
        ablated(model, wb.Circuit.from_edges(model, ["m0->a1.h1<k>"]), replacement="zero"),
        model(IDS),
    )
    with patch:
        read_sites(model, [IDS], "blocks.1.attn.hook_z")  # ends the pass with an exception
        assert model.bridge.blocks[1].attn.original_component.num_key_value_groups == 2
    with (
        pytest.raises(ZeroDivisionError),
        patch,
        ablated(model, wb.Circuit.from_edges(model, []), texts=TEXTS),
    ):
        raise ZeroDivisionError
    assert torch.equal(model(IDS), before)
    with ablated(model, wb.Circuit.from_edges(model, []), replacement="zero"):
        assert torch.equal(model(IDS), before)


def test_gradients_pass_through_cut_edges():
    model = tiny.fresh_model("qwen3", dtype="float64")
    patch = cut_edges(model, random_edges(model, 45)[1], source_means(model, TEXTS))

    def value(direction):
        with patch, wb.add_direction(model, "input", direction):
            return model(IDS)[0, -1, 7]

    direction = torch.linspace(-1, 1, 32, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(value, direction, eps=1e-3, atol=1e-3, fast_mode=True)


def test_bad_input():
    model = tiny.model()
    with pytest.raises(wb.WorkbenchError, match="Unknown replacement"):
        ablated(model, wb.Circuit.from_edges(model, ["m0->m1"]), replacement="counterfactual")
    with pytest.raises(wb.WorkbenchError, match="belongs to a model"):
        ablated(model, wb.Circuit.from_edges(tiny.model("phi"), ["m0->m1"]))
    with pytest.raises(wb.WorkbenchError, match="of shape"):
        ablated(model, wb.Circuit.from_edges(model, ["m0->m1"]), replacement=torch.zeros(3, 32))
    with pytest.raises(wb.WorkbenchError, match="distinct"):
        cut_edges(model, [1, 1])
    with pytest.raises(wb.WorkbenchError, match="first token"):
        source_means(model, [[3], [4]])


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_cuda_matches_cpu(family):
    found = []
    for model in (tiny.model(family), tiny.fresh_model(family, device="cuda")):
        with cut_edges(model, random_edges(model, 45)[1], means=source_means(model, TEXTS)):
            found.append((model(IDS).cpu(), model.generate(IDS, max_new_tokens=4)))
    torch.testing.assert_close(found[0][0], found[1][0], atol=1e-3, rtol=1e-3)
    assert found[0][1] == found[1][1]
