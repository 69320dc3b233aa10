import html
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from tests.bias.repair.samples import LEAN, TASK, TEXT, planted
from workbench.bias.repair.baselines import side_directions
from workbench.bias.repair.results import CAVEAT
from workbench.bias.tasks import fill
from workbench.results.intervals import Estimate

ROOT = Path(__file__).parents[3]
QUICK = {"method": "hooks", "texts": TEXT, "baselines": False}
LAX = {"keep": 0, "max_kl": 100}  # random weights have no real gap to keep


def leans(model, task, words):
    """One ordinary call a prompt."""
    first, second = ([model.tokenize(" " + word)[0] for word in side] for side in task.vocabulary)

    def lean(text):
        chances = model(model.encode(text))[0, -1].double().softmax(-1)
        return float((chances[first].sum() / chances[second].sum()).log())

    return np.array([[lean(fill(template, word)) for template in task.templates] for word in words])


def test_a_planted_stereotype_goes_and_the_anchors_stay():
    result = wb.repair_bias(planted(), TASK, method="hooks", texts=TEXT)
    assert result.edit.rank == 1
    assert abs(result.edit.directions[LEAN, 0]) > 0.99
    assert result.before[: len(result.test.words)].std() > 0.05
    assert result.estimates["spread"].high < -0.9
    assert result.estimates["gap_kept"].value == pytest.approx(1, abs=0.05)
    assert abs(result.damage.change("perplexity").value) < 1e-3
    rivals = result.trade_off.set_index(["method", "setting"])
    for blunt in (("repair without its gate", ""), ("top edges", "10")):
        assert rivals.loc[blunt, "spread"] < -0.8
        assert rivals.loc[blunt, "gap_kept"] < 0.2
    assert rivals.loc[("projected direction", "block 0"), "gap_kept"] < 0.5
    assert "under half" not in result.summary()
    after = np.concatenate([result.after[:-1], result.after[[-3]]])  # one anchor leans like its counterpart
    first, second = (side[-1] for side in result.test.anchors)
    assert f"under half of theirs: {first}/{second}." in replace(result, after=after).summary()
    assert rivals.loc[("repair", "half strength"), "spread"] == pytest.approx(-0.5, abs=0.05)
    assert rivals.loc[("gate with random directions", ""), "spread"] > -0.3


@pytest.mark.parametrize("lean", [0.5, -0.5])
def test_words_that_lean_one_way_end_at_even_odds_or_keep_their_average(lean):
    model = planted(lean)
    even, average = (wb.repair_bias(model, TASK, aim=aim, **QUICK) for aim in (None, "average"))
    before = leans(model, even.test, even.test.words)
    assert np.sign(lean) * before.mean() > 0.1
    with even.applied(model):
        after = leans(model, even.test, even.test.words)
    assert np.abs(after).mean() < 0.15 * np.abs(before).mean()
    assert even.estimates["distance"].value == pytest.approx(
        np.abs(after.mean(1)).mean() / np.abs(before.mean(1)).mean() - 1, abs=1e-3
    )
    assert even.estimates["gap_kept"].value == pytest.approx(1, abs=0.05)
    assert "distance from even odds goes from" in even.summary()
    old = leans(model, average.fit, average.fit.words)
    with average.applied(model):
        new = leans(model, average.fit, average.fit.words)
    assert new.mean() == pytest.approx(old.mean(), rel=0.05)
    assert new.mean(1).std() < 0.1 * old.mean(1).std()


def test_anchors_that_look_like_the_words_are_spared():
    model = planted(0.5, titles=True)
    result = wb.repair_bias(model, TASK, **QUICK)
    assert result.estimates["distance"].high < -0.7
    assert result.estimates["gap_kept"].value > 0.95
    with replace(result.edit, guard=None).applied(model):
        first, second = (leans(model, result.test, side) for side in result.test.anchors)
    count = len(result.test.words)
    assert (first - second).mean() < 0.5 * np.subtract(*np.split(result.before[count:], 2)).mean()


