"""Rotary tables that depend on a prompt's length, as under LongRoPE."""

from typing import Any

import torch
from torch import Tensor


def short_limit(config: Any) -> int | None:
    """The most tokens that get the table for short prompts, where there are two tables."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def by_row(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tables: tuple[Tensor, ...]) -> Any:
    """A forward hook that chooses each row's table by its own end, and not by the batch's longest row."""
    positions, limit = kwargs.get("position_ids", args[-1]), short_limit(module.config)
    assert limit is not None
    short = module.forward(args[0], positions.clamp(max=limit - 1))
    long = (positions.amax(1) >= limit)[:, None, None]
    return tuple(torch.where(long, *both) for both in zip(tables, short, strict=True))
