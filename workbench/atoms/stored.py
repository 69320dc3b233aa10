"""The rows of an activation store to which a dictionary applies."""

from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.activations.store import Store
from workbench.atoms.dictionary import Dictionary
from workbench.atoms.passages import Windows
from workbench.atoms.placement import stream_name
from workbench.atoms.reach import reach_of
from workbench.errors import WorkbenchError
from workbench.models.sites import node_site, split_head


class StoredRows:
    """`kept` marks them among the rows of `index`. `bos` says whether the text should start with one."""

    def __init__(self, store: Store, dictionary: Dictionary, site: str | None, bos: bool | None) -> None:
        self.store, self.index, self.windows = store, store.index(), Windows.of(store)
        self.site, self.head = _held_site(store, dictionary, site)
        metadata, bos_id = dictionary.config["metadata"], self.windows.bos_id
        if metadata.get("exclude_special_tokens") is True and "special" not in dictionary._fit:
            raise WorkbenchError(
                "This dictionary leaves out special tokens, and a store does not say which they are. Pass "
                "dictionary.for_model(model)."
            )
        had = store.window(0)[0] == bos_id
        if bos_id is not None and bos == (not had) and bos != store.provenance["options"].get("bos"):
            raise WorkbenchError(
                f"This store was cached with bos={had}, and the dictionary was trained with bos={bos}. Cache "
                f"the text with bos={bos}; or, to use this store all the same, pass bos={had}."
            )
        at, tokens = (torch.tensor(self.index[name].to_numpy()) for name in ("position", "token"))
        ends = torch.from_numpy(self.windows.lengths[self.index["window"]])
        special, by_token = dictionary._fit.get("special", ()), bool(tokens[0] >= 0)
        reach = reach_of(metadata, by_token=by_token, limit=None, bos_id=bos_id, special=special)
        late = (at >= (reach.window or np.inf)).numpy()
        self.kept: Bool[np.ndarray, " row"] = reach.applies(at, ends, tokens).numpy() & ~late
        self.notes = [
            f"{late.sum():,} rows of the store lie past the {reach.window} tokens of the dictionary's "
            "training windows, and are left out. context= keeps them."
        ] * bool(late.any())
        if not self.kept.any():
            raise WorkbenchError("This store has no row at which the dictionary applies. Cache longer text.")

    def chunks(self) -> Iterator[tuple[Float[Tensor, "rows width"], np.ndarray]]:
        """The kept rows of each shard, with their numbers."""
        start = 0
        for chunk in self.store.chunks(self.site):
            within = np.flatnonzero(self.kept[start : start + len(chunk)])
            yield (chunk if self.head is None else chunk[:, self.head]).flatten(1)[within], start + within
            start += len(chunk)


def _held_site(store: Store, dictionary: Dictionary, site: str | None) -> tuple[str, int | None]:
    """The store's name for the dictionary's site and, if it holds all the heads there, the one to take."""
    name = dictionary._fit.get("site") or dictionary.site or site
    if name is None:
        return store.site(), None
    held, name = {stream_name(each): each for each in store.sites}, node_site(name)
    for wanted, head in ((name, None), split_head(name)):
        if stream_name(wanted) in held:
            return held[stream_name(wanted)], head
    raise WorkbenchError(
        f"The dictionary is for {name}, and this store holds {', '.join(store.sites[:6])}. Cache that site; "
        "or, if it is one of these by another name, pass dictionary.for_model(model)."
    )
