"""A table of measurements, from a file or from memory, with nothing missing."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.errors import WorkbenchError, suggest
from workbench.inputs.cells import as_list, typed_cells
from workbench.inputs.tables import column_key, is_blank, read_rows


def read_columns(source: Any, wanted: Sequence[str]) -> tuple[pd.DataFrame, list[str]]:
    """The table, indexed by each row's place, and notes. It has the `wanted` columns under those names."""
    notes: list[str] = []
    if isinstance(source, str | os.PathLike):
        rows = read_rows(Path(source).expanduser(), [column_key(name) for name in wanted])
        table, notes = pd.DataFrame(rows.rows, index=rows.places, dtype=object), rows.notes
    else:
        try:
            columns = (
                {name: as_list(x) for name, x in source.items() if hasattr(x, "detach")}
                if isinstance(source, Mapping)
                else {}
            )
            table = pd.DataFrame({**source, **columns} if columns else source).rename(columns=str)
        except (TypeError, ValueError) as error:
            raise WorkbenchError(f"Cannot read a table from this {type(source).__name__}: {error}") from error
        table = table.set_axis([f"Row {number}" for number in range(1, len(table) + 1)])
    if table.columns.has_duplicates:
        raise WorkbenchError(
            f"Two columns are named {table.columns[table.columns.duplicated()][0]!r}. Rename one."
        )
    for name in wanted:
        found = (
            name
            if name in table
            else next((own for own in table if column_key(own) == column_key(name)), None)
        )
        if found is None:
            listed = ", ".join(map(repr, table.columns[:12]))
            raise WorkbenchError(
                f"The table has no column {name!r}. It has {listed}.{suggest(name, table.columns)}"
            )
        table = table.rename(columns={found: name})
    return table, notes


def _with_points(cells: list[Any]) -> list[Any]:
    """A column with decimal commas, unless each comma could also part thousands, as in 1,234."""
    commas = [cell.strip() for cell in cells if isinstance(cell, str) and "," in cell]
    decimal = all(re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", cell) for cell in commas)
    if not decimal or all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell) for cell in commas):
        return cells
    return [cell.replace(",", ".") if isinstance(cell, str) else cell for cell in cells]


def checked(cells: pd.Series) -> pd.Series:
    """As numbers if every cell is one, and else as text. A missing or infinite value is refused."""
    if cells.dtype.kind not in "biuf":
        cells = pd.Series(typed_cells(_with_points(cells.tolist())), cells.index, name=cells.name)
    numeric = cells.dtype.kind in "biuf"
    cells = cells.astype(float) if numeric else cells
    if (gaps := ~np.isfinite(cells) if numeric else cells.isna() | cells.map(is_blank)).any():
        raise WorkbenchError(
            f"The column {cells.name!r} has {gaps.sum():,} missing or infinite values, the first at "
            f"{cells.index[gaps][0].replace('Row', 'row', 1)}. Fill them in, or drop those rows."
        )
    cells = cells if numeric else cells.map(str).str.strip()
    if (
        not numeric
        and (words := ~np.isfinite(pd.to_numeric(cells.str.replace(",", "."), errors="coerce"))).mean() < 0.5
    ):
        place = cells.index[(words if words.any() else cells.str.contains(",")).argmax()]
        raise WorkbenchError(
            f"{place}: {cells[place][:30]!r} is no number, or an unclear one, in the column {cells.name!r}. "
            "Write it with a decimal point and nothing else."
        )
    if len(cells) > 1 and cells.nunique() < 2:
        raise WorkbenchError(
            f"The column {cells.name!r} is constant, so nothing can be learned from it. Check it, or drop it."
        )
    return cells
