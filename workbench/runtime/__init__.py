"""Ranks, memory, kernels, checkpoints and the resumable map. Knows no model."""
