"""Pipelines and recipes, the cache of their steps, and findings that others can read and check."""

KINDS = {
    "run": "run:Run",
    "comparison": "comparison:Comparison",
    "packed": "packing:Packed",
}
