"""The controls against scikit-learn and planted answers."""

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

import workbench as wb
from workbench.atoms.controls import Components, ica, matched_atoms, pca
from workbench.atoms.quality import match_atoms


def mixed():
    generator = torch.Generator().manual_seed(3)
    mixing = torch.randn(4, 10, generator=generator)
    return torch.rand(3000, 4, generator=generator) @ mixing + 50, mixing


def test_pca_equals_scikit_learn_and_stops_at_the_rank():
    h, _ = mixed()
    found, expected = pca(h), PCA(4).fit(h.double().numpy())
    np.testing.assert_allclose(
        np.abs(found.directions.numpy() @ expected.components_.T), np.eye(4), atol=1e-4
    )
    torch.testing.assert_close(found.encode(h) @ found.directions + found.mean, h)
    with pytest.raises(wb.WorkbenchError, match="do not vary"):
        pca(torch.ones(5, 3))


def test_ica_unmixes_what_pca_cannot():
    h, mixing = mixed()
    truth, found = Components(h[0], mixing, mixing), ica(h)
    assert match_atoms(truth, found).min() > 0.99
    assert match_atoms(truth, pca(h)).min() < 0.9
    torch.testing.assert_close(found.encode(h) @ found.directions + found.mean, h, atol=1e-3, rtol=0)


def test_matched_atoms_are_live_alike_and_random():
    basis, h = (
        Components(torch.zeros(60), torch.eye(60), torch.eye(60)),
        1.2 ** torch.arange(60.0).repeat(2, 1),
    )
    h[:, 31] = 0
    draws = [matched_atoms(basis, h, 30, count=4, exclude=[29], seed=seed) for seed in range(20)]
    assert all(len(set(draw)) == 4 for draw in draws)
    assert set().union(*draws) == {25, 26, 27, 28, 32, 33, 34, 35}
