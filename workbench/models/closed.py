"""A model of a family that has no record, such as one with recurrent layers. It runs by its own forward.

Its only sites are the stream that enters and leaves each layer.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.inputs.prompts import EncodedPrompt
from workbench.models.anatomy import wide
from workbench.models.edits import edits_on
from workbench.models.families import cannot_open
from workbench.models.foreign import Parts, refuse_hooks
from workbench.models.points import RESID_POST, RESID_PRE

Logits = Float[Tensor, "*rows token"]


class _Part(torch.nn.Module):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.original_component = module


class _Layer(_Part):
    """Passes the stream before and after a layer through the points that a bridge has there."""

    def __init__(self, layer: torch.nn.Module) -> None:
        super().__init__(layer)
        self.hook_in, self.hook_out = torch.nn.Identity(), torch.nn.Identity()
        layer.register_forward_pre_hook(self._enter, with_kwargs=True)
        layer.register_forward_hook(self._leave)

    def _enter(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if args:
            return (self.hook_in(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": self.hook_in(kwargs["hidden_states"])}

    def _leave(self, _: Any, __: Any, out: Any) -> Any:
        return self.hook_out(out) if isinstance(out, Tensor) else (self.hook_out(out[0]), *out[1:])


class Shell(torch.nn.Module):
    """What such a model has in place of a bridge."""

    compatibility_mode = False

    def __init__(self, module: Any, layers: str) -> None:
        super().__init__()
        vars(self)["original_model"] = self.whole = module
        self.embed = _Part(module.get_input_embeddings())
        self.blocks = torch.nn.ModuleList(map(_Layer, module.get_submodule(layers)))

    def forward(self, ids: Int[Tensor, "batch position"], **options: Any) -> Logits:
        return self.whole(ids, **options).logits


class Closed:
    """What such a model has in place of an `Anatomy`. A run ends in the logits, and not in the final norm."""

    rewritten = ()  # it has no matrix that an edit could change

    kv_heads = 0

    def __init__(self, shell: Any, config: Any, bos_id: int | None, loaded: Parts | None) -> None:
        self._shell, self._config, self.bos_id = shell, config, bos_id
        self.layers, self.width, self.vocabulary = len(shell.blocks), config.hidden_size, config.vocab_size
        self.like = wide(shell.embed.original_component.weight[0].detach())
        self.device, self.edits = self.like.device, partial(edits_on, shell)
        self.require_no_hooks = cache(partial(refuse_hooks, shell, loaded))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else cannot_open(self._config)

    def prompt(self, ids: Sequence[int]) -> EncodedPrompt:
        return ids if isinstance(ids, EncodedPrompt) else EncodedPrompt.of(ids, self.bos_id)

    def logits(self, logits: Logits, tokens: Int[Tensor, "*rows token"] | None = None) -> Logits:
        return logits if tokens is None else logits.gather(-1, tokens)

    def run(self, ids: Int[Tensor, "batch position"], site: Callable[[int, str, Tensor], Tensor]) -> Logits:
        """Padding is on the right, where no real token sees it."""

        def hook(layer: int, kind: str, _: Any, __: Any, x: Tensor) -> Tensor:
            return site(layer, kind, wide(x)).to(x.dtype)

        with ExitStack() as stack:
            for layer, block in enumerate(self._shell.blocks):
                for kind, point in ((RESID_PRE, block.hook_in), (RESID_POST, block.hook_out)):
                    stack.enter_context(point.register_forward_hook(partial(hook, layer, kind)))
            return wide(self._shell(ids, use_cache=False))
