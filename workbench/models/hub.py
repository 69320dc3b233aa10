"""Fetch from the Hugging Face hub or a folder, with errors that say what to do."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from workbench.base.files import disk_error, finish_saving
from workbench.errors import WorkbenchError

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)
_NETWORK_ERRORS = {"LocalEntryNotFoundError", "TransportError", "HfHubHTTPError"}
_REFUSALS = {"RepositoryNotFoundError", "RevisionNotFoundError"}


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
    if not os.path.isdir(name) and (os.path.isabs(name) or name.startswith(".") or os.path.exists(name)):
        raise WorkbenchError(f"{name} is not a folder. Give the folder that save_pretrained wrote.")
    if os.path.isdir(name):
        finish_saving(Path(name))
    try:
        with quiet_transformers(), _no_conversion():
            return _fetch(loader, name, options)
    except Exception as error:  # the hub's client, tokenizers and safetensors each have types of their own
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            raise
        raise WorkbenchError(f"Cannot load {name!r}: {_cause(name, error)}") from error


def revision_of(name: str, revision: str | None) -> str | None:
    """The commit that a hub name resolved to; a folder has none."""
    from huggingface_hub import try_to_load_from_cache

    if os.path.isdir(name):
        return None
    found = (
        try_to_load_from_cache(name, file, revision=revision)
        for file in ("config.json", "adapter_config.json")
    )
    return next((Path(cached).parent.name for cached in found if isinstance(cached, str)), revision)


def _fetch(loader: Any, name: str, options: dict[str, Any]) -> Any:
    """A model that was downloaded before loads whatever is wrong with the network now."""
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:
        if _kinds(error) & _NETWORK_ERRORS and not _kinds(error) & _REFUSALS:
            with suppress(OSError, ValueError):
                return loader.from_pretrained(
                    name, trust_remote_code=False, **options | {"local_files_only": True}
                )
        raise


@contextmanager
def _no_conversion() -> Iterator[None]:
    """Given only pickled weights, transformers would ask a web service to convert the model."""
    switch = "DISABLE_SAFETENSORS_CONVERSION"
    before = os.environ.get(switch)
    os.environ[switch] = "1"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(switch, None)
        else:
            os.environ[switch] = before


def _chain(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def _kinds(error: Exception) -> set[str]:
    return {kind.__name__ for link in _chain(error) for kind in type(link).__mro__}


def _cause(name: str, error: Exception) -> str:
    """transformers wraps most errors in a long OSError, so the cause is read from what it wrapped."""
    text, kinds = " ".join(str(error).split()), _kinds(error)
    if isinstance(error, WorkbenchError):
        return text
    refusals = [cause for cause in map(disk_error, _chain(error)) if cause and cause.errno in _DISK_ERRORS]
    if "GatedRepoError" in kinds:
        return "it is gated. Accept its terms on huggingface.co, then run `hf auth login`."
    if "RepositoryNotFoundError" in kinds or "HFValidationError" in kinds:
        return (
            "there is no such folder, and no such model on the hub. Check the name (such as "
            "'openai-community/gpt2'); for a private model, run `hf auth login`."
        )
    if "RevisionNotFoundError" in kinds:
        return "it has no such revision. Give one of its branches, tags or commits."
    if refusals and os.path.isdir(name):
        return f"its files cannot be read ({refusals[0].strerror}). Ask for access."
    if refusals:
        return f"the download cannot be kept ({refusals[0].strerror}). Set HF_HOME to another folder."
    if "model.safetensors" in text and ("no file named" in text or "does not appear" in text):
        return (
            "it has no safetensors weights, and pickled ones are never read. Save it with save_pretrained."
            if os.path.isdir(name)
            else "it has no safetensors weights, or the hub could not be reached to fetch them. Pickled ones "
            "are never read: load those with transformers yourself, and pass the model."
        )
    if "allocate" in text or "out of memory" in text:
        return f"it does not fit in memory ({text[:200]}). Use dtype='bfloat16', or a smaller model."
    if "trust_remote_code" in text or "does not recognize this architecture" in text:
        return "its architecture is not built into transformers, and a repository's own code is never run."
    if os.path.isdir(name):
        return f"the folder is incomplete or damaged ({text[:200]}). Save or download it again."
    if kinds & _NETWORK_ERRORS or "connect" in text.lower():
        return (
            "it is not downloaded yet, and the hub did not send it. Check the name, the network and "
            "HF_HUB_OFFLINE, or give a folder."
        )
    return f"{text[:200]} Check the name (such as 'openai-community/gpt2') and that you have access."


def save_weights(module: Any, folder: Path) -> None:
    """`save_pretrained`, which by itself writes nothing in any process of a group but the first."""
    module.should_save_on_this_rank = bool
    try:
        module.save_pretrained(folder)
    finally:
        del module.should_save_on_this_rank
