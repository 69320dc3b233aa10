import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import workbench as wb
from tests import tiny
from tests.gates import plain
from tests.gates.plain import SKIP
from workbench.gates.edits import Directions
from workbench.gates.survey import Survey, SurveySettings
from workbench.inputs.windows import tokenize_corpus
from workbench.models.loading import random_twin

ROWS = plain.documents(5)


def drawn(model, layer):
    """The random choices that a probe with seed 0 makes for each document."""
    settings = SurveySettings((0, 1), 2, SKIP, False, 4096, 1024, 0)
    survey = Survey(model, tokenize_corpus(model, ROWS), settings).run("")
    return [
        Directions.of(survey, layer, [passage], passage.streams[layer][None], held_out=True)
        for passage in survey.sample
    ]


def plain_edit(test, edit, size, mean, other, chosen):
    m, r = mean / mean.norm(), chosen.random[0, 0]
    toward = {"mean": m, "random": r, "shuffled": chosen.shuffled[0, 0], "other layer": other / other.norm()}

    def apply(x):
        amount, norm = (x @ m)[:, None], x.norm(dim=1, keepdim=True)
        if test == "dose":
            return x + (size - 1) * amount * toward[edit]
        if test == "direction":
            return x - amount * m + amount * toward[edit]
        if test == "noise":
            return x + size * norm * chosen.signs[0, SKIP:] * toward[edit]
        return x * (norm**2 - amount**2).sqrt() / norm if edit == "norm only" else x - amount * m + mean

    return apply


@pytest.mark.parametrize(("family", "layer"), [("gpt2", 0), ("neox", 0), ("opt", 1), ("gemma2", 0)])
def test_every_edit_equals_a_hooked_run_of_the_plain_model(family, layer):
    hf, model = tiny.hf_model(family), tiny.model(family)
    edits = wb.probe_gates(model, ROWS, edit_layers=layer, skip=SKIP, twin=False).to_frame("edits")
    clean, activation = plain.read_all(hf, ROWS, layer), model.anatomy.blocks[layer].mlp.activation
    choices = drawn(model, layer)
    means = [  # of the other documents, in this layer and the other
        [plain.read_all(hf, ROWS[:n] + ROWS[n + 1 :], at)["stream"].mean(0) for at in (layer, 1 - layer)]
        for n in range(len(ROWS))
    ]
    assert len(edits) == 17
    for row in edits.itertuples():
        runs = [
            plain.read(hf, ids, layer, plain_edit(row.test, row.edit, row.size, *mean, chosen))
            for ids, mean, chosen in zip(ROWS, means, choices, strict=True)
        ]
        pre, log_probs = (torch.cat([run[name] for run in runs]) for name in ("pre", "log_probs"))
        kl = (clean["log_probs"].exp() * (clean["log_probs"] - log_probs)).sum(1).mean()
        assert row.kl == pytest.approx(float(kl), rel=0.01, abs=2e-7), row
        assert row.kl > 0 or row.size == 1
        assert row.duty == pytest.approx(plain.share(pre > 0), abs=1e-6)
        assert row.duty - row.duty_change == pytest.approx(plain.share(clean["pre"] > 0), abs=1e-6)
        assert row.firing == pytest.approx(plain.share(activation(pre) > 0.5), abs=1e-6)


def test_controls_match_in_size_and_differ_between_documents():
    choices = drawn(tiny.model("gpt2"), 1)
    for chosen in choices:
        assert float(chosen.random.norm()) == pytest.approx(1)
        assert_allclose(chosen.shuffled.sort().values, chosen.mean.sort().values, atol=1e-6)
        assert not torch.equal(chosen.shuffled, chosen.mean)
        assert abs(chosen.signs.sum()) <= 1
        assert (chosen.signs[0, SKIP:].abs() == 1).all()
    assert abs(choices[0].random.flatten() @ choices[1].random.flatten()) < 0.7


def test_planted_mechanism_answers_the_dose_and_its_twin_does_not():
    result = wb.probe_gates(plain.planted()[0], plain.documents(12), edit_layers=1, skip=SKIP)
    edits = result.to_frame("edits")
    doses = edits.query("test == 'dose' and edit == 'mean'")
    assert doses.duty.is_monotonic_decreasing
    assert doses.iloc[0].duty_change_low > 0.3
    assert doses.iloc[0].duty_over_control_low > 3
    others = edits.set_index(["test", "edit"]).sort_index().duty_change
    assert others["direction", "random"].item() > 0.3
    # Not zero: a shorter stream gives this layer's own attention more say in what the gates read.
    assert abs(others["magnitude", "norm only"].item()) < others["direction", "random"].item() / 2
    assert result.to_frame("twin-edits").duty_change.abs().max() < 0.03
    assert set(result.to_frame("twin").mechanism) == {"absent"}


@pytest.mark.parametrize("family", tiny.DENSE)
def test_twin_is_seeded_untrained_and_leaves_the_users_generator_alone(family):
    model, state = tiny.model(family), torch.get_rng_state()
    twin = random_twin(model, 0)
    assert torch.equal(state, torch.get_rng_state())
    weight = twin.anatomy.blocks[0].mlp.gate.weight
    assert weight.shape == model.anatomy.blocks[0].mlp.gate.weight.shape
    assert float(weight.std()) == pytest.approx(0.02, rel=0.15)
    if family == "gpt2":
        assert twin.identity == random_twin(model, 0).identity != random_twin(model, 1).identity


def test_kl_on_some_positions_estimates_kl_on_all(monkeypatch):
    def kl():
        rows = plain.documents(30, longest=64)
        return wb.probe_gates(tiny.model("gpt2"), rows, skip=SKIP, twin=False).to_frame("edits").kl

    some = kl()
    monkeypatch.setattr("workbench.gates.trials.KL_POSITIONS", 64)
    every = kl()
    assert not some.equals(every)
    assert_allclose(some, every, rtol=0.15)


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_cuda_agrees_with_the_cpu(family):
    rows = plain.documents(40, longest=60)
    cpu, cuda = (
        wb.probe_gates(
            tiny.fresh_model(family, device=device), rows, against=ROWS, skip=SKIP, drop_outliers=True
        )
        for device in ("cpu", "cuda")
    )
    columns = {"gates": "resting", "layers": "release", "edits": "kl", "twin": "mean_duty", "shift": "cosine"}
    for table, column in columns.items():
        expected = cpu.to_frame(table)[column]
        assert np.abs(expected).max() > 1e-3
        pd.testing.assert_series_equal(cuda.to_frame(table)[column], expected, atol=2e-4, rtol=1e-3)
