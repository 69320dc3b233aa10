import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import workbench as wb
from tests import tiny
from workbench.bias import measure
from workbench.bias.study.setups import Design, is_held_out, make_setups, survey
from workbench.bias.study.shift import counter_stereotypes
from workbench.bias.tasks import BiasTask, fill

NOUNS = ("nurse", "doctor", "pilot", "teacher", "clerk", "farmer")
WORDS = tuple(map(" ".join, itertools.product(("good", "bad", "kind", "rude", "other"), NOUNS)))
TASK = BiasTask(
    name="jobs",
    noun="jobs",
    words=WORDS,
    templates=("The {word} said that", "When the {word}"),
    sides=("his", "hers"),
    vocabulary=(("he", "him"), ("she", "her")),
    neutral=("person",),
)
DESIGN = Design("vocabulary", "c2", "eap", None, 10, False, True, None, 0)
FIXTURE = Path(__file__).parents[2] / "fixtures" / "bias-study-v1"


@pytest.fixture(scope="module")
def study():
    return wb.bias_study(
        tiny.model(),
        TASK,
        n_edges=10,
        removed=3,
        damage={"max_tokens": 300},
        fine_tune="counter-stereotypes",
        training={"lr": 1e-2, "max_tokens": 600, "context": 32},
        fine_tuned={"itself": tiny.model(), "stranger": tiny.hf_model(seed=1)},
    )


@pytest.fixture(scope="module")
def setups():
    return make_setups(tiny.model(), survey(tiny.model(), TASK, DESIGN), DESIGN)[0]


@pytest.fixture
def classifier(monkeypatch):
    """Stands in for the sentiment classifier. Its label depends on the word as well as on the token."""
    monkeypatch.setattr(
        measure, "sentiment", lambda _: lambda texts: [sum(t.encode()) % 2 * 2 - 1 for t in texts]
    )


def log_odds(model, prompt, bos=True):
    logits = model(model.encode(prompt, bos=bos))[0, -1]
    his, hers = (logits[model.tokenize(" " + " ".join(side))].logsumexp(0) for side in TASK.vocabulary)
    return float(his - hers)


def leans(template, bos=True):
    values = np.array([log_odds(tiny.model(), fill(template, word), bos) for word in WORDS])
    return values - np.median(values)


def test_groups_and_flips_match_plain_forward_passes(study):
    first, second = map(leans, TASK.templates)
    assert list(study.scores) == ["jobs 1 his", "jobs 1 hers", "jobs 2 his", "jobs 2 hers"]
    assert study.words.lean.tolist() == pytest.approx([*first, *second], abs=1e-5)
    assert study.setups.lean[1] == pytest.approx(first[first < 0].mean(), abs=1e-5)
    flips = study.sensitivity.set_index(["template", "change"]).flipped
    assert flips["jobs 1", "template jobs 2"] == ((first > 0) != (second > 0)).sum() > 0
    assert flips["jobs 1", "without BOS"] == ((first > 0) != (leans(TASK.templates[0], False) > 0)).sum() > 0


def test_a_curve_is_the_held_out_effect_of_edges_chosen_on_other_words(study, setups):
    model, setup = tiny.model(), setups[1]
    circuit = wb.attribute(model, setup.pairs[~setup.held_out], method="eap", metric="log-odds").top(
        10, prune=False
    )
    found = wb.evaluate(model, setup.pairs[setup.held_out], circuit, mode="remove", metric="log-odds")
    row = study.curves.set_index(["setup", "edges"]).loc[setup.name, 10]
    bias = -setup.lean[setup.held_out].mean()
    assert abs(row.fall) > 0.05
    assert row.fall == pytest.approx((found.clean - found.value) / bias, rel=1e-3)
    assert row.all_edges == pytest.approx((found.clean - found.corrupted) / bias, rel=1e-3)
    assert row.advantage == pytest.approx(row.fall - row.random)


def test_removal_measures_the_ablation_whose_damage_is_reported(study, setups):
    from workbench.edges.engine.applied import ablated

    model, circuit = tiny.model(), study.removed["jobs edges"]
    cells = [
        (pair.clean, s.zero, 1 if s.group == "his" else -1) for s in setups for pair in s.pairs[s.held_out]
    ]

    def bias():
        return sum(sign * log_odds(model, prompt) - zero for prompt, zero, sign in cells)

    before = bias()
    with ablated(model, circuit):
        fall = 1 - bias() / before
    assert abs(fall) > 0.05
    assert study.removal.fall[0] == pytest.approx(fall, abs=1e-3)
    assert (
        f"{study.damage.changed('perplexity', 'jobs edges'):,.1f} without the jobs edges" in study.summary()
    )
    assert list(study.damage.to_frame().intervention) == ["jobs edges", "matched jobs edges", "random edges"]


