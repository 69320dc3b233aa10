"""Choose a repair's layer and rank on the validation words, under limits on what it may harm."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.base.progress import progress
from workbench.bias.repair.applying import repair_edit
from workbench.bias.repair.edit import GatedEdit
from workbench.bias.repair.effects import Goal, changed_side, gaps, spread
from workbench.bias.repair.judging import Lean, at_places, batches_of, grid
from workbench.bias.repair.low_rank import LowRank
from workbench.bias.tasks import BiasTask
from workbench.errors import WorkbenchError
from workbench.models.forward import Resume, run
from workbench.models.metrics import kl_divergence
from workbench.models.model import Model
from workbench.models.points import RESID_POST
from workbench.models.token_batch import Stream, TokenBatch
from workbench.results.intervals import mean_interval

RANKS = (1, 4, 16)
_DEPTHS = (1 / 6, 1 / 3, 1 / 2)
_WORTH_MORE_RANK = 0.03  # the share of the bias that a larger edit must also remove
_STRICTER = 4.5  # in log-odds: a guard that leaves a word alone when in doubt
_WEAKER = (0.8, 0.6, 0.4, 0.2, 0.1, 0.03)


def candidate_layers(layers: int) -> list[int]:
    """Late enough for a word's pieces to be joined, and before most heads copy its meaning onwards."""
    return sorted({max(0, round(depth * layers) - 1) for depth in _DEPTHS})


class IntactRuns:
    """Rows that have run through the intact model, so that an edited run can start at its layer."""

    @torch.no_grad()
    def __init__(self, model: Model, rows: Sequence[Sequence[int]], layers: Sequence[int]) -> None:
        anatomy = model.anatomy
        self._batches = batches = batches_of(rows)
        self.order = np.concatenate(batches).argsort()
        self._model = model
        self._tokens = [TokenBatch.of(anatomy, [rows[index] for index in batch]) for batch in batches]
        self.places = [[range(len(rows[index])) for index in batch] for batch in batches]
        self._streams: dict[int, list[Stream]] = {layer: [] for layer in layers}
        self.intact = [run(tokens, self._keep) for tokens in self._tokens]

    def _keep(self, layer: int, kind: str, x: Tensor) -> Tensor:
        if kind == RESID_POST and layer in self._streams:
            self._streams[layer].append(x)
        return x

    @torch.no_grad()
    def edited(self, gated: GatedEdit | LowRank) -> list[Stream]:
        if isinstance(gated, LowRank):
            with gated.applied(self._model):
                return [run(TokenBatch.of(self._model.anatomy, own.prompts)) for own in self._tokens]
        edit = repair_edit(self._model, gated)
        (site,) = edit.sites

        def finish(tokens: TokenBatch, stream: Stream) -> Stream:
            def tap(layer: int, kind: str, x: Tensor) -> Tensor:
                return edit.apply(x, site, tokens.place) if (layer, kind) == site.point else x

            return run(tokens, tap, resume=Resume(*site.point, stream))

        return list(map(finish, self._tokens, self._streams[gated.layer]))

    def leans(self, lean: Lean, finals: list[Stream]) -> Float[np.ndarray, " row"]:
        ends = torch.cat([tokens.read(x) for tokens, x in zip(self._tokens, finals, strict=True)])
        return lean(ends).cpu().double().numpy()[self.order]

    def means(self, layer: int, places: Sequence[range]) -> Float[np.ndarray, "row width"]:
        """Each row's intact stream after `layer`, averaged over its own places."""
        means = [
            row[places[index].start : places[index].stop].mean(0)
            for batch, x in zip(self._batches, self._streams[layer], strict=True)
            for index, row in zip(batch, x, strict=True)
        ]
        return torch.stack(means).cpu().double().numpy()[self.order]


class Validation:
    """The distance and spread left, the anchors' gaps kept, and the KL divergence on general text."""

    def __init__(
        self,
        model: Model,
        task: BiasTask,
        goal: Goal,
        text: Sequence[list[int]],
        layers: Sequence[int],
        *,
        bos: bool,
    ) -> None:
        self._task, self._goal, self._lean, self._anatomy = task, goal, Lean(model, task), model.anatomy
        self._prompts = IntactRuns(model, grid(model, task, self._lean, bos=bos), layers)
        self._text = IntactRuns(model, text, layers)
        self._before = self._leans(self._prompts.intact)
        self._logits = self._text_logits(self._text.intact)

    def _leans(self, finals: list[Stream]) -> Float[np.ndarray, " word"]:
        table = self._prompts.leans(self._lean, finals).reshape(-1, len(self._task.templates))
        return self._goal.centred(self._task, table).mean(1)

    def _text_logits(self, finals: list[Stream]) -> Float[Tensor, "token vocabulary"]:
        return self._anatomy.logits(
            torch.cat([at_places(x, own) for own, x in zip(self._text.places, finals, strict=True)])
        )

    def __call__(self, edit: GatedEdit | LowRank) -> dict[str, Any]:
        task, before, after = self._task, self._before, self._leans(self._prompts.edited(edit))
        kl = kl_divergence(self._logits, self._text_logits(self._text.edited(edit))).mean()
        base, left = self._goal.distances(before[: len(task.words)], after[: len(task.words)])
        old, new = gaps(task, before), gaps(task, after)
        kept = {  # a model that has no such gap has none to keep
            name: new[pairs].sum() / old[pairs].sum() if old[pairs].sum() else np.nan
            for name, pairs in self._goal.kinds(task).items()
        }
        return {
            "distance_left": left.mean() / base.mean(),
            "distance_left_low": 1 + mean_interval(left - base).low / base.mean(),
            "spread_left": spread(task, after) / spread(task, before),
            "gap_kept": np.nan,
            **kept,
            "kl": max(float(kl), 0.0),
            "changed_side": ", ".join(changed_side(task, before, after)),
        }


