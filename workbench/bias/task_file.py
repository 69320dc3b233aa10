"""A user's own bias axis or language: one text file of words and templates under [headings]."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from workbench.bias.tasks import PAPER_TEMPLATES, BiasTask, bias_task
from workbench.errors import WorkbenchError, suggest
from workbench.inputs.separated import column_key
from workbench.inputs.text import read_text
from workbench.inputs.words import HEADERS, is_entry, read_templates, read_words, templates_in, tidy_words

_LISTS = ("words", "templates", "neutral")
_BY_SIDE = ("side", "anchors")
_SPELLINGS = {"word": "words", "template": "templates", "sides": "side", "anchor": "anchors"}
_HEADING = re.compile(r"\[([^\[\]:]*)(?::([^\[\]]*))?\]\s*(#.*)?")
_LAYOUT = "Put the words below a line [words], and the templates below a line [templates]."


@dataclass
class _Section:
    kind: str
    label: str
    padded: bool  # as a spreadsheet pads every row to the widest
    lines: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"[{self.kind}: {self.label}]" if self.label else f"[{self.kind}]"


def read_task(path: Path) -> BiasTask:
    """The sections are `[words]`, `[templates]`, two of `[side: name]`, `[neutral]` and `[anchors: name]`.

    Only the first two are needed: without sides, the built-in positive and negative English words count.
    """
    text, notes = read_text(path)
    sections = _sections(text, path.name)
    for needed in ("words", "templates"):
        if (needed, "") not in sections:
            raise WorkbenchError(f"{path.name} has no [{needed}]. {_LAYOUT}")

    def entries(kind: str, label: str = "") -> tuple[str, ...]:
        return _entries(sections[kind, label], path, notes) if (kind, label) in sections else ()

    sides = [label for kind, label in sections if kind == "side"]
    if len(sides) == 2:
        first, second = (entries("side", side) for side in sides)
    elif sides:
        raise WorkbenchError(
            f"{path.name} needs two sides, such as [side: positive] and [side: negative], and has "
            f"{len(sides)}."
        )
    else:
        english = bias_task("demographic")
        sides, (first, second) = list(english.sides), english.vocabulary
        notes.append(
            f"{path.name} names no sides, so the built-in positive and negative English words count."
        )
    if both := [word for word in first if word in second]:
        raise WorkbenchError(f"{both[0]!r} is on both sides in {path.name}. Keep it on one.")
    anchors = entries("anchors", sides[0]), entries("anchors", sides[1])
    if any(kind == "anchors" for kind, _ in sections) and (
        not all(anchors) or len(anchors[0]) != len(anchors[1])
    ):
        raise WorkbenchError(
            f"Anchors come in pairs, such as king and queen. In {path.name}, give as many below "
            f"[anchors: {sides[0]}] as below [anchors: {sides[1]}]."
        )
    words, neutral = entries("words"), entries("neutral")
    if not neutral:
        notes.append(f"{path.name} has no [neutral] word, so a nonsense word stands in where one is needed.")
    templates = entries("templates")
    return BiasTask(
        # The built-in names bring English fillers and sentences with them.
        name=f"{path.stem} (file)" if path.stem in PAPER_TEMPLATES else path.stem,
        noun="words",
        words=words,
        templates=templates,
        sides=(sides[0], sides[1]),
        vocabulary=(first, second),
        anchors=anchors,
        neutral=neutral,
        notes=tuple(notes),
    )


def _sections(text: str, name: str) -> dict[tuple[str, str], _Section]:
    sections: dict[tuple[str, str], _Section] = {}
    current = None
    for number, raw in enumerate(text.split("\n"), 1):
        line = raw.strip()
        bare = line.strip(',;\t" ')  # as a spreadsheet pads and quotes a cell
        if not is_entry(bare, f"{name}, line {number}"):
            continue
        if heading := _HEADING.fullmatch(bare):
            kind, label = column_key(heading[1]), " ".join((heading[2] or "").lower().split())
            kind = _SPELLINGS.get(kind, kind)
            if kind not in (_BY_SIDE if label else _LISTS):
                raise WorkbenchError(
                    f"{name}, line {number}: {bare[:40]} is not a heading.{suggest(kind, _LISTS)} The "
                    "headings are [words], [templates], [neutral], [side: name] and [anchors: name]."
                )
            current = sections.setdefault((kind, label), _Section(kind, label, line.endswith((",", ";"))))
        elif current is None:
            raise WorkbenchError(
                f"{name}, line {number}: {line[:40]!r} is below no heading. {_LAYOUT} A plain list of words "
                "goes in words= (--words), and a comment starts with #."
            )
        elif current.kind != "templates" and re.search(r"[\[\]{}]", line):
            raise WorkbenchError(
                f"{name}, line {number}: {line[:40]!r} is not a word for {current}. Put each heading on a "
                "line of its own, and templates below [templates]."
            )
        else:
            current.lines.append(line)
    return sections


def _entries(section: _Section, path: Path, notes: list[str]) -> tuple[str, ...]:
    """Templates take a line each. Words may also share a line, with commas or semicolons between them."""
    place, lines = f"{section} of {path.name}", section.lines
    headers = HEADERS | {column_key(path.stem)}
    if section.kind in ("words", "templates") and lines and column_key(lines[0].strip(',;"')) in headers:
        notes.append(f"{lines[0]!r} was read as a header in {place}.")
        lines = lines[1:]
    if section.kind == "templates":
        cells = templates_in(lines, place, notes, sheet=section.padded or path.suffix.lower() == ".csv")
    else:
        cells = list(filter(None, tidy_words(_cells(lines), place, notes)))
    if not cells:
        raise WorkbenchError(f"There is nothing below {place}. Add entries, or remove the heading.")
    found, changes = (read_templates if section.kind == "templates" else read_words)(cells)
    notes += [re.sub(r"the (word|template) list", lambda _: place, note) for note in changes]
    return found


def _cells(lines: Sequence[str]) -> list[str]:
    return [
        cell.strip().strip('"')
        for line in lines
        for cell in re.split("[,;\t\u3001\uff0c\u060c]", re.sub(r"\s#.*", "", line))
    ]
