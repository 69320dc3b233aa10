"""Reads the manual: its pages, their code blocks, links and headings."""

import functools
import re
import shlex
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import nbformat
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("CONTRIBUTING.md"), *ROOT.glob("docs/*.md")])
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"), key=lambda path: int(path.name.partition("-")[0]))
_MARKDOWN = MarkdownIt("commonmark").enable("table")
_LANGUAGES = {"py": "python", "bash": "sh", "shell": "sh", "console": "sh"}


@dataclass(frozen=True)
class Block:
    """A fenced block. `mark` is the text of a comment right above it, as in `<!-- not run: a GPU -->`."""

    page: Path
    line: int
    language: str
    code: str
    mark: str

    def __str__(self):
        return f"{name(self.page)}:{self.line}"

    def marked(self, label):
        """What follows `label:` in the mark, if the mark has that label."""
        found, _, rest = self.mark.partition(":")
        return rest.strip() if found == label else None

    @property
    def source(self):
        """The code at its own lines, so that a traceback points into the page."""
        return "\n" * self.line + self.code

    @property
    def commands(self):
        """The words of each shell command."""
        found = []
        for line in self.code.replace("\\\n", " ").splitlines():
            words = shlex.shlex(line.removeprefix("$ "), posix=True, punctuation_chars="&|;")
            words.whitespace_split = True
            found.append([])
            for word in words:
                if word.strip("&|;"):
                    found[-1].append(word)
                else:
                    found.append([])
        return [words for words in found if words]


def name(path):
    return path.relative_to(ROOT).as_posix() if path.is_relative_to(ROOT) else path.name


def blocks(page):
    found, mark = [], ""
    for token in _MARKDOWN.parse(page.read_text(encoding="utf-8")):
        if token.type == "fence":
            language = token.info.strip()
            found.append(
                Block(page, token.map[0] + 1, _LANGUAGES.get(language, language), token.content, mark)
            )
        comment = token.type == "html_block" and re.fullmatch(r"<!--(.*)-->\s*", token.content, re.DOTALL)
        mark = " ".join(comment[1].split()) if comment else ""
    return found


def code_cells(path):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


def links(text):
    """The target of every link and image."""
    return re.findall(r'<(?:a|img)\b[^>]*?\b(?:href|src)="([^"]*)"', _MARKDOWN.render(text))


@functools.cache
def anchors(text):
    """The fragments that GitHub gives to the headings."""
    found, tokens = [], _MARKDOWN.parse(text)
    for before, token in pairwise(tokens):
        if before.type == "heading_open":
            title = "".join(child.content for child in token.children)
            found.append(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-"))
    return {f"{slug}-{n}" if (n := found[:i].count(slug)) else slug for i, slug in enumerate(found)}
