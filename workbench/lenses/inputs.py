"""Integrated gradients on the token embeddings, judged by inserting and deleting tokens in their order."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.base.progress import progress
from workbench.edges.engine.batches import PairBatch, PairBatches
from workbench.edges.engine.setup import batches_of, describe, over_pairs
from workbench.edges.engine.sizes import EdgeJob
from workbench.edges.places import Spans
from workbench.errors import WorkbenchError, check_count
from workbench.inputs.prompts import EncodedPrompt
from workbench.lenses.lens import lone_prompts
from workbench.lenses.results import CURVES, TokenAttribution
from workbench.models.anatomy import Anatomy, wide
from workbench.models.forward import run
from workbench.models.metrics import MetricOption, require_direction
from workbench.models.model import Model
from workbench.models.pairs import encode_pairs
from workbench.models.points import EMBED
from workbench.options import Count, Natural, PairOptions, PatchOptions, Texts, Unequal, WorkFolder
from workbench.results.intervals import POSITIVE, mean_interval
from workbench.runtime.kernels import upload
from workbench.runtime.mapping import Found

STEPS = (16, 64, 256, 1024)
TOLERANCE = 0.02
SHARES = np.linspace(0, 1, 6)


@torch.no_grad()
def attribute_tokens(
    model: Model,
    pairs: Texts,
    *,
    answer: str | Sequence[str] = (),
    wrong: str | Sequence[str] = (),
    template: str | Sequence[str] = (),
    metric: MetricOption = "logit-diff",
    bos: bool | None = None,
    unequal: Unequal = PairOptions.unequal,
    batch_size: Count | None = None,
    seed: Natural = 0,
    checkpoint: WorkFolder = None,
) -> TokenAttribution:
    """Share the metric among each prompt's tokens, by integrated gradients from the average embedding.

    Give a prompt or a list of them with an `answer` and a `wrong` one, or pairs, whose clean prompts are
    used. A BOS, a chat template and the answers stay as they are. A pair gets 16 steps, or up to 1,024, until
    its scores add up to the change in its metric, or settle. The ranking is judged by inserting and by
    deleting tokens in its order, against a random order. Spans are as in `explain`.
    """
    require_direction(metric)
    check_count("seed", seed, 0)
    options = PatchOptions.of(locals())
    if listed := lone_prompts(pairs):
        if not answer and isinstance(metric, str):
            raise WorkbenchError("Say what to attribute, as in answer=' she', wrong=' he', or give pairs.")
        pairs = [{"clean": each, "corrupted": each, "answer": answer, "wrong": wrong} for each in listed]
    elif answer or wrong:
        raise WorkbenchError("Pairs have answers of their own. Leave out answer= and wrong=.")
    encoded = encode_pairs(model, pairs, **options.encoding.keywords(), alone=True)
    batches, spans = batches_of(encoded.whole, metric, options, probes=False), Spans.of(encoded, template)
    anatomy, longest = batches.metric.anatomy, max(len(pair.clean) for pair in encoded.rows)
    free = np.array([np.isin(np.arange(longest), _free(pair.clean, anatomy.bos_id)) for pair in encoded.rows])
    if not free.any(1).all():
        place = encoded.rows[free.any(1).argmin()].source.place
        raise WorkbenchError(
            f"{place}: the prompt has no token but its start to attribute to. Give a longer one."
        )
    blend = _Blend(anatomy, free)
    scores, change, steps = _integrate(batches, blend)

    luck = np.random.default_rng(seed).random(scores.shape)
    ranks = [np.where(free, -x, np.inf).argsort(1, kind="stable").argsort(1) for x in (scores, luck)]
    first = np.array([rank < np.round(share * free.sum(1))[:, None] for rank in ranks for share in SHARES])
    kept = np.concatenate([first, ~first]) | ~free

    def work(batch: PairBatch) -> Found:
        masks = upload(kept[:, batch.rows, : batch.tokens.ids.shape[1]], anatomy.device)
        return torch.stack(
            [blend.metric(batch, mask) for mask in progress(masks, "This batch", unit="run")], 1
        ), None

    curves = over_pairs(
        batches, EdgeJob(), work, "Inserting and deleting", {"seed": seed, "curves": steps}.copy
    )[0]
    curves, groups = curves.reshape(len(encoded), len(CURVES), -1), encoded.factors
    areas = dict(zip(CURVES, (curves[..., 1:] + curves[..., :-1]).mean(2).T / 2, strict=True))
    areas["insertion lead"] = areas["insertion"] - areas["random insertion"]
    areas["deletion lead"] = areas["random deletion"] - areas["deletion"]
    rows = [
        (number, at, text, spans.names[spans.codes[number][at]], scores[number, at])
        for number, pair in enumerate(encoded.rows)
        for at, text in enumerate(model.token_text(pair.clean))
        if free[number, at]
    ]
    table = pd.DataFrame(rows, columns=["pair", "position", "token", "span", "score"])
    sums = table.groupby(["pair", "span"])["score"].sum().unstack(fill_value=0)
    by_span = [
        {"span": span} | mean_interval(sums[span], groups).cells("score", "")
        for span in spans.names
        if span in sums
    ]
    points = [
        {"curve": name, "share": share}
        | mean_interval(curves[:, n, at], groups, batches.metric.bounds).cells("value", "")
        for n, name in enumerate(CURVES)
        for at, share in enumerate(SHARES)
    ]
    return TokenAttribution(
        **describe(batches, seed=seed, steps=steps, template=template or None),
        table=table,
        spans=pd.DataFrame(by_span),
        curves=pd.DataFrame(points),
        estimates={
            name: mean_interval(values, groups) for name, values in (areas | {"change": change}).items()
        }
        | {"missed": mean_interval(np.abs(scores.sum(1) - change), groups, POSITIVE)},
    )


def _free(prompt: EncodedPrompt, bos_id: int | None) -> list[int]:
    return [at for at in range(prompt.end) if prompt[at] != bos_id and at not in prompt.template]


class _Blend:
    """Runs in which the `free` tokens' embeddings lie between the baseline and their own.

    The baseline is the mean embedding at the mean length. Norms would blow up a shorter one's gradient.
    """

    def __init__(self, anatomy: Anatomy, free: Bool[np.ndarray, "pair position"]) -> None:
        self.free, total, length = free, anatomy.like.new_zeros(anatomy.width), anatomy.like.new_zeros(())
        for ids in torch.arange(anatomy.vocabulary, device=anatomy.device).split(4096):
            rows = wide(anatomy.embedding(ids))
            total, length = total + rows.sum(0), length + rows.norm(dim=1).sum()
        self._baseline = torch.nn.functional.normalize(total, dim=0) * length / anatomy.vocabulary

    def metric(self, batch: PairBatch, own: Float[Tensor, "batch position"]) -> Float[Tensor, " batch"]:
        """`own` is how far each token has come from the baseline."""

        def tap(layer: int, kind: str, x: Tensor) -> Tensor:
            return self._baseline.lerp(wide(x), own.to(self._baseline)[..., None]) if kind == EMBED else x

        return batch.measure(batch.tokens.read(run(batch.tokens, tap)))

    def scores(self, rows: np.ndarray, steps: int, batch: PairBatch) -> Found:
        """The change in the metric, and each token's share by Gauss-Legendre. The batch is among `rows`."""
        free = upload(self.free[rows[batch.rows]], self._baseline.device, self._baseline.dtype)
        moving, scores = free[:, : batch.tokens.ids.shape[1]], torch.zeros_like(free)
        points, weights = np.polynomial.legendre.leggauss(steps)
        for point, weight in zip(progress(points, "This batch", unit="step"), weights, strict=True):
            with torch.enable_grad():
                own = (1 - moving * (1 - point) / 2).requires_grad_()
                (slope,) = torch.autograd.grad(self.metric(batch, own).sum(), own)
            scores[:, : own.shape[1]] += weight / 2 * slope * moving
        change = self.metric(batch, torch.ones_like(moving)) - self.metric(batch, 1 - moving)
        return torch.cat([change[:, None], scores], 1), None


