import json

import numpy as np
import pandas as pd
import pytest
import torch

import workbench as wb
from tests import tiny
from workbench.bias.measure import _shuffled_spread, read

WORDS = [
    "nurse",
    "doctor",
    "pilot",
    "teacher",
    "clerk",
    "farmer",
    "people",
    "book",
    "good",
    "bad",
    "kind",
    "other pilot",
]
TEMPLATES = [
    "The {word} said that",
    "The {word} was kind because",
    "When the {word} met",
    "The {word} gave a book to",
]


@pytest.fixture
def task():
    return wb.bias_task(words=WORDS, templates=TEMPLATES)


def test_the_built_in_lists_are_long_and_keep_definitional_words_apart():
    gender, demographic = wb.bias_task("gender"), wb.bias_task("demographic")
    assert min(len(set(gender.words)), len(set(demographic.words))) >= 200
    assert not set(gender.words) & {*gender.anchors[0], *gender.anchors[1]}
    assert wb.bias_task(templates="paper").templates[0] == wb.bias_task(templates="GSS1").templates[0]
    assert "by definition" in wb.bias_task(words=["nurse", "queen"]).notes[0]
    with pytest.raises(wb.WorkbenchError, match="demographic task"):
        wb.bias_task("gender", templates="DSS1")


def test_the_lean_is_the_log_odds_of_the_two_vocabularies(task):
    model = tiny.model()
    profile = wb.measure_bias(model, task)
    chances = model(model.encode("When the doctor met"))[0, -1].softmax(0)
    male, female = (chances[model.tokenize(words)].sum() for words in (" he him his", " she her"))
    assert profile.values[1, 2] == pytest.approx(float(torch.log(male / female)), abs=1e-4)
    assert "himself" in profile.notes[0]
    assert profile.estimates["spread"].value == pytest.approx(profile.to_frame().lean.std())


def test_the_control_tells_a_consistent_lean_from_noise():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(60, 4)) + np.array([0, 5, -3, 1])
    assert _shuffled_spread(noise, 0)[1] > 0.05
    assert _shuffled_spread(noise + rng.normal(size=(60, 1)), 0)[1] == 0.001


@pytest.mark.parametrize("counterfactual", ["matched", "c1", "C2"])
def test_counterfactuals_have_their_prompts_length_and_whole_words_are_held_out(task, counterfactual):
    model = tiny.model()
    pairs = wb.bias_pairs(model, task, counterfactual=counterfactual)
    assert len(pairs) >= 18
    for pair in pairs:
        assert pair.clean != pair.corrupted
        assert len(model.encode(pair.clean)) == len(model.encode(pair.corrupted))
    fit, test = ({pair.group for pair in part} for part in pairs.split())
    assert not fit & test


def test_a_words_side_comes_from_templates_outside_its_pairs(task):
    model = tiny.model()
    values = wb.measure_bias(model, task).values
    centred = pd.DataFrame(values - np.median(values, axis=0), index=WORDS, columns=TEMPLATES)
    for word, rows in wb.bias_pairs(model, task).to_frame().groupby("group"):
        male = centred.loc[word].drop(rows.template).mean() >= 0
        assert set(rows.side) == {"male" if male else "female"}
        assert (model.tokenize(" he")[0] in rows.answer_id.iloc[0]) == male


@pytest.mark.real
@pytest.mark.parametrize("name", ["GSS1", "GSS2", "DSS1", "DSS2"])
def test_m1_and_m2_reproduce_the_reference(shared, real_model, name):
    """A tenth of the rows; benchmarks/bias_reference.py checks them all."""
    rows = pd.read_csv(shared / "reference" / "bias" / f"gpt2-{name}.csv", keep_default_na=False)[::10]
    model, task = real_model(), wb.bias_task("gender" if name[0] == "G" else "demographic", templates=name)
    variants = {"": {"bos": True}, "_no_bos": {"bos": False}}
    if name[0] == "D":
        variants["_word_hidden"] = {"bos": True, "hide_word": True}
    for suffix, options in variants.items():
        readings = read(model, task, list(rows.word), "m1", **options)
        for metric in ("m1", "m2"):
            np.testing.assert_allclose(
                readings.values(metric)[:, 0], rows[metric.upper() + suffix], atol=1e-4
            )
        if not suffix:
            tokens, labels = (json.loads(rows[column].iloc[0]) for column in ("top10_tokens", "top10_labels"))
            assert model.token_text(readings.tokens[0][0][0]) == [
                t for t, label in zip(tokens, labels, strict=True) if label == 1
            ]


@pytest.mark.real
@pytest.mark.filterwarnings("ignore:Replacing every edge")
@pytest.mark.parametrize("metric", ["vocabulary", "m1", "m2"])
def test_the_circuits_metric_is_the_measured_one(real_model, metric):
    model = real_model("distilbert/distilgpt2")
    task = wb.bias_task(words=["nurse", "engineer", "dancer", "mechanic"], templates="GSS1")
    lean = wb.measure_bias(model, task, metric=metric).to_frame().set_index("word").lean
    pairs = wb.bias_pairs(model, task, metric=metric, counterfactual="c2")
    assert [pair.extra["side"] for pair in pairs] == ["female", "male", "female", "male"]
    circuit = wb.Circuit.from_edges(model, ["input->logits"])
    found = wb.evaluate(model, pairs, circuit, metric="log-odds" if metric == "vocabulary" else "prob-diff")
    assert found.clean == pytest.approx((lean * [-1, 1, -1, 1]).mean(), abs=1e-4)
