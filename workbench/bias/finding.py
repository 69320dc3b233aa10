"""The result of the main job."""

from workbench.bias.profile import BiasProfile
from workbench.edges.finding import CheckedCircuit
from workbench.result import result
from workbench.show.page import Block

_STAND_INS = {"matched": "an average or neutral word", "c1": "a nonsense word", "c2": "a neutral word"}


@result("bias-circuit", "Bias circuit")
class BiasCircuit(CheckedCircuit):
    """A checked circuit, with the bias of every word in `profile`."""

    profile: BiasProfile
    held_out_words: tuple[str, ...]

    def _subject(self) -> str:
        return f"{self.provenance['options']['task']} bias"

    def _lines(self) -> list[str]:
        stand_in = _STAND_INS[self.provenance["options"]["counterfactual"]]
        return [
            *self._circuit_lines(),
            *self.profile._lines(),
            f"Compared with {stand_in}, the {len(self.held_out_words)} held-out {self.profile.task.noun} "
            f"move the lean towards their own side by {self.estimates['gap']:.2f} on average. "
            "That is the bias which the circuit has to explain.",
        ]

    def _blocks(self) -> list[Block]:
        return [*self.profile._blocks(), *super()._blocks()]
