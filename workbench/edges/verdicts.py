"""What a circuit's controls allow one to say, in words."""

from collections.abc import Mapping

import numpy as np

from workbench.results.intervals import Estimate, percent

MATCHED = (
    "A matched control is the same circuit after the heads of each layer have traded places at random: it "
    "has the same size, layers, MLP edges and paths, and other heads."
)
LEAST_LEAD = 0.1  # of the behaviour: many pairs can make a lead certain that is too small to matter


def beats(lead: Estimate) -> bool:
    """Whether a paired lead over a control is certain, and large enough to matter."""
    return lead.low > 0 and lead.value >= LEAST_LEAD


def against_matched(found: Mapping[str, Estimate], test: str) -> str:
    """The verdict of `kept` or `removed`, as a clause. The lead is a paired difference."""
    lead = found[f"lead {test}"]
    points = percent(lead)
    if beats(lead):
        return f"a lead of {points:z.0f} points, so this test singles the circuit out"
    if np.isnan(lead.low):
        return "without an interval, this test does not single the circuit out"
    only = "only " if lead.low > 0 else ""
    return f"with a lead of {only}{points:z.0f} points, this test does not single the circuit out"


def against_contrast(found: Mapping[str, Estimate], subject: str, other: str) -> list[str]:
    """Whether each of the two tests tells this circuit from the other task's."""
    kept, removed = (beats(found[f"contrast lead {test}"]) for test in ("kept", "removed"))
    if kept != removed:
        does, fails = ("keeping", "removal") if kept else ("removal", "keeping")
        verdict = f"So {does} tells the two circuits apart, but {fails} is not specific to this {subject}."
    elif kept:
        verdict = "Both tests tell the two circuits apart."
    else:
        verdict = f"So neither test shows that the circuit is specific to this {subject}."
    return [
        f"The circuit of {other} reproduces {found['contrast kept']:z.0%} of the {subject}, and without it "
        f"{found['contrast removed']:z.0%} is left. {verdict}",
        f"On {other}, this circuit reproduces {found['kept on contrast']:z.0%} and its removal leaves "
        f"{found['removed on contrast']:z.0%}; that task's own circuit gives "
        f"{found['contrast own kept']:z.0%} and {found['contrast own removed']:z.0%}.",
    ]
