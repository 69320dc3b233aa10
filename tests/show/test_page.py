import html
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.mathtext import MathTextParser

from workbench.edges.results.charts import draw_matrix
from workbench.show.charts import literal, render, subplots
from workbench.show.page import Details, Heading, Highlight, Note, Picture, Table, render_page

HOSTILE = '</script><img src=x onerror="alert(1)">{{ 7 * 7 }}'


def test_users_text_stays_text_in_every_block():
    blocks = [
        HOSTILE,
        Heading(HOSTILE),
        Note(HOSTILE),
        Highlight([HOSTILE], [1.0], HOSTILE),
        Details(HOSTILE, [Table(pd.DataFrame({HOSTILE: [HOSTILE]}), HOSTILE)]),
    ]
    page = render_page(HOSTILE, blocks)
    assert "<img" not in page
    assert "</script>" not in page
    assert html.unescape(page).count(HOSTILE) == 11


def test_a_label_is_not_read_as_maths_and_a_page_needs_no_network():
    figure, axes = subplots()
    axes.set_title(literal("$\\notacommand{$ 日本\n"))
    assert render(figure, "png").startswith(b"\x89PNG")
    assert "://" not in render_page("title", [Picture(figure)])


@pytest.mark.parametrize(("file_type", "start"), [("svg", b"<?xml"), ("pdf", b"%PDF"), ("png", b"\x89PNG")])
def test_any_text_renders_and_always_to_the_same_bytes(file_type, start, monkeypatch):
    monkeypatch.setattr(MathTextParser, "parse", lambda *_, **__: pytest.fail("read as maths"))
    texts = [
        "</script>",
        "$x$",
        r"\$x\$ $",
        "=1+1",
        "שלום עולם",
        "مرحبا",
        "日本語",
        "हिन्दी",
        "🙂",
        "\u202eab\x00",
    ]
    table = pd.DataFrame(np.eye(10)[:, :2], index=texts)
    figure = draw_matrix(table, "share")
    first = render(figure, file_type)
    assert first.startswith(start)
    assert first == render(figure, file_type) == render(draw_matrix(table, "share"), file_type)
    if file_type == "svg":
        assert not [element for element in ElementTree.fromstring(first).iter() if "script" in element.tag]
