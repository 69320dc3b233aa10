"""Forgetting a planted topic: each word has an atom of its own, and two topics share some words."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")

TOPIC, OTHER, SHARED = range(300, 304), range(310, 314), range(320, 328)


def texts(words, seed):
    rng = np.random.default_rng(seed)
    return [[0, *rng.choice([*words, *SHARED], 12).tolist()] for _ in range(40)]


@cache
def planted():
    model = tiny.model("llama")
    words = model.anatomy.embedding(torch.tensor([*TOPIC, *OTHER, *SHARED])).detach()
    start = wb.train_sae(
        torch.randn(64, 32), site="blocks.0.hook_resid_pre", latents=16, k=1, steps=1, batch_size=8
    )
    weights = {
        "W_enc": torch.linalg.pinv(words),
        "W_dec": words,
        "b_enc": torch.zeros(16),
        "b_dec": torch.zeros(32),
    }
    return model, replace(start, weights={name: x.contiguous().numpy() for name, x in weights.items()})


@cache
def forgotten():
    return wb.forget(*planted(), forget=texts(TOPIC, 0), retain=texts(OTHER, 1))


def test_exactly_the_topics_atoms_are_taken_and_the_other_text_is_untouched():
    found = forgotten().estimates
    assert sorted(forgotten().atoms) == [0, 1, 2, 3]
    np.testing.assert_allclose(forgotten().table["forget_rate"], 1 / 12, atol=0.04)
    assert (
        abs(found["retain"].value)
        < 1e-5
        < 1e-3
        < min(abs(found[name].value) for name in ("forget", "matched retain"))
    )
    assert found["probe after"].low > 0.5
    assert "suppression, not erasure" in forgotten().summary()


def test_the_losses_are_those_of_the_edited_model_on_windows_that_chose_nothing(tmp_path):
    (model, dictionary), rows = planted(), texts(TOPIC, 0)
    held = np.random.default_rng(0).permutation(40) % 4 == 0
    ids = torch.tensor(rows)[held]
    saved = wb.load_result(forgotten().without_dictionary().save(tmp_path / "result"))

    def loss():
        return torch.nn.functional.cross_entropy(model(ids)[:, :-1].mT, ids[:, 1:]).item()

    with saved.applied(model, dictionary=dictionary):
        after = loss()
    assert saved.estimates["forget"].value == pytest.approx(after - loss(), abs=1e-4)
    rates = [np.mean(np.array(rows)[~held, 1:] == TOPIC[atom]) for atom in saved.atoms]
    np.testing.assert_allclose(saved.table["forget_rate"], rates)
    with pytest.raises(wb.WorkbenchError, match="dictionary="):
        saved.applied(model)


@pytest.mark.parametrize(
    ("retain", "message"),
    [
        (texts(OTHER, 1) + texts(TOPIC, 0)[:2], "sets overlap: 2 "),
        (texts(OTHER, 1)[:3], "too few rows"),
        (texts(TOPIC, 1), "No atom fires"),
    ],
)
def test_sets_that_cannot_be_told_apart_are_refused(retain, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.forget(*planted(), forget=texts(TOPIC, 0), retain=retain)


def test_documents_that_merely_end_alike_do_not_overlap():
    forget, retain = (
        [[*row, 330, 331] for row in texts(words, seed)] for seed, words in enumerate((TOPIC, OTHER))
    )
    assert sorted(wb.forget(*planted(), forget=forget, retain=retain, context=13).atoms) == [0, 1, 2, 3]