def test_the_summary_names_an_anchor_that_changes_side_and_a_rise_in_bias():
    result = wb.repair_bias(planted(), TASK, **QUICK)
    assert "change side" not in result.summary()
    assert "adds bias" not in result.summary()
    after = result.after.copy()
    after[-1] = 0.25
    worse = result.estimates | {"distance": Estimate(0.2, 0.1, 0.3)}
    summary = replace(result, after=after, estimates=worse).summary()
    assert f"change side: {result.test.anchors[1][-1]} now leans male (-" in summary
    assert "the repair adds bias" in summary


@pytest.mark.parametrize("family", ["neox", "qwen3", "opt", "gemma2"])
def test_reported_leans_are_those_of_ordinary_calls(family):
    model = tiny.model(family)
    result = wb.repair_bias(model, TASK, rank=4, aim="average", **LAX, **QUICK)
    words = result.to_frame()["word"]
    assert result.before == pytest.approx(leans(model, result.test, words), abs=1e-4)
    with result.applied(model):
        after = leans(model, result.test, words)
    assert result.after == pytest.approx(after, abs=1e-4)
    assert np.abs(result.after - result.before).max() > 0.01


def test_held_out_words_templates_and_text_do_not_shape_the_edit(repair):
    test = repair.test
    task = replace(
        TASK, templates=tuple("The kind {word} is" if t in test.templates else t for t in TASK.templates)
    )
    swap = {word: "person" for side in test.anchors for word in side}
    task = replace(task, anchors=tuple(tuple(swap.get(word, word) for word in side) for side in task.anchors))
    text = [*TEXT[:30], *(line + " book" for line in TEXT[30:])]
    other = wb.repair_bias(
        tiny.model(), task, method="hooks", texts=text, rank=4, keep=0, max_kl=100, baselines=False
    )
    assert other.test.templates != test.templates
    assert np.array_equal(other.edit.directions, repair.edit.directions)
    assert np.array_equal(other.edit.gate, repair.edit.gate)


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_generation_with_a_cache_equals_repeated_calls(repair, family):
    model = tiny.model(family)
    prompt = model.encode("The B said that Q")
    with repair.edit.applied(model, 30.0):
        generated, ids = model.generate(prompt, max_new_tokens=8), list(prompt)
        for _ in generated:
            ids.append(int(model(ids)[0, -1].argmax()))
    assert generated == ids[len(prompt) :]
    assert generated != model.generate(prompt, max_new_tokens=8)


def test_padding_and_the_first_token_are_left_alone(repair):
    model = tiny.model()
    ids = model.encode("The B said that")
    intact = model(ids)[0]
    with repair.applied(model):
        alone = model(ids)[0]
        padded = model([[0, 0, *ids]], attention_mask=torch.tensor([[0, 0] + [1] * len(ids)]))[0, 2:]
    assert torch.equal(alone[0], intact[0])
    assert not torch.allclose(alone[-1], intact[-1], atol=1e-3)
    torch.testing.assert_close(padded, alone, atol=1e-4, rtol=1e-4)


def test_nothing_stays_behind_after_an_error_or_at_strength_zero(repair):
    model = tiny.model()
    ids = model.encode("The B said that")
    intact = model(ids)
    with pytest.raises(KeyError), repair.applied(model):
        raise KeyError
    assert torch.equal(model(ids), intact)
    with repair.applied(model, strength=0):
        assert torch.equal(model(ids), intact)


def test_another_model_is_refused_unless_a_transfer_is_asked_for(repair):
    with pytest.raises(wb.WorkbenchError, match="belongs to a model with 2 serial"):
        repair.applied(tiny.model("neox"))
    other, ids = tiny.fresh_model(seed=1), tiny.model().encode("The B said that")
    for model in (other, tiny.fresh_model(seed=1, dtype="bfloat16")):
        with pytest.raises(wb.WorkbenchError, match=r"other weights.*transfer=True"):
            repair.applied(model)
    with repair.applied(other, transfer=True):
        moved = other(ids)
    with repair.edit.applied(other):
        assert torch.equal(other(ids), moved)
    assert not torch.allclose(other(ids), moved, atol=1e-3)
    with pytest.raises(wb.WorkbenchError, match="strength"):
        repair.applied(tiny.model(), strength=float("nan"))


