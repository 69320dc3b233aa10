"""Whether a layer shows the mechanism, and the sentences and the page of a gates result."""

import math
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import TYPE_CHECKING, Any

import pandas as pd

from workbench.results.intervals import Estimate
from workbench.show.page import Block, Details, Heading, Picture, Table

if TYPE_CHECKING:
    from workbench.gates.results import Gates

RULE = (
    "A layer is 'present' when three things hold across their 95% intervals: more gates rest below zero than "
    "a coin would give; the carried mean pushes the median gate down, and outweighs both biases together in "
    "most gates; and projecting the mean direction out raises duty by more than its random control moves it. "
    "It is 'absent' when the first fails, 'partial' when another does, and 'untested' when there is too "
    "little text to tell. Spearman's correlation is not counted, as its null is as high."
)
CONVENTION = (
    "Whether a layer counts as 'present' follows a rule that is a convention of this tool, settled after "
    "seeing four small models. Report the figures with the verdict."
)


def judge(row: Mapping[str, Any]) -> dict[str, str]:
    """The `mechanism` and `evidence` cells for a row of the layer table."""
    if math.isnan(row["held_off_low"]):
        return {"mechanism": "untested", "evidence": "too few documents for an interval"}
    coin = 0.5 + 1.5 / math.sqrt(row["gates"])  # three standard errors above a fair one
    held, seems_held = row["held_off_low"] > coin, row["held_off"] > coin
    carried = row["median_carried_high"] < 0 and row["carried_dominant_low"] > 0.5
    seems_carried = row["median_carried"] < 0 and row["carried_dominant"] > 0.5
    evidence = [
        _marked(f"{row['held_off']:.0%} of gates rest below zero", held, seems_held),
        _marked(
            f"the carried mean adds {row['median_carried']:+.2f} and outweighs the biases in "
            f"{row['carried_dominant']:.0%}",
            carried,
            seems_carried,
        ),
    ]
    released = None
    if math.isnan(row["release_low"]):
        evidence.append("removal was not tested on enough documents")
    else:
        control = max(abs(row["release_control_low"]), abs(row["release_control_high"]))
        released = row["release_low"] > control
        moved = f"removal moves duty by {row['release']:+.3f} against {row['release_control']:+.3f}"
        seems_released = row["release"] > abs(row["release_control"])
        evidence.append(_marked(f"{moved} for its control", released, seems_released))
    if not held:
        mechanism = "untested" if seems_held else "absent"
    elif carried and released is None:
        mechanism = "untested"
    else:
        mechanism = "present" if carried and released else "partial"
    return {"mechanism": mechanism, "evidence": "; ".join(evidence)}


def _marked(finding: str, passed: bool, estimate_passed: bool) -> str:
    if passed:
        return finding
    return f"{finding} ({'too uncertain, so ' * bool(estimate_passed)}does not pass)"


ALL = 1000  # rows: no layer is folded away


def shown(row: Mapping[str, Any], name: str, spec: str = ".3g") -> str:
    """A cell with its interval, if it has one."""
    if name in ("reference_dominant", "ratio") and pd.isna(row["ratio"]):
        return "no bias"  # which every coupling would outweigh
    if pd.isna(row[name]):
        return "n/a"
    if f"{name}_low" not in row:
        return format(row[name], spec)
    return format(Estimate.from_row(row, name), spec)


def edit_row(edits: pd.DataFrame, layer: int, test: str, edit: str = "mean") -> pd.Series:
    """One edit at one layer. The first dose is removal."""
    return edits[(edits["layer"] == layer) & (edits["test"] == test) & (edits["edit"] == edit)].iloc[0]


