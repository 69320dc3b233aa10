"""Each test runs on simulated GPUs everywhere, and on real ones where there are some."""

import numpy as np
import pytest
import torch

import workbench as wb
from tests import gpus, tiny
from workbench.edges.engine.applied import cut_edges, source_means
from workbench.edges.graph import Graph

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")

NAMES = ["input->m0", "m0->a1.h1<v>", "a0.h2->a1.h3<k>", "a0.h1->m1", "a1.h1->logits"]
TEXTS = [pair[0] for pair in tiny.PAIRS]
IDS = [[1, 5, 7, 9, 11, 3]]
PAIRS = [*tiny.PAIRS[2:], ("The queen said that", "The clerk said that", " she", " he")]


def spread(family, device_map="auto", dtype="float32"):
    return wb.load_model(
        tiny.hf_model(family), tokenizer=tiny.tokenizer(), device_map=device_map, dtype=dtype
    )


def main_figures(model):
    circuit = wb.Circuit.from_edges(model, NAMES)
    return [
        wb.attribute(model, PAIRS, method="eap").score,
        wb.attribute(model, PAIRS, method="exact", edges=NAMES[1:4]).score,
        [wb.evaluate(model, PAIRS, circuit).value],
    ]


def other_figures(model, *, learned=True):
    """A real GPU draws other random numbers, so it learns another ranking."""
    circuit = wb.Circuit.from_edges(model, NAMES)
    scores = wb.attribute(model, PAIRS, steps=2, metric="kl", per_pair=True)
    edges = np.arange(0, len(Graph.of(model.anatomy)), 3)
    with cut_edges(model, edges, means=source_means(model, TEXTS)):
        patched = [model(IDS).cpu().flatten(), model.generate(IDS[0], max_new_tokens=2)]
    return [
        scores.per_pair.flatten(),
        wb.attribute(model, PAIRS, method="learned", steps=2).score if learned else [1],
        [wb.evaluate(model, PAIRS, circuit, replacement=kind).value for kind in ("mean", "zero")],
        *(wb.breakdown(model, PAIRS, by=by, method="eap").to_frame().score for by in ("neuron", "position")),
        *patched,
    ]


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert np.abs(np.asarray(theirs, dtype=float)).max() > 1e-3
        np.testing.assert_allclose(np.asarray(ours, dtype=float), np.asarray(theirs, dtype=float), atol=2e-4)


@pytest.mark.parametrize("kind", gpus.KINDS)
@pytest.mark.parametrize("family", ["gpt2", "neox", "qwen3", "opt"])
def test_a_model_split_over_two_devices_gives_the_one_device_scores(family, kind):
    expected = main_figures(tiny.model(family))
    with gpus.devices(kind, 2):
        model = spread(family)
        assert [str(device) for device in model.placement.layers] == ["cuda:0", "cuda:1"]
        assert_same(main_figures(model), expected)


@pytest.mark.parametrize("kind", gpus.KINDS)
@pytest.mark.parametrize(
    ("family", "device_map"), [("gemma2", {"": 0, "model.layers.0": 1}), ("phi", "auto")]
)
def test_every_other_analysis_follows_the_layers(family, device_map, kind):
    expected = other_figures(tiny.model(family), learned=kind == "simulated")
    with gpus.devices(kind, 2):
        assert_same(other_figures(spread(family, device_map), learned=kind == "simulated"), expected)


@pytest.mark.parametrize("kind", gpus.KINDS)
def test_bfloat16_on_one_gpu_stays_close_to_float32(kind):
    expected = wb.attribute(tiny.model("llama"), PAIRS, method="eap").score
    with gpus.devices(kind, 1):
        model = spread("llama", dtype="bfloat16")
        found = wb.attribute(model, PAIRS, method="eap").score
        # A patched metric carries the rounding of a whole run, however small the effect.
        with pytest.raises(wb.WorkbenchError, match="would be off by"):
            wb.attribute(model, PAIRS, method="exact", edges=NAMES[1:4])
    assert 0 < np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)


def own_metric(logits, batch):
    return logits.gather(1, batch["answer"][:, None])[:, 0] * batch["weight"]


def test_no_loop_over_batches_edges_or_steps_waits_for_a_gpu():
    rows = [
        dict(zip(("clean", "corrupted", "answer", "wrong"), pair, strict=True), weight=2.0) for pair in PAIRS
    ]
    with gpus.simulated() as simulation:
        model = spread("qwen2")
        circuit = wb.Circuit.from_edges(model, NAMES)

        def waits(count):
            simulation.waits.clear()
            batching = {"batch_size": 3 - count}
            wb.attribute(model, rows[:2], steps=count, metric=own_metric, per_pair=True, **batching)
            wb.attribute(model, rows[:2], method="exact", edges=NAMES[1 : 1 + count], **batching)
            wb.evaluate(model, rows[:2], circuit, replacement="mean", metric="kl", **batching)
            wb.attribute(model, rows[:2], method="learned", steps=count)
            return dict(simulation.waits)

        few = waits(1)
        assert 0 < sum(few.values()) < 30
        assert waits(2) == few


def test_the_simulation_objects_to_what_cuda_objects_to():
    with gpus.simulated() as simulation:
        first, second = torch.ones(3, device="cuda:0", requires_grad=True), torch.ones(3, device="cuda:1")
        for stray in (second, torch.ones(3), torch.from_numpy(np.ones(3))):
            with pytest.raises(RuntimeError, match="same device"):
                first * stray
        with pytest.raises(TypeError, match="numpy"):
            second.numpy()
        (gradient,) = torch.autograd.grad((first.to("cuda:1") * second * torch.tensor(2.0)).sum(), first)
        assert (str(gradient.device), not simulation.waits) == ("cuda:0", True)
        for wait in (second.cpu, second.tolist, second.nonzero, second[0].item, lambda: second[second > 0]):
            simulation.waits.clear()
            wait()
            assert simulation.waits
