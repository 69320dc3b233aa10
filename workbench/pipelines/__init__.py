"""Pipelines and recipes, the cache of their steps, and findings that others can read and check."""
