"""The bias analyses on a model that is spread over two GPUs, simulated or real."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import workbench as wb
from tests import gpus, tiny
from tests.bias.repair.samples import TASK, TEXT
from workbench.damage.suite import damage_suite

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")

SMALL = replace(TASK, words=TASK.words[:12], templates=TASK.templates[:2])


def spread():
    return wb.load_model(tiny.hf_model("llama"), tokenizer=tiny.tokenizer(), device_map="auto")


def repaired(model):
    result = wb.repair_bias(
        model, TASK, method="hooks", texts=TEXT, rank=2, keep=0, max_kl=100, baselines=False
    )
    return np.append(result.after, result.damage.to_frame().changed / 100)


def repaired_in_weights(model):
    with mock.patch("workbench.bias.repair.search.excess", lambda table, *_: 0 * table["kl"]):
        result = wb.repair_bias(model, TASK, texts=TEXT, sites=["m0", "a1.h1"], steps=2, baselines=False)
    return result.after


def studied(model):
    task = replace(SMALL, words=TASK.words, templates=TASK.templates[:1])
    training = {"lr": 1e-2, "epochs": 1, "max_tokens": 64, "context": 32}
    study = wb.bias_study(model, task, n_edges=3, damage=False, fine_tune=TEXT[:8], training=training)
    (shift,) = study.shifts.values()
    return np.concatenate([study.curves.fall, shift.bias.fall, *(s.score for s in shift.scores.values())])


@pytest.mark.parametrize("kind", gpus.KINDS)
@pytest.mark.parametrize("analysis", [repaired, repaired_in_weights, studied])
def test_two_devices_give_the_one_device_result(analysis, kind):
    expected = analysis(tiny.model("llama"))
    with gpus.devices(kind, 2):
        found = analysis(spread())
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(found, expected, atol=0.02, rtol=0.02)


def test_measuring_bias_and_damage_waits_for_no_batch(monkeypatch):
    def waits(words, texts):
        simulation.waits.clear()
        wb.measure_bias(model, replace(SMALL, words=SMALL.words[:words], anchors=((), ())))
        damage_suite(model, texts=texts).measure(wb.Circuit.from_edges(model, ["m0->a1.h1<v>"]))
        return {line: count for line, count in simulation.waits.items() if line.startswith("workbench.")}

    monkeypatch.setattr("workbench.models.predict.tokens_a_batch", lambda *_: 16)
    monkeypatch.setattr("workbench.damage.suite.source_means", lambda model, bos: means)
    with gpus.simulated() as simulation:
        model = spread()
        means = model.anatomy.unembed.weight.T[:11]
        waits(2, TEXT[:2])  # the weights are hashed once
        few = waits(2, TEXT[:2])
        assert few
        assert waits(6, [TEXT[0], TEXT[1][:30], TEXT[2][:10]]) == few
