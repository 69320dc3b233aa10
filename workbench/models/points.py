"""The points of a forward pass, under transformer-lens's hook names, and a site as a value."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

Point = tuple[int, str]  # a layer and a kind
OUTSIDE = -1  # the layer of what is in no block

EMBED, FINAL = "hook_embed", "ln_final.hook_out"
RESID_PRE, RESID_MID, RESID_POST = "hook_resid_pre", "hook_resid_mid", "hook_resid_post"
ATTN_NORM, MLP_NORM = "ln1.hook_out", "ln2.hook_out"
QKV = ("attn.hook_q", "attn.hook_k", "attn.hook_v")
PATTERN, Z, RESULT, ATTN_OUT = "attn.hook_pattern", "attn.hook_z", "attn.hook_result", "hook_attn_out"
PRE, UP, POST, MLP_OUT = "mlp.hook_pre", "mlp.hook_pre_linear", "mlp.hook_post", "hook_mlp_out"
HEAD_SITES = (*QKV, PATTERN, Z, RESULT)
SUMS = (RESID_PRE, ATTN_OUT, RESID_MID, RESID_POST)  # each holds the outputs of several nodes

# Only our own pass has these. They have no hook, and no edit is made there.
HEAD_INPUTS = "head inputs"  # [destination, batch, position, width], where heads read streams of their own
PROJECTED = ("projected q", "projected k", "projected v")  # before any edit of them
ATTENDING = ("attending q", "attending k", "attending v")  # after every edit, and before norm and rotation
WEIGHTS = "weights"  # the pattern after every edit, with a key for each column
HEADS = "heads"  # z as `Block.head_weights` takes it
MLP_INPUT, LOGITS_INPUT = "MLP input", "logits input"  # before their norms
GATE_INPUT, ACTIVATION = "gate input", "activation"
BEFORE = "before "  # with the kind of an edited point, its value before the edits
PATTERNS = (PATTERN, WEIGHTS)  # a tap sees these only if it asks for them


class Enough(Exception):
    """Raised in a tap or a hook to end the forward pass there."""


@dataclass(frozen=True)
class Site:
    """`kind` is the name without its `blocks.N.`; `path` is the module whose output is hooked.

    With a `head`, the site is that head alone, and its rows have no axis of heads.
    """

    name: str
    path: str
    kind: str | None = None
    layer: int | None = None
    head: int | None = None

    @property
    def point(self) -> Point:
        return OUTSIDE if self.layer is None else self.layer, self.kind or self.name

    def part(self, x: Float[Tensor, "batch position ..."]) -> Float[Tensor, "batch position ..."]:
        """This site's share of the activation at its hook point."""
        return x if self.head is None else x[:, :, self.head]

    def with_part(
        self, x: Float[Tensor, "batch position ..."], part: Float[Tensor, "batch position ..."]
    ) -> Float[Tensor, "batch position ..."]:
        """A copy of the activation at its hook point, with this site's share replaced."""
        return part if self.head is None else x.select_scatter(part, 2, self.head)
