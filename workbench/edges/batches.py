"""Pairs in batches, each with the runs that attribution and patching share.

Before the first differing token, the clean and corrupted runs are the same, and no counterfactual patch
changes anything. That prefix runs once, and everything else covers only the tokens after it.
"""

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import psutil
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.errors import WorkbenchError, check_choice, check_count
from workbench.models.anatomy import Anatomy, wide
from workbench.models.checks import check_unedited
from workbench.models.forward import Prefix, Span, Trace, pad, run, run_prefix
from workbench.models.metrics import Metric
from workbench.models.pairs import EncodedPair

REPLACEMENTS = ("counterfactual", "mean", "zero")
_HOST_BATCH_BYTES = 350e6
_KEPT_BYTES = 800e6


class Batch:
    """`rows` are the pairs' numbers. `means` is None for the counterfactual, and empty for zero."""

    def __init__(self, metric: Metric, rows: list[int], means: Trace | None) -> None:
        self.metric, self.rows, self._means = metric, rows, means
        self._pairs = [metric.pairs.rows[row] for row in rows]
        self._cuts = [pair.shared if means is None else 0 for pair in self._pairs]
        starts = [pair.clean[:cut] for pair, cut in zip(self._pairs, self._cuts, strict=True)]
        rests = [pair.clean[cut:] for pair, cut in zip(self._pairs, self._cuts, strict=True)]
        self.span = Span.of(metric.anatomy, rests, run_prefix(metric.anatomy, starts))

    @cached_property
    def clean(self) -> Trace:
        return run(self.span)

    @cached_property
    def clean_end(self) -> Float[Tensor, "batch width"]:
        return self.span.last(self.clean.streams[-1])

    @cached_property
    def clean_logits(self) -> Float[Tensor, "batch vocabulary"]:
        return self.metric.anatomy.logits(self.clean_end)

    @cached_property
    def corrupted(self) -> Trace:
        """The corrupted run, laid out on the clean prompts' positions. Each distinct prompt runs once."""
        device, prefix = self.span.tokens.device, self.span.prefix
        keys = [(pair.corrupted, cut) for pair, cut in zip(self._pairs, self._cuts, strict=True)]
        examples = {key: row for row, key in enumerate(keys)}
        if prefix is not None:
            rows = torch.tensor(list(examples.values()), device=device)
            prefix = Prefix(
                [k[rows] for k in prefix.keys], [v[rows] for v in prefix.values], prefix.lengths[rows]
            )
        trace = run(Span.of(self.metric.anatomy, [ids[cut:] for ids, cut in examples], prefix))
        numbers = {key: number for number, key in enumerate(examples)}
        owner = torch.tensor([numbers[key] for key in keys], device=device)[:, None]
        places = [
            [at - cut for at in pair.counterparts()[cut:]]
            for pair, cut in zip(self._pairs, self._cuts, strict=True)
        ]
        counterpart = pad(places, device)[0]
        return Trace(*([x[owner, counterpart] for x in part] for part in (trace.streams, trace.z, trace.mlp)))

    @cached_property
    def replacement(self) -> Trace:
        """What each source gives a patched edge."""
        if self._means is None:
            return self.corrupted
        clean, anatomy = self.clean, self.metric.anatomy
        own = [clean.streams[0], *clean.z, *clean.mlp]
        if self._means.z:
            # The first position is the model's attention sink, far from any mean, so it keeps its own values.
            means = [self._means.streams[0], *self._means.z, *self._means.mlp]
            parts = [
                torch.cat([x[:, :1], mean.to(x.dtype).expand_as(x[:, 1:])], 1)
                for x, mean in zip(own, means, strict=True)
            ]
        else:
            parts = [torch.zeros_like(x) for x in own]
        trace = Trace(parts[:1], parts[1 : 1 + anatomy.layers], parts[1 + anatomy.layers :])
        for block, z, mlp in zip(anatomy.blocks, trace.z, trace.mlp, strict=True):
            written = wide(block.o(z.flatten(-2)))
            if block.attn_post_norm is not None:
                written = written * block.attn_post_norm.gain
            trace.streams.append(trace.streams[-1] + written + mlp)
        return trace

    def measure(self, end: Float[Tensor, "batch width"]) -> Float[Tensor, " batch"]:
        """The metric of a run whose last token ended in this residual stream."""
        if self.metric.needs_clean:
            return self.metric.from_logits(self.metric.anatomy.logits(end), self.rows, self.clean_logits)
        return self.metric(end, self.rows)