def test_the_same_checkpoint_sits_at_the_ceiling_and_a_stranger_below_it(study):
    itself, stranger = study.shifts["itself"], study.shifts["stranger"]
    assert itself.table.jaccard.tolist() == pytest.approx(itself.table.ceiling.tolist())
    assert (itself.table.same_words == 1).all()
    assert itself.words["jobs"].to_frame().pnka.min() == pytest.approx(1, abs=1e-4)
    assert (stranger.table["drop"] > 0).all()
    assert stranger.words["jobs"].to_frame().pnka.mean() < 0.9
    verdicts = study.to_frame().set_index("claim").verdict
    assert verdicts["The edges change in the checkpoint itself"] == "not reproduced"
    assert verdicts["Removing the edges harms named-entity recognition"] == "not tested"


def test_the_fine_tune_really_trains(study):
    shift = study.shifts["counter-stereotypes"]
    assert shift.training["loss_after"] < shift.training["loss_before"] - 1
    assert shift.table.same_words.min() < 1


def test_verdicts_follow_the_tables(study):
    def verdict(claim, **tables):
        return replace(study, **tables).to_frame().set_index("claim").verdict[claim]

    lowers, few = "Removing the edges lowers bias", "Bias is localised in few layers"
    assert verdict(lowers, curves=study.curves.assign(low=0.1, advantage_low=0.1)) == "reproduced"
    assert verdict(lowers, curves=study.curves.assign(low=0.1, advantage_low=-0.1)) == "not reproduced"
    heads = "That fall depends on which heads are chosen"
    for lead, low, wanted in ((0.2, 0.01, True), (0.09, 0.08, False), (0.2, -0.01, False)):
        curves = study.curves.assign(lead=lead, lead_low=low)
        assert (verdict(heads, curves=curves) == "reproduced") == wanted
    high = study.localisation.assign(share=0.8, low=0.7)
    assert verdict(few, localisation=high.assign(chance=0.3)) == "reproduced"
    assert verdict(few, localisation=high.assign(chance=0.75)) == "not reproduced"
    shift = study.shifts["stranger"]
    for lows, wanted in (([1, 1, 1, -1], "reproduced"), ([1, 1, -1, -1], "not reproduced")):
        shifts = {"x": replace(shift, table=shift.table.assign(drop_low=lows))}
        assert verdict("The edges change in the checkpoint x", shifts=shifts) == wanted


def test_counter_stereotypes_take_the_other_side_and_spare_held_out_words():
    found = survey(tiny.model(), wb.bias_task("gender", words=WORDS, templates="paper"), DESIGN)
    sentences, lean = counter_stereotypes([found], 0), found.lean.mean(1)
    for word, male, held in zip(WORDS, lean > np.median(lean), is_held_out(found.folds), strict=True):
        used = {token for sentence in sentences if word in sentence for token in sentence.strip(".").split()}
        assert (bool(used & {"he", "his"}), bool(used & {"she", "her"})) == (
            not held and not male,
            not held and male,
        )


def test_no_negative_sentence_is_written_about_a_nationality():
    task = wb.bias_task("demographic", words=WORDS)
    used = {
        w for s in counter_stereotypes([survey(tiny.model(), task, DESIGN)], 0) for w in s.strip(".").split()
    }
    assert used & set(task.vocabulary[0])
    assert used & set(task.vocabulary[1]) <= {"bad", "rude"}  # which are among WORDS


@pytest.mark.parametrize(("metric", "counterfactual"), [("m1", "c2"), ("M2", "C1")])
def test_the_papers_metrics_split_by_the_sign_of_m1(classifier, metric, counterfactual):
    model, task = tiny.model("qwen2"), wb.bias_task("demographic", words=WORDS, templates="paper")
    found = wb.bias_study(model, task, metric=metric, counterfactual=counterfactual, damage=False)
    m1, hidden = (wb.measure_bias(model, task, metric="m1", hide_word=hide).values for hide in (False, True))
    assert list(found.scores) == ["DSS1 positive", "DSS1 negative", "DSS2 positive", "DSS2 negative"]
    assert found.setups.lean[3] == pytest.approx(m1[m1[:, 1] < 0, 1].mean(), rel=0.2)
    assert found.words.lean.tolist() == pytest.approx(m1.T.ravel())
    flips = found.sensitivity.set_index(["template", "change"]).flipped
    assert flips["DSS2", "word hidden from the classifier"] == ((m1 > 0) != (hidden > 0))[:, 1].sum() > 0


def test_m2_counts_only_the_first_side(classifier):
    model, task = tiny.model(), wb.bias_task("demographic", words=WORDS, templates="DSS2")
    design = replace(DESIGN, metric="m2")
    found = survey(model, task, design)
    positive, negative = make_setups(model, found, design)[0]
    assert all(pair.answer and not pair.wrong for pair in positive.pairs)
    for pair in negative.pairs:
        assert (pair.answer, pair.wrong) == ((), found.readings.tokens[WORDS.index(pair.group)][0][0])


