import numpy as np
import pandas as pd

from workbench.show.charts import band, bars, dots, heatmap, legend, name_rows, panels, spans, subplots

TABLE = pd.DataFrame({"x": [1.0, 2, 3], "low": [0.5, -np.inf, 2.9], "high": [4, np.inf, 3.0], "y": 7.0})


def test_dots_and_bars_show_each_interval_as_it_is():
    _, (left, right) = subplots(1, 2)
    dots(left, spans(TABLE, "x", ""), shift=0.25)
    bars(right, spans(TABLE.drop(1), "x", ""))
    name_rows(right, ["first", "$last$"], "size")
    lines = [[segment.tolist() for segment in axes.collections[0].get_segments()] for axes in (left, right)]
    assert lines[0] == [[[0.5, 0.25], [4, 0.25]], [[2.9, 2.25], [3, 2.25]]]
    assert lines[1] == [[[0.5, 0], [4, 0]], [[2.9, 1], [3, 1]]]
    assert {line.get_fillstyle(): list(line.get_xdata()) for line in left.lines} == {
        "full": [1, 3],
        "none": [2],
    }
    assert [bar.get_width() for bar in right.patches] == [1, 3]
    assert right.yaxis_inverted()
    assert [label.get_text() for label in right.get_yticklabels()] == ["first", r"\$last\$"]


def test_a_column_takes_no_interval_that_is_not_its_own():
    assert np.isnan(spans(TABLE, "y")[1:]).all()


def test_panels_share_one_legend():
    figure, grid = panels(3, 2, (2, 2))
    for axes in grid:
        band(axes, [10, 20], spans(TABLE.drop(1), "x", ""), label="measured")
    legend(figure)
    assert len(figure.axes) == 3
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["measured"]
    corners = set(map(tuple, grid[0].collections[0].get_paths()[0].vertices.tolist()))
    assert corners == {(10, 0.5), (10, 4), (20, 2.9), (20, 3)}


def test_a_signed_heat_map_is_white_at_zero_and_writes_no_gaps():
    _, axes = subplots()
    image = heatmap(axes, pd.DataFrame({"a": [-1, np.nan], "b": [0.5, 2]}), 2, signed=True, spec=".1f")
    assert image.get_clim() == (-2, 2)
    written = {text.get_position(): text.get_text() for text in axes.texts}
    assert written == {(0, 0): "-1.0", (1, 0): "0.5", (1, 1): "2.0"}
