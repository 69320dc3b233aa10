"""Fine-tune a copy of a model with transformers' trainer, in full or with LoRA."""

import copy
import math
import os
import random
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from workbench.bias.damage.running import fast_products
from workbench.errors import WorkbenchError, check_count
from workbench.inputs.corpus_tokens import tokenize_corpus
from workbench.models.hub import quiet_transformers
from workbench.models.loading import load_model
from workbench.models.model import Model, require_model
from workbench.progress import progress
from workbench.results.files import atomic_folder, check_target
from workbench.results.provenance import digest

_MARKER = "config.json"
_MOST_HELD_OUT = 64


@dataclass(frozen=True, kw_only=True)
class Training:
    """The options of `fine_tune`."""

    epochs: int = 3
    lr: float = 5e-5
    lora: int | None = None
    max_tokens: int | None = None
    context: int = 64
    batch_size: int = 4
    bos: bool = True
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
    texts: Any,
    *,
    epochs: int = 3,
    lr: float = 5e-5,
    lora: int | None = None,
    max_tokens: int | None = None,
    context: int = 64,
    batch_size: int = 4,
    bos: bool = True,
    seed: int = 0,
    path: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> Model:
    """A fine-tuned copy of the model. `texts` is a list, a file, a folder or `"hf:owner/name"`.

    The first `max_tokens` tokens are packed into windows of `context`, `batch_size` of which make a step.
    `lora` is the rank of adapters on every linear layer, which are merged afterwards; without it, all weights
    train. With `path`, the copy is also saved there as an ordinary transformers checkpoint.
    """
    options = Training(
        epochs=epochs,
        lr=lr,
        lora=lora,
        max_tokens=max_tokens,
        context=context,
        batch_size=batch_size,
        bos=bos,
        seed=seed,
    )
    if path is not None:
        check_target(path, overwrite=overwrite, marker=_MARKER)
    lessons = prepare_text(require_model(model), texts, options)
    module, _ = train(model, lessons, options)
    if path is not None:
        with atomic_folder(path, overwrite=overwrite, marker=_MARKER) as folder, quiet_transformers():
            module.save_pretrained(folder)
            if model.tokenizer is not None:
                model.tokenizer.save_pretrained(folder)
    return wrap(model, module, lessons.name)


