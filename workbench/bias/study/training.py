"""Fine-tune a copy of a model with AdamW, in full or with LoRA."""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader

from workbench.base.files import atomic_folder, check_target
from workbench.base.hashing import digest
from workbench.base.progress import progress
from workbench.errors import WorkbenchError, check_count
from workbench.inputs.prompts import wants_bos
from workbench.inputs.windows import tokenize_corpus
from workbench.models.copying import plain_copy, save_plain
from workbench.models.edits import edits_on
from workbench.models.hub import quiet_transformers
from workbench.models.loading import load_like
from workbench.models.model import Model, require_model
from workbench.options import Count, Natural, Options, OutFolder, Overwrite, Texts
from workbench.runtime import ranks
from workbench.runtime.kernels import upload
from workbench.runtime.memory import MemoryPlan, is_out_of_memory

_MARKER = "config.json"
_MOST_HELD_OUT = 64
_LABEL = "Fine-tuning"
_LESS = "Train adapters with lora=8, lower batch_size, or spread the model with device_map='auto'."


@dataclass(frozen=True, kw_only=True)
class Training(Options):
    """The options of `fine_tune`."""

    epochs: int = 3
    lr: float = 5e-5
    lora: int | None = None
    max_tokens: int | None = None
    context: int = 64
    batch_size: int = 4
    bos: bool | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in (("epochs", 1), ("context", 2), ("batch_size", 1), ("seed", 0)):
            check_count(name, getattr(self, name), least)
        if not isinstance(self.lr, int | float) or not 0 < self.lr < math.inf:
            raise WorkbenchError(f"lr is a number above 0, such as 5e-5, not {self.lr!r}.")
        if self.lora is not None:
            check_count("lora, the adapters' rank,", self.lora)
            if find_spec("peft") is None:
                raise WorkbenchError("LoRA needs the peft package. Install it with `pip install peft`.")


@dataclass(frozen=True)
class Lessons:
    """A text as windows of token ids, some of which are kept from training to measure its progress."""

    name: str
    train: list[list[int]]
    held_out: list[list[int]]


def fine_tune(
    model: Model,
    texts: Texts,
    *,
    epochs: Count = Training.epochs,
    lr: float = Training.lr,
    lora: Natural | None = None,
    max_tokens: Count | None = None,
    context: Count = Training.context,
    batch_size: Count = Training.batch_size,
    bos: bool | None = None,
    seed: Natural = 0,
    path: OutFolder = None,
    overwrite: Overwrite = False,
) -> Model:
    """A fine-tuned copy of the model. `texts` is a list, a file, a folder or `"hf:owner/name"`.

    The first `max_tokens` tokens are packed into windows of `context`, `batch_size` of which make a step.
    `lora` is the rank of adapters on every linear layer, which are merged afterwards; without it, all weights
    train. With `path`, the copy is also saved there as an ordinary transformers checkpoint.
    """
    options = Training.of(locals())
    if path is not None:
        ranks.on_main(lambda: check_target(path, overwrite=overwrite, marker=_MARKER))
    lessons = prepare_text(require_model(model), texts, options)
    module, _ = train(model, lessons, options)
    tuned = wrap(model, module, lessons.name)  # first, as saving changes the configuration on one rank

    def save(path: str | os.PathLike[str]) -> None:
        with atomic_folder(path, overwrite=overwrite, marker=_MARKER) as folder:
            save_plain(module, model, folder)

    if path is not None:
        ranks.on_main(lambda: save(path))
    return tuned


