"""The first and last step of every edge analysis: batch the pairs, and record what was done."""

from typing import Any

import numpy as np

from workbench.edges.batches import Batches
from workbench.models.metrics import LABELS, Metric, MetricOption
from workbench.models.model import Model
from workbench.models.pairs import EncodedPairs, encode_pairs
from workbench.options import MetricName, PairOptions, PatchOptions
from workbench.result import Result
from workbench.results.provenance import provenance


def encode(model: Model, pairs: Any, options: PairOptions) -> EncodedPairs:
    return encode_pairs(model, pairs, **options.keywords())


def batches_of(
    pairs: EncodedPairs, metric: MetricOption, options: PatchOptions, keep: bool = False
) -> Batches:
    return Batches(
        Metric(pairs, metric),
        replacement=options.replacement,
        size=options.batch_size,
        keep=keep,
        checkpoint=options.checkpoint,
    )


def batch_pairs(
    model: Model, pairs: Any, metric: MetricOption, options: PatchOptions, *fits: np.ndarray | None
) -> Batches:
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


def describe(batches: Batches, *, seed: int | None = None, **options: Any) -> dict[str, Any]:
    """The `provenance` and `notes` of a result that rests on these batches."""
    pairs = batches.metric.pairs
    shared = {"pairs": len(pairs), "metric": batches.metric.name, "replacement": batches.replacement}
    record = provenance(
        pairs.model.identity, data=pairs.digest, options=options | shared | pairs.options, seed=seed
    )
    return {"provenance": record, "notes": pairs.notes}
