"""Whether a dictionary fits a model, and at which site and tokens it applies."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.activations.store import Store
from workbench.errors import WorkbenchError, check_count
from workbench.inputs.prompts import EncodedPrompt, chosen_tokens, wants_bos
from workbench.models.edits import among
from workbench.models.given import model_for
from workbench.models.hooks import Positions, as_positions
from workbench.models.identity import identify as module_identity
from workbench.models.identity import identify_like, same_weights
from workbench.models.model import Model
from workbench.models.points import EMBED, FINAL, Site
from workbench.models.sites import EMBEDDING_MODULE, AnyModel, resolve_site, split_head
from workbench.models.token_batch import pad, real_tokens
from workbench.results.provenance import provenance
from workbench.runtime.memory import HOST
from workbench.sae.metadata import FIT, in_stream

if TYPE_CHECKING:
    from workbench.sae.dictionary import Dictionary

_ENDLESS = 2**31


@dataclass(frozen=True, eq=False, kw_only=True)
class Reach:
    """At `positions` or, without them, from `skip` on within `span`, where the token is not `excluded`.

    `window` is the most tokens that an input may have, where the model itself would take more.
    """

    positions: list[int] | None
    skip: int
    span: range
    excluded: list[int]
    window: int | None

    def applies(
        self, at: Int[Tensor, "*#rows"], ends: Int[Tensor, "*#rows"], tokens: Int[Tensor, "*rows"]
    ) -> Bool[Tensor, "*rows"]:
        """For tokens at the positions `at` of inputs that have `ends` tokens."""
        if self.positions is not None:
            return chosen_tokens(at, ends, None, self.positions, 0)
        span = self.span
        inside = (at >= max(self.skip, span.start)) & (at < span.stop) & ((at - span.start) % span.step == 0)
        return inside & ~among(tokens, self.excluded)

    def chosen_in(
        self, prompts: Sequence[EncodedPrompt], *, template: bool
    ) -> Bool[Tensor, "batch position"]:
        """Where it applies, on the host. Without `template`, a chat's template is skipped like a BOS."""
        (tokens, lengths), at = pad(prompts, HOST), pad([prompt.places for prompt in prompts], HOST)[0]
        self.check_length(int(at.max()) + 1)
        ends = lengths.new_tensor([min(prompt.end, len(prompt)) for prompt in prompts])[:, None]
        found = real_tokens(tokens, lengths).bool() & self.applies(at, ends, tokens)
        if self.skip and self.positions is None and not template:
            found &= pad([prompt.marked for prompt in prompts], HOST)[0] >= 0
        return found

    def check_length(self, longest: int) -> None:
        if self.window is not None and longest > self.window:
            raise WorkbenchError(
                f"The input has {longest:,} tokens, and the dictionary was trained on windows of "
                f"{self.window:,}, past which its atoms can be far off. Shorten the input, or have text "
                f"cut with context={self.window}. To use it there all the same, load it with "
                f"wb.load_sae(dictionary, context={longest}) (--context)."
            )


def reach_of(
    metadata: dict[str, Any],
    positions: Positions = None,
    *,
    by_token: bool,
    limit: int | None,
    bos_id: int | None,
    special: Iterable[int] = (),
) -> Reach:
    """From SAELens's metadata and ours. `limit` is the model's context, and `special` its special tokens."""
    trained, window = metadata.get("workbench_rows") or {}, window_of(metadata)
    cut = slice(*metadata.get("seqpos_slice") or [None])
    excluded = metadata.get("exclude_special_tokens") or []
    skip = trained.get("skip")
    if skip is None:  # with or without a BOS, the first token's state is far larger than any other
        skip = int(by_token or bool(excluded) or cut != slice(None))
    return Reach(
        positions=as_positions(trained.get("positions") if positions is None else positions),
        skip=skip,
        span=range(window or limit or _ENDLESS)[cut],
        excluded=[*(special if excluded is True else excluded), *([] if bos_id is None else [bos_id][:skip])],
        window=window if window and window < (limit or _ENDLESS) else None,
    )


def window_of(metadata: dict[str, Any]) -> int | None:
    """The length of the training windows, or the greater one that the user has asked for."""
    return metadata.get("workbench_context") or metadata.get("context_size")


# The sites whose values these weight processings of transformer-lens change, and which we do not convert.
_CHANGED_BY = {
    "center_writing_weights": ("attn.hook_result",),
    "fold_value_biases": ("attn.hook_result",),
    "refactor_factored_attn_matrices": ("attn.hook_q", "attn.hook_k", "attn.hook_v", "attn.hook_z"),
}
_ALIASES = {"gpt2-small": "gpt2", "mistral-7b": "mistral-7b-v0.1"}


