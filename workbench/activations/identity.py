"""Which model a store came from, down to a single weight."""

import hashlib
import itertools
from typing import Any

import torch
from torch import Tensor

from workbench.models.model import Model
from workbench.models.sites import AnyModel, root_of
from workbench.results.provenance import digest

_INTEGERS = {1: torch.uint8, 2: torch.int16}
_INCIDENTAL = ("transformers_version", "_name_or_path", "output_attentions", "use_cache")


def identify(model: AnyModel) -> dict[str, Any]:
    """`Model.identity` or its like for any module, with a checksum of every weight and of the layout."""
    root, hashed = root_of(model), hashlib.sha256()
    # A language model's buffers follow from its configuration, and some change as it runs.
    buffers = () if isinstance(model, Model) else root.buffers()
    for sums in [_sums(tensor) for tensor in itertools.chain(root.parameters(), buffers)]:
        hashed.update(sums.cpu().numpy().tobytes())
    config = getattr(model, "config", None)
    settings = config.to_dict() if config is not None and hasattr(config, "to_dict") else {}
    layout = digest(
        [
            sorted((key, str(value)) for key, value in settings.items() if key not in _INCIDENTAL),
            None
            if isinstance(model, Model)
            else [(type(m).__name__, m.extra_repr()) for m in root.modules()],
        ]
    )
    checksum = {"checksum": hashed.hexdigest()[:16], "layout": layout}
    if isinstance(model, Model):
        return model.identity | checksum
    dtype = str(next(root.parameters(), torch.empty(0)).dtype).removeprefix("torch.")
    plain = {"model": type(model).__name__, "revision": None, "weights": checksum["checksum"], "dtype": dtype}
    return plain | checksum


def _sums(tensor: Tensor) -> Tensor:
    """The bits as integers, summed along rows and along columns: exact, and the same on any device."""
    flat = tensor.detach().reshape(-1)
    bits = flat.view(_INTEGERS.get(tensor.element_size(), torch.int32))
    if tensor.ndim > 1 and tensor.numel():
        table = bits.view(len(tensor), -1)
        bits = torch.cat([table.sum(0, dtype=bits.dtype), table.sum(1, dtype=bits.dtype)])
    return bits