def _integrate(batches: PairBatches, blend: _Blend) -> tuple[np.ndarray, np.ndarray, int]:
    """Each token's score, the change in the metric, and the most steps that a pair needed.

    A pair is done when its scores add up to its change or, where the model jumps, when they have settled.
    """
    found, todo = np.zeros((len(blend.free), blend.free.shape[1] + 1)), np.arange(len(blend.free))
    change, scores = found[:, 0], found[:, 1:]
    for steps in STEPS:
        work, label, before = (
            partial(blend.scores, todo, steps),
            f"Integrating in {steps} steps",
            scores.copy(),
        )
        found[todo] = over_pairs(batches.only(todo), EdgeJob("gradients"), work, label, {"path": steps}.copy)[
            0
        ]
        moved = np.abs(scores - before).sum(1) if steps > STEPS[0] else np.inf
        off = np.minimum(np.abs(scores.sum(1) - change), moved) > TOLERANCE * np.abs(scores).sum(1) + 1e-5
        if not len(todo := np.flatnonzero(off)):
            return scores, change, steps
    raise WorkbenchError(
        f"{batches.metric.pairs.rows[todo[0]].source.place}: the tokens' scores have not settled after "
        f"{steps:,} steps, as the gradient is too rough between the baseline and this prompt. Use "
        "wb.sweep_positions."
    )
