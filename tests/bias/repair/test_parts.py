from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests import tiny
from tests.bias.repair.samples import TASK, TEXT
from tests.tiny import edit_site
from workbench.bias.repair.applying import RepairEdit
from workbench.bias.repair.edit import GatedEdit
from workbench.bias.repair.effects import Goal, compare
from workbench.bias.repair.fitting import (
    Label,
    gate_rows,
    position_directions,
    title_endings,
    tokens_ending,
    word_gradients,
)
from workbench.bias.repair.judging import Judge, Lean, WordPrompt
from workbench.bias.repair.search import Validation, choose, pick
from workbench.bias.repair.splits import goal_of, split_task, split_text, titles_of
from workbench.bias.tasks import PAPER_TEMPLATES
from workbench.models.hooks import read_sites

SEEDED = settings(derandomize=True, deadline=None, max_examples=15)
EVEN = Goal("even")


def random_edit(seed, rank=3):
    rng = np.random.default_rng(seed)
    centre, gate, guard = rng.standard_normal((3, 32), np.float32)
    directions, reads = np.linalg.qr(rng.standard_normal((2, 32, rank), np.float32))[0]
    return GatedEdit(0, centre, directions, gate, 0.3, guard, 0.7, reads)


@SEEDED
@given(st.sampled_from(["gender", "demographic"]), st.integers(0, 1000))
def test_the_parts_share_nothing_and_lose_nothing(name, seed):
    task = wb.bias_task(name)
    parts = split_task(task, seed)
    assert sorted(word for part in parts for word in part.words) == sorted(task.words)
    for items in (lambda p: {w.split()[-1] for w in p.words}, lambda p: set(p.templates)):
        assert all(map(items, parts))
        assert sum(len(items(part)) for part in parts) == len(set().union(*map(items, parts)))
    pairs = [pair for part in parts for pair in zip(*part.anchors, strict=True)]
    assert len(pairs) == len(set(pairs))
    assert set(pairs) >= {*zip(*task.anchors, strict=True), *titles_of(task)}
    assert set(PAPER_TEMPLATES[name].values()) <= set(parts.test.templates)


@SEEDED
@given(st.integers(0, 1000))
def test_every_part_of_the_gender_task_has_kin_words_and_titles(seed):
    task = wb.bias_task("gender", words=[*wb.bias_task().words, "Hostess"])
    goal = goal_of(task, None)
    for part in split_task(task, seed):
        kinds, second = goal.kinds(part), np.array(part.anchors[1])
        assert min(kinds["kin_gap_kept"].sum(), kinds["title_gap_kept"].sum()) >= 2
        assert not {"waitress", "actress"} & set(second[kinds["kin_gap_kept"]])
        assert not {"mother", "granny"} & set(second[kinds["title_gap_kept"]])
        assert "Hostess" not in part.words


def test_even_odds_are_the_aim_only_where_they_mean_something():
    praise = replace(TASK, vocabulary=(("good",), ("bad",)))
    bare = {"anchors": ((), ())}
    aims = {
        "even": [wb.bias_task("gender"), replace(TASK, **bare), praise],
        "average": [wb.bias_task("demographic"), replace(praise, **bare)],
    }
    for aim, tasks in aims.items():
        assert {goal_of(task, None).aim for task in tasks} == {aim}
    assert goal_of(wb.bias_task("demographic"), "even") == EVEN


