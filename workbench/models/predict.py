"""Run many prompts or windows: in batches that fit, halved where needed, and back in their order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.base.progress import progress
from workbench.inputs.prompts import EncodedPrompt, by_length
from workbench.inputs.windows import TokenizedText, WindowBatch
from workbench.models.anatomy import Anatomy, wide
from workbench.models.answers import Answers, log_probabilities, spelt
from workbench.models.attention import QUERIES_AT_ONCE, has_kernel
from workbench.models.edits import edits_on, numbered
from workbench.models.families import family_of
from workbench.models.forward import activations, read_out, run_prefix
from workbench.models.hooks import has_hooks, read_sites
from workbench.models.model import Model
from workbench.models.points import PATTERN, Site
from workbench.models.sites import AnyModel
from workbench.models.token_batch import Prompts, TokenBatch, pad, readout_index, real_tokens
from workbench.runtime.memory import HOST, MemoryPlan, halving

T = TypeVar("T")

# Past these sizes a forward pass is no faster.
HOST_TOKENS, GPU_TOKENS = 1024, 16_384
_SHARING = 8  # prompts, for a start to count as shared


def site_shape(model: Model, site: Site, longest: int) -> tuple[int, ...]:
    """The shape of one token's row, in a window of `longest` tokens."""
    shape = model.shape
    if site.kind in ("mlp.hook_pre", "mlp.hook_pre_linear", "mlp.hook_post"):
        return (shape.neurons,)
    by_head: dict[str | None, tuple[int, ...]] = {
        "attn.hook_q": (shape.heads, shape.d_head),
        "attn.hook_k": (shape.kv_heads, shape.d_head),
        "attn.hook_v": (shape.kv_heads, shape.d_head),
        PATTERN: (shape.heads, longest),
        "attn.hook_z": (shape.heads, shape.d_head),
        "attn.hook_result": (shape.heads, shape.width),
    }
    return by_head.get(site.kind, (shape.width,))[site.head is not None :]


def site_device(model: Model, site: Site) -> torch.device:
    return model.device if site.layer is None else model.placement.layers[site.layer]


def unfused_queries(model: Model) -> int:
    """For how many of a prompt's tokens at once a layer forms the attention pattern."""
    edited = any(kind == PATTERN for _, kind in edits_on(model.bridge).points)
    if edited or not model.shape.opened or (model.bridge is not None and has_hooks(model)):
        return model.context
    family = family_of(model.config)
    unusual = family.sinks or getattr(model.config, family.score_cap or "", None)
    return QUERIES_AT_ONCE if unusual or not has_kernel(model.device, model.dtype) else 0


def layer_bytes(model: Model, longest: int) -> int:
    """What one token takes while it passes through one layer."""
    shape = model.shape
    numbers = 10 * shape.width + 4 * shape.neurons + 3 * shape.heads * min(longest, unfused_queries(model))
    return numbers * max(4, model.dtype.itemsize)


