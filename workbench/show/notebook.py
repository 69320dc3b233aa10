"""A report as a Jupyter notebook: prose, and cells whose outputs are static figures and tables."""

import base64
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import nbformat
import pandas as pd
from nbformat import v4

from workbench.show.page import Block, Code, Heading, Highlight, Note, Picture, Table, Terms, flatten

_ROWS = 20
_ROLES = {
    "conclusion": "**{}**",
    "caveat": "> ### The main caveat\n>\n> {}",
    "note": "> **Note.** {}",
    "remark": "<small>{}</small>",
}
_SET_UP = """import pandas as pd

import workbench as wb

pd.set_option("display.html.use_mathjax", False, "display.max_colwidth", None)
saved = wb.load_result(".")
figures, frames = saved.figures(), saved.frames()"""
# Markdown's own marks, and the underscores, brackets and colons that would make emphasis, links or emoji.
_MARKS = re.compile(
    r"[\\`*<>&|~#$]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])|:(?=\S)|(?<=[wW]{3})\.|@|^[-+=]"
    r"|^\d(?=\d*[.)](?: |$))"
)


def write(title: str, blocks: Sequence[Block], ending: Sequence[Any]) -> str:
    """The notebook's JSON. It reads the result from its own folder, so it runs without the model."""
    words: list[Block] = [Heading(title, level=0)]
    cells: list[Any] = []
    counts = {Picture: 0, Table: 0}
    for block in flatten(blocks):
        if not isinstance(block, Picture | Table):
            words.append(block)
            continue
        if not cells:
            cut = next((at for at, word in enumerate(words) if at and isinstance(word, Heading)), len(words))
            cells = prose([*words[:cut], "The cells below read the saved result, and need no model."])
            cells, words = [*cells, v4.new_code_cell(_SET_UP)], words[cut:]
        kind = Picture if isinstance(block, Picture) else Table
        cells += [*prose(words), _showing(block, counts[kind])]
        words, counts[kind] = [block.caption] if block.caption else [], counts[kind] + 1
    cells = [*cells, *prose(words), *([] if cells else [v4.new_code_cell(_SET_UP)]), *ending]
    count = 0
    for number, cell in enumerate(cells):
        cell.id = f"cell-{number}"
        if cell.cell_type == "code":
            cell.execution_count = count = count + 1
            for output in (output for output in cell.outputs if output.output_type == "execute_result"):
                output.execution_count = count
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    metadata = {"kernelspec": kernel, "language_info": {"name": "python"}}
    return nbformat.writes(v4.new_notebook(cells=cells, metadata=metadata)) + "\n"


def prose(blocks: Sequence[Block]) -> list[Any]:
    """One Markdown cell, or none for no blocks."""
    return [v4.new_markdown_cell("\n\n".join(map(_paragraph, blocks)))] if blocks else []


def printing(code: str, printed: str | None) -> Any:
    outputs = [] if printed is None else [v4.new_output("stream", name="stdout", text=printed + "\n")]
    return v4.new_code_cell(code, outputs=outputs)


def literal(text: str) -> str:
    """Text that Markdown, HTML and MathJax all leave as it is. Maths does not cross an element's edge."""

    def entity(mark: re.Match[str]) -> str:
        return f"<span>&#{ord(mark[0])};</span>" if mark[0] in "$\\:.@" else f"&#{ord(mark[0])};"

    return _MARKS.sub(entity, " ".join(text.split()))


def _paragraph(block: Block) -> str:
    if isinstance(block, Heading):
        return f"{'#' * max(block.level + (block.level < 2), 1)} {literal(block.text)}"
    if isinstance(block, Note):
        return _ROLES[block.role].format(literal(block.text))
    if isinstance(block, Terms):
        return "\n".join(f"- **{literal(term)}:** {literal(it)}" for term, it in block.definitions.items())
    if isinstance(block, Code):
        fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", block.text))])
        return f"{fence}{block.language}\n{block.text}\n{fence}"
    if isinstance(block, Highlight):
        label = f"<i>{literal(block.label)}:</i> " if block.label else ""
        runs = groupby(zip(block.tokens, block.weights, strict=True), key=lambda pair: pair[1] >= 0.5)
        return label + "".join(_run("".join(token for token, _ in run), strong) for strong, run in runs)
    return literal(str(block))


def _run(text: str, strong: bool) -> str:
    """Tokens are escaped together, since Markdown's marks can span them. No mark spans an element's edge."""
    tag, before, after = "b" if strong else "span", " " * text[:1].isspace(), " " * text[-1:].isspace()
    return f"{before}<{tag}>{literal(text)}</{tag}>{after}"


def _showing(block: Picture | Table, number: int) -> Any:
    if isinstance(block, Picture):
        picture = base64.b64encode(block.file("png")).decode()
        code, data = f"figures[{number}]", {"image/png": picture, "text/plain": repr(block.figure)}
    else:
        rows = min(block.limit, _ROWS)
        code = f"frames[{number}]" + (f".head({rows})" if len(block.frame) > rows else "")
        with pd.option_context("display.html.use_mathjax", False, "display.max_colwidth", None):
            data = {"text/html": block.frame.head(rows).to_html(), "text/plain": repr(block.frame.head(rows))}
    return v4.new_code_cell(code, outputs=[v4.new_output("execute_result", data=data)])
