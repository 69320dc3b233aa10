"""Social bias: tasks, their measurement, and the circuits behind it."""

KINDS = {
    "bias-task": "tasks:BiasTask",
    "bias-profile": "profile:BiasProfile",
    "bias-circuit": "finding:BiasCircuit",
}
