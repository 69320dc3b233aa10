"""Whether a layer shows the mechanism. Each criterion has to hold across the whole 95% interval."""

import math
from collections.abc import Mapping
from typing import Any

RULE = (
    "A layer is 'present' when three things hold across their 95% intervals: more gates rest below zero than "
    "a coin would give; the carried mean pushes the median gate down, and outweighs both biases together in "
    "most gates; and projecting the mean direction out raises duty by more than its random control moves it. "
    "It is 'absent' when the first fails and 'partial' when another does. Spearman's correlation is not "
    "counted, as its null is as high."
)


def judge(row: Mapping[str, Any]) -> dict[str, str]:
    """The `mechanism` and `evidence` cells for a row of the layer table."""
    if math.isnan(row["held_off_low"]):
        return {"mechanism": "untested", "evidence": "one document allows no interval"}
    held = row["held_off_low"] > 0.5 + 1.5 / math.sqrt(row["gates"])  # three standard errors of a fair coin
    carried = row["median_carried_high"] < 0 and row["carried_dominant_low"] > 0.5
    evidence = [
        _marked(f"{row['held_off']:.0%} of gates rest below zero", held),
        _marked(
            f"the carried mean adds {row['median_carried']:+.2f} and outweighs the biases in "
            f"{row['carried_dominant']:.0%}",
            carried,
        ),
    ]
    released = None
    if math.isnan(row["release_low"]):
        evidence.append("removal was not tested on two documents or more")
    else:
        control = max(abs(row["release_control_low"]), abs(row["release_control_high"]))
        released = row["release_low"] > control
        moved = f"removal moves duty by {row['release']:+.3f} against {row['release_control']:+.3f}"
        evidence.append(_marked(f"{moved} for its control", released))
    if not held:
        mechanism = "absent"
    elif carried and released is None:
        mechanism = "untested"
    else:
        mechanism = "present" if carried and released else "partial"
    return {"mechanism": mechanism, "evidence": "; ".join(evidence)}


def _marked(finding: str, passed: bool) -> str:
    return finding if passed else f"{finding} (does not pass)"
