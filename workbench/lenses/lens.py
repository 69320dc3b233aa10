"""The logit lens: the final norm and the unembedding, applied to the stream after each block."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.base.hashing import digest
from workbench.edges.engine.batches import PairBatch
from workbench.edges.engine.setup import batches_of, describe, encode, over_pairs
from workbench.edges.engine.sizes import EdgeJob
from workbench.edges.places import Spans
from workbench.errors import WorkbenchError
from workbench.inputs.prompts import EncodedPrompt, wants_bos
from workbench.lenses.results import LogitLens
from workbench.models.forward import Trace, trace
from workbench.models.metrics import MetricOption, require_direction
from workbench.models.model import Model, is_prompt
from workbench.models.pairs import EncodedPairs
from workbench.models.points import FINAL, OUTSIDE
from workbench.models.precision import check_precision
from workbench.models.token_batch import Stream, TokenBatch
from workbench.options import PairOptions, PatchOptions, Texts, Unequal
from workbench.results.intervals import ends, mean_margin
from workbench.results.provenance import provenance
from workbench.runtime.kernels import upload
from workbench.runtime.mapping import Found

MAX_CELLS = 200_000
_ROWS = 256  # that are unembedded at once
_FILE = re.compile(r".*\.(csv|tsv|jsonl?)", re.IGNORECASE)
_END = (OUTSIDE, FINAL)


@torch.no_grad()
def logit_lens(
    model: Model,
    prompts: Texts,
    *,
    template: str | Sequence[str] = (),
    metric: MetricOption = "logit-diff",
    bos: bool | None = None,
    unequal: Unequal = PairOptions.unequal,
) -> LogitLens:
    """What the model would predict at each position if it stopped after each layer.

    For a prompt or a list of them, that is the likeliest token. For pairs or their file, it is the `metric`
    on clean and corrupted prompts, at the last token of each span; spans are as in `explain`.
    """
    if not (listed := lone_prompts(prompts)):
        return _of_pairs(encode(model, prompts, PairOptions.of(locals())), metric, template)
    if template or metric != "logit-diff":
        raise WorkbenchError("template= and metric= are for pairs. Give pairs, or leave them out.")
    encoded = [model._prompt(each, bos, f"Prompt {number}") for number, each in enumerate(listed)]
    if (cells := model.shape.layers * sum(map(len, encoded))) > MAX_CELLS:
        raise WorkbenchError(
            f"These prompts make {cells:,} cells of layers by positions, over the limit of {MAX_CELLS:,}. "
            "Give fewer or shorter ones."
        )
    tables = [_of_prompt(model, prompt).assign(prompt=number) for number, prompt in enumerate(encoded)]
    check_precision(
        model,
        len(encoded),
        lambda rows: np.concatenate([_of_prompt(model, encoded[row])["probability"] for row in rows]),
        "the lens's probabilities",
    )
    record = provenance(
        model.identity, data=digest(encoded), options={"bos": wants_bos(model.tokenizer, bos)}
    )
    return LogitLens(provenance=record, table=pd.concat(tables, ignore_index=True))


def lone_prompts(given: Any) -> Sequence[Any]:
    """A prompt or a list of them, as a list. It is empty for pairs or their file."""
    given = given.tolist() if isinstance(given, Tensor | np.ndarray) else given
    if isinstance(given, Sequence) and not isinstance(given, str) and not given:
        raise WorkbenchError("There is no prompt in this list. Give at least one.")
    if isinstance(given, str) and _FILE.fullmatch(given) and (" " not in given or os.path.isfile(given)):
        return []
    listed = [given] if is_prompt(given) else given
    return listed if isinstance(listed, Sequence) and all(map(is_prompt, listed)) else []


def _normed(tokens: TokenBatch, run: Trace) -> Iterator[Stream]:
    """The final norm's output for each layer, with its edits. The last is the model's own."""
    for stream in run.streams[1:-1]:
        yield tokens.edited(_END, tokens.anatomy.final_norm(stream))
    yield run.seen[_END]


def _of_prompt(model: Model, prompt: EncodedPrompt) -> pd.DataFrame:
    anatomy = model.anatomy
    tokens = TokenBatch.of(anatomy, [prompt])
    layers = torch.cat(list(_normed(tokens, trace(tokens, watch=[_END]))))
    final = torch.cat([anatomy.logits(x).argmax(1) for x in layers[-1].split(_ROWS)]).repeat(len(layers))
    parts = []
    for x, last in zip(layers.flatten(0, 1).split(_ROWS), final.split(_ROWS), strict=True):
        shares = anatomy.logits(x).softmax(1)
        parts.append((*shares.max(1), shares.gather(1, last[:, None])[:, 0]))
    top, ids, of_final = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
    model.require_finite(top, "The logits")
    layer, position = np.divmod(np.arange(len(top)), len(prompt))
    places = {
        "prompt": 0,
        "layer": layer,
        "position": position,
        "token": model.token_text(prompt) * len(layers),
    }
    found = {"prediction": model.token_text(ids.tolist()), "probability": top, "final_probability": of_final}
    return pd.DataFrame(places | found)


def _of_pairs(pairs: EncodedPairs, option: MetricOption, template: str | Sequence[str]) -> LogitLens:
    require_direction(option)
    spans, batches = Spans.of(pairs, template), batches_of(pairs.whole, option, PatchOptions(), probes=False)
    metric, layers = batches.metric, pairs.model.shape.layers
    # An answer of several tokens has a value only at the read-out as a whole.
    names = [] if metric.long else list(spans.names)
    lasts = [
        [max((at for at, code in enumerate(row) if code == span), default=0) for span in range(len(names))]
        for row in spans.codes
    ]
    present = list(spans.present.T[: len(names)])
    if any(row[-1] != len(names) - 1 for row in spans.codes):  # the last column is always every pair's end
        names, present = [*names, "read-out"], [*present, np.ones(len(pairs), bool)]
        lasts = [[*own, len(row) - 1] for own, row in zip(lasts, spans.codes, strict=True)]

    def measure(batch: PairBatch, x: Stream) -> Float[Tensor, "batch span"]:
        if metric.long:
            return metric(batch.tokens.read(x), batch.rows)[:, None]
        at = upload([lasts[row] for row in batch.rows], x.device)
        return torch.stack(
            [metric(each, batch.rows) for each in x.take_along_dim(at[..., None], 1).unbind(1)], 1
        )

    def work(batch: PairBatch) -> Found:
        batch.watch([_END])
        runs = (x for run in (batch.clean, batch.corrupted) for x in _normed(batch.tokens, run))
        return torch.cat([measure(batch, x) for x in runs], 1), None

    values = over_pairs(batches, EdgeJob(), work, "Reading layers", {"spans": spans.codes}.copy)[0]
    values, tables = values.reshape(len(pairs), 2, layers, len(names)), []
    for span, (name, rows) in enumerate(zip(names, present, strict=True)):
        clean, corrupted = values[rows, ..., span].swapaxes(0, 1)
        columns: dict[str, Any] = {"layer": range(layers), "span": name}
        for side, own in {"clean": clean, "corrupted": corrupted, "difference": clean - corrupted}.items():
            mean, half = mean_margin(own, pairs.factors[rows])
            bounds = metric.fall_bounds if side == "difference" else metric.bounds
            columns |= {side: mean} | ends(mean, half, bounds, f"{side}_")
        tables.append(pd.DataFrame(columns))
    return LogitLens(
        **describe(batches, template=template or None), table=pd.concat(tables, ignore_index=True)
    )
