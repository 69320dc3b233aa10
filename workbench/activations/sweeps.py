"""Exact activation patching, one cell at a time.

A positive effect supports the behaviour: it is how much the metric falls when the cell is corrupted or, with
`mode="restore"`, how much it rises when the cell is restored in the corrupted run. Each patched run starts at
the cell's layer and token, and reuses the keys and values before it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, Literal, get_args

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.activations.results import PatchingSweep
from workbench.base.progress import progress
from workbench.errors import check_choice, check_count
from workbench.inputs.prompts import by_length
from workbench.models.answers import spelt
from workbench.models.edits import per_token
from workbench.models.forward import Resume, run, run_prefix
from workbench.models.identity import content_of
from workbench.models.metrics import LABELS, Metric, MetricOption
from workbench.models.model import Model
from workbench.models.pairs import EncodedPair, EncodedPairs, encode_pairs
from workbench.models.points import Site
from workbench.models.precision import check_precision
from workbench.models.predict import tokens_a_batch
from workbench.models.sites import resolve_site
from workbench.models.token_batch import TokenBatch, pad
from workbench.options import Natural, PairOptions, PairSource, Unequal
from workbench.results.provenance import provenance
from workbench.runtime import ranks
from workbench.runtime.checkpoints import checkpoint_folder
from workbench.runtime.kernels import upload
from workbench.runtime.mapping import Found, map_rows
from workbench.runtime.memory import halving

_STREAM = "hook_resid_pre"
POSITION_SITES = (_STREAM, "hook_resid_mid", "hook_resid_post", "hook_attn_out", "hook_mlp_out")
HEAD_SITES = ("attn.hook_z", "attn.hook_q", "attn.hook_k", "attn.hook_v")
_ROLES = ("[template]", "[changed]", "[answer]", "[wrong]")

Cell = tuple[Tensor, int, int, Tensor]  # places among the pairs, layer, column and each pair's patched metric
Mode = Literal["corrupt", "restore"]


def sweep_positions(
    model: Model,
    pairs: PairSource,
    *,
    site: str = _STREAM,
    mode: Mode = "corrupt",
    metric: MetricOption = "logit-diff",
    bos: bool | None = None,
    unequal: Unequal = PairOptions.unequal,
    seed: Natural = 0,
) -> PatchingSweep:
    """Patch `site` at each layer and position. The prompt's last token is -1, and long answers start at 0.

    Pairs are averaged only with those of their shape: the same length, with the differing tokens and any
    mention of the answers in the same places.
    """
    check_choice("site", site, POSITION_SITES)
    encoded = encode_pairs(model, pairs, **PairOptions.of(locals()).keywords())
    return _sweep(encoded, site, mode, metric, seed)


def sweep_heads(
    model: Model,
    pairs: PairSource,
    *,
    site: str = "attn.hook_z",
    mode: Mode = "corrupt",
    metric: MetricOption = "logit-diff",
    bos: bool | None = None,
    unequal: Unequal = PairOptions.unequal,
    seed: Natural = 0,
) -> PatchingSweep:
    """Patch each head's output, or its queries, keys or values, at all positions at once."""
    check_choice("site", site, HEAD_SITES)
    encoded = encode_pairs(model, pairs, **PairOptions.of(locals()).keywords())
    return _sweep(encoded, site, mode, metric, seed)


