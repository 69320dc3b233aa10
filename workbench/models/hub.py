"""Fetch from the Hugging Face hub or a folder, with errors that say what to do."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' loading messages, and restore its log level, which the bridge changes for good."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    # Not disable_progress_bar(), which would hide the hub's download bars as well.
    logging._tqdm_active = False
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging._tqdm_active = bars


def load_pretrained(loader: Any, name: str, **options: Any) -> Any:
    """`loader.from_pretrained`, without running a repository's own code."""
    from safetensors import SafetensorError

    if not os.path.isdir(name) and (os.path.isabs(name) or name.startswith(".") or os.path.exists(name)):
        raise WorkbenchError(f"{name} is not a folder. Give the folder that save_pretrained wrote.")
    try:
        with quiet_transformers():
            return loader.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise WorkbenchError(f"Cannot load {name!r}: {_cause(name, error)}") from error


def revision_of(name: str, revision: str | None) -> str | None:
    """The commit that a hub name resolved to; a folder has none."""
    from huggingface_hub import try_to_load_from_cache

    if os.path.isdir(name):
        return None
    cached = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(cached).parent.name if isinstance(cached, str) else revision


def _cause(name: str, error: Exception) -> str:
    text = " ".join(str(error).split())
    if "gated" in text:
        return "it is gated. Accept its terms on huggingface.co, then run `hf auth login`."
    if "model.safetensors" in text and ("no file named" in text or "does not appear" in text):
        return "it has no safetensors weights, and pickled ones are never read. Save it with save_pretrained."
    if os.path.isdir(name):
        return f"the folder is incomplete or damaged ({text[:200]}). Save or download it again."
    if "connect" in text.lower() or "offline" in text:
        return "it is not downloaded yet and huggingface.co did not send it. Check the name and the network."
    return f"{text[:200]} Check the name (such as 'openai-community/gpt2') and that you have access."
