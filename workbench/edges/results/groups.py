"""A circuit drawn as a few boxes: by span from left to right, and upwards from the input to the logits."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch

from workbench.edges.results.drawing import FILLS, sign_legend
from workbench.show.charts import BLUE, GREY, INK, ORANGE, Figure, literal, subplots

# In inches, which are also the units of the axes.
_HALF = np.array([0.76, 0.33])
_ACROSS, _UP = 1.8, 1.1
_ABREAST = 2
_BENDS = (0, 0.2, -0.2, 0.35, -0.35, 0.5, -0.5, 0.7, -0.7)


def draw_groups(boxes: pd.DataFrame, arrows: pd.DataFrame, examples: pd.Series, title: str) -> Figure:
    """`boxes` has each group's span and nodes, from the input on. `arrows` has a score and a port for each
    source and target, and `examples` some text for each span.
    """
    level: dict[str, int] = {}
    for box in boxes.index:
        feeding = [at + ((other, box) in arrows.index or box == "logits") for other, at in level.items()]
        level[box] = max([*feeding, min(len(level), 1)])
        beside = [other for other in level if level[other] == level[box]]
        level[box] += int((boxes["span"][beside] == boxes["span"][box]).sum() > _ABREAST)
    cells = boxes.assign(level=pd.Series(level)).groupby(["span", "level"])["level"]
    columns = [span for span in examples.index if span in set(boxes["span"])]
    widths = _ACROSS * cells.size().groupby("span").max()[columns].clip(lower=1.5)
    middles, count = widths.cumsum() - widths / 2, cells.transform("size")
    stagger = (count == 1) * 0.5 * (pd.Series(level) % 2 - 0.5)
    x = middles[boxes["span"]].to_numpy() + _ACROSS * (cells.cumcount() - (count - 1) / 2 + stagger)
    centres = {box: np.array([x[box], _UP * level[box]]) for box in level}

    width, top = widths.sum(), _UP * level["logits"] + 0.5
    figure, axes = subplots(size=(max(width, 4), top + 1.7))
    for number, span in enumerate(columns):
        edges = middles[span] - widths[span] / 2, middles[span] + widths[span] / 2
        axes.axvspan(*edges, color=("#f5f6f8", "#ebeef2")[number % 2], lw=0, zorder=0)
        label = f"{literal(span)}\n“{literal(examples[span].strip(), 24)}”"
        axes.text(middles[span], -0.85, label, ha="center", size=9.5)
    patches = {}
    for box, nodes in boxes["nodes"].items():
        members = " ".join(nodes[:5]) + f" +{len(nodes) - 5}" * (len(nodes) > 5)
        label = "\n".join([*textwrap.wrap(literal(box, 46), 23), *textwrap.wrap(members, 23)])
        half, fill = _HALF * (1 if nodes else 0.5), FILLS[(members or str(box))[0]]
        frame: Any = {"boxstyle": "round,pad=0,rounding_size=0.06", "fc": fill, "ec": INK, "lw": 0.6}
        patches[box] = FancyBboxPatch(centres[box] - half, *2 * half, zorder=3, **frame)
        axes.add_patch(patches[box])
        axes.text(*centres[box], label, ha="center", va="center", size=8, zorder=4)
    for (source, target), score, port in arrows.itertuples():
        ends: Any = np.array([centres[source], centres[target]])
        others = np.reshape([at for box, at in centres.items() if box not in (source, target)], (-1, 1, 2))
        bends = _BENDS[level[source] > level[target] :]  # an arrow down must not hide one up
        bend = min(bends, key=lambda bend: _blocked(_arc(ends, bend), others, width))
        style: Any = {"color": ORANGE if score < 0 else BLUE, "ls": "--" if score < 0 else "-", "alpha": 0.75}
        style |= {"lw": 0.6 + 3.5 * (abs(score) / arrows["score"].abs().max()) ** 0.7, "mutation_scale": 11}
        style |= {"patchA": patches[source], "patchB": patches[target], "connectionstyle": f"arc3,rad={bend}"}
        axes.add_patch(FancyArrowPatch(*ends, arrowstyle="-|>", **style))
        if port in ("q", "k"):
            circle = {"boxstyle": "circle,pad=0.12", "fc": "white", "ec": GREY, "lw": 0.5}
            axes.text(*_arc(ends, bend)[20], port, size=7, ha="center", va="center", bbox=circle, zorder=2)
    axes.set(xlim=(0, width), ylim=(-1, top), aspect="equal")
    axes.axis("off")
    axes.set_title(title, size=10)
    sign_legend(figure)
    return figure


def _arc(ends: Float[np.ndarray, "end 2"], bend: float) -> Float[np.ndarray, "point 2"]:
    """The curve of matplotlib's `arc3`."""
    along, step = np.linspace(0, 1, 41)[:, None], ends[1] - ends[0]
    return ends[0] + along * step + 2 * along * (1 - along) * bend * np.array([step[1], -step[0]])


def _blocked(curve: Float[np.ndarray, "point 2"], boxes: Float[np.ndarray, "box 1 2"], width: float) -> int:
    """How many of a curve's points lie in a box or off the drawing."""
    inside = (np.abs(curve - boxes) < _HALF + 0.06).all(2)
    return int(inside.sum() + 3 * (np.abs(curve[:, 0] - width / 2) > width / 2).sum())