@dataclass(frozen=True, eq=False, kw_only=True)
class Attachment(Reach):
    """A dictionary on a model. `bos` says whether text is to start with one."""

    model: AnyModel
    dictionary: Dictionary
    site: Site
    bos: bool

    @property
    def context(self) -> int | None:
        """The length of the windows into which text is cut for this dictionary."""
        trained = window_of(self.dictionary.config["metadata"])
        return min(trained, self.model.context) if trained and isinstance(self.model, Model) else None

    def located(self) -> Dictionary:
        """The dictionary, with this site on record if it had none."""
        return self.dictionary if self.dictionary.site else self.dictionary._with(**hook_of(self.site.name))

    def rows(self, x: Tensor) -> Float[Tensor, "*rows width"]:
        return as_rows(x, self.dictionary.width, self.site.name, isinstance(self.model, Model))

    def provenance(
        self, data: str | None, options: dict[str, Any], seed: int | None = None
    ) -> dict[str, Any]:
        where = {"site": self.site.name, "positions": self.positions, "skip": self.skip}
        about = {"dictionary": self.dictionary.digest, **where, **options}
        return provenance(model_identity(self.model), data=data, options=about, seed=seed)


def place(
    model: AnyModel,
    dictionary: Dictionary,
    site: str | None = None,
    positions: Positions = None,
    *,
    bos: bool | None = None,
) -> Attachment:
    """Fit a dictionary to a model as it was trained, or refuse one made for another model or site."""
    metadata, name = dictionary.config["metadata"], site or dictionary.site
    if name is None:
        raise WorkbenchError(
            "This dictionary does not say which site it is for. Name it with site= (--site)."
        )
    if isinstance(model, Model) or metadata.get("workbench_model"):
        check_model(identify_like(model, metadata.get("workbench_model") or {}), metadata)
    found, own = resolve_site(model, name), resolve_site(model, dictionary.site or name)
    if own.head is not None and found.head is None:
        found = resolve_site(model, f"{found.name}.h{own.head}") if found.kind == own.kind else found
    if not same_stream(model, found.name, own.name):
        raise WorkbenchError(
            f"This dictionary was trained at {dictionary.site}, not at {site}. Leave out site=."
        )
    if not site and EMBEDDING_MODULE.fullmatch(name) and _scales_embedding(model):
        raise WorkbenchError(
            f"This model scales its embeddings, and whether the output of {name} has that scale depends on "
            "the version of transformers, which the dictionary does not record. If it was trained on the "
            "scaled ones, pass site='hook_embed'."
        )
    dictionary = _converted(model, dictionary, own)
    return Attachment(
        **vars(reach_on(model, metadata, positions)),
        model=model,
        dictionary=dictionary,
        site=found,
        bos=wants_bos(getattr(model, "tokenizer", None), trained_bos(model, dictionary, bos)),
    )


def declare_fit(model: AnyModel, dictionary: Dictionary) -> Dictionary:
    model = model_for(declare_fit, "model", {"model": model, "dictionary": dictionary})
    metadata, identity = dictionary.config["metadata"], model_identity(model)
    first = metadata.get("model_name") or "not named"
    with suppress(WorkbenchError):
        check_model(identify_like(model, metadata.get("workbench_model") or {}), metadata)
        first = None
    first = metadata.get("workbench_made_for") or first
    declared = dictionary._with(
        model_name=identity["model"], workbench_model=identity, workbench_made_for=first
    )
    return _converted(model, declared, resolve_site(model, declared.site)) if declared.site else declared


def reach_on(model: AnyModel, metadata: dict[str, Any], positions: Positions = None) -> Reach:
    by_token, tokenizer = isinstance(model, Model), getattr(model, "tokenizer", None)
    limit = model.context if isinstance(model, Model) else None
    bos_id, special = getattr(tokenizer, "bos_token_id", None), _special_tokens(model)
    return reach_of(metadata, positions, by_token=by_token, limit=limit, bos_id=bos_id, special=special)


def trained_bos(model: AnyModel | None, dictionary: Dictionary, asked: bool | None) -> bool | None:
    """Whether text is to start with a BOS: as asked, or else as in training. None where neither says."""
    metadata, tokenizer = dictionary.config["metadata"], getattr(model, "tokenizer", None)
    if asked is not None:
        return asked
    if metadata.get("workbench_tokenizer_bos") and tokenizer is not None:
        return tokenizer.encode("a")[0] == tokenizer.bos_token_id
    return metadata.get("prepend_bos")


def hook_of(site: str | None) -> dict[str, Any]:
    """A site in SAELens's metadata, which names a single head apart."""
    name, head = split_head(site) if site else (None, None)
    return {"hook_name": name} | ({} if head is None else {"hook_head_index": head})