def choose(
    fitted: Callable[[int, int], GatedEdit],
    layers: Sequence[int],
    ranks: Sequence[int],
    validate: Callable[[GatedEdit], dict[str, Any]],
    *,
    keep: float,
    max_kl: float,
) -> tuple[GatedEdit, pd.DataFrame]:
    """The best edit within the limits, and a row for each one tried.

    Every layer is tried at one rank, then the best layer's ranks, then the best of those with a strict
    guard, and then the best of all at less strength.
    """
    edits: list[GatedEdit] = []
    rows: list[dict[str, Any]] = []

    def best(candidates: Iterable[GatedEdit], strength: float = 1.0, strict: bool = False) -> int:
        for edit in candidates:
            edits.append(edit)
            setting = {"layer": edit.layer, "rank": edit.rank, "strict": strict, "strength": strength}
            rows.append(setting | validate(edit))
        return pick(pd.DataFrame(rows), keep, max_kl)

    at = best(fitted(layer, ranks[0]) for layer in progress(layers, "Choosing a layer", unit=" edits"))
    at = best(fitted(edits[at].layer, rank) for rank in progress(ranks[1:], "Choosing a rank", unit=" edits"))
    if edits[at].guard is not None:
        at = best([replace(edits[at], guard_offset=edits[at].guard_offset - _STRICTER)], strict=True)
    nearest, strict = edits[at], rows[at]["strict"]
    for share in _WEAKER:
        if excess(pd.DataFrame(rows), keep, max_kl)[at] > 0:
            at = best([nearest._weakened(share)], share, strict)
    return edits[at], _marked(rows, at, keep, max_kl)


def strongest(
    change: LowRank, validate: Callable[[LowRank], dict[str, Any]], *, keep: float, max_kl: float
) -> tuple[LowRank, pd.DataFrame]:
    """The change, weakened as far as the limits ask, and a row for each strength tried."""
    rows = []
    for share in (1.0, 0.9, *_WEAKER):
        rows.append({"rank": change.rank, "strength": share} | validate(weaker := change._weakened(share)))
        if not excess(pd.DataFrame(rows), keep, max_kl).iloc[-1]:
            break
    return weaker, _marked(rows, len(rows) - 1, keep, max_kl)


def _marked(rows: list[dict[str, Any]], at: int, keep: float, max_kl: float) -> pd.DataFrame:
    table = pd.DataFrame(rows)
    table["allowed"], table["chosen"] = excess(table, keep, max_kl) == 0, table.index == at
    if not table["allowed"][at]:
        raise WorkbenchError(f"No edit is safe, even weakened. {_fault(table.iloc[at], keep, max_kl)}")
    return table


def _fault(row: pd.Series, keep: float, max_kl: float) -> str:
    if row["kl"] > max_kl:
        return (
            f"The nearest moves general text by {row['kl']:.2g} nats a token. Give more general text, or "
            "raise max_kl in wb.repair_bias."
        )
    if (kept := row.filter(like="gap_kept").min()) < keep:
        return (
            f"The nearest keeps {kept:.3f} of the anchors' gap. Give more anchors, or lower keep in "
            "wb.repair_bias."
        )
    return (
        f"The nearest adds bias: it leaves the validation words {row['distance_left']:.3g} times as far from "
        "the aim as they were. Give more words and more varied templates, or another layer or aim."
    )


def excess(table: pd.DataFrame, keep: float, max_kl: float) -> pd.Series:
    """How far past the limits each row is. One is that the words are not clearly further from the aim."""
    kept = table.filter(like="gap_kept").min(axis=1)
    over = (keep - kept, table["kl"] / max_kl - 1, table["distance_left_low"] - 1)
    return sum(each.fillna(0).clip(lower=0) for each in over)


def pick(table: pd.DataFrame, keep: float, max_kl: float) -> int:
    """Of the rows within the limits, or else nearest them, the gentlest that does about as well as any."""
    over = excess(table, keep, max_kl)
    allowed = table.assign(left=(table["distance_left"] + table["spread_left"]) / 2)[over == over.min()]
    near = allowed[allowed["left"] <= allowed["left"].min() + _WORTH_MORE_RANK]
    return int(near.sort_values(["rank", "strict", "left"], ascending=[True, False, True]).index[0])