def prepare_text(model: Model, texts: Any, options: Training) -> Lessons:
    """Documents joined by line breaks and cut into windows, each with a BOS. A tenth is held out."""
    if texts is None:
        raise WorkbenchError("Give the text to fine-tune on: a list of texts, a file or a folder.")
    text = tokenize_corpus(model, texts, bos=False, max_tokens=options.max_tokens)
    joint = [] if model.tokenizer is None else model.tokenize("\n")
    ids: list[int] = []
    for index in range(len(text)):
        new_document = index and text.documents[index] != text.documents[index - 1]
        ids += (joint if new_document else []) + text.window(index)
    ids = ids[: options.max_tokens]
    lead = [text.bos_id] if wants_bos(model.tokenizer, options.bos) and text.bos_id is not None else []
    step = min(options.context, model.context) - len(lead)
    windows = [lead + ids[start : start + step] for start in range(0, len(ids), step)]
    windows = [window for window in windows if len(window) > 1]
    if not windows:
        raise WorkbenchError(f"{text.name} has too few tokens to predict one from another. Give more text.")
    order = np.random.default_rng(options.seed).permutation(len(windows))
    held = min(len(windows) // 10, _MOST_HELD_OUT)
    return Lessons(text.name, [windows[at] for at in order[held:]], [windows[at] for at in order[:held]])


def add_training(plan: MemoryPlan, model: Model, options: Training) -> MemoryPlan:
    """A float32 copy of the weights and, without LoRA, its gradients and Adam's two moments."""
    dtype = torch.promote_types(model.dtype, torch.float32)
    for device, size in model.placement.weight_bytes(model.shape, dtype).items():
        plan.add("the copy in training", size * (4 if options.lora is None else 1), device)
    return plan


def train(model: Model, lessons: Lessons, options: Training) -> tuple[Any, dict[str, Any]]:
    """A trained plain transformers model, and a record of its training. One rank trains for all."""
    model.anatomy.require_no_hooks()
    for entered in edits_on(model.bridge).entered:
        raise WorkbenchError(
            f"A fine-tuned model is a folder of weights, which cannot hold the {entered.edit.description}. "
            "Fine-tune outside the `with` block."
        )
    done = {"text": lessons.name, "data": digest(lessons.train), "tokens": sum(map(len, lessons.train))}
    with ranks.together(_LABEL), _own_random_state(model.device), quiet_transformers():
        ranks.same_job(_LABEL, model=model.identity, data=done["data"], options=asdict(options))
        add_training(MemoryPlan(_LABEL, _LESS), model, options).check()
        try:
            module = plain_copy(model)
            done |= ranks.broadcast(ranks.on_main(lambda: _fit(model, module, lessons, options), _LABEL))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise WorkbenchError(f"Fine-tuning ran out of memory. {_LESS}") from None
        for weight in module.parameters():
            ranks.total(weight.data if ranks.is_main() else weight.data.zero_(), _LABEL)
    if not all(weight.isfinite().all() for weight in module.parameters()):
        raise WorkbenchError("Fine-tuning diverged: some weights are NaN or infinite. Lower lr.")
    return module, asdict(options) | {"bos": wants_bos(model.tokenizer, options.bos)} | done


def _fit(model: Model, module: Any, lessons: Lessons, options: Training) -> dict[str, Any]:
    """Train `module` in place, with gradients clipped at 1 and a rate that falls linearly to 0."""
    windows, size = lessons.train, options.batch_size
    steps = options.epochs * math.ceil(len(windows) / size)
    with model.placement.running(module, model.shape):
        before = _loss(module, lessons.held_out, size, model.device)
        torch.manual_seed(options.seed)
        adapted = None if options.lora is None else _with_adapters(module, options.lora)
        weights = [weight for weight in module.train().parameters() if weight.requires_grad]
        optimiser = torch.optim.AdamW(weights, lr=options.lr, weight_decay=0, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: 1 - step / steps)
        torch.manual_seed(options.seed)
        with torch.enable_grad(), progress(None, _LABEL, total=steps, unit="step") as bar:
            for epoch in range(options.epochs):
                order = torch.randperm(
                    len(windows), generator=torch.Generator().manual_seed(options.seed + epoch)
                )
                for batch in DataLoader(cast(Any, windows), size, sampler=order.tolist(), collate_fn=list):
                    module(**_collate(batch, model.device), use_cache=False).loss.backward()
                    torch.nn.utils.clip_grad_norm_(weights, 1)
                    optimiser.step()
                    schedule.step()
                    optimiser.zero_grad()
                    bar.update()
        if adapted is not None:
            adapted.merge_and_unload()
        after = _loss(module.eval(), lessons.held_out, size, model.device)
    return {"steps": steps, "loss_before": before, "loss_after": after}


def wrap(model: Model, module: Any, text: str) -> Model:
    tuned = load_like(model, module, tokenizer=model.tokenizer)
    tuned.name, tuned.revision = f"{model.name} fine-tuned on {text}", model.revision
    return tuned


def _with_adapters(module: Any, rank: int) -> Any:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it for GPT-2's Conv1D
        return get_peft_model(module, config)


def _collate(windows: list[list[int]], device: torch.device) -> dict[str, torch.Tensor]:
    """Padding is on the right, where no real token sees it, and has no label."""
    labels = upload(
        torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in windows], True, -100), device
    )
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


@torch.no_grad()
def _loss(module: Any, windows: list[list[int]], batch_size: int, device: torch.device) -> float:
    """The mean loss of a token, or NaN where the text was too short to hold some out."""
    total = count = 0
    for start in range(0, len(windows), batch_size):
        batch = windows[start : start + batch_size]
        tokens = sum(map(len, batch)) - len(batch)
        total = total + tokens * module(**_collate(batch, device), use_cache=False).loss
        count += tokens
    return float(total / count) if count else math.nan


@contextmanager
def _own_random_state(device: torch.device) -> Iterator[None]:
    """Dropout draws from the global generators, which a user's script has seeded for itself."""
    devices = [] if device.type == "cpu" else range(torch.accelerator.device_count())
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        yield
