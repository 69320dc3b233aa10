"""Hugging Face datasets, named as `hf:owner/name`, `hf:owner/name:subset` or `hf:owner/name:subset:split`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from workbench.errors import WorkbenchError

_SPELLING = "'hf:owner/name', 'hf:owner/name:subset' or 'hf:owner/name:subset:split'"


@dataclass(frozen=True)
class HubDataset:
    """A dataset's name. Nothing is fetched until `stream` or `subsets` is called."""

    name: str
    subset: str | None = None
    split: str | None = None

    def __str__(self) -> str:
        return f"hf:{self.name}:{self.subset or ''}:{self.split or ''}".rstrip(":")

    def stream(self) -> Any:
        """The rows of `split`; with no split, a mapping from each split's name to its rows."""
        import datasets

        with dataset_errors(self):
            return datasets.load_dataset(self.name, self.subset, split=self.split, streaming=True)

    def subsets(self) -> list["HubDataset"]:
        """The subset that was named, or else every one."""
        import datasets

        with dataset_errors(self):
            names = [self.subset] if self.subset else datasets.get_dataset_config_names(self.name)
        return [HubDataset(self.name, name, self.split) for name in names]


def hub_dataset(source: Any, *, subset: str | None = None, split: str | None = None) -> HubDataset | None:
    """The dataset that `source` names, or None. It may be a name, or the corpus that was read from one."""
    found = getattr(source, "hub_dataset", source)
    if isinstance(found, str) and found.startswith("hf:"):
        name, *within = found.removeprefix("hf:").split(":")
        if not name.strip() or len(within) > 2:
            raise WorkbenchError(f"{found[:100]!r} does not name a dataset. Write {_SPELLING}.")
        found = HubDataset(name, *(part or None for part in within))
    if not isinstance(found, HubDataset):
        return None
    for option, named, given in (("subset", found.subset, subset), ("split", found.split, split)):
        if named and given and named != given:
            raise WorkbenchError(
                f"{found} names the {option} {named!r}, and {option}= is {given!r}. Keep one."
            )
    return HubDataset(found.name, found.subset or subset, found.split or split)


@contextmanager
def dataset_errors(name: object) -> Iterator[None]:
    """Explain a failure to open a dataset, or to fetch its next rows."""
    try:
        yield
    except WorkbenchError:
        raise
    except Exception as error:  # datasets raises a different type for each cause
        raise WorkbenchError(
            f"Cannot read {name}: {' '.join(str(error).split())[:300].rstrip('.')}. Check its name, subset "
            f"and split, and your connection. A dataset is named as {_SPELLING}."
        ) from error