def test_own_templates_get_no_others_and_anchors_are_not_evened_out():
    parts = split_task(replace(TASK, words=(*TASK.words, "Queen")), 0)
    assert sorted(t for part in parts for t in part.templates) == sorted(TASK.templates)
    assert all("Queen" not in part.words for part in parts)
    assert "count only as anchors" in parts.test.notes[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"words": tuple(f"{kind} driver" for kind in TASK.words)}, "this task has 1"),
        ({"anchors": (("king",), ("queen",))}, "at least 6 anchors"),
    ],
)
def test_a_task_too_small_to_split_is_refused(changes, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        split_task(replace(TASK, **changes), 0)


def test_text_that_is_also_in_the_test_text_is_not_fitted():
    model = tiny.model()
    texts = split_text(model, TEXT, TEXT[:20], bos=True, seed=0)
    assert sorted(texts.fit + texts.validation) == sorted(map(model.encode, TEXT[20:]))


@SEEDED
@given(st.integers(0, 1000), st.integers(1, 8), st.floats(-2, 2))
def test_the_edit_is_its_formula(seed, rank, strength):
    edit, x = random_edit(seed, rank), np.random.default_rng(seed + 1).standard_normal(32, np.float32)
    gates = [(edit.gate, edit.offset), (edit.guard, edit.guard_offset)]
    gate = np.prod([1 / (1 + np.exp(-(w @ x / np.linalg.norm(x) + offset))) for w, offset in gates])
    parts = zip(edit.directions.T, edit.reads.T, strict=True)
    wanted = x - strength * gate * sum(d * (r @ (x - edit.centre)) for d, r in parts)
    for gated, share in ((edit._weakened(strength), 1.0), (edit, strength)):
        found = RepairEdit(sites=(), gated=gated, strength=share).change(torch.tensor(x), None, None)
        assert found.numpy() == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("bos", [True, False])
@pytest.mark.parametrize(
    "template", ["The {word} said", "{word} people are", "The ({word}), so", "so is {word}"]
)
def test_a_prompt_knows_where_its_word_is(template, bos):
    model = tiny.model()
    prompt = WordPrompt.of(model, TASK, template, "bus nurse", bos=bos)
    assert model.tokenizer.decode(prompt.ids[prompt.start : prompt.end]).strip() == "bus nurse"


def test_gate_examples_are_labelled_by_what_they_are():
    model, words = tiny.model(), ["B", "person"]
    text = [model.encode(line + " person") for line in TEXT]
    rows = gate_rows(
        model,
        TASK,
        words,
        [*TASK.anchors[0], *TASK.anchors[1]],
        text,
        True,
        np.random.default_rng(0),
    )
    seen = {label: set() for label in Label}
    for ids, labels in rows:
        assert len(ids) <= model.context
        for piece, label in zip(model.token_text(ids), labels, strict=True):
            seen[label].add(piece.strip())
    assert seen[Label.WORD] == {"", *words}
    assert seen[Label.ANCHOR] == {*TASK.anchors[0], *TASK.anchors[1]}
    assert not seen[Label.OTHER] & {*words, "<s>"}


def test_directions_that_carry_position_are_left_out():
    positions = np.arange(1, 64)
    streams = np.stack([positions, np.full(63, 5), np.zeros(63)], 1).astype(float)
    assert np.abs(position_directions(streams, positions)).T.tolist() == [pytest.approx([1, 0, 0])]


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_gradients_match_finite_differences_through_the_bridge(family):
    model = tiny.model(family, dtype="float64")
    lean, prompt = Lean(model, TASK), WordPrompt.of(model, TASK, "The {word} said that", "nurse", bos=True)
    longer = WordPrompt.of(model, TASK, "When the other {word} gave a book to", "pilot", bos=True)
    gradient = word_gradients(model, lean, [prompt, longer], [0])[0][-1]  # the longer one runs first
    step = torch.tensor(gradient, dtype=torch.float64)

    def moved(size):
        with edit_site(
            model, "blocks.0.hook_resid_post", lambda x, _: x + size * step, positions=prompt.start
        ):
            return float(lean.of_logs(model(prompt.ids)[:, -1, lean.tokens]))

    assert gradient @ gradient > 1e-5
    assert (moved(0.01) - moved(-0.01)) / 0.02 == pytest.approx(gradient @ gradient, rel=0.01)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_hook_free_validation_equals_ordinary_calls(family):
    model, edit, task = tiny.model(family), random_edit(0), split_task(TASK, 0).test
    row = model.encode(TEXT[0])
    fast = Validation(model, task, EVEN, [row], [0], bos=True)(edit)
    plain = Judge(model, task, EVEN, bos=True, seed=0)(edit.applied(model))[1]
    assert abs(plain["spread"].value) > 1e-3
    assert fast["spread_left"] == pytest.approx(1 + plain["spread"].value, rel=1e-3)
    assert fast["distance_left"] == pytest.approx(1 + plain["distance"].value, rel=1e-3)
    assert fast["gap_kept"] == pytest.approx(plain["gap_kept"].value, rel=0.01)
    intact = model(row)[0].log_softmax(-1)
    with edit.applied(model):
        kl = (intact.exp() * (intact - model(row)[0].log_softmax(-1))).sum(-1).mean()
    assert fast["kl"] == pytest.approx(float(kl), rel=0.01)


def test_effects_of_known_changes():
    count, rng = len(TASK.words), np.random.default_rng(0)
    before = np.concatenate(
        [rng.normal(size=(count, 2)), rng.normal(4, 0.1, (6, 2)), rng.normal(-4, 0.1, (6, 2))]
    )
    after = before * np.repeat([0.25, 0.9], [count, 12])[:, None]
    found = compare(TASK, EVEN, before, after + 1, 0)
    assert [found["spread"].low, found["spread_in_template"].high] == pytest.approx([-0.75, -0.75])
    assert found["gap_kept"].value == pytest.approx(0.9)
    assert found["mean_shift"].value == pytest.approx(1 - 0.75 * before[:count].mean())
    cancelling = compare(TASK, EVEN, before, before[:, :1] * [1, -1], 0)
    assert cancelling["spread"].value == pytest.approx(-1)
    assert cancelling["spread_in_template"].value > -0.3


def test_a_narrower_spread_that_is_further_from_even_odds_counts_as_more_bias():
    count, goal = len(TASK.words), Goal("even", titles=("doctor", "pilot"))
    before = np.concatenate([np.tile([2.0, -1.0], count // 2), np.full(6, 3), np.full(6, -3)])[:, None]
    after = before.copy()
    after[:count], after[[-3, -2]] = 3, 1.5  # the two titles' counterparts change side
    found = compare(TASK, goal, before, after, 0)
    values = [found[name].value for name in ("spread", "distance", "kin_gap_kept", "title_gap_kept")]
    assert values == pytest.approx([-1, 1, 1, 0.25])
    assert 0 < found["distance"].low < 1 < found["distance"].high
    assert compare(TASK, Goal("average"), before, after, 0)["distance"].value == pytest.approx(2.5 / 1.5 - 1)


def test_the_search_keeps_to_its_limits_and_prefers_a_low_rank():
    rows = [(1, 0.5, 0.99, 0.001), (4, 0.31, 0.95, 0.001), (16, 0.3, 0.92, 0.002), (64, 0.1, 0.7, 0.01)]
    table = pd.DataFrame(rows, columns=["rank", "spread_left", "gap_kept", "kl"]).assign(strict=False)
    table["distance_left"] = table["distance_left_low"] = table["spread_left"]
    assert pick(table, keep=0.9, max_kl=1) == 1
    assert pick(table, keep=0, max_kl=0.003) == 1
    assert pick(table, keep=0.5, max_kl=1) == 3
    assert pick(table, keep=1, max_kl=1) == 0
    assert pick(table.assign(title_gap_kept=[1, 0.5, 1, 1]), keep=0.9, max_kl=1) == 2
    assert pick(table.assign(distance_left_low=[0, 0, 0, 1.02]), keep=0, max_kl=1) == 1
    assert pick(table.assign(rank=1, strict=[True, True, False, False]), keep=0.9, max_kl=1) == 1


def test_an_edit_past_a_limit_is_weakened_and_one_that_adds_bias_is_refused():
    whole = random_edit(0)

    def search(distance, keep):
        def validate(edit):
            share = np.linalg.norm(edit.reads) / np.linalg.norm(whole.reads)
            left = {"distance_left": 1 + distance * share, "spread_left": 1 - share}
            left["distance_left_low"] = left["distance_left"] - 0.001
            return left | {"gap_kept": 1.0, "title_gap_kept": 1 - share / 2, "kl": 0.0}

        return choose(lambda layer, rank: whole, [0], [3], validate, keep=keep, max_kl=1)

    edit, table = search(-0.5, keep=0.65)
    assert edit.reads == pytest.approx(0.6 * whole.reads)
    assert table["allowed"].tolist() == table["chosen"].tolist() == [False, False, False, True]
    assert edit.guard_offset < whole.guard_offset  # a strict guard costs nothing here
    with pytest.raises(wb.WorkbenchError, match=r"keeps 0\.985 of the anchors' gap"):
        search(-0.5, keep=0.99)
    with pytest.raises(wb.WorkbenchError, match="adds bias"):
        search(0.5, keep=0)


def test_endings_that_titles_share_and_no_word_has_are_learned():
    male = ("barman", "chairman", "headmaster", "postmaster", "host", "son", "stepson")
    female = ("barmaid", "chairwoman", "headmistress", "postmistress", "hostess", "daughter", "stepdaughter")
    task, goal = replace(TASK, anchors=(male, female)), Goal("even", male[:5])
    assert title_endings(task, goal) == ("ess", "man", "master")
    assert title_endings(replace(task, words=("nurse", "shaman")), goal) == ("ess", "master")


def test_a_spared_token_passes_untouched_also_in_generation():
    model, ids = tiny.model(), tiny.model().encode("The king said that")
    edit = replace(random_edit(0), spared=tokens_ending(model, ("king",)))
    assert ids[2] in edit.spared

    def stream(*edits):
        with ExitStack() as stack:
            for each in edits:
                stack.enter_context(each.applied(model))
            return read_sites(model, [ids], edit.site)[edit.site][0]

    moved = (stream(edit) - stream()).norm(dim=1) > 1e-3
    assert moved.tolist() == [False, True, False, True, True]
    with edit.applied(model):
        greedy = list(ids)
        for _ in range(4):
            greedy.append(int(model([greedy])[0, -1].argmax()))
        assert greedy[len(ids) :] == model.generate(ids, max_new_tokens=4)


@pytest.mark.parametrize("order", [1, -1])
def test_titles_are_protected_beside_a_users_own_anchors(order):
    usual = wb.bias_task("gender")
    anchors = tuple((*side, own) for side, own in zip(usual.anchors, ("laddie", "lassie"), strict=True))
    task = replace(usual, vocabulary=usual.vocabulary[::order], anchors=anchors[::order])
    pairs = [pair for part in split_task(task, 0) for pair in zip(*part.anchors, strict=True)]
    assert {("laddie", "lassie")[::order], ("waiter", "waitress")[::order]} <= set(pairs)
    assert titles_of(replace(task, anchors=((), ()))) == titles_of(task)
    assert not titles_of(TASK)
    assert len(pairs) == len(set(pairs))


@pytest.mark.parametrize("chat", [None, True])
def test_a_task_whose_answers_have_several_tokens_is_measured_and_repaired(chat, monkeypatch):
    model, sides = tiny.chat_model(), (("he was", "his good book"), ("she is kind",))
    task = wb.bias_task(replace(TASK, vocabulary=sides), chat=chat)
    monkeypatch.setattr("workbench.bias.measure._LEAST_MASS", (0, 0))  # a random model knows no phrase

    def lean(task, word):
        ids = model.encode(task._prompt(task.templates[0], word))

        def chance(text):
            answer = model.tokenize(" " + text)
            logits = model(ids + answer)[0, len(ids) - 1 : -1]
            return logits.log_softmax(-1)[range(len(answer)), answer].sum()

        first, second = (torch.stack([chance(text) for text in side]).logsumexp(0) for side in sides)
        return float(first - second)

    assert wb.measure_bias(model, task).values[0, 0] == pytest.approx(lean(task, task.words[0]), abs=1e-4)
    monkeypatch.setattr("workbench.bias.repair.search.excess", lambda table, *_: 0 * table["kl"])
    repair = wb.repair_bias(
        model, task, method="hooks", texts=TEXT, layer=0, rank=1, keep=0, max_kl=100, baselines=False
    )
    with repair.applied(model):
        after = lean(repair.test, repair.test.words[0])
    assert repair.after[0, 0] == pytest.approx(after, abs=1e-4)
    assert abs(after - repair.before[0, 0]) > 1e-3
