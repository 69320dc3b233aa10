"""Run many prompts and read something off each: batched by length, halved where needed, and back in order."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from workbench.activations.sizing import tokens_a_batch
from workbench.inputs.prompts import EncodedPrompt, by_length
from workbench.memory import halving
from workbench.models.anatomy import Anatomy, wide
from workbench.models.forward import activations, run
from workbench.models.hooks import has_hooks, read_sites
from workbench.models.intervention import numbered
from workbench.models.model import Model
from workbench.models.points import Site
from workbench.models.token_batch import Prompts, TokenBatch, pad, readout_index, real_tokens
from workbench.progress import progress

T = TypeVar("T")
Read = Callable[[list[int], Float[Tensor, "readout ..."]], Iterable[T]]


@torch.no_grad()
def predict(
    model: Model,
    prompts: Prompts,
    read: Read[T],
    *,
    site: Site | None = None,
    label: str | None = None,
    hooks: bool = False,
) -> list[T]:
    """What `read(rows, values)` gives for each prompt. `values` are the logits, or `site`, at the read-out.

    Somebody else's hook on the model is honoured with `hooks`, and otherwise refused.
    """
    anatomy = model.anatomy
    encoded, hooked = list(map(anatomy.prompt, prompts)), hooks and has_hooks(model)
    lengths = [len(prompt) for prompt in encoded]
    share = sum(len(prompt.readout) for prompt in encoded) / sum(lengths)
    tokens = tokens_a_batch(model, max(lengths), 0 if site else 12 * anatomy.vocabulary * share)

    def work(rows: list[int]) -> list[T]:
        some = [encoded[row] for row in rows]
        if site is not None:
            x = site_values(model, anatomy, some, [site], hooked=hooked)[site.name]
        elif hooked:
            ids, ends = pad(some, model.device)
            with numbered([prompt.row for prompt in some]):
                x = wide(model._run(ids, attention_mask=real_tokens(ids, ends)))
        else:
            batch = TokenBatch.of(anatomy, some)
            return list(read(rows, anatomy.logits(batch.read(run(batch)))))
        return list(read(rows, x.flatten(0, 1)[readout_index(some, x.shape[1], x.device)]))

    batches, found = list(by_length(lengths, tokens, padding=0.2)), dict[int, T]()
    for rows, values in halving(progress(batches, label, unit=" batches") if label else batches, work):
        found.update(zip(rows, values, strict=True))
    return [found[row] for row in range(len(encoded))]


def site_values(
    model: Model, anatomy: Anatomy, prompts: Sequence[EncodedPrompt], sites: list[Site], *, hooked: bool
) -> dict[str, Tensor]:
    """Each site at every position of one batch: by our own pass or, if it is `hooked`, by the model's."""
    if not hooked:
        return activations(TokenBatch.of(anatomy, prompts), sites)
    ids, ends = pad(prompts, model.device)
    with numbered([prompt.row for prompt in prompts]):
        return read_sites(model, ids, sites, checked=False, attention_mask=real_tokens(ids, ends))