class Batches:
    """All pairs, bucketed by length. With `keep`, batches are held for the next loop while they fit."""

    def __init__(
        self,
        metric: Metric,
        *,
        replacement: str = "counterfactual",
        size: int | None = None,
        keep: bool = False,
    ) -> None:
        check_choice("replacement", replacement, REPLACEMENTS)
        if size is not None:
            check_count("batch_size", size)
        check_unedited(metric.pairs.model, max((pair.clean for pair in metric.pairs.rows), key=len))
        self.metric, self.replacement, self._size = metric, replacement, size
        self.groups = _bucket(metric, size, whole=replacement != "counterfactual")
        self._means = None if replacement == "counterfactual" else Trace([], [], [])
        if replacement == "mean":
            self._means = _mean_outputs(metric, self.groups)
        self._kept: dict[int, Batch] = {}
        self._room = max(_KEPT_BYTES, _batch_bytes(metric.pairs.model.device) / 2) if keep else 0

    def only(self, rows: Sequence[int] | np.ndarray) -> "Batches":
        """Some of the pairs, with the same replacement values."""
        part = copy.copy(self)
        part.metric = Metric(self.metric.pairs.take(rows), self.metric.option)
        part.groups = _bucket(part.metric, self._size, whole=self.replacement != "counterfactual")
        part._kept = {}
        return part

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, number: int) -> Batch:
        if number in self._kept:
            return self._kept[number]
        batch = Batch(self.metric, self.groups[number], self._means)
        anatomy, prefix = self.metric.anatomy, batch.span.prefix
        vectors = 6 * batch.span.tokens.numel() + (
            0 if prefix is None else 2 * len(batch.rows) * prefix.keys[0].shape[2]
        )
        if (size := 4 * vectors * anatomy.layers * anatomy.width) <= self._room:
            self._room -= size
            self._kept[number] = batch
        return batch

    def __iter__(self) -> Iterator[Batch]:
        return (self[number] for number in range(len(self)))


def _bucket(metric: Metric, size: int | None, *, whole: bool) -> list[list[int]]:
    pairs = metric.pairs.rows

    def shape(pair: EncodedPair) -> tuple[int, int]:
        cut = 0 if whole else pair.shared
        return max(len(pair.clean), len(pair.corrupted)) - cut, cut

    shapes = [shape(pair) for pair in pairs]
    order = sorted(range(len(pairs)), key=lambda row: (shapes[row], pairs[row].corrupted))
    count = min(size or 1, len(pairs))
    needed, free = (
        count * _pair_bytes(metric.anatomy, *shapes[order[-1]]),
        _free_bytes(metric.pairs.model.device),
    )
    if needed > free:
        raise WorkbenchError(
            f"{pairs[order[-1]].source.place} has {shapes[order[-1]][0]:,} tokens to patch. A batch of "
            f"{count} such pairs needs about {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free. "
            + ("Lower batch_size." if count > 1 else "Shorten it, or move the first difference later.")
        )
    if size is not None:
        return [order[start : start + size] for start in range(0, len(order), size)]
    budget = _batch_bytes(metric.pairs.model.device)
    groups: list[list[int]] = []
    rest = start = 0
    for row in order:
        count = len(groups[-1]) if groups else 0
        full = (count + 1) * _pair_bytes(metric.anatomy, shapes[row][0], max(start, shapes[row][1])) > budget
        worth_own_pass = count * _pair_bytes(metric.anatomy, rest, start) > budget / 4
        if not groups or full or (shapes[row][0] > rest and worth_own_pass):
            groups.append([])
            start = 0
        groups[-1].append(row)
        rest, start = shapes[row][0], max(start, shapes[row][1])
    return groups


def _pair_bytes(anatomy: Anatomy, rest: int, start: int) -> int:
    """About what one pair takes in a pass with gradients, with `rest` tokens after a prefix of `start`."""
    layers, heads, width = anatomy.layers, anatomy.heads, anatomy.width
    hidden = anatomy.blocks[0].gate.weight.shape[1]
    token = width * (layers * (heads + 20) + 3 * heads) + 2 * layers * (hidden + heads * (start + rest))
    edges = 3 * heads * layers * (heads + 1) * layers // 2
    return 4 * (rest * token + 5 * start * layers * width + 4 * edges + 4 * anatomy.vocabulary)


def _batch_bytes(device: torch.device) -> float:
    """On a GPU, a share of the free memory. Elsewhere larger batches are no faster."""
    return 0.4 * _free_bytes(device) if device.type == "cuda" else _HOST_BATCH_BYTES


def _free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _mean_outputs(metric: Metric, groups: list[list[int]]) -> Trace:
    """Each source's mean output over the clean and corrupted prompts, without their first positions."""
    totals: list[Tensor] = []
    count = 0
    for group in groups:
        for side in ("clean", "corrupted"):
            prompts = [getattr(metric.pairs.rows[row], side) for row in group]
            span = Span.of(metric.anatomy, prompts)
            trace, counted = run(span), span.real & (span.positions > 0)
            sums = [wide(x[counted]).sum(0) for x in (trace.streams[0], *trace.z, *trace.mlp)]
            totals = [a + b for a, b in zip(totals, sums, strict=True)] if totals else sums
            count += sum(map(len, prompts)) - len(prompts)
    means, layers = [total / max(count, 1) for total in totals], metric.anatomy.layers
    return Trace(means[:1], means[1 : 1 + layers], means[1 + layers :])
