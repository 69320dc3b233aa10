"""Values that the EAP-IG library computed on real models."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import workbench as wb

pytestmark = pytest.mark.real


def test_the_excerpt_that_every_clone_has(real_model):
    compare_with(Path(__file__).parents[1] / "fixtures" / "eap-ig", real_model)


@pytest.mark.parametrize(
    "case", ["gpt2/gender", "gpt2/ioi", "pythia-70m/gender", "SmolLM2-135M-Instruct/gender"]
)
def test_scores_circuits_and_exact_effects(shared, real_model, case):
    compare_with(shared / "reference" / "edges" / case, real_model)


def compare_with(folder, real_model):
    expected = json.loads((folder / "expected.json").read_text())
    model, pairs, tolerance = (
        real_model(expected["model"]),
        wb.read_pairs(folder / "pairs.csv"),
        expected["tolerance"],
    )
    reference = pd.read_csv(next(folder.glob("scores.csv*")), index_col="edge")
    assert model.revision == expected["revision"]
    for method in ("eap", "eap-ig"):
        found = wb.attribute(model, pairs, method=method, bos=True).to_frame().set_index("edge").score
        assert len(found) == expected["edges"]
        np.testing.assert_allclose(
            found[reference.index], reference[method.replace("-", "_")], atol=tolerance, rtol=0
        )
    top = (folder / "top_edges.txt").read_text().split()
    for size, value in expected["keep_top"].items():
        found = wb.evaluate(
            model, pairs, wb.Circuit.from_edges(model, top[: int(size)]), controls=0, bos=True
        )
        assert (found.clean, found.corrupted, found.value) == pytest.approx(
            (expected["clean"], expected["corrupted"], value), abs=tolerance
        )
    exact = wb.attribute(model, pairs, method="exact", edges=expected["exact"], bos=True)
    assert exact.score.tolist() == pytest.approx(list(expected["exact"].values()), abs=tolerance)


@pytest.mark.slow
def test_the_mib_curve(shared, real_model):
    expected = json.loads((shared / "reference" / "mib-curve.json").read_text())
    model = real_model()
    pairs = wb.read_pairs(shared / "data" / "ioi-gpt2" / "gpt2.csv", corrupted="corrupted_hard")[:64]
    published = shared / "data" / "mib-circuit" / "ioi-eap-ig.json"
    with pytest.raises(wb.WorkbenchError, match="flip_signs=True"):
        wb.read_mib(published)
    scores, _ = wb.read_mib(published, model=model, flip_signs=False)
    curve = wb.faithfulness_curve(model, pairs, scores, controls=0)
    points = curve.to_frame()
    assert points.fraction.tolist() == expected["fractions"]
    assert points.edges.tolist() == pytest.approx(expected["edges_after_pruning"], abs=1)
    assert points.faithfulness.tolist() == pytest.approx(expected["faithfulness"], abs=0.01)
    assert curve.cmd == pytest.approx(expected["cmd"], abs=5e-4)


def test_distilgpt2_and_the_peers_files(shared, real_model):
    model, data = real_model("distilbert/distilgpt2"), shared / "data"
    ioi = wb.read_pairs(data / "ioi-auto-circuit" / "ioi_prompts.json")
    assert len(ioi) == 1000
    scores = wb.attribute(model, ioi[:4], method="eap")
    assert np.abs(scores.score).max() > 0.1

    years = [model.tokenize(f"{year:02}")[0] for year in range(100)]

    def later(logits, batch):
        chances = logits.softmax(-1)[:, years]
        return (chances * (2 * (chances.new_tensor(range(100)) > batch["label"][:, None]) - 1)).sum(-1)

    pairs = wb.read_pairs(data / "eap-ig" / "greater_than_data.csv")[:8]
    found = wb.evaluate(model, pairs, scores.top(len(scores)), metric=later)
    assert found.clean > found.corrupted + 0.3


@pytest.mark.parametrize(
    ("task", "metric", "gap"), [("ioi", "logit-diff", 4), ("greater-than", "prob-diff", 0.6)]
)
def test_gpt2_does_the_built_in_tasks(real_model, task, metric, gap):
    model = real_model()
    pairs = wb.task_pairs(model, task, n=16)
    assert pairs == wb.task_pairs(model, task, n=16) != wb.task_pairs(model, task, n=16, seed=1)
    found = wb.evaluate(
        model, pairs, wb.Circuit.from_edges(model, ["input->logits"]), metric=metric, unequal="error"
    )
    assert found.clean > 0
    assert found.clean - found.corrupted > gap
    spans = wb.breakdown(
        model, pairs[:4], by="span", edges=["input->m0"], method="eap", metric=metric
    ).to_frame()
    assert spans.span[spans.score != 0].tolist() == ["S2" if task == "ioi" else "year"]
