"""Atoms of the real GPT-2."""

import numpy as np
import pytest

import workbench as wb
from tests import tiny
from tests.sae.text import logit_difference


@pytest.mark.real
def test_measured_effects_hold_in_ordinary_calls(real_model):
    model, pairs = real_model(), [tiny.PAIRS[0], tiny.PAIRS[3]]
    options = {"latents": 64, "k": 8, "steps": 30, "batch_size": 128, "max_tokens": 400}
    found = wb.train_sae(model, site="blocks.6.hook_resid_pre", **options)
    assert not any("median norm" in note for note in found.notes)  # the huge first tokens are not in the data
    atoms = wb.rank_atoms(model, found, pairs).top(2)
    result = wb.ablate_atoms(model, found, pairs, atoms=atoms, controls=1)
    before = np.array([logit_difference(model, pair) for pair in pairs])
    with result.applied(model):
        after = np.array([logit_difference(model, pair) for pair in pairs])
    assert result.effect.value > 0.02
    np.testing.assert_allclose(result.effects, before - after, atol=1e-3)