def runs(layers: Iterable[int]) -> str:
    """`0, 1, 2, 5` as `0-2, 5`."""
    groups = [[n for _, n in run] for _, run in groupby(enumerate(layers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in groups)


def verdict_line(layers: pd.DataFrame) -> str:
    found = {
        word: layers["layer"][layers["mechanism"] == word]
        for word in ("present", "partial", "absent", "untested")
    }
    return "; ".join(
        f"{word} in layer{'s' * (len(numbers) > 1)} {runs(numbers)}"
        for word, numbers in found.items()
        if len(numbers)
    )


def _focus(result: "Gates") -> tuple[int, list[int]]:
    """The layer that the sentences are about, and the layers that were edited."""
    edited = list(result.tables["edits"]["layer"].unique()) if "edits" in result.tables else []
    return min(
        edited[:1] or result.tables["layers"]["layer"], key=lambda n: abs(n - result.depth / 3)
    ), edited


def conclusion(result: "Gates") -> str:
    layers, (focus, _) = result.tables["layers"], _focus(result)
    row, present = layers.set_index("layer").loc[focus], (layers["mechanism"] == "present").sum()
    evidence = f"{shown(row, 'held_off', '.0%')} of its neurons are off on average"
    if not pd.isna(row["release"]):
        evidence = (
            f"removing it changes the share of neurons that are on by {shown(row, 'release', '+.3f')}, "
            f"against {shown(row, 'release_control', '+.3f')} for its control"
        )
    return (
        f"The residual stream's mean direction is shown to hold MLP neurons off in {present} of "
        f"{len(layers)} layers; in layer {focus}, {evidence}."
    )


def findings(result: "Gates") -> list[str]:
    tables, (focus, edited) = result.tables, _focus(result)
    row = (layers := tables["layers"].set_index("layer", drop=False)).loc[focus]
    writers = tables["writers"][tables["writers"]["layer"] == focus].head(3)
    lines = [
        f"Thresholds set by the carried mean: {verdict_line(layers)} ({result.documents:,} documents, "
        f"{result.positions:,} positions; 95% intervals over documents).",
        f"In layer {focus} the median gate rests at {shown(row, 'median_resting')}. The medians of its parts "
        f"are {row['median_carried']:.3g} from the carried mean, {row['median_norm_bias']:.3g} from the "
        f"norm's bias and {row['median_bias']:.3g} from its own bias.",
        f"Resting value ranks duty there with Spearman {shown(row, 'spearman')}, against at most "
        f"{row['spearman_random_max']:.2f} for random directions. Resting values dealt at random reach "
        f"{row['spearman_null']:.2f}, so a high correlation is expected of any gates.",
        "The largest shares of its mean direction come from "
        + ", ".join(f"{writer.writer} ({writer.share:.0%})" for writer in writers.itertuples())
        + ".",
    ]
    sampled = f"on {result.sampled_documents:,} sampled document{'s' * (result.sampled_documents > 1)}"
    if not edited and not pd.isna(row["release"]):
        lines.append(
            f"Removing the direction at layer {focus}, {sampled}, moves duty by "
            f"{shown(row, 'release', '+.3f')} (control {shown(row, 'release_control', '+.3f')})."
        )
    for layer in edited:
        removal, control = (edit_row(tables["edits"], layer, "dose", edit) for edit in ("mean", "random"))
        noise = edit_row(tables["edits"], layer, "noise")
        lines.append(
            f"Removing the direction at layer {layer}, {sampled}, moves duty by "
            f"{shown(removal, 'duty_change', '+.3f')} "
            f"(control {shown(control, 'duty_change', '+.3f')}), multiplies firing by "
            f"{shown(removal, 'firing_multiple')} and costs {shown(removal, 'kl')} nats of KL (control "
            f"{shown(control, 'kl')}). Noise along it costs {shown(noise, 'kl_over_control')} times as much "
            "KL as along a random direction."
        )
    if "twin" in tables:
        twin = tables["twin"].set_index("layer").loc[focus]
        lines.append(
            f"With random weights the mechanism is {verdict_line(tables['twin'])}: in layer {focus} the "
            f"median gate rests at {shown(twin, 'median_resting', '.2g')}, and duty is "
            f"{twin['mean_duty']:.2f} against {row['mean_duty']:.2f}."
        )
    if "shift" in tables:
        shift = tables["shift"].set_index("layer").loc[focus]
        lines.append(
            f"On the second corpus, layer {focus}'s mean has cosine {shown(shift, 'cosine')} with the first "
            f"(chance {shown(shift, 'cosine_chance')}), and the typical threshold moves by "
            f"{shown(shift, 'typical_shift')} (chance {shown(shift, 'typical_shift_chance')})."
        )
    return lines


def blocks(result: "Gates") -> list[Block]:
    tables, layers = result.tables, result.tables["layers"]
    page: list[Block] = [
        Picture(result.plot(), "Bands are 95% intervals."),
        Heading("Layer by layer"),
        Table(layers[["layer", "mechanism", "evidence"]], RULE, ALL),
        Details("The decomposition", [readable(layers, _PARTS), readable(layers, _DUTY)]),
    ]
    if "edits" in tables:
        page += [
            Heading("Edits to the stream"),
            Picture(
                result.plot("edits"),
                f"On {result.sampled_documents} sampled documents, each edited along the others' mean. "
                "The other layer is a quarter of the stack away. Controls follow a random direction.",
            ),
            Details("Every edit", [readable(tables["edits"], _EDITS)]),
        ]
    if "twin" in tables:
        page.append(Details("The twin with random weights", [readable(tables["twin"], _TWIN)]))
    top = tables["writers"].groupby("layer").head(3)
    page += [
        Heading("What writes the mean direction"),
        Picture(result.plot("writers"), "Shares of the mean's length. They add up to one in each layer."),
        Details("The three largest writers for each layer", [readable(top, "writer kind share cosine")]),
    ]
    if "shift" in tables:
        page += [
            Heading("From the first corpus to the second"),
            Picture(result.plot("shift"), "Sampling alone passes the dashed line one time in twenty."),
            Details("The shift in each layer", [readable(tables["shift"], _SHIFT)]),
        ]
    return page


def readable(table: pd.DataFrame, columns: str, key: str = "layer") -> Table:
    """The named columns, each with its interval in the same cell."""
    cells: dict[str, Any] = {key: table[key]}
    for name in columns.split():
        joined = f"{name}_low" in table
        cells[name.replace("_", " ")] = (
            [shown(row, name, _SPECS.get(name, ".3f")) for _, row in table.iterrows()]
            if joined
            else table[name]
        )
    return Table(pd.DataFrame(cells), limit=ALL)


_SPECS = {"ratio": ".3g", "kl": ".3g", "firing_change": ".4f"}
_PARTS = "median_resting median_carried median_norm_bias median_bias reference_dominant ratio"
_DUTY = "mean_duty release release_control spearman spearman_null spearman_random_max"
_EDITS = "test edit size duty_change firing_change kl"
_TWIN = "mechanism median_resting held_off mean_duty spearman"
_SHIFT = "cosine cosine_chance norm_ratio typical_shift typical_shift_chance resting_spearman"
