"""Pairs in batches, each with the runs that attribution and patching share.

Before the first differing token, the clean and corrupted runs are the same, and no counterfactual patch
changes anything. That prefix runs once, and everything else covers only the tokens after it.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar, get_args

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.edges.engine.sizes import EdgeJob, Sizes, extents
from workbench.errors import check_choice, check_count
from workbench.models.anatomy import wide
from workbench.models.edits import per_token
from workbench.models.forward import Resume, Tap, Trace, Wiring, can_read_alone, read_out, run_prefix, trace
from workbench.models.identity import content_of
from workbench.models.metrics import Metric, metric_of
from workbench.models.points import HEADS, MLP_OUT, RESID_PRE, Point
from workbench.models.token_batch import TokenBatch, pad
from workbench.options import Replacement
from workbench.runtime import ranks
from workbench.runtime.checkpoints import Checkpoint, Folder, checkpoint_folder
from workbench.runtime.kernels import upload
from workbench.runtime.memory import check_memory, halving

REPLACEMENTS = get_args(Replacement)
Output = TypeVar("Output")
Seen = dict[Point, Tensor]


class PairBatch:
    """`rows` are the pairs' numbers. `means` is None for the counterfactual, and empty for zero."""

    def __init__(self, metric: Metric, rows: list[int], means: Trace | None) -> None:
        self.metric, self.rows, self._means = metric, rows, means
        self.recomputes = False  # whether memory is too short to keep every layer for a backward pass
        self._pairs = [metric.pairs.rows[row] for row in rows]
        self._cuts = [pair.cut if means is None else 0 for pair in self._pairs]
        prompts = [pair.clean for pair in self._pairs]
        self.tokens = TokenBatch.of(metric.anatomy, prompts, run_prefix(metric.anatomy, prompts, self._cuts))

    @cached_property
    def clean(self) -> Trace:
        return trace(self.tokens)

    def changed(
        self, tap: Tap | None, resume: Resume | None, wiring: Wiring | None = None
    ) -> Float[Tensor, "readout width"]:
        """The end of the clean run with a change. Where nothing changes, it is `clean.end` exactly."""
        end = read_out(self.tokens, tap, wiring=wiring, resume=resume)
        return end + self._rounding if can_read_alone(self.tokens) else end

    @cached_property
    @torch.no_grad()
    def _rounding(self) -> Float[Tensor, "readout width"]:
        """How far `read_out`, whose last products have another shape, rounds the clean run otherwise."""
        last = self.tokens.anatomy.layers - 1
        resume = Resume(last, RESID_PRE, self.clean.streams[last])
        return self.clean.end - read_out(self.tokens, resume=resume)

    @cached_property
    def clean_logits(self) -> Float[Tensor, "batch vocabulary"]:
        return self.metric.anatomy.logits(self.clean.end)

    @cached_property
    def corrupted(self) -> Trace:
        return self._corrupted(())

    def watch(self, points: Collection[Point]) -> tuple[Seen, Seen]:
        """The values at `points` in the clean run and in the corrupted one."""
        if "corrupted" not in vars(self) or not self.corrupted.seen.keys() >= set(points):
            self.clean, self.corrupted = trace(self.tokens, watch=points), self._corrupted(points)
        return self.clean.seen, self.corrupted.seen

    def _corrupted(self, watch: Collection[Point]) -> Trace:
        """The corrupted run, laid out on the clean prompts' positions. Each distinct prompt runs once."""
        device, prefix, by_row = self.tokens.ids.device, self.tokens.prefix, self.tokens.edits.by_row
        prompts = [pair.corrupted for pair in self._pairs]
        keys = [(ids.key, cut, by_row and ids.row) for ids, cut in zip(prompts, self._cuts, strict=True)]
        examples = {key: row for row, key in enumerate(keys)}
        repeated = len(examples) < len(keys)
        if prefix is not None and repeated:
            prefix = prefix.take(list(examples.values()))
        distinct = TokenBatch.of(self.metric.anatomy, [prompts[row] for row in examples.values()], prefix)
        found = trace(distinct, watch=watch)
        if not repeated and all(
            p.clean.end == p.corrupted.end and not p.source.sentences for p in self._pairs
        ):
            return found
        numbers = {key: number for number, key in enumerate(examples)}
        owner = upload([numbers[key] for key in keys], device)
        places = [
            [at - cut for at in pair.counterparts()[cut:]]
            for pair, cut in zip(self._pairs, self._cuts, strict=True)
        ]
        counterpart, kept = pad(places, device)[0], [self.rows[row] for row in examples.values()]
        found.end = self.metric.take(found.end, kept, [numbers[key] for key in keys])
        part: Any
        for part in (found.streams, found.z, found.mlp, found.seen):
            for key in list(part) if part is found.seen else range(len(part)):
                part[key] = part[key][owner[:, None].to(part[key].device), counterpart.to(part[key].device)]
        return found

    @cached_property
    def replacement(self) -> Trace:
        """What each source gives a patched edge: a run in which every source gives that."""
        if (means := self._means) is None:
            return self.corrupted

        def replaced(layer: int, kind: str, x: Tensor) -> Tensor:
            if kind not in (HEADS, MLP_OUT) and (layer, kind) != (0, RESID_PRE):
                return x
            if not means.z:
                return torch.zeros_like(x)
            mean = {HEADS: means.z, MLP_OUT: means.mlp, RESID_PRE: means.streams}[kind][layer]
            # The first position and a chat template are far from any mean, so they keep their own values.
            return mean.to(x).where(per_token(self.tokens.content.to(x.device), x), x)

        return trace(self.tokens, replaced)

    def divergence(self, end: Float[Tensor, "readout width"]) -> Float[Tensor, " batch"]:
        """The KL divergence from the clean run."""
        return self.metric.divergence(self.clean_logits, self.metric.anatomy.logits(end), self.rows)

    def measure(self, end: Float[Tensor, "readout width"]) -> Float[Tensor, " batch"]:
        """The metric of a run that ended in this output of the final norm."""
        if self.metric.needs_clean:
            return self.metric.from_logits(self.metric.anatomy.logits(end), self.rows, self.clean_logits)
        return self.metric(end, self.rows)


