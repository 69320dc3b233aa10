"""Capture, store and edit activations."""

KINDS = {"cache-report": "report:CacheReport", "patching-sweep": "sweep_result:PatchingSweep"}
