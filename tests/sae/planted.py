"""Sparse data with a known dictionary."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import normalize

from workbench.sae.learners import Learner


def planted(rows=8192, width=32, atoms=48, active=3, seed=0):
    """Activations with a large mean and scale, their true unit directions, and their true codes."""
    generator = torch.Generator().manual_seed(1000 + seed)  # never the seed of an SAE's first weights
    directions = normalize(torch.randn(atoms, width, generator=generator), dim=1)
    chosen = torch.rand(rows, atoms, generator=generator).topk(active).indices
    codes = torch.zeros(rows, atoms).scatter(
        1, chosen, 20 + 40 * torch.rand(rows, active, generator=generator)
    )
    noise = 0.2 * torch.randn(rows, width, generator=generator)
    return codes @ directions + 30 * torch.randn(width, generator=generator) + noise, directions, codes


@contextmanager
def interrupted(stop):
    """Press Ctrl-C before training step `stop`, if there is one. Yields the steps that were taken."""
    step, taken = Learner.step, []

    def stepping(self, batch, number, kept):
        if number == stop:
            raise KeyboardInterrupt
        taken.append(number)
        return step(self, batch, number, kept)

    outcome = nullcontext() if stop is None else pytest.raises(KeyboardInterrupt)
    with patch.object(Learner, "step", stepping), outcome:
        yield taken