def prepare_text(model: Model, texts: Any, options: Training) -> Lessons:
    """Documents joined by line breaks and cut into windows, each with a BOS. A tenth is held out."""
    if texts is None:
        raise WorkbenchError("Give the text to fine-tune on: a list of texts, a file or a folder.")
    text = tokenize_corpus(model, texts, bos=False, max_tokens=options.max_tokens)
    joint = [] if model.tokenizer is None else model.tokenize("\n")
    ids: list[int] = []
    for index in range(len(text)):
        ids += (joint if index and text.documents[index] != text.documents[index - 1] else []) + text.window(
            index
        )
    ids = ids[: options.max_tokens]
    lead = [text.bos_id] if options.bos and text.bos_id is not None else []
    step = min(options.context, model.context) - len(lead)
    windows = [lead + ids[start : start + step] for start in range(0, len(ids), step)]
    windows = [window for window in windows if len(window) > 1]
    if not windows:
        raise WorkbenchError(f"{text.name} has too few tokens to predict one from another. Give more text.")
    order = np.random.default_rng(options.seed).permutation(len(windows))
    held = min(len(windows) // 10, _MOST_HELD_OUT)
    return Lessons(text.name, [windows[at] for at in order[held:]], [windows[at] for at in order[:held]])


def train(model: Model, lessons: Lessons, options: Training) -> tuple[Any, dict[str, Any]]:
    """A trained plain transformers model, and a record of its training."""
    if torch.is_inference_mode_enabled():
        raise WorkbenchError("Fine-tuning needs gradients. Call this outside torch.inference_mode().")
    with _own_random_state(model.device), quiet_transformers(), tempfile.TemporaryDirectory() as scratch:
        module = plain_copy(model)
        before = _loss(module, lessons.held_out, options.batch_size)
        torch.manual_seed(options.seed)
        learner = module if options.lora is None else _with_adapters(module, options.lora)
        with torch.enable_grad(), fast_products(), progress(None, "Fine-tuning", unit="step") as bar:
            steps = _trainer(learner, lessons, options, scratch, bar).train().global_step
        module = (module if options.lora is None else learner.merge_and_unload()).to(model.device).eval()
        after = _loss(module, lessons.held_out, options.batch_size)
    module.zero_grad()
    if not all(weight.isfinite().all() for weight in module.parameters()):
        raise WorkbenchError("Fine-tuning diverged: some weights are NaN or infinite. Lower lr.")
    done = {"text": lessons.name, "data": digest(lessons.train), "tokens": sum(map(len, lessons.train))}
    return module, asdict(options) | done | {"steps": steps, "loss_before": before, "loss_after": after}


def wrap(model: Model, module: Any, text: str) -> Model:
    tuned = load_model(module, tokenizer=model.tokenizer, device=model.device, dtype=model.dtype)
    tuned.name, tuned.revision = f"{model.name} fine-tuned on {text}", model.revision
    return tuned


def plain_copy(model: Model) -> Any:
    """The transformers model inside the bridge, in at least float32 so that small updates count."""
    from transformers import AutoModelForCausalLM

    dtype = torch.promote_types(model.dtype, torch.float32)
    module = AutoModelForCausalLM.from_config(
        copy.deepcopy(model.config), dtype=dtype, attn_implementation="eager"
    )
    wrapped = model.bridge.original_model.named_parameters(remove_duplicate=False)
    weights = {name.replace("._original_component", ""): weight for name, weight in wrapped}
    with torch.no_grad():
        for name, weight in module.named_parameters():
            weight.copy_(weights[name])
        module = module.to(model.device).eval()
        ids = torch.arange(min(8, model.context), device=model.device)[None]
        ours, theirs = module(ids, use_cache=False).logits.float(), model(ids).float()
    if (ours - theirs).std() > (0.01 if dtype == model.dtype else 0.3) * theirs.std():
        raise WorkbenchError(
            "A hook or an edit to the bridge's weights is changing this model's output, and a fine-tuned "
            "copy would lose that. Fine-tune the model as it was loaded."
        )
    return module


def _with_adapters(module: Any, rank: int) -> Any:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it for GPT-2's Conv1D
        return get_peft_model(module, config)


def _trainer(learner: Any, lessons: Lessons, options: Training, folder: str, bar: Any) -> Any:
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    class Bar(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            bar.total = state.max_steps
            bar.update()

    arguments = TrainingArguments(
        output_dir=folder,
        num_train_epochs=options.epochs,
        learning_rate=options.lr,
        per_device_train_batch_size=options.batch_size,
        seed=options.seed,
        use_cpu=learner.device.type == "cpu",
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        remove_unused_columns=False,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or the batch would grow with the number of GPUs
    trainer = Trainer(
        learner, arguments, data_collator=_collate, train_dataset=lessons.train, callbacks=[Bar()]
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def _collate(windows: list[list[int]]) -> dict[str, torch.Tensor]:
    """Padding is on the right, where no real token sees it, and has no label."""
    labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in windows], True, -100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


@torch.no_grad()
def _loss(module: Any, windows: list[list[int]], batch_size: int) -> float:
    """The mean loss of a token, or NaN where the text was too short to hold some out."""
    total = count = 0.0
    for start in range(0, len(windows), batch_size):
        batch = {
            name: part.to(module.device)
            for name, part in _collate(windows[start : start + batch_size]).items()
        }
        tokens = int(batch["attention_mask"][:, 1:].sum())
        total, count = total + tokens * float(module(**batch, use_cache=False).loss), count + tokens
    return total / count if count else math.nan


@contextmanager
def _own_random_state(device: torch.device) -> Iterator[None]:
    """The trainer seeds every global generator, which would move those of a user's script."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else range(torch.accelerator.device_count())
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
