"""Whether a dictionary fits a model, and at which site and positions it applies."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.activations.store import Store
from workbench.atoms.dictionary import Dictionary
from workbench.atoms.lens import load_sae
from workbench.errors import WorkbenchError, check_count, warn
from workbench.models.hooks import Positions, as_positions
from workbench.models.identity import identify as module_identity
from workbench.models.model import Model
from workbench.models.sites import AnyModel, Site, resolve_site
from workbench.results.provenance import provenance

# The sites whose values each of transformer-lens's weight processings changes beyond our undoing.
_CHANGED_BY = {
    "fold_ln": ("ln1.hook_out", "ln2.hook_out", "ln_final.hook_out"),
    "fold_value_biases": ("attn.hook_v", "attn.hook_z"),
    "refactor_factored_attn_matrices": ("attn.hook_q", "attn.hook_k", "attn.hook_v", "attn.hook_z"),
}
_ALIASES = {"gpt2-small": "gpt2", "mistral-7b": "mistral-7b-v0.1"}


@dataclass(frozen=True, eq=False)
class Placement:
    """A dictionary on a model. It applies at `positions` or, without them, from position `skip` on."""

    model: AnyModel
    dictionary: Dictionary
    site: Site
    positions: list[int] | None
    skip: int

    @property
    def context(self) -> int | None:
        """The window that the dictionary was trained on. Past it lie positions that it has never seen."""
        trained = self.dictionary.config["metadata"].get("context_size")
        return min(trained, self.model.context) if trained and isinstance(self.model, Model) else None

    def located(self) -> Dictionary:
        """The dictionary, with this site on record if it had none."""
        config = self.dictionary.config
        metadata = config["metadata"] | {"hook_name": self.dictionary.site or self.site.name}
        return replace(self.dictionary, config=config | {"metadata": metadata})

    def rows(self, x: Tensor) -> Float[Tensor, "*rows width"]:
        return as_rows(x, self.dictionary.width, self.site.name, isinstance(self.model, Model))

    def chosen(
        self, tokens: Int[Tensor, "batch position"], lengths: Int[Tensor, " batch"]
    ) -> Bool[Tensor, "batch position"]:
        """Where the dictionary applies in a batch that is padded on the right."""
        at, ends = torch.arange(tokens.shape[1], device=tokens.device), lengths[:, None]
        if self.positions is not None:
            wanted = torch.tensor(self.positions, device=tokens.device)
            return (at < ends) & (torch.isin(at, wanted) | torch.isin(at - ends, wanted))
        chosen = (at < ends) & (at >= self.skip)
        bos = getattr(getattr(self.model, "tokenizer", None), "bos_token_id", None)
        return chosen & (tokens != bos) if self.skip and bos is not None else chosen

    def provenance(
        self, data: str | None, options: dict[str, Any], seed: int | None = None
    ) -> dict[str, Any]:
        where = {"site": self.site.name, "positions": self.positions, "skip": self.skip}
        about = {"dictionary": self.dictionary.digest, **where, **options}
        return provenance(model_identity(self.model), data=data, options=about, seed=seed)


def place(
    model: AnyModel, dictionary: Any, site: str | None = None, positions: Positions = None
) -> Placement:
    """Refuse a dictionary that was made for another model, site or weight processing."""
    dictionary = load_sae(dictionary)
    metadata, name = dictionary.config["metadata"], site or dictionary.site
    if name is None:
        raise WorkbenchError(
            "This dictionary does not say which site it is for. Name it with site= (--site)."
        )
    if hasattr(model, "save_pretrained") and name.startswith("blocks.") and "hook_" in name:
        raise WorkbenchError("This is a plain transformers model. Pass wb.load_model(model) in its place.")
    if isinstance(model, Model) or metadata.get("workbench_model"):
        check_model(model_identity(model), metadata)
    found = resolve_site(model, name)
    if site and dictionary.site and not same_stream(model, site, dictionary.site):
        raise WorkbenchError(
            f"This dictionary was trained at {dictionary.site}, not at {site}. Leave out site=."
        )
    if isinstance(model, Model):
        _check_processing(model, dictionary, found)
    trained = metadata.get("workbench_rows") or {}
    skip = int(isinstance(model, Model)) if trained.get("skip") is None else trained["skip"]
    positions = trained.get("positions") if positions is None else positions
    return Placement(model, dictionary, found, as_positions(positions), skip)


def window_notes(dictionary: Any, longest: int) -> tuple[str, ...]:
    """Warn of input that runs past the window on which a dictionary was trained."""
    trained = (
        dictionary.config["metadata"].get("context_size") if isinstance(dictionary, Dictionary) else None
    )
    if not trained or longest <= trained:
        return ()
    note = (
        f"The input has up to {longest:,} tokens, and the dictionary was trained on windows of {trained:,}. "
        "Its atoms can be far off at the later positions."
    )
    warn(note)
    return (note,)


def check_origin(model: AnyModel, store: Store) -> None:
    if store.provenance["weights"] != model_identity(model)["weights"]:
        made = f"{store.provenance['model']} in {store.provenance['dtype']}"
        raise WorkbenchError(f"This store came from other weights ({made}). Cache the text with this model.")


def check_store(at: Placement, store: Store) -> str:
    """The store's name for the dictionary's site, once it is known to come from this model."""
    check_origin(at.model, store)
    same = [name for name in store.sites if _stream(resolve_site(at.model, name)) == _stream(at.site)]
    return store.site(same[0] if same else at.site.name)


def as_rows(x: Tensor, width: int, site: str, by_token: bool) -> Float[Tensor, "*rows width"]:
    """`x` with the trailing axes that make up one row of `width`, such as heads, flattened."""
    starts = [2] if by_token else range(x.ndim - 1, -1, -1)
    for start in starts:
        if math.prod(x.shape[start:]) == width:
            return x.flatten(start)
    raise WorkbenchError(
        f"The dictionary has width {width}, and {site} has the shape {list(x.shape)}. "
        "It was made for another site or model."
    )


def as_atoms(atoms: Any, latents: int) -> list[int]:
    """A checked list of distinct atom numbers, from one number or any sequence of them."""
    atoms = atoms.tolist() if hasattr(atoms, "tolist") else atoms
    listed = list(atoms) if isinstance(atoms, list | tuple | range | set) else [atoms]
    if not listed:
        raise WorkbenchError("atoms is empty. Name at least one atom.")
    for atom in listed:
        check_count("Each atom", atom, 0)
        if atom >= latents:
            raise WorkbenchError(f"There is no atom {atom}: this dictionary has atoms 0 to {latents - 1}.")
    return list(dict.fromkeys(map(int, listed)))


def tensor_digest(tensors: Tensor | Sequence[Tensor]) -> str:
    """A hash of the shapes and the float32 values."""
    digest = hashlib.sha256()
    for tensor in [tensors] if isinstance(tensors, Tensor) else tensors:
        digest.update(str(tuple(tensor.shape)).encode())
        for part in torch.atleast_1d(tensor.detach()).split(16_384):
            digest.update(part.cpu().float().contiguous().numpy().tobytes())
    return digest.hexdigest()[:16]


def model_identity(model: AnyModel) -> dict[str, Any]:
    return model.identity if isinstance(model, Model) else module_identity(model)


def same_stream(model: AnyModel, first: str, second: str) -> bool:
    return _stream(resolve_site(model, first)) == _stream(resolve_site(model, second))


def _stream(site: Site) -> tuple[int | None, str]:
    """What leaves one block is what enters the next."""
    if site.kind == "hook_resid_post" and site.layer is not None:
        return site.layer + 1, "hook_resid_pre"
    return site.layer, site.kind or site.name


def _short(name: str) -> str:
    last = name.rstrip("/").rsplit("/", 1)[-1].lower()
    return _ALIASES.get(last, last)


def check_model(present: dict[str, Any], metadata: dict[str, Any]) -> None:
    """Weights decide where we know them at this precision; otherwise the name does."""
    name, known = metadata.get("model_name"), metadata.get("workbench_model") or {}
    fits = name is None or _short(name) == _short(present["model"])
    pinned = fits and known.get("revision") is not None and known["revision"] == present["revision"]
    if known.get("dtype") == present["dtype"] and not pinned:
        fits = known["weights"] == present["weights"]
    if not fits:
        other = (
            f"other weights of {name}" if name == present["model"] else f"{name}, not for {present['model']}"
        )
        raise WorkbenchError(
            f"This dictionary was made for {other}. Load that model; or, to use it here all the same, "
            "pass dictionary.for_model(model) and check the fit with wb.evaluate_sae."
        )


def _check_processing(model: Model, dictionary: Dictionary, site: Site) -> None:
    processing = dictionary.config["metadata"].get("model_from_pretrained_kwargs") or {}
    changes = [name for name, kinds in _CHANGED_BY.items() if processing.get(name) and site.kind in kinds]
    # Centring the stream is invisible to LayerNorm, so it can be done to the SAE's input instead.
    if dictionary.centres_input and not model.anatomy.final_norm.centred:
        changes.append("center_writing_weights")
    if changes:
        raise WorkbenchError(
            f"This SAE was trained on a model loaded with {changes[0]}=True, which changes {site.name} in a "
            "way that cannot be undone exactly. Use an SAE that was trained on the unprocessed model."
        )
