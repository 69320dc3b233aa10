"""What every result can do: summarise, tabulate, draw, report and save itself."""

import json
import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from workbench.results.files import atomic_folder
from workbench.results.records import Record, write_record
from workbench.show.page import Block, Details, Note, Picture, Table, render_page

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPORT = "report.html"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(Record, ABC):
    """An immutable outcome of an analysis.

    `provenance` records the model, its revision, a hash of the data, the options, the seed and the library
    versions. `notes` lists what was done to the input, and what else a reader has to know.
    """

    title: ClassVar[str]
    provenance: dict[str, Any]
    notes: tuple[str, ...] = ()

    @abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """The main table, as a new DataFrame."""

    @abstractmethod
    def plot(self) -> "Figure":
        """The main figure."""

    @abstractmethod
    def _lines(self) -> list[str]:
        """The findings, in a few plain sentences."""

    def _blocks(self) -> list[Block]:
        """What the report shows below the findings."""
        return [Picture(self.plot()), Table(self.to_frame(), limit=20)]

    def _write_extras(self, folder: Path) -> None:
        """Add files that other tools read to the folder being saved."""

    def summary(self) -> str:
        """The findings and the notes, as text."""
        return "\n".join([*self._lines(), *(f"Note: {note}" for note in self.notes)])

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write a folder that `load_result` opens, with `report.html` in it: all of it, or nothing."""
        with atomic_folder(path, overwrite=overwrite) as folder:
            self._write_extras(folder)
            (folder / REPORT).write_text(self._page(whole=True), encoding="utf-8", errors="replace")
            write_record(self, folder)
        return Path(path).expanduser()

    def _page(self, *, whole: bool) -> str:
        rows = [
            (key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
            for key, value in self.provenance.items()
            if value is not None
        ]
        made = Details("How this was made", [Table(pd.DataFrame(rows, columns=["item", "value"]))])
        model = self.provenance.get("model")
        title = f"{self.title}: {model}" if model else self.title
        return render_page(
            title, [*self._lines(), *map(Note, self.notes), *self._blocks(), made], whole=whole
        )

    def _repr_html_(self) -> str:
        return self._page(whole=False)

    def __repr__(self) -> str:
        return f"{self.title}\n{self.summary()}"
