"""Estimates in tables, as text."""

import pandas as pd

from workbench.results.intervals import Estimate


def with_intervals(table: pd.DataFrame, spec: str, **prefixes: str) -> pd.DataFrame:
    """The table with each named column and its two bounds folded into one column of unbroken text."""
    rows = table.to_dict("records")
    folded = {
        name: [format(Estimate.from_row(row, name, prefix), spec).replace(" ", "\xa0") for row in rows]
        for name, prefix in prefixes.items()
    }
    bounds = [prefix + end for prefix in prefixes.values() for end in ("low", "high")]
    return table.assign(**folded).drop(columns=bounds)
