"""What transformers gives on a short prompt before a model is wrapped, and how our pass differs from it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.models.anatomy import Anatomy, read_anatomy, wide
from workbench.models.forward import run, trace
from workbench.models.model import Model
from workbench.models.points import FINAL, OUTSIDE
from workbench.models.precision import exactly, is_narrow
from workbench.models.token_batch import Stream, TokenBatch

_TOKENS, _WINDOW = 12, 3
LIMIT = 2e-3  # of an error, as a share of the spread within a row


@dataclass(frozen=True)
class Probe:
    """`streams` leave each layer. `far` has the prompt at the end of the context, with any sliding window
    narrowed to lie within it. In a model that is not opened, it has the prompt's first half alone.
    """

    tokens: Int[Tensor, "1 position"]
    shift: int
    logits: Float[Tensor, "1 position vocabulary"]
    streams: list[Stream]
    far: Float[Tensor, "1 position vocabulary"]

    @classmethod
    @torch.no_grad()
    def of(cls, module: Any, model: Model) -> "Probe":
        config, generator, streams = module.config, torch.Generator().manual_seed(0), list[Stream]()
        count = min(_TOKENS, model.context)
        tokens = torch.randint(
            min(config.vocab_size, 2000), (1, count), generator=generator, device=generator.device
        )
        ids, shift = tokens.to(model.device), model.context - count

        def note(_: Any, __: Any, out: Any) -> None:
            streams.append(out if isinstance(out, Tensor) else out[0])

        with ExitStack() as stack:
            for layer in module.get_submodule(model.shape.layers_path):
                stack.enter_context(layer.register_forward_hook(note))
            logits = module(ids, use_cache=False).logits
        if not model.shape.opened:
            return cls(tokens, 0, logits, streams, module(ids[:, : count // 2], use_cache=False).logits)
        places = torch.arange(shift, model.context, device=model.device)[None]
        with _narrowed(config):
            far = module(ids, position_ids=places, attention_mask=torch.ones_like(ids), use_cache=False)
        return cls(tokens, shift, logits, streams, far.logits)


Judge = Callable[[Model, Probe], None]


class Difference(NamedTuple):
    """`error` is held to `limit`, and `fault` says what it means if it is over that."""

    check: str
    error: float
    limit: float
    fault: str


@contextmanager
def _narrowed(config: Any) -> Iterator[None]:
    """transformers builds each layer's mask from this setting at every call."""
    if (window := getattr(config, "sliding_window", None)) is not None:
        config.sliding_window = min(window, _WINDOW)
    try:
        yield
    finally:
        if window is not None:
            config.sliding_window = window


def check_model(model: Model, probe: Probe) -> None:
    """Refuse a model unless we reproduce the probe."""
    for found in differences(model, probe):
        if not found.error <= found.limit:
            model.anatomy.require_no_hooks()  # a hook that came with the model is the likelier cause
            raise WorkbenchError(
                f"{model.name} cannot be analysed: {found.fault} (off by {found.error:.2g} of a row's "
                "standard deviation). Choose another checkpoint."
            )


@torch.no_grad()
def differences(model: Model, probe: Probe) -> list[Difference]:
    model.require_finite(probe.logits, f"The logits of {model.name}")
    if is_narrow(model):
        model(probe.tokens)  # refuses a type that overflows
    with exactly(model):
        comparisons = _opened(model, probe) if model.shape.opened else _closed(model, probe)
    return [Difference(check, _error(*both), LIMIT, fault) for check, (both, fault) in comparisons.items()]


_Comparisons = dict[str, tuple[tuple[Tensor, Tensor], str]]


def _opened(model: Model, probe: Probe) -> _Comparisons:
    anatomy, prompts = _unguarded(model), probe.tokens.tolist()
    with _narrowed(model.config):
        narrowed = _unguarded(model)
    ours = trace(TokenBatch.of(anatomy, prompts), watch=[(OUTSIDE, FINAL)])
    total = ours.streams[0]
    for block, z, mlp in zip(anatomy.blocks, ours.z, ours.mlp, strict=True):
        heads = wide(block.head_outputs(z)).sum(-2)
        total = total.to(block.device) + heads + mlp + (0 if block.o.bias is None else block.o.bias)
    far = anatomy.logits(run(TokenBatch.of(narrowed, prompts, shift=probe.shift)))
    errors = map(_error, ours.streams[1:], probe.streams)
    where = next(
        (f"in layer {n}" for n, error in enumerate(errors) if not error <= LIMIT), "after the layers"
    )
    return {
        "hooked logits": (
            (model(probe.tokens), probe.logits),
            "transformer-lens does not reproduce its logits",
        ),
        "logits": (
            (anatomy.logits(ours.seen[OUTSIDE, FINAL]), probe.logits),
            f"our description of its layers does not reproduce its logits, and first differs {where}",
        ),
        "residual sum": (
            (total, probe.streams[-1]),
            "its residual stream is not the sum of its embeddings, heads and MLPs",
        ),
        "windows": (
            (far, probe.far),
            "our description of its sliding windows or its late positions is wrong",
        ),
    }


def _closed(model: Model, probe: Probe) -> _Comparisons:
    shapes = [tuple(stream.shape) for stream in probe.streams]
    if shapes != [(*probe.tokens.shape, model.shape.width)] * model.shape.layers:
        raise WorkbenchError(
            f"{model.name} cannot be analysed: its layers do not hand on one stream, with a row for each "
            "token. Choose another checkpoint."
        )
    return {
        "hooked logits": ((model(probe.tokens), probe.logits), "hooks on its layers change its logits"),
        "causality": ((probe.logits[:, : probe.far.shape[1]], probe.far), "its tokens attend to later ones"),
    }


def _unguarded(model: Model) -> Anatomy:
    return replace(read_anatomy(model.bridge, model.config), require_no_hooks=lambda: None)


def _error(found: Tensor, wanted: Tensor) -> float:
    """In the worst row, against the spread within it. Large values are allowed their rounding."""
    found, wanted = found.float(), wanted.to(found.device).float()
    scale = wanted.std(-1) + 5e-3 * wanted.abs().mean(-1)
    return float(((found - wanted).square().mean(-1).sqrt() / scale.clamp(min=1e-30)).max())
