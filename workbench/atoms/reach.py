"""The tokens at which a dictionary applies: those of the kind that it was trained on."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.inputs.prompts import chosen_tokens
from workbench.models.edits import among
from workbench.models.intervention import Positions, as_positions

_ENDLESS = 2**31


@dataclass(frozen=True, eq=False, kw_only=True)
class Reach:
    """At `positions` or, without them, from `skip` on within `span`, where the token is not `excluded`.

    `window` is the most tokens that an input may have, where the model itself would take more.
    """

    positions: list[int] | None
    skip: int
    span: range
    excluded: list[int]
    window: int | None

    def applies(
        self, at: Int[Tensor, "*#rows"], ends: Int[Tensor, "*#rows"], tokens: Int[Tensor, "*rows"]
    ) -> Bool[Tensor, "*rows"]:
        """For tokens at the positions `at` of inputs that have `ends` tokens."""
        if self.positions is not None:
            return chosen_tokens(at, ends, None, self.positions, 0)
        span = self.span
        inside = (at >= max(self.skip, span.start)) & (at < span.stop) & ((at - span.start) % span.step == 0)
        return inside & ~among(tokens, self.excluded)

    def chosen(
        self, tokens: Int[Tensor, "batch position"], lengths: Int[Tensor, " batch"]
    ) -> Bool[Tensor, "batch position"]:
        """Where the dictionary applies in a batch that is padded on the right."""
        self.check_length(tokens.shape[1])
        at, ends = torch.arange(tokens.shape[1], device=tokens.device), lengths[:, None]
        return (at < ends) & self.applies(at, ends, tokens)

    def check_length(self, longest: int) -> None:
        if self.window is not None and longest > self.window:
            raise WorkbenchError(
                f"The input has {longest:,} tokens, and the dictionary was trained on windows of "
                f"{self.window:,}, past which its atoms can be far off. Shorten the input, or have text "
                f"cut with context={self.window}. To use it there all the same, load it with "
                f"wb.load_sae(dictionary, context={longest}) (--context)."
            )


def reach_of(
    metadata: dict[str, Any],
    positions: Positions = None,
    *,
    by_token: bool,
    limit: int | None,
    bos_id: int | None,
    special: Iterable[int] = (),
) -> Reach:
    """From SAELens's metadata and ours. `limit` is the model's context, and `special` its special tokens."""
    trained, window = metadata.get("workbench_rows") or {}, window_of(metadata)
    cut = slice(*metadata.get("seqpos_slice") or [None])
    excluded = metadata.get("exclude_special_tokens") or []
    skip = trained.get("skip")
    if skip is None:  # with or without a BOS, the first token's state is far larger than any other
        skip = int(by_token or bool(excluded) or cut != slice(None))
    return Reach(
        positions=as_positions(trained.get("positions") if positions is None else positions),
        skip=skip,
        span=range(window or limit or _ENDLESS)[cut],
        excluded=[*(special if excluded is True else excluded), *([] if bos_id is None else [bos_id][:skip])],
        window=window if window and window < (limit or _ENDLESS) else None,
    )


def window_of(metadata: dict[str, Any]) -> int | None:
    """The length of the training windows, or the greater one that the user has asked for."""
    return metadata.get("workbench_context") or metadata.get("context_size")
