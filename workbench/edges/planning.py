"""The memory that `find_circuit` will need, worked out before the weights are read."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from workbench import ranks
from workbench.edges.setup import halves
from workbench.edges.sizes import IG_STEPS, LEARNING_BATCH, Extent, Job, Sizes, extents
from workbench.memory import MemoryPlan
from workbench.models.model import SMALLER, Model
from workbench.options import SearchOptions
from workbench.progress import size_text


def plan_search(model: Model, pairs: Any, test: Any, options: SearchOptions) -> MemoryPlan:
    """For the half of the pairs that needs more."""
    parts = halves(model, pairs, test, options.encoding, options.seed)[:2]
    plans = [plan_circuit(model, extents(part, options.replacement), part.groups, options) for part in parts]
    return max(plans, key=lambda plan: plan.total(model.device))


def plan_circuit(
    model: Model,
    extents: Sequence[Extent],
    groups: np.ndarray,
    options: SearchOptions,
    *,
    search: bool = True,
) -> MemoryPlan:
    """One rank's memory to score pairs of these extents and, with `search`, to find and check a circuit."""
    method, steps, batch_size = options.method, options.steps, options.batch_size
    sizes, order = Sizes(model), sorted(range(len(extents)), key=extents.__getitem__)
    mine = order[:: -ranks.world()][::-1]
    title = f"{model.name}: {len(sizes.graph):,} edges, {len(extents):,} pairs at a time"
    plan = model.memory_plan(title, ("Lower batch_size. " if (batch_size or 1) > 1 else "") + SMALLER)
    if ranks.world() > 1:
        plan.facts.append(f"each of {ranks.world()} ranks takes about {len(mine):,} pairs")
    gradient_steps = {"eap": None, "eap-ig": steps or IG_STEPS, "learned": IG_STEPS}[method]
    jobs = {"scoring": (Job("gradients", gradient_steps), batch_size)}
    if method == "learned":
        jobs["learning"] = Job("learning"), -(-(batch_size or LEARNING_BATCH) // ranks.world())
    if search:
        jobs["patching"] = Job(), batch_size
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