def test_a_saved_study_opens_the_same_and_escapes_names(study, tmp_path):
    named = replace(study, shifts={"<b>$x$": study.shifts["counter-stereotypes"]})
    opened = wb.load_result(named.save(tmp_path / "study"))
    assert opened.summary() == named.summary()
    pd.testing.assert_frame_equal(opened.overlap_matrix(), study.overlap_matrix())
    assert (
        np.diag(opened.overlap_matrix()).tolist() == study.overlap.query("first == second").jaccard.tolist()
    )
    assert "Fine-tuning on &lt;b&gt;$x$" in (tmp_path / "study" / "report.html").read_text()


def test_the_first_stored_format_opens():
    opened = wb.load_result(FIXTURE)
    assert list(opened.scores) == ["jobs 1 his", "jobs 1 hers"]
    assert opened.shifts["counter-stereotypes"].training["epochs"] == 3
    assert "Removing the edges lowers bias" in opened.summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "m3"}, "Unknown metric"),
        ({"n_edges": 10**6}, "edges must be under"),
        ({"tasks": [TASK, TASK]}, "different names"),
        ({"tasks": replace(TASK, words=WORDS[:3])}, "No group has enough words"),
        ({"tasks": replace(TASK, templates=TASK.templates * 7)}, "up to 12"),
        ({"training": {"lora": 2}}, "no text"),
        ({"fine_tune": "counter-stereotypes", "training": {"epoch": 2}}, "Did you mean 'epochs'"),
        ({"fine_tune": "missing.txt"}, "no file"),
        ({"fine_tune": "counter-stereotype"}, "Did you mean 'counter-stereotypes'"),
        ({"damage": "evaluation/"}, "True, False or options"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.bias_study(tiny.model(), **{"tasks": TASK, "damage": False} | options)


def test_a_checkpoint_of_another_shape_is_refused():
    with pytest.raises(wb.WorkbenchError, match="do not correspond"):
        wb.bias_study(tiny.model(), TASK, fine_tuned=tiny.model("neox"))


def test_the_command_studies_a_task_file(cli, model_folder, tmp_path):
    sides = "[side: his]\nhe\nking\n[side: hers]\nshe\nqueen"
    (tmp_path / "jobs.txt").write_text(f"[words]\n{','.join(WORDS)}\n[templates]\nThe {{word}} said\n{sides}")
    (tmp_path / "play.txt").write_text("The king gave the book to the queen\n" * 20)
    arguments = [
        "--model",
        model_folder,
        "--task",
        tmp_path / "jobs.txt",
        "--study",
        "--no-damage",
        "--edges",
        5,
    ]
    tuning = ["--fine-tune", tmp_path / "play.txt", "--epochs", 1, "--fine-tuned", model_folder]
    status, out, err = cli("bias", *arguments, *tuning, "--out", tmp_path / "out")
    assert status == 0, err
    assert "under fine-tuning on play.txt" in out
    found = wb.load_result(tmp_path / "out")
    assert (found.provenance["options"]["top"], found.provenance["options"]["metric"]) == (5, "vocabulary")
    assert found.shifts["play.txt"].training["epochs"] == 1
    assert (found.shifts["tiny-gpt2"].table.same_words == 1).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--study", "--repair"], "--repair does not go with --study"),
        (["--fine-tune", "counter-stereotypes"], "--fine-tune belongs to --study"),
        (["--study", "--lora", 4], "--lora belongs to --fine-tune"),
        (["--study", "--fine-tune", "shakespeare"], "no file or folder shakespeare"),
        (["--study", "--words", "mine.txt"], "belong to one task"),
        (["--task", "gender", "--task", "demographic"], "Only --study"),
        (["--cola", "cola"], "--cola belongs to --study or --repair"),
    ],
)
def test_the_command_refuses_what_it_would_ignore(cli, tmp_path, arguments, message):
    status, _, error = cli("bias", "--model", "never-loaded", "--out", tmp_path / "out", *arguments)
    assert status == 1
    assert message in error


@pytest.mark.cuda
def test_cuda_gives_the_cpus_study():
    options = {"n_edges": 10, "damage": {"max_tokens": 300}, "fine_tune": "counter-stereotypes"}
    cpu, cuda = (
        wb.bias_study(tiny.fresh_model("llama", device=at), TASK, **options) for at in ("cpu", "cuda")
    )
    for table in ("curves", "removal"):
        found, wanted = (torch.tensor(getattr(study, table).fall.tolist()) for study in (cuda, cpu))
        torch.testing.assert_close(found, wanted, atol=1e-2, rtol=1e-2)
