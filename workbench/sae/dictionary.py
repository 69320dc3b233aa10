"""A sparse autoencoder as a result: its weights, where it belongs, and how its training went."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import safetensors.numpy
from jaxtyping import Float

from workbench.base.lineage import traced
from workbench.errors import WorkbenchError
from workbench.result import Columns, Result, result
from workbench.sae.metadata import FIT, PROCESSING, build_sae, in_stream
from workbench.show.charts import Figure, band, subplots
from workbench.show.page import Block, Picture

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.models.sites import AnyModel

CONFIG, WEIGHTS = "cfg.json", "sae_weights.safetensors"
_FOLDED = {
    "fold_value_biases": ("hook_v", "hook_z", "v.hook_out", "o.hook_in"),
    "fold_ln": ("ln1.hook_out", "ln2.hook_out", "ln_final.hook_out"),
}


@result("dictionary", "Sparse autoencoder")
class Dictionary(Result):
    """A sparse autoencoder that takes and gives raw activations h.

    Atom k's share of h is `encode(h)[..., k, None] * directions[k]`. `config` and `weights` are in
    SAELens's format, and `save` writes them so that `sae_lens.SAE.load_from_disk` opens the folder too.
    `trained_on` has hashes of the training data, if it was trained here.

    `to_frame()` has a row for each training step: its loss, unexplained variance, L0 and dead latents.
    """

    config: dict[str, Any]
    weights: dict[str, np.ndarray]
    log: pd.DataFrame
    trained_on: dict[str, np.ndarray] = field(default_factory=dict)

    _schema = (Columns("log", keys="step", measures="loss unexplained l0 dead"),)
    _unmeasured = ("config",)

    def __post_init__(self) -> None:
        for weight in self.weights.values():
            weight.flags.writeable = False

    @property
    def latents(self) -> int:
        return self.config["d_sae"]

    @property
    def width(self) -> int:
        return self.config["d_in"]

    @property
    def site(self) -> str | None:
        """Where in its model the dictionary belongs, if that is known."""
        name, head = (self.config["metadata"].get(key) for key in ("hook_name", "hook_head_index"))
        return name if name is None or head is None else f"{name}.h{head}"

    @cached_property
    def digest(self) -> str:
        """A hash of the weights. An atom's number means something only within one dictionary."""
        found = hashlib.sha256()
        for name in sorted(self.weights):
            found.update(np.ascontiguousarray(self.weights[name]).data)
        return found.hexdigest()[:16]

    @cached_property
    def sae(self) -> Any:
        """A `sae_lens.SAE` on the CPU. It is your own copy: changing it does not change the dictionary."""
        return build_sae(self.config, self.weights)

    @property
    def directions(self) -> Float[Tensor, "latents width"]:
        """The decoder's rows, in the units of h. It is your own copy."""
        return self._written(self._own("cpu").W_dec.detach().clone())

    def encode(self, h: Float[Tensor, "*rows width"]) -> Float[Tensor, "*rows latents"]:
        """Each atom's activation, in float32 on the device of `h`."""
        h = self._prepared(h)
        z = self._own(h.device).encode(h)
        # An SAE that rescales each row at run time scales its decoding back, so the code takes that factor.
        match self.config["normalize_activations"]:
            case "layer_norm":
                return z * h.std(-1, keepdim=True)
            case "constant_norm_rescale":
                return z * h.norm(dim=-1, keepdim=True) / self.width**0.5
        return z

    def reconstruct(self, h: Float[Tensor, "*rows width"]) -> Float[Tensor, "*rows width"]:
        """`h` as the dictionary rebuilds it, in float32."""
        seen = self._prepared(h)
        return h.float() + self._written(self._own(h.device)(seen) - seen)

    _hashed = ("digest", "config")  # in an edit

    @traced
    def applied(self, model: AnyModel, *, positions: Any = None, site: str | None = None) -> Any:
        """A `with` block in which the reconstruction takes the place of the site, where `edit_atoms` acts."""
        from workbench.models.given import module_to_edit
        from workbench.sae.runs import spliced

        return spliced(module_to_edit(model, site or self.site), self, positions=positions, site=site)

    def for_model(self, model: AnyModel) -> Dictionary:
        """The same dictionary, declared fit for a model such as a fine-tuned one, and converted for it."""
        from workbench.sae.attachment import declare_fit

        return declare_fit(model, self)

    @property
    def caveats(self) -> tuple[str, ...]:
        """What every result that rests on this dictionary has to repeat."""
        metadata, found = self.config["metadata"], []
        if first := metadata.get("workbench_made_for"):
            found.append(f"The dictionary was made for another model ({first}).")
        if longer := metadata.get("workbench_context"):
            found.append(
                f"The dictionary was trained on windows of {metadata['context_size']:,} tokens, and is used "
                f"on up to {longer:,}, as asked."
            )
        return tuple(found)

    @property
    def centres_input(self) -> bool:
        """Whether it was trained on a model with centred writing weights, whose stream has no row mean."""
        declared = bool(self._processing.get("center_writing_weights")) and in_stream(self.site)
        return self._fit.get("centred", declared)

    @property
    def _processing(self) -> dict[str, Any]:
        return self.config["metadata"].get(PROCESSING) or {}

    @property
    def _fit(self) -> dict[str, Any]:
        return self.config["metadata"].get(FIT) or {}

    def _with(self, **metadata: Any) -> Dictionary:
        """With other metadata. The weights, and what was built from them, are shared."""
        changed = replace(self, config=self.config | {"metadata": self.config["metadata"] | metadata})
        vars(changed).update(digest=self.digest, _copies=self._copies)
        return changed

    def _screen(self, atoms: Sequence[int]) -> Dictionary | None:
        """A small dictionary that starts with these atoms, in which each is active wherever it is here.

        An atom among the top k of all latents is among the top k of any subset. The subset's size balances
        its own cost against that of the rows that it lets through.
        """
        if self.config["architecture"] not in ("standard", "gated", "jumprelu", "topk"):
            return None
        size = math.isqrt(self.latents * self.config.get("k", 0) * len(atoms))
        columns = [*atoms, *np.setdiff1d(np.arange(self.latents), atoms)[:size]]
        if 4 * len(columns) > self.latents:
            return None
        weights = {
            name: weight if name == "b_dec" else weight.take(columns, int(name == "W_enc"))
            for name, weight in self.weights.items()
        }
        return replace(self, config=self.config | {"d_sae": len(columns)}, weights=weights)

    def _fitted(self, name: str, default: float, like: Tensor) -> Tensor | float:
        from workbench.runtime.kernels import upload

        return upload(self._fit[name], like.device, like.dtype) if name in self._fit else default

    def _written(self, change: Tensor) -> Tensor:
        """A change of the prepared state, as one of h. What reads a folded LayerNorm is blind to the mean."""
        if "scale" not in self._fit:
            return change
        change = change - change.mean(-1, keepdim=True) if self.centres_input else change
        return change * self._fitted("scale", 1.0, change)

    def _prepared(self, h: Tensor) -> Tensor:
        """`h` as the model that the dictionary was trained on gave it, with its weights processed."""
        if h.shape[-1:] != (self.width,):
            raise WorkbenchError(
                f"This dictionary takes activations of width {self.width}, not of shape {list(h.shape)}. "
                "Use the site that it was trained on, with any heads flattened into one axis."
            )
        name = self.config["metadata"].get("hook_name") or ""
        for option, sites in () if self._fit else _FOLDED.items():
            if self._processing.get(option) and name.endswith(sites):
                raise WorkbenchError(
                    f"This SAE was trained with {option}=True, and converting {name} for it takes the "
                    "model's weights. Use dictionary.for_model(model) in its place."
                )
        h = h.float()
        if "shift" in self._fit:
            h = (h - self._fitted("shift", 0.0, h)) / self._fitted("scale", 1.0, h)
        return h - h.mean(-1, keepdim=True) if self.centres_input else h

    @cached_property
    def _copies(self) -> dict[str, Any]:
        return {}

    def _own(self, device: Any) -> Any:
        if str(device) not in self._copies:
            sae = build_sae(self.config, self.weights, device).requires_grad_(False)
            sae.turn_off_forward_pass_hook_z_reshaping()
            self._copies[str(device)] = sae
        return self._copies[str(device)]

    def plot(self) -> Figure:
        """The training curves."""
        if self.log.empty:
            raise WorkbenchError(
                "This dictionary came without a training log. Try wb.evaluate_sae(...).plot()."
            )
        figure, axes = subplots(1, 3, size=(8, 2.6))
        labels = {"unexplained": "unexplained variance", "l0": "active latents (L0)", "dead": "dead latents"}
        shown = self.log.iloc[:: 1 + len(self.log) // 1000]
        for panel, (column, label) in zip(axes, labels.items(), strict=True):
            band(panel, shown["step"], shown[column], style="-")
            panel.set(xlabel="step", ylabel=label, ylim=(0, 1.08 * shown[column].max() or 1))
        return figure

    def _lines(self) -> list[str]:
        name = self.config["metadata"].get("training_architecture") or self.config["architecture"]
        place = f" at {self.site}" if self.site else ""
        lines = [
            f"A {name} dictionary of {self.latents:,} atoms for activations of width {self.width}{place}."
        ]
        if not self.log.empty:
            last = self.log.tail(10)
            scaled = "standardised " if self.provenance["options"].get("normalize") == "standardize" else ""
            lines.append(
                f"After {len(self.log):,} steps it explains {1 - last['unexplained'].mean():.1%} of the "
                f"variance of its {scaled}training batches, with {last['l0'].mean():.1f} atoms active a row "
                f"and {last['dead'].iloc[-1]:,.0f} dead."
            )
        return lines

    def _blocks(self) -> list[Block]:
        return [] if self.log.empty else [Picture(self.plot(), "Measured on each training batch.")]

    def _write_extras(self, folder: Path) -> None:
        (folder / CONFIG).write_text(json.dumps(self.config, indent=1), encoding="utf-8")
        (folder / WEIGHTS).write_bytes(safetensors.numpy.save(self.weights))
