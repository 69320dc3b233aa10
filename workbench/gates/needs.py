"""What a study of the gates holds in memory. No weights are needed to say."""

from collections.abc import Sequence

from workbench import ranks
from workbench.activations.sizing import add_batch, summing_device
from workbench.gates.decomposition import DRAWS
from workbench.gates.survey import Survey
from workbench.memory import HOST, MemoryPlan

_FIX = (
    "Lower sample_tokens (--sample-tokens), choose fewer layers, leave out the twin (--no-twin), or load the "
    "model with dtype='bfloat16'."
)


def gates_plan(surveys: Sequence[Survey], *, twin: bool) -> MemoryPlan:
    """For the main text, any second one, and the twin, which has sums and a sample of its own."""
    survey = surveys[0]
    model, layers, copies = survey.model, survey.settings.layers, 1 + twin
    plan = model.memory_plan(f"The gates of {model.name} at {len(layers)} layers", _FIX)
    add_batch(plan, model, survey.text, survey.batch_tokens, survey.token_bytes)
    sampled = sum(len(passage.tokens) for passage in ranks.shard(survey.sample))
    for layer in layers if sampled else ():
        size = max(4, model.dtype.itemsize) * sampled * model.shape.width
        plan.add("the sample's residual streams", copies * size, model.placement.layers[layer])
    for each in [*surveys, *[survey] * twin]:
        for (_, layer), (groups, size) in each.shapes.items():
            for device in {summing_device(model.placement.layers[layer]), HOST}:
                plan.add("sums", 8 * groups * size, device)
    # One layer's bootstrap draws, and a table of 13 columns with a row for each gate.
    plan.add("tables", 8 * model.shape.neurons * (12 * DRAWS + 2 * 13 * len(layers)))
    if twin:
        weights = model.placement.weight_bytes(model.shape, model.dtype)
        plan.add("the twin, as it is made", sum(weights.values()))
        for device, size in weights.items():
            plan.add("the twin's weights", size, device)
    return plan