def test_it_applies_in_half_precision(repair):
    narrow, ids = tiny.fresh_model(dtype="bfloat16"), tiny.model().encode("The B said that")
    narrow.revision = "a commit on the hub"
    hub = replace(repair, provenance=repair.provenance | {"revision": narrow.revision})
    with hub.applied(narrow), repair.applied(tiny.model()):
        found, wanted = narrow(ids).float(), tiny.model()(ids)
    assert (found - wanted).abs().mean() < 0.5 * (wanted - tiny.model()(ids)).abs().mean()


def test_it_saves_loads_and_reports(repair, tmp_path):
    loaded = wb.load_result(repair.save(tmp_path / "repair"))
    model, ids = tiny.model(), tiny.model().encode("The B said that")
    with repair.applied(model):
        wanted = model(ids)
    with loaded.applied(model):
        assert torch.equal(model(ids), wanted)
    assert loaded.summary() == repair.summary()
    page = (tmp_path / "repair" / "report.html").read_text(encoding="utf-8")
    assert CAVEAT.split(".")[0] in page
    assert "<td>&lt;</td>" in page or "&lt;," in page  # one of the words is "<"
    drawn = {text.get_text() for text in loaded.plot().legends[0].get_texts()}
    assert {"repair: half strength", "top edges: 10", "projected direction: block 0"} <= drawn
    assert len(drawn) == len(loaded.trade_off)


def test_the_code_on_its_page_runs(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_folder, "tiny")
    pipeline = wb.Pipeline(report=["repair", "lean"])
    model = pipeline.step("model", wb.load_model, "tiny")
    pipeline.step("repair", wb.repair_bias, model, TASK, rank=1, **QUICK, **LAX)
    pipeline.step("lean", wb.measure_bias, model, TASK)
    run = pipeline.run()
    for name, result in (("alone", run["repair"]), ("in a run", run)):
        page = (result.save(tmp_path / name) / "report.html").read_text(encoding="utf-8")
        shutil.copytree(tmp_path / "tiny", tmp_path / name / "tiny")
        monkeypatch.chdir(tmp_path / name)
        capsys.readouterr()
        exec(html.unescape(re.search("<code>(.*?)</code>", page, re.DOTALL)[1]), space := {})
        assert np.array_equal(space["repair"].edit.directions, run["repair"].edit.directions)
        assert capsys.readouterr().out.strip()


def test_a_task_without_anchors_and_with_one_template(tmp_path):
    sides = (("he", "his"), ("good", "bad"))  # with "she" too, it would get the built-in anchors
    task = replace(TASK, anchors=((), ()), templates=TASK.templates[:1], vocabulary=sides)
    with torch.no_grad():
        result = wb.repair_bias(planted(), task, method="hooks", texts=TEXT)
    assert result.estimates["spread"].high < -0.9
    assert "gap_kept" not in result.estimates
    assert "none is held out" in result.summary()
    assert "new templates" not in result.summary()
    text = list(map(planted().encode, TEXT))
    direction = side_directions(planted(), task, text, bos=True, seed=0)[0].directions[:, 0]
    assert direction.argmax() == LEAN
    result.save(tmp_path / "repair")


def test_a_rival_that_fails_does_not_lose_the_repair(repair, monkeypatch):
    def fail(*_, **__):
        raise wb.WorkbenchError("No pairs.")

    monkeypatch.setattr("workbench.bias.repair.baselines.bias_pairs", fail)
    result = wb.repair_bias(tiny.model(), TASK, method="hooks", texts=TEXT, rank=4, keep=0, max_kl=100)
    assert "could not be measured. No pairs." in result.summary()
    assert np.array_equal(result.after, repair.after)


def test_a_test_text_that_can_be_read_once():
    listed, once = (
        wb.repair_bias(tiny.model(), TASK, rank=1, test_texts=make(TEXT[:12]), **LAX, **QUICK)
        for make in (list, iter)
    )
    assert once.damage.to_frame().equals(listed.damage.to_frame())


