"""The random passages on which the edits run, with the streams that let them restart from any layer."""

from dataclasses import dataclass, field

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench import ranks
from workbench.gates.layer import LEVELS
from workbench.inputs.corpus_tokens import TokenizedText
from workbench.inputs.prompts import EncodedPrompt
from workbench.models.anatomy import Anatomy, wide

PASSAGE = 240  # counted positions of a long window that a sample keeps, so that it holds many documents


@dataclass
class Passage:
    """The start of a sampled window. Only the rank that runs it has its streams, on their layers' devices."""

    window: int
    document: int
    tokens: EncodedPrompt
    kept: Float[Tensor, " position"]
    streams: dict[int, Float[Tensor, "position width"]] = field(default_factory=dict)
    clean: dict[int, Float[Tensor, " 2"]] = field(default_factory=dict)  # duty and firing, over positions

    def make_room(self, anatomy: Anatomy, layers: tuple[int, ...]) -> None:
        """Taken before the pass, since tensors kept between batches' temporaries fragment the heap."""
        self.kept = self.kept.new_zeros(len(self.tokens), device=anatomy.device)
        for layer in layers:
            gain = anatomy.blocks[layer].attn_norm.gain
            self.streams[layer], self.clean[layer] = (
                gain.new_zeros(len(self.tokens), len(gain)),
                gain.new_zeros(2),
            )

    def retain(self, layer: int, kind: str, x: Float[Tensor, "position size"]) -> None:
        """Keep the stream that enters a layer, or count the gates that are on."""
        x = x[: len(self.tokens)]
        if kind not in LEVELS:
            self.streams[layer].copy_(x)
            return
        count = ((x > LEVELS[kind][1]).count_nonzero(-1) * (self.kept.to(x.device) > 0)).sum()
        self.clean[layer][list(LEVELS).index(kind)].copy_(wide(count) / x.shape[-1])


def draw_sample(
    text: TokenizedText, windows: np.ndarray, documents: np.ndarray, *, budget: int, skip: int, seed: int
) -> list[Passage]:
    """About `budget` tokens from `windows`. `documents` numbers the document of every window of the text."""
    if not budget:
        return []
    order, lengths = np.random.default_rng(seed).permutation(windows), text.lengths
    if lengths[order].sum() > budget:
        lengths = np.minimum(lengths, skip + PASSAGE)
    # However small the budget, an interval needs a second document.
    second = np.argmax(documents[order] != documents[order[0]])
    chosen = {*order[lengths[order].cumsum() <= budget], order[0], order[second]}
    return [
        Passage(
            int(at),
            int(documents[at]),
            text.prompt(at).read_at((), length=lengths[at]),
            torch.zeros(lengths[at]),
        )
        for at in sorted(chosen)
    ]


def share_kept(sample: list[Passage], device: torch.device) -> None:
    """Bring to every rank's host which positions of each passage counted."""
    parts = [p.kept if p.streams else torch.zeros(len(p.tokens), device=device) for p in sample]
    whole = ranks.total(torch.cat(parts).cpu(), "the sample's positions")
    for passage, kept in zip(sample, whole.split([len(p.tokens) for p in sample]), strict=True):
        passage.kept = kept
