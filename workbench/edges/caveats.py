"""What would make a check of some edges mislead."""

import numpy as np

from workbench.edges.batches import Batches
from workbench.edges.circuit import Circuit
from workbench.edges.effects import Runs
from workbench.edges.scores import EdgeScores
from workbench.errors import warn
from workbench.results.intervals import mean_interval


def selection_caveats(batches: Batches, source: Circuit | EdgeScores) -> list[str]:
    """How these options differ from those that selected the edges."""
    caveats, pairs = [], batches.metric.pairs
    options = source.provenance["options"]
    for name, used in (
        ("metric", batches.metric.name),
        ("replacement", batches.replacement),
        ("bos", pairs.options["bos"]),
    ):
        if options.get(name, used) != used:
            caveats.append(f"The edges were scored with {name}={options[name]}, and are judged with {used}.")
    return caveats


def gap_caveats(runs: Runs) -> list[str]:
    """Shares of the behaviour are shares of the gap between the intact and the empty model."""
    gap = mean_interval(runs.clean - runs.empty, runs.groups)
    if np.isnan(gap.low) and gap.value:
        return [
            "Nothing has an interval: there is one pair, or a shared group, clean prompt or mirror image "
            "links all of them. Use more different prompts."
        ]
    if gap.low > 0:
        return []
    if gap.high < 0:
        caveat = (
            f"The metric is lower on the intact model than with every edge replaced, by {gap}, so the "
            "behaviour is carried by negative scores. Are answer and wrong, or clean and corrupted, swapped?"
        )
    else:
        caveat = (
            f"Replacing every edge changes the metric by {gap}, which these pairs cannot tell from zero, "
            "so shares of that change mean little. Use more pairs, or stronger counterfactuals."
        )
    warn(caveat)
    return [caveat]
