"""Whether a layer shows the mechanism. Each criterion has to hold across the whole 95% interval."""

import math
from collections.abc import Mapping
from typing import Any

RULE = (
    "A layer is 'present' when three things hold across their 95% intervals: more gates rest below zero than "
    "a coin would give; the carried mean pushes the median gate down, and outweighs both biases together in "
    "most gates; and projecting the mean direction out raises duty by more than its random control moves it. "
    "It is 'absent' when the first fails, 'partial' when another does, and 'untested' when there is too "
    "little text to tell. Spearman's correlation is not counted, as its null is as high. The rule is a "
    "convention of this tool, settled after seeing four small models: report the figures with the verdict."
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
