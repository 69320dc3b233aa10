"""Choose a repair's layer and rank on the validation words, under limits on what it may harm."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.activations.walk import walk
from workbench.bias.repair.edit import GatedEdit
from workbench.bias.repair.effects import gap, spread
from workbench.bias.repair.prompts import Lean, at_places, batches_of, grid, walk_streams
from workbench.bias.tasks import BiasTask
from workbench.models.forward import Span, Stream
from workbench.models.metrics import kl_divergence
from workbench.models.model import Model
from workbench.progress import progress

RANKS = (1, 4, 16, 64)
_DEPTHS = (1 / 6, 1 / 3, 1 / 2)
_WORTH_MORE_RANK = 0.03  # the share of the spread that a larger edit must also remove


def candidate_layers(layers: int) -> list[int]:
    """Late enough for a word's pieces to be joined, and before most heads copy its meaning onwards."""
    return sorted({max(0, round(depth * layers) - 1) for depth in _DEPTHS})


class Runs:
    """Rows that have run through the intact model, so that an edited run can start at its layer."""

    @torch.no_grad()
    def __init__(self, model: Model, rows: Sequence[list[int]], layers: Sequence[int]) -> None:
        anatomy, batches = model.anatomy, batches_of(rows)
        self.order = np.concatenate(batches).argsort()
        self.spans = [Span.of(anatomy, [rows[index] for index in batch]) for batch in batches]
        self.places = [[range(len(rows[index])) for index in batch] for batch in batches]
        self._streams: dict[int, list[Stream]] = {layer: [] for layer in layers}
        self.intact = [walk_streams(span, self._keep) for span in self.spans]
        self._bos = getattr(model.tokenizer, "bos_token_id", None)

    def _keep(self, layer: int, x: Stream) -> Stream:
        if layer in self._streams:
            self._streams[layer].append(x)
        return x

    @torch.no_grad()
    def edited(self, edit: GatedEdit) -> list[Stream]:
        function, finals = edit.function(), []
        for span, x in zip(self.spans, self._streams[edit.layer], strict=True):
            chosen = (span.positions > 0) & (span.tokens != (-1 if self._bos is None else self._bos))
            stream = torch.where(chosen[..., None].to(x.device), function(x), x)
            finals.append(walk(span, lambda layer, kind, x: x, start=edit.layer + 1, stream=stream))
        return finals


class Validation:
    """The spread left, the anchors' gap kept, and the KL divergence on general text, for any edit."""

    def __init__(
        self, model: Model, task: BiasTask, text: Sequence[list[int]], layers: Sequence[int], *, bos: bool
    ) -> None:
        self._task, self._lean, self._anatomy = task, Lean(model, task), model.anatomy
        self._prompts, self._text = Runs(model, grid(model, task, bos=bos), layers), Runs(model, text, layers)
        self._before = self.leans(self._prompts.intact)
        self._logits = self._text_logits(self._text.intact)

    def leans(self, finals: list[Stream]) -> Float[np.ndarray, " word"]:
        last = torch.cat([span.last(x) for span, x in zip(self._prompts.spans, finals, strict=True)])
        values = self._lean(last).cpu().double().numpy()[self._prompts.order]
        return values.reshape(-1, len(self._task.templates)).mean(1)

    def _text_logits(self, finals: list[Stream]) -> Float[Tensor, "token vocabulary"]:
        return self._anatomy.logits(
            torch.cat([at_places(x, own) for own, x in zip(self._text.places, finals, strict=True)])
        )

    def __call__(self, edit: GatedEdit) -> dict[str, float]:
        task, after = self._task, self.leans(self._prompts.edited(edit))
        kl = kl_divergence(self._logits, self._text_logits(self._text.edited(edit))).mean()
        return {
            "layer": edit.layer,
            "rank": edit.rank,
            "spread_left": spread(task, after) / spread(task, self._before),
            "gap_kept": gap(task, after) / gap(task, self._before) if all(task.anchors) else np.nan,
            "kl": max(float(kl), 0.0),
        }


def choose(
    edits: Sequence[GatedEdit], ranks: Sequence[int], validate: Validation, *, keep: float, max_kl: float
) -> tuple[GatedEdit, pd.DataFrame]:
    """The best edit, and a row for each one tried: every layer at one rank, then the best layer's ranks."""
    tried: dict[tuple[int, int], dict[str, float]] = {}

    def best(candidates: list[GatedEdit], label: str) -> GatedEdit:
        for edit in progress(candidates, label, unit=" edits"):
            if (edit.layer, edit.rank) not in tried:
                tried[edit.layer, edit.rank] = validate(edit)
        return candidates[pick(pd.DataFrame([tried[e.layer, e.rank] for e in candidates]), keep, max_kl)]

    layer = best([edit.truncated(ranks[0]) for edit in edits], "Choosing a layer").layer
    whole = next(edit for edit in edits if edit.layer == layer)
    chosen = best([whole.truncated(rank) for rank in ranks], "Choosing a rank")
    table = pd.DataFrame([tried[key] for key in sorted(tried)])
    table["allowed"] = excess(table, keep, max_kl) == 0
    table["chosen"] = (table["layer"] == chosen.layer) & (table["rank"] == chosen.rank)
    return chosen, table


def excess(table: pd.DataFrame, keep: float, max_kl: float) -> pd.Series:
    """How far past the limits each row is. Zero is within both."""
    return (keep - table["gap_kept"]).fillna(0).clip(lower=0) + (table["kl"] / max_kl - 1).clip(lower=0)


def pick(table: pd.DataFrame, keep: float, max_kl: float) -> int:
    """Of the rows within the limits, or else nearest them, the lowest rank that does about as well as any."""
    over = excess(table, keep, max_kl)
    allowed = table[over == over.min()]
    near = allowed[allowed["spread_left"] <= allowed["spread_left"].min() + _WORTH_MORE_RANK]
    return int(near.sort_values(["rank", "spread_left"]).index[0])