def check_origin(model: AnyModel, store: Store) -> None:
    if not same_weights(model, store.provenance):
        made = f"{store.provenance['model']} in {store.provenance['dtype']}"
        raise WorkbenchError(f"This store came from other weights ({made}). Cache the text with this model.")
    if store.provenance.get("edits") != model_identity(model).get("edits"):
        raise WorkbenchError(
            "This store was cached under other edits than the model has now. Make both calls inside the same "
            "`with` block, or both outside it."
        )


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
    names = {stream_name(resolve_site(model, name).name) for name in (first, second)}
    if isinstance(model, Model) and names == {EMBED, "blocks.0.hook_resid_pre"}:
        return model.anatomy.learned_positions is None
    return len(names) == 1


def stream_name(site: str) -> str:
    """What leaves one block is what enters the next."""
    leaving = re.fullmatch(r"blocks\.(\d+)\.hook_resid_post", site)
    return f"blocks.{int(leaving[1]) + 1}.hook_resid_pre" if leaving else site


def _short(name: str) -> str:
    last = name.rstrip("/").rsplit("/", 1)[-1].lower()
    return _ALIASES.get(last, last)


_ALL_THE_SAME = "dictionary.for_model(model) and check the fit with wb.evaluate_sae"


def check_model(present: dict[str, Any], metadata: dict[str, Any], fix: str = _ALL_THE_SAME) -> None:
    """Weights decide where we know them at this precision; otherwise the name does."""
    name, known = metadata.get("model_name"), metadata.get("workbench_model") or {}
    fits = name is None or _short(name) == _short(present["model"])
    pinned = fits and known.get("revision") is not None and known["revision"] == present["revision"]
    # A store and a dictionary of different releases have hashes of different kinds.
    if (
        known.get("dtype") == present["dtype"]
        and len(known["weights"]) == len(present["weights"])
        and not pinned
    ):
        fits = known["weights"] == present["weights"]
    if not fits:
        other = (
            f"other weights of {name}" if name == present["model"] else f"{name}, not for {present['model']}"
        )
        raise WorkbenchError(
            f"This dictionary was made for {other}. Load that model; or, to use it here all the same, "
            f"pass {fix}."
        )


def _special_tokens(model: AnyModel) -> list[int]:
    """Those that SAELens's `exclude_special_tokens=True` leaves out."""
    owner = getattr(model, "tokenizer", None) or getattr(model, "config", None)
    ids = (getattr(owner, f"{role}_token_id", None) for role in ("bos", "eos", "pad", "sep", "decoder_start"))
    return sorted({int(token) for each in ids if each is not None for token in torch.tensor(each).flatten()})


def _scales_embedding(model: AnyModel) -> bool:
    return isinstance(model, Model) and hasattr(model.anatomy.embedding, "embed_scale")


def _converted(model: AnyModel, dictionary: Dictionary, site: Site) -> Dictionary:
    """The dictionary with all that it needs to know of the model, so that it takes raw activations."""
    if not isinstance(model, Model):
        return dictionary
    fit = _processed(model, dictionary._processing, site) if dictionary._processing else {}
    if dictionary.site not in (None, site.name):
        fit["site"] = site.name
    if dictionary.config["metadata"].get("exclude_special_tokens") is True:
        fit["special"] = _special_tokens(model)
    return dictionary if fit == dictionary._fit else dictionary._with(**{FIT: fit})


def _processed(model: Model, processing: dict[str, Any], site: Site) -> dict[str, Any]:
    """With its weights processed, the model has (h - shift) / scale at this site, `centred` or not."""
    for option, kinds in _CHANGED_BY.items():
        if processing.get(option) and site.kind in kinds:
            raise WorkbenchError(
                f"This SAE was trained on a model loaded with {option}=True, which changes {site.name} in a "
                "way that the workbench does not convert. Use an SAE of the unprocessed model."
            )
    anatomy = model.anatomy
    block, folded = anatomy.blocks[site.layer or 0], processing.get("fold_ln")
    # transformer-lens leaves the weights of a model with RMSNorm uncentred, whatever it is asked.
    centred = processing.get("center_writing_weights") and anatomy.final_norm.centred and in_stream(site.name)
    fit: dict[str, Any] = {"centred": bool(centred)}
    norms = {"ln1.hook_out": block.attn_norm, "ln2.hook_out": block.mlp_norm, FINAL: anatomy.final_norm}
    if folded and (norm := norms.get(str(site.kind))):
        bias = torch.zeros_like(norm.gain) if norm.bias is None else norm.bias
        fit |= {"shift": bias.tolist(), "scale": norm.gain.tolist(), "centred": norm.centred}
    if processing.get("fold_value_biases") and site.kind in ("attn.hook_v", "attn.hook_z"):
        # Attention's weights sum to one, so z has lost just what every value has: its bias.
        norm = block.attn_norm
        entering = norm.bias if folded and norm.bias is not None else torch.zeros_like(norm.gain)
        bias = block.v(entering).view(1, 1, -1, anatomy.d_head)
        copies = anatomy.heads // anatomy.kv_heads if site.kind == "attn.hook_z" else 1
        fit["shift"] = site.part(bias.repeat_interleave(copies, 2)).flatten().tolist()
    return fit
