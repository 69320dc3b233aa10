"""Continue prompts, token by token. Those of one length run together, so that no row is ever padded."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.inputs.prompts import Row, by_length
from workbench.models.edits import numbered
from workbench.models.families import short_limit
from workbench.options import SamplingOptions
from workbench.runtime.kernels import upload
from workbench.runtime.memory import halving

if TYPE_CHECKING:
    from workbench.models.model import Model

# From the tokens so far and the next one's logits, the logits to choose by.
Steer = Callable[[Int[Tensor, "batch position"], Float[Tensor, "batch vocabulary"]], Tensor]


@torch.no_grad()
def continuations(
    model: "Model",
    prompts: Sequence[list[int]],
    seeds: Sequence[int],
    options: SamplingOptions,
    steer: Steer | None = None,
) -> list[list[int]]:
    """The new tokens of each prompt. Its random draws depend only on its seed and its own tokens."""
    shape, lengths = model.shape, [len(ids) + options.max_new_tokens for ids in prompts]
    cached = 2 * shape.layers * shape.kv_heads * shape.d_head + shape.vocabulary
    tokens = max(1, int(model.batch_budget() // (8 * cached)))

    def work(rows: list[int]) -> list[list[int]]:
        draws = [
            np.random.default_rng([seeds[row], *prompts[row]]).random(options.max_new_tokens) for row in rows
        ]
        with numbered([Row(row, len(prompts)) for row in rows], [len(prompts[row]) for row in rows]):
            return _extend(
                model, upload([prompts[row] for row in rows], model.device), np.array(draws), options, steer
            )

    found: dict[int, list[int]] = {}
    for rows, new in halving(by_length(lengths, tokens, padding=0), work, unit="prompt"):
        found.update(zip(rows, new, strict=True))
    return [found[row] for row in range(len(prompts))]


def _extend(
    model: "Model",
    ids: Int[Tensor, "batch position"],
    draws: Float[np.ndarray, "batch step"],
    options: SamplingOptions,
    steer: Steer | None,
) -> list[list[int]]:
    stops, cache = _stops(model), None
    going, new = np.ones(len(ids), bool), [list[int]() for _ in ids]
    for draw in draws.T:
        if ids.shape[1] - 1 == short_limit(model.config):  # the cached keys had the other table
            cache = None
        if model.shape.opened:
            fresh = ids if cache is None else ids[:, -1:]
            logits, cache = model.bridge(fresh, return_type="logits_and_cache", past_key_values=cache)
        else:
            logits = model._run(ids)
        model.require_finite(logits[:, -1], "The logits")
        last = logits[:, -1] if steer is None else steer(ids, logits[:, -1])
        ids = torch.cat([ids, _next(last, draw, options)[:, None]], 1)
        chosen = ids[:, -1].tolist()
        going &= ~np.isin(chosen, stops)
        for row in np.flatnonzero(going):
            new[row].append(chosen[row])
        if not going.any():
            break
    return new


def _next(
    logits: Float[Tensor, "batch vocabulary"], draws: Float[np.ndarray, " batch"], options: SamplingOptions
) -> Int[Tensor, " batch"]:
    if not options.temperature:
        return logits.argmax(-1)
    chance, order = (logits.float() / options.temperature).softmax(-1).sort(descending=True, stable=True)
    total = chance.cumsum(-1)
    last = (total < options.top_p).sum(-1, keepdim=True).clamp(max=total.shape[1] - 1)
    level = upload(draws[:, None], total.device, total.dtype) * total.gather(1, last)
    return order.gather(1, (total < level).sum(-1, keepdim=True))[:, 0]


def _stops(model: "Model") -> list[int]:
    """The end of a text and, in a chat model, of a turn."""
    if model.tokenizer is None:
        return []
    own: Any = getattr(model.bridge.original_model.generation_config, "eos_token_id", None)
    return [token for token in np.append(own, model.tokenizer.eos_token_id).tolist() if token is not None]
