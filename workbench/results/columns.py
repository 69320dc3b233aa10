"""What the columns of a result's table mean, which is all that comparing and sweeping know of them."""

from dataclasses import KW_ONLY, dataclass
from fnmatch import fnmatchcase

import pandas as pd

from workbench.results.intervals import Estimate, interval_columns

FRAME = "to_frame"  # the name of a main table that is computed, and no field
HEADLINE_ROWS = 32


@dataclass(frozen=True)
class Columns:
    """The columns of the table of this `name`, as words or patterns apart by spaces. It may lack some.

    `keys` name a row; rows that they do not tell apart go by their order. `measures` are its numbers. A
    measure `x` brings `x_low` and `x_high` with it, and the `main` measure brings `low` and `high`.
    `unjudged` numbers are never the same twice. Any other text is wording.
    """

    name: str
    _: KW_ONLY
    keys: str = ""
    titled: str = ""  # keys of text that a label gives with their column's name, as it gives numbers
    main: str = ""
    measures: str = ""
    unjudged: str = ""

    def key_columns(self, table: pd.DataFrame) -> list[str]:
        return [name for name in table if _among(name, self.keys)]

    def undeclared(self, table: pd.DataFrame) -> list[str]:
        """The numeric columns that this does not mention."""
        named = [name for name in table if _among(name, f"{self.main} {self.measures}")]
        known = {cell for name in named for cell in interval_columns(name, self._prefix(name))}
        return [name for name in self._numeric(table) if name not in known]

    def numbers(self, table: pd.DataFrame) -> pd.DataFrame:
        """The measures, each row under its label. A number that was left undeclared is not lost."""
        words = []
        for name in self.key_columns(table):
            titled = table[name].dtype.kind in "biuf" or _among(name, self.titled)
            words.append([f"{name} {cell}" if titled else str(cell) for cell in table[name]])
        return labelled(table[self._numeric(table)], words)

    def figures(self, table: pd.DataFrame) -> dict[str, Estimate | float]:
        """Each measure of the first rows, with its interval if it has one."""
        return self.cells(self.numbers(table.head(HEADLINE_ROWS)))

    def cells(self, numbers: pd.DataFrame) -> dict[str, Estimate | float]:
        ends = {name: interval_columns(name, self._prefix(name))[1:] for name in numbers}
        ends = {name: pair for name, pair in ends.items() if set(pair) <= set(numbers)}
        taken = {end for pair in ends.values() for end in pair}
        return {
            f"{name} ({label})": Estimate.from_row(row, name, self._prefix(name))
            if name in ends
            else float(row[name])
            for label, row in numbers.iterrows()
            for name in numbers
            if name not in taken
        }

    def _numeric(self, table: pd.DataFrame) -> list[str]:
        others = f"{self.keys} {self.unjudged}"
        return [name for name in table if table[name].dtype.kind in "biuf" and not _among(name, others)]

    def _prefix(self, name: str) -> str | None:
        return "" if name == self.main else None


def labelled(numbers: pd.DataFrame, words: list[list[str]]) -> pd.DataFrame:
    """`numbers` with each row named by its `words`, so that the order of rows does not matter."""
    labels = pd.Series(
        [", ".join(row) for row in zip(*words, strict=True)] or ["row"] * len(numbers), dtype=str
    )
    repeated = labels.duplicated(keep=False) | (not words)
    labels = labels.where(~repeated, labels + " " + (labels.groupby(labels).cumcount() + 1).astype(str))
    return numbers.astype(float).set_axis(pd.Index(labels))


def _among(name: object, patterns: str) -> bool:
    return any(fnmatchcase(str(name), pattern) for pattern in patterns.split())