@torch.no_grad()
def _sweep(encoded: EncodedPairs, site: str, mode: str, option: MetricOption, seed: int) -> PatchingSweep:
    check_choice("mode", mode, get_args(Mode))
    check_count("seed", seed, 0)
    model, metric, restore = encoded.model, Metric(encoded, option), mode == "restore"
    resolve_site(model, f"blocks.0.{site}")
    anatomy, prompts = metric.anatomy, [pair.corrupted if restore else pair.clean for pair in encoded.rows]
    longest, by_head = max(prompts, key=len), site in HEAD_SITES
    heads = anatomy.kv_heads if site in ("attn.hook_k", "attn.hook_v") else anatomy.heads
    options = {**encoded.options, "site": site, "mode": mode, "metric": metric.name}
    depths = [max(prompt.places) + 1 - prompt.end for prompt in prompts]
    widest, after = max(prompts, key=lambda prompt: prompt.end), 0 if by_head else max(depths)
    cells = anatomy.layers, heads if by_head else widest.end + after
    # Each layer keeps a token's stream and its patch, and its keys and values twice.
    kept = 4 * anatomy.layers * (2 * anatomy.width + 4 * anatomy.kv_heads * anatomy.d_head)
    tokens = tokens_a_batch(model, len(longest), kept)

    def patch(rows: list[int]) -> Found:
        runs = _Runs(metric, rows, site, restore)
        # Before the first differing token the two runs are the same, so those cells stay exactly zero.
        before = runs.ends.float()
        found = before.new_zeros(len(rows), *cells)
        each = runs.heads(heads) if by_head else runs.positions()
        for members, layer, column, patched in progress(each, "This batch", unit=" cells"):
            change = patched.float() - before[members, int(restore)]
            found[members, layer, column - after] = change if restore else -change
        return torch.cat([before, found.flatten(1)], 1), None

    def work(mine: list[int]) -> Iterator[tuple[list[int], Found]]:
        return halving(by_length([len(prompt) for prompt in prompts], tokens, rows=mine), patch, unit="pair")

    def sample(rows: list[int]) -> Tensor:
        return torch.cat([patch([row])[0][:, 2:] for row in rows]).mean(0)

    with ranks.together("a patching sweep"):
        saved = metric.agreed(
            "a patching sweep", checkpoint_folder(None), lambda: content_of(model) | options
        )
        table: np.ndarray = map_rows(len(prompts), work, "Patching", saved, unit="pair")[0]
        metric.require_finite(torch.from_numpy(table))
        size = float(np.linalg.norm(table[:, 2:].mean(0)))
        check_precision(model, len(prompts), sample, "the sweep's effects", size)
    effects = table[:, 2:].reshape(-1, *cells).copy()
    for row, prompt in enumerate([] if by_head else prompts):
        effects[row, :, : widest.end - prompt.end] = effects[row, :, widest.end + depths[row] :] = np.nan
    shapes, labels = (
        (None, ()) if by_head else _shapes(model, [_facing(p, restore) for p in encoded.rows], after)
    )
    return PatchingSweep(
        provenance=provenance(model.identity, data=encoded.digest, options=options, seed=seed),
        notes=encoded.notes,
        axis="head" if by_head else "position",
        metric=LABELS.get(metric.name, metric.name),
        effects=effects,
        clean=table[:, 0].copy(),
        corrupted=table[:, 1].copy(),
        groups=encoded.factors,
        tokens=() if by_head else tuple(model.token_text(widest[: widest.end])),
        shapes=shapes,
        labels=labels,
        after=after,
    )


def _facing(pair: EncodedPair, restore: bool) -> EncodedPair:
    """The pair with whichever side gets patched as `clean`."""
    return replace(pair, clean=pair.corrupted, corrupted=pair.clean) if restore else pair


def _shapes(
    model: Model, pairs: list[EncodedPair], after: int
) -> tuple[Int[np.ndarray, " pair"], tuple[tuple[str, ...], ...]]:
    """Each pair's shape, the commonest first, and each shape's tokens, or their role where its pairs vary."""
    members: dict[tuple[Any, int], list[int]] = {}
    for row, pair in enumerate(pairs):
        own = pair.clean
        mentions = [
            {token for answer in side for token in spelt(answer)} for side in (pair.answer, pair.wrong)
        ]
        if own.tails:  # of long answers, only what tells them apart
            mentions = [mentions[0] - mentions[1], mentions[1] - mentions[0]]
        roles = tuple(
            (at in own.template, token != pair.corrupted[other], token in mentions[0], token in mentions[1])
            for at, token, other in zip(range(own.end), own, pair.counterparts(), strict=False)
        )
        members.setdefault((roles, max(own.places) + 1 - own.end), []).append(row)
    shapes, labels = np.zeros(len(pairs), np.int64), []
    for shape, ((roles, _), rows) in enumerate(sorted(members.items(), key=lambda item: -len(item[1]))):
        shapes[rows], ids = shape, np.array([pairs[row].clean[: len(roles)] for row in rows])
        columns = zip(model.token_text(ids[0].tolist()), (ids == ids[0]).all(0), roles, strict=True)
        names = (
            text if same and not role[0] else next(compress(_ROLES, role), "[varies]")
            for text, same, role in columns
        )
        labels.append((*names, *["[answers]"] * after))
    return shapes, tuple(labels)


