"""What every result can do: declare its tables, and summarise, draw, report and save itself."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, dataclass_transform

import pandas as pd

from workbench import registry
from workbench.base.files import atomic_folder
from workbench.results.intervals import Estimate, interval_columns
from workbench.results.records import Record, write_record
from workbench.runtime import ranks
from workbench.show.glossary import terms_of
from workbench.show.page import OPENING, Block, Details, Note, Picture, Table, ending, flatten, render_page

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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


REPORT = "report.html"
# Notes are stored as text. These words mark one that puts the figures in doubt; the rest get small print.
_SERIOUS = re.compile(
    "optimistic|overstate|inflate|too good|mean little|learned by heart|not the file|was found inside|"
    "changed no|changes nothing|Hardly any|no interval|nothing has an interval|Hooks were|a hook on|"
    "validation anchors"
)
_STOP = re.compile(r"(?<=\.) (?=[A-Z\d])")
# A summary has to say these itself. A page has them among its terms.
_DEFINED = re.compile(r"(A matched control is [^.]*|Brackets are 95% intervals)\.")
_UNRECORDED = (
    "This page was saved without a recipe, so it does not name its data, and workbench check cannot rerun "
    "it. For both, ask its author for the folder that export() writes.",
    *OPENING,
)
Kind = TypeVar("Kind", bound="Result")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(Record, ABC):
    """An immutable outcome of an analysis.

    `provenance` records the model, its revision, a hash of the data, the options, the seed and the library
    versions. `notes` lists what was done to the input, and what else a reader has to know.
    """

    title: ClassVar[str]
    # The columns of each table, the main one first. A table is named by its field, or by its key in one.
    _schema: ClassVar[tuple[Columns, ...]] = ()
    _unmeasured: ClassVar[tuple[str, ...]] = ()  # fields that say what was measured, and hold no figure
    provenance: dict[str, Any]
    notes: tuple[str, ...] = ()

    def to_frame(self) -> pd.DataFrame:
        """The main table, as a new DataFrame."""
        return getattr(self, self._schema[0].name if self._schema else "table").copy()

    @abstractmethod
    def plot(self) -> "Figure":
        """The main figure."""

    @abstractmethod
    def _lines(self) -> list[str]:
        """The findings, in a few plain sentences."""

    def _conclusion(self) -> str:
        """What a page says first: one sentence in plain words, with its interval."""
        return _STOP.split(self._lines()[0])[0]

    def _caveat(self) -> str:
        """What most limits the conclusion, if anything does. A page gives it the most room."""
        return ""

    def _blocks(self) -> list[Block]:
        """What the report shows below the findings."""
        return [Picture(self.plot()), Table(self.to_frame(), limit=20)]

    def _csv_tables(self) -> dict[str, pd.DataFrame]:
        """The tables that a finding holds besides those of its report."""
        return {"result": self.to_frame()}

    def _write_extras(self, folder: Path) -> None:
        """Add files that other tools read to the folder being saved."""

    def _declared(self, table: object) -> Columns | None:
        return next((columns for columns in self._schema if columns.name == table), None)

    def _measured(self) -> dict[str, Any]:
        """What holds the figures that `compare` judges. `estimates` go by their own names."""
        skipped = ("provenance", "notes", *self._unmeasured)
        names = [each.name for each in fields(self) if each.name not in skipped]
        return {"" if name == "estimates" else name: getattr(self, name) for name in names}

    def _headline(self) -> dict[str, Any]:
        """The figures for a sweep's table: the `estimates` or, without them, the main table's first rows."""
        parts = self._measured()
        single = {name: part for name, part in parts.items() if isinstance(part, Estimate)}
        if "" in parts:
            return parts[""] | single
        return single | (self._schema[0].figures(self.to_frame()) if self._schema else {"": self.to_frame()})

    def _held(self) -> dict[str, "Result"]:
        """The results in this one that were made apart, each with a provenance of its own."""
        return {}

    def _edit_lines(self) -> list[str]:
        """The sentence, if one is due, that says that these are not the plain model's figures."""
        if own := [edit["description"] for edit in self.provenance.get("edits", ())]:
            which = "this edit" if len(own) == 1 else "these edits, outermost first"
            return [f"This was measured inside {which}: {'; '.join(own)}."]
        held = [
            edit["description"] for one in self._held().values() for edit in one.provenance.get("edits", ())
        ]
        return (
            [f"Parts of this were measured inside edits: {'; '.join(dict.fromkeys(held))}."] if held else []
        )

    def _note_lines(self) -> list[str]:
        return [f"Note: {note}" for note in self.notes]

    def summary(self) -> str:
        """The findings and the notes, as text."""
        return "\n".join([*self._edit_lines(), *self._lines(), *self._note_lines()])

    def figures(self) -> list["Figure"]:
        """Every figure of the report, in its order. `savefig` writes one as SVG, PDF or PNG."""
        return [block.figure for block in flatten(self._blocks()) if isinstance(block, Picture)]

    def frames(self) -> list[pd.DataFrame]:
        """Every table of the report, in its order."""
        return [block.frame.copy() for block in flatten(self._blocks()) if isinstance(block, Table)]

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write a folder that `load_result` opens, with `report.html` in it: all of it, or nothing."""

        def write() -> None:
            with atomic_folder(path, overwrite=overwrite) as folder:
                self._write_extras(folder)
                (folder / REPORT).write_text(self._page(whole=True), encoding="utf-8", errors="replace")
                write_record(self, folder)

        ranks.same_job("saving", path=os.fspath(path))
        ranks.on_main(write, "saving")
        return Path(path).expanduser()

    def export(
        self, path: str | os.PathLike[str], *, overwrite: bool = False, copy_inputs: bool = True
    ) -> Path:
        """Write a finding: what `save` writes, with a recipe, a notebook, figures, tables and provenance.

        Inputs of up to 2 MB are copied into it, so that others can rerun it, unless `copy_inputs` is off.
        """
        export = registry.find_exporter()
        ranks.same_job("exporting", path=os.fspath(path))
        ranks.on_main(lambda: export(self, path, overwrite=overwrite, copy_inputs=copy_inputs), "exporting")
        return Path(path).expanduser()

    def _heading(self) -> str:
        model = self.provenance.get("model")
        return f"{self.title}: {model}" if model else self.title

    def _opening(self) -> list[Block]:
        """The conclusion, the other findings, and the caveats from the most serious down, each said once."""
        first, *doubts = dict.fromkeys(
            filter(None, [self._conclusion(), self._caveat(), *filter(_SERIOUS.search, self.notes)])
        )
        rest = [_DEFINED.sub("", line.removeprefix(first)) for line in self._lines() if line not in first]
        for doubt in doubts:
            rest = [line.removesuffix(doubt) for line in rest if line not in doubt]
        return [
            *map(Note, self._edit_lines()),
            Note(first, "conclusion"),
            *filter(None, map(str.strip, rest)),
            *(Note(text, "note" if at else "caveat") for at, text in enumerate(doubts)),
            *(Note(note, "remark") for note in self.notes if note not in doubts),
        ]

    def _report(self, about: str = "") -> list[Block]:
        """The whole account. Its terms and its author's `about` come directly under the conclusion."""
        blocks = [*self._opening(), *self._blocks()]
        at = len(self._edit_lines()) + 1
        blocks[at:at] = [part for part in about.split("\n\n") if part.strip()]
        terms = terms_of(blocks, [one.kind for one in (self, *self._held().values())])
        blocks[at:at] = [terms] if terms.definitions else []
        return blocks

    def _models(self) -> dict[str, str | None]:
        """The revision of each model that this was measured on."""
        records = [one.provenance for one in (self, *self._held().values())]
        return {record["model"]: record.get("revision") for record in records if "weights" in record}

    def _page(
        self, *, whole: bool, title: str = "", blocks: Sequence[Block] = (), end: Sequence[Block] = ()
    ) -> str:
        rows = [
            (key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
            for key, value in self.provenance.items()
            if value is not None
        ]
        made = Details("How this was made", [Table(pd.DataFrame(rows, columns=["item", "value"]))])
        body = [
            *(blocks or self._report()),
            made,
            *((end or ending(self._models(), _UNRECORDED)) if whole else ()),
        ]
        return render_page(title or self._heading(), body, whole=whole)

    def _repr_html_(self) -> str:
        return self._page(whole=False)

    def __repr__(self) -> str:
        return f"{self.title}\n{self.summary()}"


@dataclass_transform(eq_default=False, kw_only_default=True, frozen_default=True, field_specifiers=(field,))
def result(kind: str, title: str) -> Callable[[type[Kind]], type[Kind]]:
    """Make a subclass of `Result` a frozen dataclass. `kind` and the fields' names are its stored format."""

    def declare(cls: type[Kind]) -> type[Kind]:
        cls.kind, cls.title = kind, title
        return dataclass(frozen=True, eq=False, repr=False, kw_only=True)(cls)

    return declare
