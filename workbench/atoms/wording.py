"""How the results of analyses on atoms put an effect into words."""

from workbench.results.intervals import Estimate


def movement(effect: Estimate) -> str:
    """An effect, which is a fall in the metric, in words that need no sign."""
    if effect.value < 0:
        return f"a rise of {Estimate(-effect.value, -effect.high, -effect.low)}"
    return f"a fall of {effect}"
