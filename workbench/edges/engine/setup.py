"""What every edge analysis does: plan its memory, batch its pairs, run over them and record that."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.base.progress import size_text
from workbench.edges.engine.batches import PairBatch, PairBatches
from workbench.edges.engine.sizes import IG_STEPS, LEARNING_BATCH, EdgeJob, Extent, Sizes, extents
from workbench.models.metrics import LABELS, Metric, MetricOption, metric_of
from workbench.models.model import SMALLER, Model
from workbench.models.pairs import EncodedPairs, encode_pairs
from workbench.models.precision import check_precision, is_narrow
from workbench.options import MetricName, PairOptions, PatchOptions, SearchOptions
from workbench.result import Result
from workbench.results.moments import PairMoments
from workbench.results.provenance import provenance
from workbench.runtime import ranks
from workbench.runtime.mapping import Found, map_rows
from workbench.runtime.memory import MemoryPlan


def over_pairs(
    batches: PairBatches,
    job: EdgeJob,
    work: Callable[[PairBatch], Found],
    label: str,
    facts: Callable[[], dict[str, Any]],
    reported: Callable[[Tensor], Tensor] | None = lambda values: values,
) -> tuple[Float[np.ndarray, "pair column"], PairMoments]:
    """What `work` finds, over all pairs and on every rank. `facts()` are what else its numbers depend on.

    A 16-bit model is judged on what is `reported` of the means of the values, unless that is None.
    """
    groups = batches.metric.pairs.factors
    with ranks.together(label):
        table, moments = map_rows(
            len(groups),
            lambda mine: batches.run(job, mine, work),
            label,
            batches.agree(label, facts),
            unit="pair",
            total=lambda: PairMoments(groups),
            share=batches.share,
        )
    batches.metric.require_finite(torch.from_numpy(table))
    if reported is not None and is_narrow(model := batches.metric.pairs.model):

        @torch.no_grad()
        def sample(rows: list[int]) -> Tensor:
            parts = (
                kept if averaged is None else averaged
                for _, (kept, averaged) in batches.afresh(job, rows, work)
            )
            return reported(torch.stack([part.sum(0).cpu().double() for part in parts]).sum(0) / len(rows))

        means = moments.result()[0] if moments.used else table.mean(0)
        with ranks.together(label):
            size = float(reported(torch.from_numpy(means)).norm())
            check_precision(model, len(groups), sample, f'the figures of "{label}"', size)
    return table, moments


def encode(model: Model, pairs: Any, options: PairOptions) -> EncodedPairs:
    return encode_pairs(model, pairs, **options.keywords())


def batches_of(
    pairs: EncodedPairs, metric: MetricOption, options: PatchOptions, keep: bool = False, probes: bool = True
) -> PairBatches:
    return PairBatches(
        (metric_of if probes else Metric)(pairs, metric),
        replacement=options.replacement,
        size=options.batch_size,
        keep=keep,
        checkpoint=options.checkpoint,
    )


def batch_pairs(
    model: Model, pairs: Any, metric: MetricOption, options: PatchOptions, *fits: np.ndarray | None
) -> PairBatches:
    """`fits` are the fingerprints of pairs that chose what is about to be judged."""
    return batches_of(encode(model, pairs, options.encoding).held_out(*fits), metric, options)


def halves(
    model: Model, pairs: Any, test: Any, options: PairOptions, seed: int, *fits: np.ndarray | None
) -> tuple[EncodedPairs, EncodedPairs, tuple[str, ...]]:
    """Pairs to fit, and pairs to test that neither those nor `fits` saw. Every row is checked at once."""
    whole = encode(model, pairs, options)
    fit, held_out = whole.split(seed) if test is None else (whole, encode(model, test, options))
    held_out = held_out.held_out(fit.fingerprints, *fits)
    own = [f"Test pairs: {note}" for note in held_out.notes if note not in whole.notes]
    return fit, held_out, (*whole.notes, *own)


def own_metric(source: Result) -> MetricName:
    """The built-in metric that scored these edges, or the default one."""
    used = source.provenance["options"].get("metric")
    return used if used in LABELS else "logit-diff"


def describe(batches: PairBatches, *, seed: int | None = None, **options: Any) -> dict[str, Any]:
    """The `provenance` and `notes` of a result that rests on these batches."""
    pairs = batches.metric.pairs
    shared = {"pairs": len(pairs), "metric": batches.metric.name, "replacement": batches.replacement}
    record = provenance(
        pairs.model.identity, data=pairs.digest, options=options | shared | pairs.options, seed=seed
    )
    return {"provenance": record, "notes": pairs.notes}


def plan_search(model: Model, pairs: Any, test: Any, options: SearchOptions, extra: int = 0) -> MemoryPlan:
    """For the half of the pairs that needs more."""
    parts = halves(model, pairs, test, options.encoding, options.seed)[:2]
    most = max(len(row.clean.readout) for part in parts for row in part.rows)
    plans = [
        plan_circuit(
            model, extents(part, options.replacement), part.groups, options, readouts=most, extra=extra
        )
        for part in parts
    ]
    return max(plans, key=lambda plan: plan.total(model.device))


def plan_circuit(
    model: Model,
    extents: Sequence[Extent],
    groups: np.ndarray,
    options: SearchOptions,
    *,
    search: bool = True,
    readouts: int = 1,
    extra: int = 0,
) -> MemoryPlan:
    """One rank's memory to score pairs of these extents and, with `search`, to find and check a circuit."""
    method, steps, batch_size = options.method, options.steps, options.batch_size
    sizes, order = Sizes(model, readouts), sorted(range(len(extents)), key=extents.__getitem__)
    mine = order[:: -ranks.world()][::-1]
    title = f"{model.name}: {len(sizes.graph):,} edges, {len(extents):,} pairs at a time"
    plan = model.memory_plan(title, ("Lower batch_size. " if (batch_size or 1) > 1 else "") + SMALLER)
    if ranks.world() > 1:
        plan.facts.append(f"each of {ranks.world()} ranks takes about {len(mine):,} pairs")
    gradient_steps = {"eap-ig": steps or IG_STEPS, "learned": IG_STEPS}.get(method)
    jobs = {"scoring": (EdgeJob("gradients" if extra else "scoring", gradient_steps, extra), batch_size)}
    if method == "learned":
        jobs["learning"] = EdgeJob("learning"), -(-(batch_size or LEARNING_BATCH) // ranks.world())
    if search:
        jobs["patching"] = EdgeJob(), batch_size
    peak: Counter[torch.device] = Counter()
    for name, (job, size) in jobs.items():
        batches = sizes.bucket(job, mine, extents, size)
        most: Counter[torch.device] = Counter()
        for batch in batches:
            most |= Counter(sizes.footprint(job, [extents[row] for row in batch]))
        plan.facts.append(
            f"{name}: {len(batches):,} batches, the largest of {max(map(len, batches)):,} pairs "
            f"and {size_text(max(most.values()))}"
        )
        peak |= most
    for device, size in peak.items():
        plan.add("the largest batch", size, device)
    plan.add("sums over pairs", sizes.totals(groups), model.device)
    if search or method == "learned":
        kept = min(sizes.room_to_keep, sum(sizes.kept(*extents[row]) for row in mine))
        for device, layers in Counter(model.placement.layers).items():
            plan.add("runs kept for reuse", kept * layers / model.shape.layers, device)
    return plan
