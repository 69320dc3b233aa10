"""Many token rows through the bridge, so that every hook holds, in batches of about one length.

A 16-bit model runs in float32 here. Damage is a small difference between two runs, which rounding can turn
around while each run is close to right.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from torch.overrides import TorchFunctionMode

from workbench.kernels import linear, upload
from workbench.memory import halving
from workbench.models.anatomy import wide
from workbench.models.checks import exactly
from workbench.models.forward import pad, real_tokens
from workbench.models.hooks import read_sites
from workbench.models.model import Model
from workbench.progress import progress

Rows = Sequence[Sequence[int]]
Ids = Int[Tensor, "batch position"]
Pool = Callable[[int, Float[Tensor, "position width"]], Float[Tensor, "vector feature"]]


class fast_products(TorchFunctionMode):
    """Inside the block, linear layers go through `kernels.linear`. No module is changed."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and not kwargs and args[1].ndim == 2:
            return linear(args[0], args[1].T, *args[2:])
        if function is torch.addmm and not kwargs and args[0].shape == args[2].shape[1:]:  # GPT-2's Conv1D
            return linear(args[1], args[2], args[0])
        return function(*args, **(kwargs or {}))


@torch.no_grad()
def losses(model: Model, rows: Rows, label: str) -> Float[np.ndarray, " row"]:
    """Each row's negative log-likelihood, summed over the tokens after its first."""

    def work(numbers: list[int]) -> Float[Tensor, " row"]:
        ids, mask = _padded(model, [rows[number][:-1] for number in numbers])
        with exactly(model), fast_products():
            logits = model._run(ids, attention_mask=mask)
        targets = (upload(rows[number][1:], model.device, torch.long) for number in numbers)
        pairs = zip(logits, targets, strict=True)
        return torch.stack([F.cross_entropy(wide(x[: len(to)]), to, reduction="sum") for x, to in pairs])

    batches, parts = zip(*halving(_batches(model, [row[:-1] for row in rows], label), work), strict=True)
    found = torch.cat(parts).cpu().double()
    model.require_finite(found, "The logits")
    return found.numpy()[np.concatenate(batches).argsort()]


@torch.no_grad()
def features(
    model: Model, rows: Rows, site: str, pool: Pool, label: str
) -> Float[np.ndarray, "vector feature"]:
    """What `pool(row number, activations)` keeps of each row, in order. Nothing after `site` runs."""

    def work(numbers: list[int]) -> list[Tensor]:
        ids, mask = _padded(model, [rows[number] for number in numbers])
        with exactly(model), fast_products():
            (values,) = read_sites(model, ids, site, checked=False, attention_mask=mask).values()
        pairs = zip(numbers, values, strict=True)
        # Copies, since a view would hold on to the whole batch.
        return [pool(number, own[: len(rows[number])].flatten(1).float()).clone() for number, own in pairs]

    found: dict[int, Tensor] = {}
    for numbers, kept in halving(_batches(model, rows, label), work):
        found.update(zip(numbers, kept, strict=True))
    whole = torch.cat([found.pop(number) for number in range(len(rows))]).cpu()
    model.require_finite(whole, f"The activations at {site}")
    return whole.numpy()


def _padded(model: Model, rows: Rows) -> tuple[Ids, Ids]:
    ids, lengths = pad(rows, model.device)
    return ids, real_tokens(ids, lengths)


def _batches(model: Model, rows: Rows, label: str) -> Iterable[list[int]]:
    for row in rows:  # they may have been made for another checkpoint, with a shorter context
        model.encode(row, place="The input")
    budget = 512 if model.device.type == "cpu" else 4096
    groups: list[list[int]] = []
    for number in sorted(range(len(rows)), key=lambda number: -len(rows[number])):
        longest = len(rows[groups[-1][0]]) if groups else 0
        if not groups or (len(groups[-1]) + 1) * longest > budget or len(rows[number]) < 0.8 * longest:
            groups.append([])
        groups[-1].append(number)
    return progress(groups, label, unit=" batches")
