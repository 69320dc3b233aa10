"""Pipelines and recipes, and the cache of their steps."""
