"""Each task's score as a function of counts summed over items, which makes paired resampling cheap."""

import numpy as np
from jaxtyping import Float

from workbench.results.intervals import Estimate

Counts = Float[np.ndarray, "item count"]

METRICS = {"perplexity": "perplexity", "blimp": "accuracy", "cola": "Matthews correlation", "ner": "span F1"}
NAMES = {"perplexity": "Perplexity", "blimp": "BLiMP", "cola": "CoLA", "ner": "NER"}
_DRAWS = 2000


def score(task: str, totals: Float[np.ndarray, "*draws count"]) -> Float[np.ndarray, "*draws"]:
    """The counts are (loss, tokens), (right, pairs), (tn, fp, fn, tp) and (right, predicted, true)."""
    counts = np.moveaxis(totals, -1, 0)
    if task == "perplexity":
        return np.exp(counts[0] / counts[1])
    if task == "blimp":
        return counts[0] / counts[1]
    if task == "cola":
        tn, fp, fn, tp = counts
        return (tp * tn - fp * fn) / np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn)).clip(min=1)
    return 2 * counts[0] / (counts[1] + counts[2]).clip(min=1)


def compare(task: str, before: Counts, after: Counts, seed: int) -> dict[str, float]:
    """Both scores and the change, with 95% percentile intervals from the same resampled items."""
    items, rng = len(before), np.random.default_rng(seed)
    both = np.hstack([before, after])
    draws = (np.bincount(rng.integers(items, size=items), minlength=items) @ both for _ in range(_DRAWS))
    intact, changed = (score(task, half) for half in np.hsplit(np.stack([both.sum(0), *draws]), 2))
    change = changed / intact - 1 if task == "perplexity" else changed - intact
    level, effect = (
        Estimate(x[0], *(np.percentile(x[1:], [2.5, 97.5]) if items > 1 else [np.nan] * 2))
        for x in (intact, change)
    )
    return {
        "items": items,
        "intact": level.value,
        "intact_low": level.low,
        "intact_high": level.high,
        "changed": changed[0],
        "change": effect.value,
        "low": effect.low,
        "high": effect.high,
    }
