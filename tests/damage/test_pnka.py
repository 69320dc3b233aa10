from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests import tiny
from tests.tiny import edit_site
from workbench.damage.shift import pnka
from workbench.models.hooks import read_sites

WORDS = list(dict.fromkeys(tiny.WORDS.split()))
SITE = "blocks.1.hook_resid_post"


def by_definition(y, z):
    first, second = ((x - x.mean(0)) @ (x - x.mean(0)).T for x in (y, z))
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.sampled_from([3, 7, 60, 2100]), st.integers(1, 12), st.integers(1, 12))
def test_matches_the_definition_and_ignores_rotation_scale_and_offset(inputs, first, second):
    rng = np.random.default_rng(inputs)
    y = rng.normal(size=(inputs, first))
    z = y @ rng.normal(size=(first, second)) + rng.normal(size=(inputs, second))
    np.testing.assert_allclose(pnka(y, torch.tensor(z)), by_definition(y, z), atol=1e-8)
    turn = np.linalg.qr(rng.normal(size=(first, first)))[0]
    np.testing.assert_allclose(pnka(y, 5 * y @ turn + 1000), 1, atol=1e-8)


def test_finds_the_word_that_was_moved(tmp_path):
    model = tiny.model()
    nurse, pilot = (model.tokenize(word)[0] for word in (" nurse", " pilot"))

    def swap(model):
        table = model.anatomy.embedding.weight
        entering = table[nurse] + model.anatomy.learned_positions[2]

        def edit(x, _):
            return x + (table[pilot] - table[nurse]) * torch.isclose(x, entering).all(-1, keepdim=True)

        return edit_site(model, "blocks.0.hook_resid_pre", edit)

    def scale(model):
        return edit_site(model, "ln_final.hook_out", lambda x, _: 2 * x)

    groups = ["job" if word in ("nurse", "doctor") else "other" for word in WORDS]
    found = wb.representation_shift(model, swap, WORDS, template="The {word}", groups=groups, control=scale)
    table = found.to_frame()
    assert table["input"][0] == "nurse"
    assert 1 - table["pnka"][0] > 3 * (1 - table["pnka"][1])
    np.testing.assert_allclose(table["control"], 1, atol=1e-6)
    assert found.by_group()["group"].tolist() == ["job", "other"]
    assert wb.load_result(found.save(tmp_path / "out")).summary() == found.summary()


def test_a_second_model_of_another_width():
    models, texts = (tiny.model(), tiny.model(hidden_size=16)), [pair[0] for pair in tiny.PAIRS]
    means = [
        torch.stack([read_sites(m, [m.encode(text)], SITE)[SITE][0, 1:].mean(0) for text in texts]).numpy()
        for m in models
    ]
    table = wb.representation_shift(*models, texts, site=SITE, position="mean").to_frame().set_index("input")
    np.testing.assert_allclose(table["pnka"][texts], by_definition(*means), atol=1e-4)


def test_groups_as_a_dict():
    model, other, groups = tiny.model(), tiny.model(seed=1), dict(zip(WORDS[:6], "aabbbb", strict=True))
    table = wb.representation_shift(model, other, WORDS[5::-1], groups=groups).to_frame()
    assert dict(zip(table["input"], table["group"], strict=True)) == groups
    with pytest.raises(wb.WorkbenchError, match="no label for"):
        wb.representation_shift(model, other, WORDS[:7], groups=groups)


def test_opens_the_first_format():
    stored = wb.load_result(Path(__file__).parents[1] / "fixtures" / "representation-shift-v1")
    assert stored.by_group()["inputs"].tolist() == [5]


def test_bad_input():
    model = tiny.model()
    with pytest.raises(wb.WorkbenchError, match="not 4 with 5"):
        pnka(np.eye(4), np.eye(5))
    with pytest.raises(wb.WorkbenchError, match="finite"):
        pnka(np.eye(4), np.eye(4) * np.nan)
    with pytest.raises(wb.WorkbenchError, match="one slot"):
        wb.representation_shift(model, model, WORDS, template="The")
    with pytest.raises(wb.WorkbenchError, match="look the same"):
        wb.representation_shift(
            model, model, WORDS[1:9], template="The {} said", site="blocks.0.hook_resid_pre"
        )
