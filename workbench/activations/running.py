"""Losses and features of many token rows. An intervention may be a user's own hook, so hooks hold here.

A 16-bit model runs in float32. Damage is a small difference between two runs, which rounding can turn around
while each run is close to right.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from workbench.models.model import Model
from workbench.models.precision import exactly
from workbench.models.predict import Read, predict
from workbench.models.sites import resolve_site
from workbench.models.token_batch import Prompts
from workbench.runtime.kernels import upload

Pool = Callable[[int, Float[Tensor, "position width"]], Float[Tensor, "vector feature"]]


def losses(model: Model, rows: Prompts, label: str) -> Float[np.ndarray, " row"]:
    """Each row's negative log-likelihood, summed over the tokens after its first."""

    def read(numbers: list[int], logits: Tensor) -> list[Tensor]:
        targets = upload([token for number in numbers for token in rows[number][1:]], logits.device)
        each = F.cross_entropy(logits, targets, reduction="none")
        return [part.sum() for part in each.split([len(rows[number]) - 1 for number in numbers])]

    found = torch.stack(_everywhere(model, [row[:-1] for row in rows], read, None, label)).cpu().double()
    model.require_finite(found, "The logits")
    return found.numpy()


def features(
    model: Model, rows: Prompts, site: str, pool: Pool, label: str
) -> Float[np.ndarray, "vector feature"]:
    """What `pool(row number, activations)` keeps of each row, in order. Nothing after `site` runs."""

    def read(numbers: list[int], values: Tensor) -> list[Tensor]:
        parts = values.flatten(1).float().split([len(rows[number]) for number in numbers])
        # Copies, since a view would hold on to the whole batch.
        return [pool(number, part).clone() for number, part in zip(numbers, parts, strict=True)]

    whole = torch.cat(_everywhere(model, rows, read, site, label)).cpu()
    model.require_finite(whole, f"The activations at {site}")
    return whole.numpy()


def _everywhere(
    model: Model, rows: Prompts, read: Read[Tensor], site: str | None, label: str
) -> list[Tensor]:
    # The rows may have been made for another checkpoint, with a shorter context.
    checked = map(model.anatomy.prompt, (model.encode(row, place="The input") for row in rows))
    prompts = [prompt.read_at(range(len(prompt))) for prompt in checked]
    with exactly(model):
        return predict(
            model, prompts, read, site=resolve_site(model, site) if site else None, label=label, hooks=True
        )
