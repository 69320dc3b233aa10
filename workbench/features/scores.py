"""First-order scores of features, and of the edges between them, for one batch of pairs."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.edges.engine.batches import PairBatch
from workbench.edges.engine.gradients import tapped_runs
from workbench.features.sites import Change, Features, Rows, Sites
from workbench.models.backward import Backward
from workbench.models.forward import Resume, Tap, run
from workbench.models.points import RESID_PRE
from workbench.runtime.kernels import upload

WALKS = {"ig": 1.0, "guided-ig": 0.05}  # the share of the unfinished coordinates that moves at once
WALK_STEPS = 10
Alter = Callable[[int, Rows], Rows]


class Runs:
    """A batch's clean and corrupted values at every site."""

    def __init__(self, batch: PairBatch, sites: Sites) -> None:
        self.batch, self.sites, self.tokens = batch, sites, batch.tokens
        self.clean, self.other = (
            [each.rows(seen[each.site.point]) for each in sites] for seen in batch.watch(sites.points)
        )

    def change(self, number: int) -> Change:
        return self.sites[number].change(self.clean[number], self.other[number], self.tokens)

    @cached_property
    def changes(self) -> list[Change]:
        return [self.change(number) for number in range(len(self.sites))]

    def tap(self, change: Alter) -> Tap:
        """A tap that lets `change(site number, rows)` replace each site's rows."""

        def tap(layer: int, kind: str, x: Tensor) -> Tensor:
            for number, each in enumerate(self.sites):
                if each.site.point == (layer, kind):
                    x = each.put(x, change(number, each.rows(x)))
            return x

        return tap

    def metric(self, change: Alter, first: int = 0) -> Float[Tensor, " batch"]:
        """With sites changed, of which none comes before number `first`."""
        layer = self.sites[first].site.layer or 0
        resume = Resume(layer, RESID_PRE, self.batch.clean.streams[layer])
        return self.batch.measure(self.tokens.read(run(self.tokens, self.tap(change), resume=resume)))

    def slopes(self, steps: int | None, rule: Backward | None) -> list[Rows]:
        """The metric's gradient at each site: on the clean run, or its mean over EAP-IG's steps."""
        totals = [torch.zeros_like(rows) for rows in self.clean]
        for tapped in tapped_runs(self.batch, steps, self.sites.points, rule):
            found = tapped.slopes(self.batch)
            for total, each in zip(totals, self.sites, strict=True):
                total += each.rows(found[each.site.point]) / (steps or 1)
        return totals


@torch.no_grad()
def node_scores(
    runs: Runs, method: str, steps: int | None, rule: Backward | None
) -> Float[Tensor, "batch 3 node"]:
    """Each node's score, how far its activation falls when corrupted, and the length of that change."""
    slopes = [] if method in WALKS else runs.slopes(steps, rule)
    parts = []
    for number, each in enumerate(runs.sites):
        change = runs.change(number)
        if not number:  # the input is no feature, and in every circuit
            score = change.error.new_zeros(len(change.error), 1)
        elif slopes:
            score = each.credit(slopes[number], change)
        else:
            score = _walk(runs, number, change, steps or 1, WALKS[method])
        moved = torch.stack([change.code.sum(1), change.code.abs().sum(1) * each.lengths], 1)
        parts.append(torch.cat([score[:, None], torch.nn.functional.pad(moved, (0, 1))], 1))
    return torch.cat([part.to(runs.tokens.ids.device) for part in parts], 2)


def _walk(runs: Runs, number: int, change: Change, steps: int, share: float) -> Float[Tensor, "batch node"]:
    """Integrated gradients at one site, from its corrupted code to its clean one. Its error moves evenly."""
    each, rows, flat = runs.sites[number], runs.other[number], change.code.flatten(1)
    places = flat.abs().topk(max(1, int((flat != 0).sum(1).max()))).indices
    left, total = flat.gather(1, places), rows.new_zeros(len(rows), len(each))
    for step in range(steps):
        with torch.enable_grad():
            leaf = rows.detach().requires_grad_()
            values = runs.metric(lambda n, x, leaf=leaf: leaf if n == number else x, number)  # type: ignore[misc]
            (slope,) = torch.autograd.grad(values, leaf, 1 + 0 * values.detach())
        distance = left.abs().sum(1, keepdim=True) / (steps - step)
        move = guided_step(left, each.along(slope).flatten(1).gather(1, places), distance, share)
        part = Change(
            torch.zeros_like(flat).scatter_(1, places, move).view_as(change.code), change.error / steps
        )
        total += each.credit(slope, part)
        rows, left = rows + each.decode(part.code) + part.error, left - move
    return total


