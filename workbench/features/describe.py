"""What features read and write, in words: their strongest contexts in a text, and the tokens they promote."""

from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.atoms.cards import direct_logits
from workbench.base.progress import progress
from workbench.inputs.windows import TokenizedText, WindowBatch
from workbench.models.model import Model
from workbench.models.points import Site
from workbench.models.predict import over_batches, tokens_a_batch
from workbench.models.token_batch import TokenBatch

DESCRIBED = 200  # of the leading features
EXAMPLE_TOKENS, EXAMPLE_CONTEXT = 20_000, 64
WORDS = ("promotes", "suppresses", "examples")
_TOKENS, _EXAMPLES, _BEFORE, _AFTER = 5, 3, 8, 2


def written(model: Model, site: Site, directions: Float[Tensor, "feature width"]) -> list[tuple[str, ...]]:
    """For each direction, the tokens that it promotes and those that it suppresses, by the direct path."""
    logits = direct_logits(model, site, directions)
    assert logits is not None, "every site with features writes to the stream"
    ends = [logits.topk(min(_TOKENS, logits.shape[1]), largest=top).indices.tolist() for top in (True, False)]
    return [
        tuple(" ".join(map(repr, model.token_text(ids))) for ids in both) for both in zip(*ends, strict=True)
    ]


@torch.no_grad()
def examples(
    model: Model, text: TokenizedText, codes: Callable[[TokenBatch], Float[Tensor, "batch position feature"]]
) -> list[str]:
    """For each feature, the windows where it is largest, each cut around the peak, which is in «marks»."""
    anatomy, shape = model.anatomy, model.shape

    def peaks(batch: WindowBatch) -> np.ndarray:
        tokens = TokenBatch.of(anatomy, batch.rows)
        code = codes(tokens) * tokens.content[..., None]
        places = code.abs().argmax(1, keepdim=True)
        return torch.cat([code.gather(1, places), places], 1).cpu().numpy()

    size = tokens_a_batch(model, int(text.lengths.max()), 4 * shape.layers * max(shape.neurons, shape.width))
    best = None  # value, position and window, for a few windows and each feature
    for batch, found in progress(
        over_batches(text, peaks, batch_tokens=size), "Finding examples", unit="batch"
    ):
        new = np.stack([found[:, 0], found[:, 1], batch.windows[:, None] + 0 * found[:, 0].astype(float)])
        best = new if best is None else np.concatenate([best, new], 1)
        order = np.argsort(-np.abs(best[0]), axis=0, kind="stable")[: 4 * _EXAMPLES]
        best = np.take_along_axis(best, order[None], 1)
    assert best is not None

    def context(position: int, window: int) -> str:
        start = max(1, position - _BEFORE)
        words = model.token_text(text.window(window)[start : position + 1 + _AFTER])
        peak = words[position - start]
        words[position - start] = f"{' ' * peak[:1].isspace()}«{peak.strip()}»"
        return " ".join("".join(words).split())

    lines = []
    for rows in best.T:
        seen: dict[str, str] = {}  # by the text up to the peak, which is all that the feature has read
        for value, position, window in rows[rows[:, 0] != 0]:
            line = context(int(position), int(window))
            seen.setdefault(line.partition("»")[0], f"{line} ({value:.2g})")
        lines.append(" | ".join(list(seen.values())[:_EXAMPLES]))
    return lines
