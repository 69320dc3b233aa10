"""Capture, store and edit activations."""