class _Runs:
    """Some pairs, run once on the prompts that get patched and once on those that give the patch."""

    def __init__(self, metric: Metric, rows: list[int], site: str, restore: bool) -> None:
        self.metric, self.rows, self.site, self.anatomy = metric, rows, site, metric.anatomy
        self.pairs = [_facing(metric.pairs.rows[row], restore) for row in rows]
        self.streams, own = self._record([pair.clean for pair in self.pairs], _STREAM)
        self.donors, other = self._record([pair.corrupted for pair in self.pairs], site)
        self.clean, corrupted = (other, own) if restore else (own, other)
        self.ends = torch.stack([metric(end, rows, self.clean) for end in (self.clean, corrupted)], 1)
        prompts, apart = [pair.clean for pair in self.pairs], self.anatomy.edits().token_by_token
        self.prefix = run_prefix(self.anatomy, prompts, [prompt.end * apart for prompt in prompts])

    def positions(self) -> Iterator[Cell]:
        spans = [range(p.cut - p.clean.end, max(p.clean.places) + 1 - p.clean.end) for p in self.pairs]
        for place in sorted({place for span in spans for place in span}, reverse=True):
            members = [i for i, span in enumerate(spans) if place in span]
            rerun = self._patcher(members, [self.pairs[i].clean.end + place for i in members])
            who = upload(members, self.clean.device)
            for layer in range(self.anatomy.layers):
                yield who, layer, place, rerun(layer, None)

    def heads(self, count: int) -> Iterator[Cell]:
        rerun = self._patcher(list(range(len(self.pairs))), [pair.cut for pair in self.pairs])
        who = torch.arange(len(self.pairs), device=self.clean.device)
        for layer in range(self.anatomy.layers):
            for head in range(count):
                yield who, layer, head, rerun(layer, head)

    def _record(
        self, prompts: Sequence[Sequence[int]], site: str
    ) -> tuple[list[Tensor], Float[Tensor, "pair width"]]:
        tokens, seen = TokenBatch.of(self.anatomy, prompts), []

        def tap(layer: int, kind: str, x: Tensor) -> Tensor:
            if kind == site:
                seen.append(x)
            return x

        return seen, tokens.read(run(tokens, tap))

    def _patcher(self, members: list[int], starts: list[int]) -> Callable[[int, int | None], Tensor]:
        """A function that reruns these pairs with one layer's site patched: at `starts`, or for one head."""
        device, pairs = self.clean.device, [self.pairs[i] for i in members]
        if self.anatomy.edits().cuts is not None:
            return self._patcher_under_cuts(members, starts)
        cuts = [min(start, pair.clean.end - 1) for start, pair in zip(starts, pairs, strict=True)]
        who, prefix = upload(members, device), self.prefix and self.prefix.take(members, cuts)
        clean = self.metric.take(self.clean, self.rows, members)
        tokens = TokenBatch.of(self.anatomy, [pair.clean for pair in pairs], prefix)
        theirs, _ = pad([p.counterparts()[cut:] for p, cut in zip(pairs, tokens.cuts, strict=True)], device)
        first = tokens.positions == upload(starts, device)[:, None]

        def at_places(x: Tensor, places: Tensor) -> Tensor:
            return x[who[:, None].to(x.device), places.to(x.device)]

        def rerun(layer: int, head: int | None) -> Tensor:
            def tap(at: int, kind: str, x: Tensor) -> Tensor:
                if (at, kind) != (layer, self.site):
                    return x
                donor = at_places(self.donors[at], theirs)
                if head is None:
                    return donor.where(per_token(first.to(x.device), x), x)
                return x.select_scatter(donor[:, :, head], 2, head)

            resume = Resume(layer, _STREAM, at_places(self.streams[layer], tokens.columns))
            end = tokens.read(run(tokens, tap, resume=resume))
            return self.metric(end, [self.rows[i] for i in members], clean)

        return rerun

    def _patcher_under_cuts(
        self, members: list[int], starts: list[int]
    ) -> Callable[[int, int | None], Tensor]:
        """Each reader has a sum of its own, so the donors run in the same batch and hand theirs over."""
        device = self.clean.device
        pairs = [self.pairs[i] for i in members]
        rows = [self.rows[i] for i in members]
        tokens = TokenBatch.of(self.anatomy, [*(p.clean for p in pairs), *(p.corrupted for p in pairs)])
        theirs = pad([pair.counterparts() for pair in pairs], device)[0].gather(
            1, tokens.columns[: len(pairs)]
        )
        first = tokens.positions[: len(pairs)] == upload(starts, device)[:, None]
        clean = self.metric.take(self.clean, self.rows, members)
        donors = torch.arange(len(pairs), device=device)

        def rerun(layer: int, head: int | None) -> Tensor:
            def hand_over(x: Tensor) -> Tensor:
                own, other = x.chunk(2)
                given = other[donors[:, None].to(x.device), theirs.to(x.device)]
                return torch.cat(
                    [given.where(per_token(first.to(x.device), x), own) if head is None else given, other]
                )

            patched = tokens.changing(Site(self.site, "", self.site, layer, head), hand_over)
            return self.metric(patched.read(run(patched))[: len(clean)], rows, clean)

        return rerun
