"""Capture, store and edit activations."""

EXPORTS = {
    "add_direction": "interventions",
    "cache": "capture",
    "mean_ablate": "interventions",
    "open_store": "store",
    "patch": "interventions",
    "project_out": "interventions",
    "sweep_heads": "sweeps",
    "sweep_positions": "sweeps",
    "zero_ablate": "interventions",
}
KINDS = {"cache-report": "report:CacheReport", "patching-sweep": "sweep_result:PatchingSweep"}
