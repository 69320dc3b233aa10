"""A user's text in a notebook's Markdown, as a renderer reads it, and in a table's file."""

from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from workbench.show import notebook
from workbench.show.page import Highlight, write_csv

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
TOKENS = st.lists(st.tuples(st.text("ax1 \n$\\`*_<>&|~#[]():!-+=.@/", min_size=1, max_size=3), st.booleans()))


@settings(derandomize=True, max_examples=400, deadline=None)
@given(TOKENS, st.sampled_from(["", "[0.5]"]))
@example([(token, False) for token in "![x](y)"], "")
@example([(token, token == "(") for token in "![x](y)"], "")
@example([(token, False) for token in ("[x]", ": ", "y")], "")
def test_marks_that_span_tokens_stay_text(tokens, label):
    words, weights = [word for word, _ in tokens], [float(strong) for _, strong in tokens]
    (cell,) = notebook.prose([Highlight(words, weights, label)])
    page = ElementTree.fromstring(f"<div>{MARKDOWN.render(cell.source)}</div>")
    assert {element.tag for element in page.iter()} <= {"div", "p", "b", "i", "span"}
    assert "".join(page.itertext()).split() == ((label and f"{label}: ") + "".join(words)).split()
    bold = "".join(text for element in page.iter("b") for text in element.itertext())
    assert "".join(bold.split()) == "".join("".join(word for word, strong in tokens if strong).split())


def test_an_address_does_not_become_a_link():
    (cell,) = notebook.prose([Highlight(["WWW", ".x", ".org", " http", ":", "//x", " a", "@b.c"], [0] * 8)])
    assert not any(start in cell.source.lower() for start in ("www.", "http:", "@"))


def test_a_file_name_is_no_formula(tmp_path):
    write_csv(pd.DataFrame({"file": [Path("=1+1.txt"), -2]}), tmp_path / "table.csv")
    assert (tmp_path / "table.csv").read_text("utf-8-sig").split() == ["file", "'=1+1.txt", "-2"]