def guided_step(
    left: Float[Tensor, "batch place"],
    slopes: Float[Tensor, "batch place"],
    distance: Float[Tensor, "batch 1"],
    share: float,
) -> Float[Tensor, "batch place"]:
    """A move of this L1 `distance` along what is `left`. The flattest `share` go first, then the next."""
    order = slopes.abs().masked_fill(left == 0, torch.inf).argsort(stable=True)
    covered = torch.nn.functional.pad(left.abs().gather(1, order).cumsum(1), (1, 0))
    count = (left != 0).sum(1, keepdim=True)
    start = end = torch.zeros_like(count)
    while (more := (covered.gather(1, end) < distance) & (end < count)).any():
        start, end = end.where(more, start), end + more * (share * (count - end)).ceil().long()
    before, ranks = covered.gather(1, start), order.argsort()
    part = ((distance - before) / (covered.gather(1, end) - before)).nan_to_num().clamp(0, 1)
    return left * torch.where(ranks < start, 1, part * (ranks < end))


@torch.no_grad()
def edge_scores(
    runs: Runs, nodes: Int[np.ndarray, " node"], rule: Backward | None, share: float
) -> Float[Tensor, "batch target source"]:
    """Among sorted `nodes`, and from them to the logits as a last target. No edge passes through a site.

    The gradients are taken at an input that is this `share` of the way from the corrupted to the clean one.
    """
    sites, (owners, numbers) = runs.sites, runs.sites.locate(nodes)
    tokens = runs.tokens if rule is None else rule.on(runs.tokens)

    @torch.enable_grad()
    def forward(cut: bool) -> tuple[Float[Tensor, ""], list[Rows], list[Rows]]:
        """The metric, and each site's rows as they arrive and as they go on."""
        arriving, leaving = list[Rows](), list[Rows]()

        def change(number: int, rows: Rows) -> Rows:
            arriving.append(rows if number else runs.other[0].lerp(rows, share))
            leaving.append(
                arriving[-1].detach().requires_grad_() if cut or not number else rows.view_as(rows)
            )
            return leaving[-1]

        at_sites = runs.tap(change)

        def tap(layer: int, kind: str, x: Tensor) -> Tensor:
            x = at_sites(layer, kind, x)
            return x if rule is None else rule.tap(tokens.anatomy.blocks[layer], kind, x)

        return runs.batch.measure(tokens.read(run(tokens, tap))).sum(), arriving, leaving

    end, _, leaves = forward(cut=False)
    slopes = torch.autograd.grad(end, leaves, materialize_grads=True)
    end, live, leaves = forward(cut=True)
    scores = end.new_zeros(len(runs.batch.rows), len(nodes) + 1, len(nodes))
    for row, (target, limit) in enumerate(
        [*_targets(runs, live, slopes, owners, numbers), (end, len(sites))]
    ):
        if not (wanted := np.unique(owners[owners < limit]).tolist()) or not target.requires_grad:
            continue
        found = torch.autograd.grad(target, [leaves[n] for n in wanted], retain_graph=True, allow_unused=True)
        for owner, slope in zip(wanted, found, strict=True):
            if slope is not None:
                columns = np.flatnonzero(owners == owner)
                chosen = upload(numbers[columns][numbers[columns] < len(sites[owner].lengths)], slope.device)
                credit = sites[owner].credit(slope, runs.changes[owner], chosen)  # an error comes last
                scores[:, row, columns[0] : columns[-1] + 1] = credit[:, : len(columns)].to(scores)
    return scores


def _targets(
    runs: Runs, live: list[Rows], slopes: Sequence[Rows], owners: np.ndarray, numbers: np.ndarray
) -> Iterator[tuple[Float[Tensor, ""], int]]:
    """Each node's value, weighted by the metric's gradient at it, and the number of its site."""
    for owner in np.unique(owners):
        each: Features = runs.sites[owner]
        with torch.enable_grad():
            code = each.code(live[owner], runs.tokens)
            values = each.credit(slopes[owner], Change(code, live[owner] - each.decode(code))).sum(0)
            found = [(values[number], owner) for number in numbers[owners == owner]]
        yield from found
