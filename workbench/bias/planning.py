"""The memory of the bias analyses, worked out before the weights are read."""

import numpy as np

from workbench.bias.pairs import templates_a_word
from workbench.bias.repair.prompts import Prompt
from workbench.bias.tasks import BiasTask
from workbench.edges.planning import plan_circuit
from workbench.memory import MemoryPlan
from workbench.models.model import Model
from workbench.options import SearchOptions


def plan_bias(model: Model, task: BiasTask, options: SearchOptions) -> MemoryPlan:
    """Which pairs a task gets depends on the model's leans, so this plans for as many of the same lengths."""
    each, templates = templates_a_word(task), task.templates
    words = task.words[::2]  # the other half is held out
    prompts = [
        Prompt.of(model, templates[(number * each + turn) % len(templates)], word, bos=options.encoding.bos)
        for number, word in enumerate(words)
        for turn in range(each)
    ]
    extents = [(len(prompt.ids) - prompt.start, prompt.start) for prompt in prompts]
    return plan_circuit(model, extents, np.arange(len(words)).repeat(each), options)
