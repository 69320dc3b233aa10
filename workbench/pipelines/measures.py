"""The numbers in any value: all of them for comparing two, and the main ones for a sweep's table."""

import dataclasses
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from workbench.inputs.pairs import Pairs
from workbench.pipelines.packing import Packed, unpack
from workbench.result import Result
from workbench.results.columns import HEADLINE_ROWS, Columns, labelled
from workbench.results.intervals import Estimate
from workbench.results.records import Record

Measure: TypeAlias = Estimate | float | np.ndarray | pd.Series | pd.Index

_PLAIN = Columns("", unjudged="seconds")


def measures(
    value: Any, name: str = "", owner: Result | None = None, key: Any = None
) -> Iterator[tuple[str, Measure]]:
    """Named numbers, arrays and columns. A table also gives the labels of its rows, as an index.

    `value` lies under `key` somewhere in the result `owner`. Text counts only in a step's own value, where
    it is the answer and not the wording of one.
    """
    if isinstance(value, Packed):
        value = unpack(value)
        value = value.double().numpy() if hasattr(value, "detach") else value
        value = value.to_frame() if isinstance(value, Pairs) else value
    if isinstance(value, Estimate):
        yield name, value
    elif isinstance(value, bool | int | float):
        yield name, float(value)
    elif owner is not None and owner.kind == "run" and (value is None or isinstance(value, str)):
        yield name, pd.Index([repr(value)])
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield name, value
    elif isinstance(value, pd.DataFrame | pd.Series):
        columns = None if owner is None else owner._declared(key)
        table = columns.numbers(value) if columns and isinstance(value, pd.DataFrame) else _plain(value)
        yield _join(name, "rows"), table.index
        yield from ((_join(name, column), cells) for column, cells in table.items())
    elif isinstance(value, list | tuple) and value and all(isinstance(item, int | float) for item in value):
        yield name, np.array(value, dtype=float)
    else:
        if isinstance(value, Result):
            owner = value
        elif isinstance(value, Record) and owner is not None and owner.kind == "run":
            owner = None
        for part, item in _parts(value):
            yield from measures(item, _join(name, part), owner, part)


def headline(value: Any, name: str = "") -> Iterator[tuple[str, Estimate | float]]:
    """A result's main figures, or a step's own numbers if they are few."""
    value = unpack(value)
    if (
        hasattr(value, "tolist")
        and not isinstance(value, pd.Series)
        and len(value.reshape(-1)) <= HEADLINE_ROWS
    ):
        value = value.tolist()
    if isinstance(value, Estimate | bool | int | float):
        yield name, value if isinstance(value, Estimate) else float(value)
    elif isinstance(value, dict) or (isinstance(value, list | tuple) and len(value) <= HEADLINE_ROWS):
        for key, item in _parts(value):
            yield from headline(item, _join(name, key))
    elif isinstance(value, pd.DataFrame | pd.Series):
        yield from headline(_PLAIN.cells(_plain(value.head(HEADLINE_ROWS))), name)
    elif isinstance(value, Result):
        yield from headline(value._headline(), name)
    elif isinstance(value, Record):
        yield from headline({key: item for key, item in _parts(value) if isinstance(item, Estimate)}, name)


def _plain(table: pd.DataFrame | pd.Series) -> pd.DataFrame:
    """The numbers of a table that nothing declares. Its text and its index name the rows."""
    table = table.to_frame("value") if isinstance(table, pd.Series) else table
    index = table.index
    words = [list(map(str, cells)) for _, cells in table.items() if cells.dtype.kind not in "biuf"]
    if index.name or index.dtype.kind != "i":
        words.append([f"{index.name} {item}" if index.name else str(item) for item in index])
    return labelled(table[_PLAIN.undeclared(table)], words)


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if isinstance(value, Result):
        return list(value._measured().items())
    if isinstance(value, Record):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return []


def _join(name: str, key: Any) -> str:
    return ".".join(part for part in (name, str(key)) if part)
