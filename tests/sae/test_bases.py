"""The controls against scikit-learn and planted answers."""

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

import workbench as wb
from workbench.sae.bases import draw_matches, ica, pca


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
    truth, found = torch.nn.functional.normalize(mixing, dim=1), ica(h)
    assert (truth @ found.directions.T).abs().amax(1).min() > 0.99
    assert (truth @ pca(h).directions.T).abs().amax(1).min() < 0.9
    torch.testing.assert_close(found.encode(h) @ found.directions + found.mean, h, atol=1e-3, rtol=0)


def test_matched_atoms_are_live_alike_and_random():
    activity, generator = 1.2 ** torch.arange(60.0), torch.Generator().manual_seed(0)
    activity[31] = 0
    draws = [draw_matches(activity, torch.ones(60), 30, 4, [29], generator) for _ in range(20)]
    assert all(len(set(draw)) == 4 for draw in draws)
    assert set().union(*draws) == {25, 26, 27, 28, 32, 33, 34, 35}