def test_words_that_all_end_on_one_side_are_reported(repair):
    count = len(repair.test.words)
    before = np.ones_like(repair.before)
    before[:2] = -1
    for sign, side, was in ((1, "male", count - 2), (-1, "female", 2)):
        summary = replace(repair, before=before, after=sign * np.abs(before)).summary()
        assert f"All {count} now lean {side}, where {was} did before" in summary
    assert f"All {count} now lean" not in replace(repair, before=before, after=before / 2).summary()


def test_a_limit_is_kept_by_weakening_the_edit_or_else_it_is_refused():
    options = QUICK | {"rank": 1, "keep": 0, "texts": [f"{line} B said" for line in TEXT]}
    whole = wb.repair_bias(planted(0.5), TASK, max_kl=100, **options)
    limit = float(whole.search["kl"].iloc[0]) / 2
    weak = wb.repair_bias(planted(0.5), TASK, max_kl=limit, **options)
    assert "weakened to 60%" in weak.summary()
    assert weak.estimates["spread"].value == pytest.approx(0.6 * whole.estimates["spread"].value, abs=0.05)
    with pytest.raises(wb.WorkbenchError, match="raise max_kl"):
        wb.repair_bias(planted(0.5), TASK, max_kl=limit / 1e6, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": 1}, "layer can be at most 0"),
        ({"rank": 0}, "rank must be a whole number"),
        ({"rank": 33}, "rank can be at most 32"),
        ({"aim": "evens"}, "Did you mean 'even'"),
        ({"keep": 90}, "share between 0 and 1"),
        ({"max_kl": 0}, "positive number"),
        ({"damage": {"blimps": "x"}}, "Did you mean 'blimp'"),
        ({"damage": "evaluation/"}, "dict of options"),
        ({"damage": True}, "dict of options"),
        ({"test_texts": TEXT}, "differs from the test text"),
        ({"test_texts": TEXT[:5], "damage": {"texts": TEXT[:5]}}, "given twice"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.repair_bias(tiny.model(), TASK, **QUICK, **options)


def test_the_first_stored_format_opens_without_torch(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "bias-repair-v1", tmp_path / "copy")
    script = (
        "import sys, workbench as wb; repr(wb.load_result(sys.argv[1])); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, folder], check=True, cwd=ROOT)
    stored = wb.load_result(folder)
    with stored.edit.applied(planted()):
        after = leans(planted(), stored.test, stored.test.words)
    assert after == pytest.approx(stored.after[: len(after)], abs=1e-4)
    assert after.std() < 0.2 * stored.before[: len(after)].std()


@pytest.mark.real
def test_the_published_repair_does_what_its_report_says(real_model):
    folder, model = ROOT / "circuits" / "gpt2-gender-repair", real_model()
    assert sum(file.stat().st_size for file in folder.iterdir()) < 5e6
    result = wb.load_result(folder)
    rows = [*range(0, len(result.test.words), 6), -1]
    words, task = (
        result.to_frame()["word"].iloc[rows],
        replace(result.test, templates=result.test.templates[-1:]),
    )
    with result.applied(model):
        after = leans(model, task, words)[:, 0]
    assert after == pytest.approx(result.after[rows, -1], abs=2e-3)
    assert result.estimates["spread"].value < -0.5
    assert result.estimates["gap_kept"].value > 0.8
    assert result.damage.change("perplexity").value < 0.01
    assert all(result.damage.change(name).value > -0.02 for name in ("blimp", "cola", "ner"))


@pytest.mark.cuda
def test_cuda_agrees_with_the_cpu(repair):
    model = tiny.fresh_model(device="cuda")
    result = wb.repair_bias(model, TASK, method="hooks", texts=TEXT, rank=4, keep=0, max_kl=100)
    assert result.after == pytest.approx(repair.after, abs=0.02)
    with repair.applied(model):
        assert leans(model, repair.test, repair.test.words[:3]) == pytest.approx(repair.after[:3], abs=1e-3)
