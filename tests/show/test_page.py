import html

import pandas as pd

from workbench.show.figures import literal, render, subplots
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
