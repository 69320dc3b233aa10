"""The numbers in any result: all of them for comparing two, and the main ones for a sweep's table."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from workbench.inputs.pairs import Pairs
from workbench.pipelines.packing import Packed, unpack
from workbench.results.intervals import Estimate
from workbench.results.records import Record

Measure: TypeAlias = Estimate | float | np.ndarray | pd.Series | pd.Index

_BOOKKEEPING = ("provenance", "notes", "prompts", "groups", "graph", "config")
# Whole-number columns that say which row this is, and measure nothing.
_KEYS = ("layer", "head", "position", "atom", "gate", "neuron", "seed", "pinn_seed", "sae_seed", "step")
_SENTENCE = re.compile(r" [-+(\[]?\d+(\.\d|%)")  # its rounded numbers would make a row look new
_HEADLINE_ROWS = 32


def measures(value: Any, name: str = "", *, words: bool = False) -> Iterator[tuple[str, Measure]]:
    """Named numbers, arrays and columns. A table also gives the labels of its rows, as an index.

    Text counts only in a step's own value, where it is the answer and not the wording of one.
    """
    if isinstance(value, Packed):
        value = unpack(value)
        value = value.double().numpy() if hasattr(value, "detach") else value
        value = value.to_frame() if isinstance(value, Pairs) else value
    if isinstance(value, Estimate):
        yield name, value
    elif isinstance(value, bool | int | float):
        yield name, float(value)
    elif words and (value is None or isinstance(value, str)):
        yield name, pd.Index([repr(value)])
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield name, value
    elif isinstance(value, pd.DataFrame | pd.Series):
        table = labelled(value)
        yield _join(name, "rows"), table.index
        yield from ((_join(name, column), cells) for column, cells in table.items())
    elif isinstance(value, list | tuple) and value and all(isinstance(item, int | float) for item in value):
        yield name, np.array(value, dtype=float)
    else:
        for key, item in _parts(value):
            own = value.kind == "run" if isinstance(value, Record) else words
            yield from measures(item, _join(name, key), words=own)


def headline(value: Any, name: str = "") -> Iterator[tuple[str, Estimate | float]]:
    """A result's estimates or, if it has none, the first rows of its table."""
    value = unpack(value)
    if (
        hasattr(value, "tolist")
        and not isinstance(value, pd.Series)
        and len(value.reshape(-1)) <= _HEADLINE_ROWS
    ):
        value = value.tolist()
    if isinstance(value, Estimate | bool | int | float):
        yield name, value if isinstance(value, Estimate) else float(value)
    elif isinstance(value, dict) or (isinstance(value, list | tuple) and len(value) <= _HEADLINE_ROWS):
        for key, item in _parts(value):
            yield from headline(item, _join(name, key))
    elif isinstance(value, pd.DataFrame | pd.Series):
        yield from _cells(labelled(value.head(_HEADLINE_ROWS)), name)
    elif isinstance(value, Record):
        circuit: Any = value if value.kind == "circuit" else getattr(value, "circuit", None)
        if circuit is not None:
            yield _join(name, "edges"), float(len(circuit))
        fields = {key: item for key, item in vars(value).items() if isinstance(item, Estimate)}
        yield from headline(getattr(value, "estimates", {}) | fields, name)
        if not hasattr(value, "estimates") and circuit is not value and hasattr(value, "to_frame"):
            tables = [
                value.to_frame(),
                *(item for item in vars(value).values() if isinstance(item, pd.DataFrame)),
            ]
            yield from next(filter(None, (list(headline(table, name)) for table in tables)), [])


def labelled(table: pd.DataFrame | pd.Series) -> pd.DataFrame:
    """A table's numbers, with each row named by its other cells, so that order does not matter."""
    table = table.to_frame("value") if isinstance(table, pd.Series) else table
    table = table.drop(columns=[name for name in table.columns if name == "seconds"])  # never the same twice
    if not isinstance(table.index, pd.RangeIndex) and (table.index.name or table.index.dtype.kind != "i"):
        index = [f"{table.index.name} {item}" if table.index.name else str(item) for item in table.index]
        table = table.set_axis(range(len(table))).assign(**{"": index})
    numeric = [name for name, cells in table.items() if cells.dtype.kind in "biuf" and name not in _KEYS]
    words = [
        [f"{name} {cell}" if name in _KEYS else str(cell) for cell in cells]
        for name, cells in table.items()
        if name not in numeric and (name in _KEYS or not any(_SENTENCE.search(str(cell)) for cell in cells))
    ]
    labels = pd.Series(
        [", ".join(row) for row in zip(*words, strict=True)] or ["row"] * len(table), dtype=str
    )
    repeated = labels.duplicated(keep=False) | (not words)
    labels = labels.where(~repeated, labels + " " + (labels.groupby(labels).cumcount() + 1).astype(str))
    return table[numeric].astype(float).set_axis(pd.Index(labels))


def _cells(table: pd.DataFrame, name: str) -> Iterator[tuple[str, Estimate | float]]:
    """`low` and `high` belong to the column before them, and `x_low` and `x_high` to `x`."""
    columns, ends = list(table.columns), {}
    for at, column in enumerate(columns):
        if {f"{column}_low", f"{column}_high"} <= set(columns):
            ends[column] = [f"{column}_low", f"{column}_high"]
        elif columns[at + 1 : at + 3] == ["low", "high"]:
            ends[column] = ["low", "high"]
    bounds = {end for pair in ends.values() for end in pair}
    for label, row in table.iterrows():
        for column in (column for column in columns if column not in bounds):
            cells = [float(row[key]) for key in (column, *ends.get(column, ()))]
            yield f"{_join(name, column)} ({label})", Estimate(*cells) if column in ends else cells[0]


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if not isinstance(value, Record):
        return []
    if value.kind == "run":
        return list(value._labelled().items())  # type: ignore[attr-defined]
    names = [field.name for field in dataclasses.fields(value) if field.name not in _BOOKKEEPING]
    fields = {"" if name == "estimates" else name: getattr(value, name) for name in names}
    if hasattr(value, "graph") and "edges" in fields:
        fields["edges"] = getattr(value, "numbers", fields["edges"])
    if hasattr(value, "graph") and isinstance(edges := fields.get("edges"), np.ndarray):
        along = {key: item for key, item in fields.items() if getattr(item, "shape", None) == edges.shape}
        fields = {key: item for key, item in fields.items() if key not in along}
        fields["edges"] = pd.DataFrame(along).drop(columns="edges").assign(edge=value.graph.names(edges))
    return list(fields.items())


def _join(name: str, key: Any) -> str:
    return ".".join(part for part in (name, str(key)) if part)
