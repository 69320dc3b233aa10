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
from workbench.bias.repair.edit import GatedEdit
from workbench.bias.repair.effects import compare
from workbench.bias.repair.fitting import Label, gate_rows, without_position, word_gradients
from workbench.bias.repair.judging import Judge
from workbench.bias.repair.prompts import Lean, Prompt
from workbench.bias.repair.search import Validation, pick
from workbench.bias.repair.splits import split_task, split_text
from workbench.bias.tasks import PAPER_TEMPLATES
from workbench.models.hooks import edit_site

SEEDED = settings(derandomize=True, deadline=None, max_examples=15)


def random_edit(seed, rank=3):
    rng = np.random.default_rng(seed)
    centre, gate = rng.standard_normal((2, 32), np.float32)
    return GatedEdit(0, centre, np.linalg.qr(rng.standard_normal((32, rank), np.float32))[0], gate, 0.3)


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
    assert sorted(pairs) == sorted(zip(*task.anchors, strict=True))
    assert set(PAPER_TEMPLATES[name].values()) <= set(parts.test.templates)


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
    gate = 1 / (1 + np.exp(-(edit.gate @ x / np.linalg.norm(x) + edit.offset)))
    wanted = x - strength * gate * sum(d * (d @ (x - edit.centre)) for d in edit.directions.T)
    assert edit.function(strength)(torch.tensor(x)).numpy() == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("bos", [True, False])
@pytest.mark.parametrize(
    "template", ["The {word} said", "{word} people are", "The ({word}), so", "so is {word}"]
)
def test_a_prompt_knows_where_its_word_is(template, bos):
    model = tiny.model()
    prompt = Prompt.of(model, template, "bus nurse", bos=bos)
    assert model.tokenizer.decode(prompt.ids[prompt.start : prompt.end]).strip() == "bus nurse"


def test_gate_examples_are_labelled_by_what_they_are():
    model, words = tiny.model(), ["B", "person"]
    text = [model.encode(line + " person") for line in TEXT]
    rows = gate_rows(model, TASK, words, text, True, np.random.default_rng(0))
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
    assert without_position(np.array([[9.0, 2, 3]]), streams, positions)[0] == pytest.approx([0, 2, 3])


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_gradients_match_finite_differences_through_the_bridge(family):
    model = tiny.model(family, dtype="float64")
    lean, prompt = Lean(model, TASK), Prompt.of(model, "The {word} said that", "nurse", bos=True)
    longer = Prompt.of(model, "When the other {word} gave a book to", "pilot", bos=True)
    gradient = word_gradients(model, lean, [prompt, longer], [0])[0][0]
    step = torch.tensor(gradient, dtype=torch.float64)

    def moved(size):
        with edit_site(
            model, "blocks.0.hook_resid_post", lambda x, _: x + size * step, positions=prompt.start
        ):
            return float(lean.of_logits(model(prompt.ids)[:, -1, lean.tokens]))

    assert gradient @ gradient > 1e-5
    assert (moved(0.01) - moved(-0.01)) / 0.02 == pytest.approx(gradient @ gradient, rel=0.01)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_hook_free_validation_equals_ordinary_calls(family):
    model, edit, task = tiny.model(family), random_edit(0), split_task(TASK, 0).test
    row = model.encode(TEXT[0])
    fast = Validation(model, task, [row], [0], bos=True)(edit)
    plain = Judge(model, task, bos=True, seed=0)(edit.applied(model))[1]
    assert abs(plain["spread"].value) > 1e-3
    assert fast["spread_left"] == pytest.approx(1 + plain["spread"].value, rel=1e-3)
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
    found = compare(TASK, before, after + 1, 0)
    assert [found["spread"].low, found["spread_in_template"].high] == pytest.approx([-0.75, -0.75])
    assert found["gap_kept"].value == pytest.approx(0.9)
    assert found["mean_shift"].value == pytest.approx(1 - 0.75 * before[:count].mean())
    cancelling = compare(TASK, before, before[:, :1] * [1, -1], 0)
    assert cancelling["spread"].value == pytest.approx(-1)
    assert cancelling["spread_in_template"].value > -0.3


def test_the_search_keeps_to_its_limits_and_prefers_a_low_rank():
    rows = [(1, 0.5, 0.99, 0.001), (4, 0.31, 0.95, 0.001), (16, 0.3, 0.92, 0.002), (64, 0.1, 0.7, 0.01)]
    table = pd.DataFrame(rows, columns=["rank", "spread_left", "gap_kept", "kl"])
    assert pick(table, keep=0.9, max_kl=1) == 1
    assert pick(table, keep=0, max_kl=0.003) == 1
    assert pick(table, keep=0.5, max_kl=1) == 3
    assert pick(table, keep=1, max_kl=1) == 0
