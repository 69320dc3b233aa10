"""Which embeddings, heads and MLPs write the mean that enters a layer.

The stream is a sum of writes, so its mean is the sum of their means, and the shares add up to one.
What an edit adds to the stream is one more writer.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from jaxtyping import Float

from workbench.gates.decomposition import to_numpy
from workbench.gates.resampling import divide
from workbench.gates.survey import Survey
from workbench.models.points import RESID_PRE, SUMS
from workbench.results.bootstrap import Bootstrap


def writer_table(survey: Survey, bootstrap: Bootstrap) -> pd.DataFrame:
    """A row for each layer and each writer before it. Intervals hold the direction fixed."""
    layers = survey.settings.layers
    means = np.array([survey.mean("stream", layer) for layer in layers])
    units = divide(means, np.linalg.norm(means, axis=1, keepdims=True))
    names, kinds, starts, along, norms = map(np.array, zip(*_writes(survey, units), strict=True))
    tables = []
    for index, layer in enumerate(layers):
        before = starts <= layer
        amounts = bootstrap.means(along[before, :, index].T, survey.counts)
        length = bootstrap.means(survey.grouped("stream", layer) @ units[index], survey.counts)
        shares = amounts / length[:, None]
        half = bootstrap.margin(shares)
        table = {
            "layer": layer,
            "writer": names[before],
            "kind": kinds[before],
            "share": shares[0],
            "share_low": shares[0] - half,
            "share_high": shares[0] + half,
            "cosine": divide(amounts[0], norms[before]),
        }
        tables.append(pd.DataFrame(table).sort_values("share", ascending=False, kind="stable"))
    return pd.concat(tables, ignore_index=True)


def _writes(
    survey: Survey, units: Float[np.ndarray, "target width"]
) -> Iterator[tuple[str, str, int, Float[np.ndarray, "group target"], float]]:
    """Each writer's name, kind, first layer reached, sums along `units`, and the norm of its mean."""
    anatomy, counts = survey.anatomy, survey.counts

    def measure(sums: np.ndarray) -> tuple[np.ndarray, float]:
        return sums @ units.T, float(np.linalg.norm(sums.sum(0)) / counts.sum())

    embedded = survey.grouped("stream", 0)
    for layer, kind in (point for point in survey.edited if point[1] in SUMS):
        added, start = survey.grouped(kind, layer), layer + (kind != RESID_PRE)
        yield f"edit at blocks.{layer}.{kind}", "edit", start, *measure(added)
        embedded = embedded if start else embedded - added
    if anatomy.learned_positions is not None:
        yield "positions", "embedding", 0, *measure(survey.grouped("positions", 0))
        embedded = embedded - survey.grouped("positions", 0)
    yield "tokens", "embedding", 0, *measure(embedded)
    for layer, block in enumerate(anatomy.blocks[: max(survey.settings.layers)]):
        z = np.split(survey.grouped("z", layer), anatomy.heads, axis=1)
        for head, weight in enumerate(to_numpy(block.head_weights(anatomy.heads))):
            norm = float(np.linalg.norm(z[head].sum(0) @ weight) / counts.sum())
            yield f"a{layer}.h{head}", "head", layer + 1, z[head] @ (weight @ units.T), norm
        if block.o.bias is not None:
            bias = np.outer(counts, to_numpy(block.o.bias))
            yield f"a{layer}.bias", "attention bias", layer + 1, *measure(bias)
        yield f"m{layer}", "mlp", layer + 1, *measure(survey.grouped("mlp", layer))
