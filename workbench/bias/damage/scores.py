"""Each task's score as a function of counts summed over items, which makes paired resampling cheap."""

import numpy as np
from jaxtyping import Float

from workbench.results.bootstrap import Bootstrap
from workbench.results.intervals import CORRELATION, SHARE, Estimate

Counts = Float[np.ndarray, "item count"]

METRICS = {"perplexity": "perplexity", "blimp": "accuracy", "cola": "Matthews correlation", "ner": "span F1"}
NAMES = {"perplexity": "Perplexity", "blimp": "BLiMP", "cola": "CoLA", "ner": "NER"}
_MOST_GROUPS = 1000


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
    """Both scores and the change, with 95% intervals from the same resampled items."""
    items = len(before)
    # Many items are pooled into fewer groups, which stay independent, so that the weights stay small.
    pools = np.random.default_rng(seed).permutation(items) % _MOST_GROUPS
    sums = np.zeros((min(items, _MOST_GROUPS), 2 * before.shape[1]))
    np.add.at(sums, pools, np.hstack([before, after]))
    draws = Bootstrap(len(sums), seed=seed)
    intact, changed = (score(task, half) for half in np.hsplit(draws.weights @ sums, 2))
    if task == "perplexity":
        level, ratio = draws.size(intact), draws.size(changed / intact)
        effect = Estimate(ratio.value - 1, ratio.low - 1, ratio.high - 1)
    else:
        # The rule of three: an outcome that none of n items had can still befall 3 in n.
        low, high = CORRELATION if task == "cola" else SHARE
        least = 3 * (high - low) / items
        level = draws.estimate(intact, (low, high), least=least)
        effect = draws.estimate(changed - intact, (low - high, high - low), least=least)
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