class PairBatches:
    """All pairs, bucketed by length. With `keep`, batches are held for the next loop while they fit."""

    def __init__(
        self,
        metric: Metric,
        *,
        replacement: str = "counterfactual",
        size: int | None = None,
        keep: bool = False,
        checkpoint: Folder = None,
    ) -> None:
        check_choice("replacement", replacement, REPLACEMENTS)
        if size is not None:
            check_count("batch_size", size)
        metric.anatomy.require_no_hooks()
        self.metric, self.replacement, self.checkpoint = metric, replacement, checkpoint_folder(checkpoint)
        self._size, self._sizes = size, Sizes(metric.pairs.model, max(metric.readouts))
        self._origin = metric.pairs  # the pairs that a mean is taken over
        self._kept: dict[tuple[int, ...], PairBatch] = {}
        self._room = self._sizes.room_to_keep if keep else 0
        self._extents = extents(metric.pairs, replacement)
        self._means = None if replacement == "counterfactual" else Trace()
        self.groups(EdgeJob(sources=0, readers=0))  # refuses a pair that cannot fit
        if replacement == "mean":
            self._means = self._mean_outputs()

    def only(self, rows: Sequence[int] | np.ndarray) -> "PairBatches":
        """Some of the pairs, with the same replacement values."""
        part = copy.copy(self)
        part.metric = metric_of(self.metric.pairs.take(rows), self.metric.option)
        part._extents, part._kept = [self._extents[row] for row in rows], {}
        return part

    def groups(self, job: EdgeJob, rows: Sequence[int] | None = None) -> list[list[int]]:
        """All pairs' numbers, or `rows`, in batches. Refuses if the largest batch cannot fit."""
        pairs, found = self.metric.pairs.rows, self._extents
        order = self._in_order(range(len(pairs)) if rows is None else rows)
        # Batches that are kept have to be the same ones whatever is patched.
        alike = replace(job, sources=None, readers=None) if self._kept or self._room else job
        groups = self._sizes.bucket(alike, order, found, self._size)
        needs = [(self._sizes.batch(job, [found[row] for row in group]), group) for group in groups]
        if needs:
            need, group = max(needs, key=lambda item: sum(item[0].values()))
            fix = (
                f"{pairs[group[-1]].source.place} has {found[group[-1]][0]:,} tokens to patch, in a batch of "
                f"{len(group):,}. "
                + (
                    "Lower batch_size."
                    if len(group) > 1
                    else "Shorten it, or move the first difference later."
                )
            )
            for device, size in need.items():
                check_memory(size, fix, device)
        return groups

    def _in_order(self, rows: Sequence[int]) -> list[int]:
        return sorted(rows, key=lambda row: (self._extents[row], self.metric.pairs.rows[row].corrupted))

    def longest(self, count: int) -> list[int]:
        """The pairs that need the most memory."""
        return sorted(range(len(self._extents)), key=self._extents.__getitem__)[-count:]

    def batch(self, rows: Sequence[int]) -> PairBatch:
        if (key := tuple(rows)) in self._kept:
            return self._kept[key]
        batch = PairBatch(self.metric, list(rows), self._means)
        rests, starts = zip(*(self._extents[row] for row in rows), strict=True)
        if (size := len(rows) * self._sizes.kept(max(rests), max(starts))) <= self._room:
            self._room -= size
            self._kept[key] = batch
        return batch

    def run(
        self, job: EdgeJob, rows: Sequence[int], work: Callable[[PairBatch], Output]
    ) -> Iterator[tuple[list[int], Output]]:
        """Each batch of `rows` with what `work` returns for it. One that runs out of memory is halved."""
        return self._halving(job, self.groups(job, rows), self.batch, work)

    def afresh(
        self, job: EdgeJob, rows: list[int], work: Callable[[PairBatch], Output]
    ) -> Iterator[tuple[list[int], Output]]:
        """Like `run`, in batches that leave room for float32, and with no run kept or reused."""
        groups = self._sizes.bucket(job, self._in_order(rows), self._extents, None)
        few = [group[at : at + 4] for group in groups for at in range(0, len(group), 4)]
        return self._halving(job, few, lambda part: PairBatch(self.metric, part, self._means), work, copies=2)

    def _halving(
        self,
        job: EdgeJob,
        groups: list[list[int]],
        make: Callable[[list[int]], PairBatch],
        work: Callable[[PairBatch], Output],
        copies: int = 1,
    ) -> Iterator[tuple[list[int], Output]]:
        def attempt(rows: list[int]) -> Output:
            batch, fitted = make(rows), self._sizes.fitted(job, [self._extents[row] for row in rows] * copies)
            batch.recomputes = fitted.kind == "recomputing"
            return work(batch)

        return halving(
            groups,
            attempt,
            unit="pair",
            release=self._release,
            last_resort=lambda: self._sizes.recompute(job),
        )

    def share(self, rows: np.ndarray) -> list[int]:
        """This rank's part of `rows`. Groups stay together, and are shuffled to even out the lengths."""
        groups = self.metric.pairs.groups
        turns = np.random.default_rng(0).permutation(groups.max() + 1)[groups[rows]]
        return sorted(rows[np.argsort(turns, kind="stable")][ranks.span(len(rows))].tolist())

    def agree(self, label: str, facts: Callable[[], dict[str, Any]]) -> Checkpoint:
        """Check that every rank has been given the same job, and name the file for that job's progress."""
        return self.metric.agreed(label, self.checkpoint, lambda: self._setting | facts())

    @cached_property
    def _setting(self) -> dict[str, Any]:
        mean = self._origin.digest if self.replacement == "mean" else None
        return {"model": content_of(self._origin.model), "replacement": [self.replacement, mean]}

    def _release(self) -> None:
        self._kept.clear()
        self._room = 0
        self._sizes.tighten()

    def _mean_outputs(self) -> Trace:
        """Each source's mean output over the clean and corrupted prompts' `content`."""
        anatomy, pairs, label = self.metric.anatomy, self.metric.pairs.rows, "Mean outputs"
        sizes = (
            [anatomy.width]
            + [anatomy.heads * anatomy.d_head] * anatomy.layers
            + [anatomy.width] * anatomy.layers
        )

        def summed(prompts: list[tuple[int, ...]]) -> Tensor:
            tokens = TokenBatch.of(anatomy, prompts)
            found, counted = trace(tokens), tokens.content[..., None]
            outputs = (wide(x.flatten(2)) for x in (found.streams[0], *found.z, *found.mlp))
            return torch.cat(
                [x.where(counted.to(x.device), 0).sum((0, 1)).to(anatomy.device) for x in outputs]
            )

        total = anatomy.final_norm.gain.new_zeros(sum(sizes))
        with ranks.together(label):
            self.agree(label, dict)
            groups = self.groups(EdgeJob(sources=0, readers=0), self.share(np.arange(len(pairs))))
            sides = (
                [getattr(pairs[row], side) for row in rows]
                for rows in groups
                for side in ("clean", "corrupted")
            )
            for _, part in halving(sides, summed):
                total += part
            ranks.total(total, label)
        count = sum(len(p) - len({0, *p.template}) for pair in pairs for p in (pair.clean, pair.corrupted))
        first, *means = (total / max(count, 1)).split(sizes)
        return Trace(
            [first], [z.view(anatomy.heads, -1) for z in means[: anatomy.layers]], means[anatomy.layers :]
        )