def tokens_a_batch(model: AnyModel, longest: int, kept: float = 0) -> int:
    """The tokens that fit in a batch, if each also leaves `kept` bytes behind until the batch is done."""
    if not isinstance(model, Model):
        return HOST_TOKENS
    most = GPU_TOKENS if model.device.type == "cuda" else HOST_TOKENS
    return int(np.clip(model.batch_budget() // (layer_bytes(model, longest) + kept), 1, most))


def add_batch(plan: MemoryPlan, model: Model, text: TokenizedText, tokens: int, kept: float = 0) -> None:
    """Plan for batches of `tokens`. A window is never cut, and so it is the least that a batch can be."""
    longest = int(text.lengths.max())
    tokens = min(text.tokens, max(tokens, longest))
    plan.facts.append(f"{text.tokens:,} tokens in windows of up to {longest:,}, {tokens:,} tokens a batch")
    for device in model.placement.devices:
        plan.add("a batch", tokens * (layer_bytes(model, longest) + kept), device)


def over_batches(
    text: TokenizedText, work: Callable[[WindowBatch], T], **options: Any
) -> Iterator[tuple[WindowBatch, T]]:
    """Each of `text.batches(**options)` with `work` of it, in halves where memory runs out.

    `work` may be abandoned and called again, so it must add to no running total.
    """

    def attempt(windows: np.ndarray) -> tuple[WindowBatch, T]:
        batch = text.batch(windows)
        return batch, work(batch)

    for _, found in halving((batch.windows for batch in text.batches(**options)), attempt, unit="window"):
        yield found
        del found  # or it would be held while the next batch runs


def summing_device(device: torch.device) -> torch.device:
    """Where sums in float64 are kept: beside the values, except on MPS, which has no float64."""
    return HOST if device.type == "mps" else device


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
    cuts, shape = [0] * len(encoded) if site or hooked else _shared_starts(model, encoded), model.shape
    kept = any(cuts) * 2 * shape.layers * shape.kv_heads * shape.d_head * model.dtype.itemsize
    kept += (any(cuts) or any(prompt.branches for prompt in encoded)) * 8 * max(lengths)  # for a mask
    tokens = tokens_a_batch(model, max(lengths), kept + (0 if site else 12 * anatomy.vocabulary * share))

    def work(rows: list[int]) -> list[T]:
        some = [encoded[row] for row in rows]
        if site is not None:
            x = site_values(model, anatomy, some, [site], hooked=hooked)[site.name]
        elif hooked:
            ids, ends = pad(some, model.device)
            with numbered([prompt.row for prompt in some], [prompt.end for prompt in some]):
                x = wide(model._run(ids, attention_mask=real_tokens(ids, ends)))
        else:
            batch = TokenBatch.of(anatomy, some, run_prefix(anatomy, some, [cuts[row] for row in rows]))
            return list(read(rows, anatomy.logits(read_out(batch))))
        return list(read(rows, x.flatten(0, 1)[readout_index(some, x.shape[1], x.device)]))

    batches, found = list(by_length(lengths, tokens, padding=0.2, starts=cuts)), dict[int, T]()
    for rows, values in halving(progress(batches, label, unit=" batches") if label else batches, work):
        found.update(zip(rows, values, strict=True))
    return [found[row] for row in range(len(encoded))]


def _shared_starts(model: Model, prompts: Sequence[EncodedPrompt]) -> list[int]:
    """How many leading tokens of each prompt can run once for it and several others, as a template does."""
    if model.anatomy.edits().positions:  # an edit at a start might never be reached
        return [0] * len(prompts)
    order, shared = sorted(range(len(prompts)), key=prompts.__getitem__), np.zeros(len(prompts), int)
    for at in range(len(order) + 1 - _SHARING):
        rows = order[at : at + _SHARING]
        ends = zip(prompts[rows[0]], prompts[rows[-1]], strict=False)
        shared[rows] = shared[rows].clip(min=sum(1 for _ in takewhile(lambda ids: ids[0] == ids[1], ends)))
    return [
        min(most, prompt.end - 1, *prompt.readout, model._longest_prefix(prompt.end, len(prompt)))
        for most, prompt in zip(shared.tolist(), prompts, strict=True)
    ]


def answer_scores(
    model: Model,
    prompts: Sequence[EncodedPrompt],
    answers: Sequence[Answers],
    *,
    label: str | None = None,
    hooks: bool = False,
) -> list[Float[np.ndarray, " answer"]]:
    """The log-probability of each answer after its prompt. Only our own pass runs a prompt once for all."""
    shared = model.shape.opened and not (hooks and has_hooks(model))
    parts = [(n, some) for n, own in enumerate(answers) for some in ([own] if shared else zip(own))]
    whole = [prompts[n].continued(map(spelt, some), model._bos_id) for n, some in parts]

    def read(rows: list[int], logits: Tensor) -> list[Tensor]:
        values, _ = log_probabilities(logits, [whole[row] for row in rows], [parts[row][1] for row in rows])
        return [own[: len(parts[row][1])] for row, own in zip(rows, values, strict=True)]

    found = torch.cat(predict(model, whole, read, label=label, hooks=hooks)).cpu().double()
    model.require_finite(found, "The logits")
    return np.split(found.numpy(), np.cumsum([len(own) for own in answers])[:-1])


def site_values(
    model: Model, anatomy: Anatomy, prompts: Sequence[EncodedPrompt], sites: list[Site], *, hooked: bool
) -> dict[str, Tensor]:
    """Each site at every position of one batch: by our own pass or, if it is `hooked`, by the model's."""
    if not hooked:
        return activations(TokenBatch.of(anatomy, prompts), sites)
    ids, ends = pad(prompts, model.device)
    with numbered([prompt.row for prompt in prompts]):
        return read_sites(model, ids, sites, checked=False, attention_mask=real_tokens(ids, ends))
