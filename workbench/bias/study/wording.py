"""Estimates in tables, as text."""

import pandas as pd

from workbench.results.intervals import Estimate


def interval(row: pd.Series, name: str, prefix: str = "", spec: str = ".0%") -> str:
    """The cell `name` with the interval in the cells `{prefix}low` and `{prefix}high`."""
    return format(Estimate(row[name], row[f"{prefix}low"], row[f"{prefix}high"]), spec)


def with_intervals(table: pd.DataFrame, spec: str, **prefixes: str) -> pd.DataFrame:
    """The table with each named column and its two bounds folded into one column of unbroken text."""
    folded = {
        name: [interval(row, name, prefix, spec).replace(" ", "\xa0") for _, row in table.iterrows()]
        for name, prefix in prefixes.items()
    }
    bounds = [prefix + end for prefix in prefixes.values() for end in ("low", "high")]
    return table.assign(**folded).drop(columns=bounds)
