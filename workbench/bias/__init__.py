"""Social bias: tasks, their measurement, and the circuits behind it."""

EXPORTS = {
    "bias_task": "tasks",
    "measure_bias": "measure",
    "bias_pairs": "pairs",
    "find_bias_circuit": "find",
}
KINDS = {
    "bias-task": "tasks:BiasTask",
    "bias-profile": "profile:BiasProfile",
    "bias-circuit": "finding:BiasCircuit",
}
