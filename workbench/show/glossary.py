"""The terms that a page uses, with their definitions from glossary.txt."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from workbench.show.page import Block, Code, Highlight, Picture, Table, Terms, flatten


class Entry(NamedTuple):
    term: str
    pattern: re.Pattern[str]
    definition: str
    kinds: list[str]

    def applies(self, kinds: Sequence[str]) -> bool:
        listed = [any(fnmatchcase(kind, pattern) for pattern in self.kinds) for kind in kinds]
        return not all(listed) if self.kinds[0] == "not" else any(listed)


@cache
def entries() -> list[Entry]:
    text = (files("workbench.show") / "glossary.txt").read_text(encoding="utf-8")
    parts = re.split(r"^\[(.+)\]$", text, flags=re.MULTILINE)
    return [
        Entry(term, re.compile(rf"\b(?:{pattern})\b", re.I | re.M), " ".join(words.split()), kinds.split())
        for kinds, section in zip(parts[1::2], parts[2::2], strict=True)
        for term, pattern, words in re.findall(r"^(\w.*?) = (.+)\n((?: +.+\n)+)", section, re.MULTILINE)
    ]


def terms_of(blocks: Sequence[Block], kinds: Sequence[str]) -> Terms:
    """The terms in blocks that show results of these `kinds`, and the terms in their definitions."""
    text, found = "\n".join(_wording(blocks)), {}
    text += "\n" + text.replace("_", " ")
    for entry in reversed(entries()):
        if entry.applies(kinds) and entry.pattern.search(text):
            found[entry.term] = entry.definition
            text += "\n" + entry.definition
    return Terms(dict(reversed(found.items())))


def _wording(blocks: Sequence[Block]) -> Iterator[str]:
    for block in flatten(blocks):
        if isinstance(block, Table):
            cells = block.frame.head(block.limit).select_dtypes(exclude="number").to_numpy().ravel()
            yield from (block.caption, *map(str, block.frame.columns), *set(map(str, cells)))
        elif isinstance(block, Picture):
            yield from (block.caption, *(label for labels in block.labels().values() for label in labels))
        elif not isinstance(block, Code | Highlight | Terms):
            yield block if isinstance(block, str) else block.text  # type: ignore[union-attr]
