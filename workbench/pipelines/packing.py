"""Any value of a step as parts that the result format can hold."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd

from workbench.inputs.chat import Chat
from workbench.inputs.pairs import Pair, Pairs
from workbench.results.records import Record


class UnstorableError(Exception):
    """A value that the format cannot hold exactly."""


@dataclass(frozen=True, eq=False)
class Packed(Record):
    """A `form` that the format has no place for, such as pairs, as parts that it has."""

    kind = "packed"
    form: str
    parts: list[Any]


def pack(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, Record) and kind.__module__.startswith("workbench."):
        return value
    if kind in (list, tuple):
        return kind(map(pack, value))
    if kind is dict and all(type(key) in (str, int, float, bool) for key in value):
        return {key: pack(item) for key, item in value.items()}
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return value.item()
    if kind is np.ndarray and value.dtype.kind in "biuf":
        return value
    if kind is Chat:
        return Packed("chat", [value.tolist()])
    if kind is Pairs:
        cells = ([getattr(pair, field.name) for field in fields(Pair)] for pair in value)
        rows = [[dict(cell) if isinstance(cell, Mapping) else cell for cell in row] for row in cells]
        return Packed("pairs", [pack(rows), value.notes, value.restore_spaces])
    if kind.__module__ == "torch" and kind.__name__ == "Tensor" and not value.is_complex():
        plain, dtype = value.detach().cpu(), str(value.dtype).removeprefix("torch.")
        return Packed("tensor", [(plain.float() if dtype == "bfloat16" else plain).numpy(), dtype])
    if kind in (pd.DataFrame, pd.Series):
        packed = _pack_table(value)
        if unpack(packed).equals(value):
            return packed
    raise UnstorableError(f"a {kind.__name__}")


def unpack(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(unpack, value))
    if type(value) is dict:
        return {key: unpack(item) for key, item in value.items()}
    match value:
        case Packed(form="pairs", parts=[rows, notes, restore_spaces]):
            return Pairs(tuple(Pair(*row) for row in unpack(rows)), notes, restore_spaces)
        case Packed(form="chat", parts=[messages]):
            return Chat.of(messages, "A stored chat")
        case Packed(form="tensor", parts=[array, dtype]):
            import torch

            return torch.tensor(array).to(getattr(torch, dtype))
        case Packed(form="table", parts=[index, columns, cells]):
            table = pd.DataFrame(
                {at: pd.Series(items, dtype=dtype) for at, (items, dtype) in enumerate(cells)},
                index=range(len(index[0])),
            )
            return table.set_axis(_axis(*index)).set_axis(_axis(*columns), axis=1)
        case Packed(form="series", parts=[table, name]):
            return unpack(table).iloc[:, 0].rename(name)
    return value.copy() if isinstance(value, np.ndarray) else value


def _pack_table(table: pd.DataFrame | pd.Series) -> Packed:
    if isinstance(table, pd.Series):
        return Packed("series", [_pack_table(table.to_frame()), pack(table.name)])
    axes = [[pack(axis.tolist()), pack(list(axis.names))] for axis in table.axes]
    cells = [
        [
            pack(column.to_numpy() if str(column.dtype).startswith(("int", "float")) else column.tolist()),
            str(column.dtype),
        ]
        for _, column in table.items()
    ]
    return Packed("table", [*axes, cells])


def _axis(labels: list[Any], names: list[Any]) -> pd.Index:
    return (
        pd.MultiIndex.from_tuples(labels, names=names) if len(names) > 1 else pd.Index(labels, name=names[0])
    )
