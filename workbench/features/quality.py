"""How well transcoders stand in for their MLPs on held-out text: one at a time, and all together."""

from collections.abc import Collection
from dataclasses import astuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.base.progress import progress
from workbench.features.transcoders import ALL
from workbench.features.transcoding import Transcoder
from workbench.inputs.windows import TokenizedText, WindowBatch
from workbench.models import points as at
from workbench.models.forward import Resume, run, trace
from workbench.models.model import Model
from workbench.models.precision import exactly
from workbench.models.predict import over_batches, tokens_a_batch
from workbench.models.token_batch import TokenBatch
from workbench.sae.evaluation import Tally, loss_measures, token_losses, units_of

_LOGITS_AT_ONCE = 256


def judge(
    model: Model,
    layers: list[Transcoder],
    means: Float[Tensor, "layer width"],
    text: TokenizedText,
    windows: np.ndarray,
) -> pd.DataFrame:
    """The measures of `evaluate_sae`. `means` are the MLPs' mean outputs on the training text."""
    anatomy, units = model.anatomy, torch.from_numpy(units_of(text, windows))
    count = int(units.max()) + 1
    groups = {str(n): [n] for n in range(len(layers))} | {ALL: list(range(len(layers)))}
    tallies = [Tally(each, count, each.b_dec.new_tensor(torch.inf)) for each in layers]
    sums = torch.zeros(len(groups), count, 6, dtype=torch.float64)

    def work(batch: WindowBatch) -> tuple[Tensor, Tensor, list[tuple[Tensor, Tensor]], Tensor]:
        tokens = TokenBatch.of(anatomy, batch.rows)
        clean = trace(tokens, watch=[(n, each.kind) for n, each in enumerate(layers)])
        content = tokens.content
        scored = content[:, :-1] & tokens.real[:, 1:]

        def final(chosen: Collection[int] = (), stand_in: str = "") -> Tensor:
            """At the scored tokens, with the `chosen` MLPs spliced, at their mean or at zero."""
            inputs: dict[int, Tensor] = {}

            def tap(layer: int, kind: str, x: Tensor) -> Tensor:
                if layer in chosen and kind == layers[layer].kind:
                    inputs[layer] = layers[layer].read(x, anatomy.blocks[layer])
                if layer not in chosen or kind != at.MLP_OUT:
                    return x
                own, read = layers[layer], inputs.pop(layer)
                new = (
                    own.decode(own.encode(read), read)
                    if stand_in == "spliced"
                    else means[layer].to(x) * (stand_in == "mean")
                )
                return torch.where(content.to(x.device)[..., None], new.to(x), x)

            first = min(chosen, default=anatomy.layers - 1)
            return run(tokens, tap, resume=Resume(first, at.RESID_PRE, clean.streams[first]))[:, :-1][scored]

        finals = [
            torch.stack([final(chosen, kind) for kind in ("spliced", "mean", "zero")])
            for chosen in groups.values()
        ]
        losses, intact, targets = [], final(), tokens.ids[:, 1:][scored]
        for rows in torch.arange(len(targets), device=targets.device).split(_LOGITS_AT_ONCE):
            logits = anatomy.logits(intact[rows])
            parts = [token_losses([logits, *anatomy.logits(each[:, rows])], targets[rows]) for each in finals]
            losses.append(torch.stack(parts).cpu().double())
        examples = [
            (each.read(clean.seen[n, each.kind], anatomy.blocks[n])[content], clean.mlp[n][content])
            for n, each in enumerate(layers)
        ]
        return torch.cat(losses, 1), scored.nonzero()[:, 0].cpu(), examples, content.nonzero()[:, 0].cpu()

    size = tokens_a_batch(
        model, int(text.lengths.max()), 4 * (8 * len(layers) * anatomy.width + 3 * layers[0].latents)
    )
    with (
        exactly(model),
        progress(None, "Measuring the transcoders", total=len(windows), unit="window") as bar,
    ):
        for batch, (losses, predicted, rows, members) in over_batches(
            text, work, batch_tokens=size, windows=windows
        ):
            owners = units[batch.windows]
            sums.index_add_(1, owners[predicted], losses)
            for tally, each, (x, wanted) in zip(tallies, layers, rows, strict=True):
                code = each.encode(x)
                tally.count(
                    wanted, each.decode(code, x), code, owners[members], x.new_zeros(len(x), dtype=torch.bool)
                )
            bar.update(len(batch.windows))
    model.require_finite(sums, "The loss")
    fits = [*(tally.finish().measures() for tally in tallies), {}]
    table = [
        (layer, name, *astuple(found))
        for layer, fit, own in zip(groups, fits, sums, strict=True)
        for name, found in (fit | loss_measures(own)).items()
    ]
    return pd.DataFrame(table, columns=["layer", "measure", "value", "low", "high"])
