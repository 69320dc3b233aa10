"""A loaded transformer: its bridge, its tokenizer and what identifies it."""

import operator
from collections.abc import Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.errors import WorkbenchError, check_count
from workbench.inputs.chat import Chat, Wrapping, encode_chat, is_chat, render
from workbench.inputs.pairs import Pairs
from workbench.inputs.prompts import EncodedPrompt, Row, wants_bos
from workbench.models.anatomy import Anatomy, read_anatomy
from workbench.models.closed import Closed
from workbench.models.edits import edits_on
from workbench.models.families import family_of, short_limit
from workbench.models.foreign import Parts
from workbench.models.generation import continuations
from workbench.models.pairs import encode_pairs
from workbench.models.placement import Placement, Shape
from workbench.options import Chatting, SamplingOptions
from workbench.runtime.kernels import host_by_default
from workbench.runtime.memory import MemoryPlan, batch_budget, batch_room
from workbench.runtime.tensor_hash import weights_hash

SMALLER = (
    "Load the model with dtype='bfloat16', spread it over GPUs with device_map='auto', or free some memory."
)
_RECURRENT_CONTEXT = 2**17  # for a model that states no limit


class Model:
    """What `load_model` returns. `bridge` is the transformer-lens `TransformerBridge`, for your own hooks."""

    def __init__(self, bridge: Any, config: Any, tokenizer: Any, name: str, revision: str | None) -> None:
        self.bridge = bridge
        self.config = config
        self.tokenizer = tokenizer
        self.name = name
        self.revision = revision
        self._loaded: Parts | None = None
        self._checkpoint: str | None = None  # the name or the folder that has exactly these weights

    @property
    def anatomy(self) -> Anatomy:
        """The model's parts as they are now. Read it once an analysis."""
        if not family_of(self.config).opened:
            return cast(Anatomy, Closed(self.bridge, self.config, self._bos_id, self._loaded))
        return read_anatomy(self.bridge, self.config, self._bos_id, self._loaded)

    @property
    def _blocks_entered(self) -> list[Any]:
        return [each.block for each in edits_on(self.bridge).entered]

    @property
    def _bos_id(self) -> int | None:
        return getattr(self.tokenizer, "bos_token_id", None)

    @property
    def device(self) -> torch.device:
        """Where token ids go in and logits come out. Under a `device_map`, layers may be elsewhere."""
        return self.bridge.embed.original_component.weight.device

    @property
    def placement(self) -> Placement:
        return Placement(self.device, tuple(next(block.parameters()).device for block in self.bridge.blocks))

    @cached_property
    def shape(self) -> Shape:
        return Shape.of(self.config)

    @property
    def _pending(self) -> dict[torch.device, int]:
        """The bytes of weights that have yet to be loaded."""
        return {}

    def memory_plan(self, title: str, fix: str = SMALLER) -> MemoryPlan:
        """A plan that holds whatever weights have yet to be loaded, for a job to add its own needs to."""
        plan = MemoryPlan(title, fix)
        for device, size in self._pending.items():
            plan.add(f"weights in {str(self.dtype).removeprefix('torch.')}", size, device)
        return plan

    def _longest_prefix(self, shorter: int, longer: int) -> int:
        """How many tokens can run before the rest of prompts of these lengths, with no change to them."""
        if not self.shape.opened or longer > (
            short_limit(self.config) or self.context
        ):  # another rotary table
            return 0
        return edits_on(self.bridge).longest_prefix(shorter)

    def _batch_room(self, device: torch.device) -> float:
        return batch_room(device, self._pending.get(device, 0))

    def batch_budget(self) -> float:
        """The bytes that one batch should take on the fullest of this model's devices."""
        weights = self.placement.weight_bytes(self.shape, self.dtype)
        return min(
            batch_budget(device, size, self._pending.get(device, 0)) for device, size in weights.items()
        )

    @property
    def dtype(self) -> torch.dtype:
        return self.bridge.embed.original_component.weight.dtype

    @property
    def context(self) -> int:
        """The most tokens that a prompt may have."""
        limits = (getattr(self.config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
        return next(filter(None, limits), _RECURRENT_CONTEXT)

    @property
    def identity(self) -> dict[str, Any]:
        """Name, revision and precision, with a hash of every bit of every weight, and any edits in force."""
        weights, rotary = list(self.bridge.parameters()), getattr(self.bridge, "rotary_emb", None)
        if rotary is not None:
            kinds = rotary.original_component.rope_type
            by_table = (
                {f"{name}_": kinds[name] for name in sorted(kinds)}
                if isinstance(kinds, dict)
                else {"": kinds}
            )
            for table, kind in by_table.items():
                if kind not in ("dynamic", "longrope"):  # the frequencies' last bits vary by device
                    weights.append(getattr(rotary.original_component, f"{table}inv_freq").bfloat16())
        return {
            "model": self.name,
            "revision": self.revision,
            "weights": weights_hash(weights),
            "dtype": str(self.dtype).removeprefix("torch."),
            **edits_on(self.bridge).record,
        }

    @host_by_default()
    def __call__(
        self,
        tokens: Int[Tensor, "batch position"] | Sequence[Sequence[int]] | Sequence[int],
        *,
        attention_mask: Int[Tensor, "batch position"] | None = None,
    ) -> Float[Tensor, "batch position vocabulary"]:
        """The logits for token ids. Adds no BOS. Rows padded on the left need `attention_mask`."""
        try:
            ids = torch.atleast_2d(torch.as_tensor(tokens))
        except (TypeError, ValueError, RuntimeError) as error:
            raise WorkbenchError(
                "A model takes token ids in rows of one length. Turn text into ids with model.encode(text)."
            ) from error
        if ids.numel() and (ids.ndim != 2 or ids.is_floating_point()):
            raise WorkbenchError("Token ids are whole numbers of shape [batch, position].")
        self._check(ids.shape[1], [int(ids.min()), int(ids.max())] if ids.numel() else [], "The input")
        mask = None if attention_mask is None else torch.as_tensor(attention_mask).to(self.device)
        logits = self._run(ids.to(self.device, torch.long), attention_mask=mask)
        self.require_finite(logits.sum(-1, dtype=torch.float32), "The logits")
        return logits

    def _run(
        self, ids: Int[Tensor, "batch position"], **options: Any
    ) -> Float[Tensor, "batch position vocabulary"]:
        """The logits with no check of the ids or of the outcome, so with no wait for the device."""
        return self.bridge(ids, use_cache=False, **options)

    @host_by_default()
    def generate(
        self,
        prompt: Any,
        *,
        max_new_tokens: int = SamplingOptions.max_new_tokens,
        temperature: float = SamplingOptions.temperature,
        top_p: float = SamplingOptions.top_p,
        seed: int | Sequence[int] = 0,
        chat: Chatting = None,
        bos: bool | None = None,
    ) -> Any:
        """Continue a prompt, or each of a list of prompts: text for a text or a chat, and ids for ids.

        It takes the likeliest token or, with a `temperature`, samples among those that hold `top_p` of the
        probability. A prompt gets what it would get alone with its `seed`, of which each may have its own.
        `chat` wraps plain text in the chat template, as in `read_pairs`.
        """
        options, wrapping = SamplingOptions.of(locals()), Wrapping.of(chat)
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        single = not isinstance(prompt, Sequence) or is_prompt(prompt)
        given, seeds = [prompt] if single else prompt, np.ravel(seed).tolist()
        if np.ndim(seed) and len(seeds) != len(given):
            raise WorkbenchError(
                f"There are {len(seeds)} seeds for {len(given)} prompts. Give one, or one each."
            )
        for each in seeds:
            check_count("seed", each, 0)
        if wrapping and not all(isinstance(each, str) for each in given):
            raise WorkbenchError("chat= wraps plain text, and these prompts are not. Leave chat= out.")
        rows = []
        for number, each in enumerate(given):
            place = "The prompt" if single else f"Prompt {number}"
            rows.append(ids := self.encode(wrapping(each) if wrapping else each, bos=bos, place=place))
            self._check(len(ids) + max_new_tokens, ids, f"{place} with its continuation")
        found: list[Any] = continuations(self, rows, np.resize(seeds, len(rows)).tolist(), options)
        for number, (each, ids) in enumerate(zip(given, rows, strict=True)):
            if isinstance(each, str) or is_chat(each):
                decode = self.tokenizer.decode
                found[number] = decode(ids + found[number]).removeprefix(decode(ids))
        return found[0] if single else found

    def _prompt(self, prompt: Any, bos: bool | None, place: str, row: Row | None = None) -> EncodedPrompt:
        """`encode`, with what a pass has to know beside the ids."""
        if not is_chat(prompt):
            return EncodedPrompt.of(self.encode(prompt, bos=bos, place=place), self._bos_id, row)
        ids, template = encode_chat(self.tokenizer, Chat.of(prompt, place), place)
        self._check(len(ids), ids, place)
        return EncodedPrompt.of(ids, self._bos_id, row, template)

    def _text(self, prompt: str | Chat) -> str:
        return prompt if isinstance(prompt, str) else render(self.tokenizer, prompt)

    def encode(self, prompt: Any, *, bos: bool | None = None, place: str = "The prompt") -> list[int]:
        """Token ids, checked against the vocabulary and the context length. `place` starts any error.

        Text starts with exactly one BOS if the tokenizer has one, unless `bos` is false, or is left out and
        that token marks a chat's turns. Ids are taken as they are, and a chat as its template has it.
        """
        if is_chat(prompt):
            return list(self._prompt(prompt, bos, place))
        if not isinstance(prompt, str):
            try:
                ids = [operator.index(token) for token in prompt]
            except TypeError:
                raise WorkbenchError(
                    f"{place} must be one text, one chat or one list of token ids. Give one at a time."
                ) from None
        elif len(prompt) > 200 * self.context:
            raise WorkbenchError(
                f"{place} is far over the model's limit of {self.context} tokens. Shorten it."
            )
        else:
            ids = self.tokenize(prompt)
            first = self.tokenizer.bos_token_id
            if ids and first is not None and ids[0] != first and wants_bos(self.tokenizer, bos):
                ids.insert(0, first)
        self._check(len(ids), ids, place)
        return ids

    def tokenize(self, text: str) -> list[int]:
        """Token ids with nothing added, cut or checked."""
        if self.tokenizer is None:
            raise WorkbenchError(
                "This model has no tokenizer. Pass tokenizer= to load_model, or give token ids."
            )
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def token_text(self, ids: Sequence[int]) -> list[str]:
        """Each token as the text that it adds, leading space included."""
        if self.tokenizer is None:
            return [f"<{token}>" for token in ids]
        # Some tokenizers drop the space at the very start of a text, so decode after another token.
        lead = self.tokenize("a")[-1:]
        skip = len(self.tokenizer.decode(lead))
        return [
            self.tokenizer.decode([*lead, token], clean_up_tokenization_spaces=False)[skip:] for token in ids
        ]

    def show_tokens(self, prompts: str | Sequence[Any] | Pairs, *, bos: bool | None = None) -> pd.DataFrame:
        """Exactly what the model sees: a row for each token of a text, or of both sides of each pair."""
        if isinstance(prompts, Tensor):
            prompts = prompts.tolist()
        if is_prompt(prompts):
            prompts = [prompts]
        if not isinstance(prompts, Sequence) or not all(map(is_prompt, prompts)):
            return encode_pairs(self, prompts, bos=bos).to_frame()
        rows = []
        for number, text in enumerate(prompts):
            ids = self._prompt(text, bos, "The prompt")
            tokens = enumerate(zip(ids, self.token_text(ids), strict=True))
            rows += [(number, at, *token, at in ids.template) for at, token in tokens]
        table = pd.DataFrame(rows, columns=["prompt", "position", "id", "token", "template"])
        return table if table["template"].any() else table.drop(columns="template")

    def require_finite(self, values: Tensor, what: str) -> None:
        if not values.isfinite().all():
            narrow = self.dtype in (torch.float16, torch.bfloat16)
            fix = "Load the model with dtype='float32'." if narrow else "Check the weights, hooks and metric."
            if self.dtype == torch.float16:
                fix = "That type overflows past 65,504. Load the model with dtype='float32' or 'bfloat16'."
            for name, weight in self.bridge.original_model.named_parameters() if self.bridge else ():
                if not weight.isfinite().all():
                    name = name.replace("._original_component", "")
                    fix = f"The weight {name} is not finite. Check the checkpoint and the dtype."
                    break
            raise WorkbenchError(f"{what} came out as NaN or infinite in {self.dtype}. {fix}")

    def _check(self, length: int, ids: Sequence[int], place: str) -> None:
        size = self.config.vocab_size
        if not ids:
            raise WorkbenchError(f"{place} is empty. Give at least one token.")
        if length > self.context:
            raise WorkbenchError(
                f"{place} has {length} tokens, over the model's limit of {self.context}. Shorten it."
            )
        if outside := [token for token in ids if not 0 <= token < size]:
            raise WorkbenchError(
                f"{place} has the token id {outside[0]}, outside this model's vocabulary of {size}. "
                "Ids belong to one tokenizer: give text instead."
            )

    def __repr__(self) -> str:
        shape, devices = self.shape, ", ".join(map(str, self.placement.devices))
        return (
            f"Model({self.name}: {shape.layers} layers, {shape.heads} heads, width {shape.width}, "
            f"{self.dtype} on {devices})"
        )


class Outline(Model):
    """A model before its weights are read. It can tokenize and plan, but it cannot run."""

    def __init__(
        self,
        source: Any,
        config: Any,
        tokenizer: Any,
        name: str,
        revision: str | None,
        shape: Shape,
        placement: Placement,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(None, config, tokenizer, name, revision)
        self.source, self.shape, self._placement, self._dtype = source, shape, placement, dtype

    @property
    def device(self) -> torch.device:
        return self._placement.home

    @property
    def placement(self) -> Placement:
        return self._placement

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def _pending(self) -> dict[torch.device, int]:
        return self._placement.weight_bytes(self.shape, self._dtype)


def is_prompt(item: Any) -> bool:
    return (
        isinstance(item, str)
        or is_chat(item)
        or (isinstance(item, Sequence) and all(isinstance(token, int) for token in item))
    )


def require_model(model: Any) -> Model:
    if not isinstance(model, Model):
        raise WorkbenchError(
            f"Expected a language model, not a {type(model).__name__}. Give what wb.load_model takes or "
            "returns."
        )
    return model
