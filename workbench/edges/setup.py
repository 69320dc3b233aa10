"""The first and last step of every edge analysis: batch the pairs, and record what was done."""

from typing import Any

import numpy as np

from workbench.edges.batches import Batches
from workbench.models.metrics import LABELS, Metric, MetricOption
from workbench.models.model import Model
from workbench.models.pairs import encode_pairs
from workbench.result import Result
from workbench.results.provenance import provenance


def prepare(
    model: Model,
    pairs: Any,
    metric: MetricOption,
    bos: bool | None,
    unequal: str,
    *fits: np.ndarray | None,
    **batching: Any,
) -> Batches:
    """`fits` are the fingerprints of pairs that chose what is about to be judged."""
    encoded = encode_pairs(model, pairs, bos=bos, unequal=unequal).held_out(*fits)
    return Batches(Metric(encoded, metric), **batching)


def own_metric(source: Result) -> str:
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
