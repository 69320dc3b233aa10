"""Describe atoms: where they fire, what they write, and what happens without them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from workbench.activations.store import Store
from workbench.atoms.results import AtomAblation, AtomCard, AtomCards
from workbench.base.progress import progress
from workbench.errors import WorkbenchError, check_count
from workbench.inputs.windows import tokenize_corpus
from workbench.models.metrics import kl_divergence
from workbench.models.model import Model
from workbench.models.points import EMBED, Site
from workbench.models.precision import check_precision
from workbench.models.predict import over_batches, site_device, tokens_a_batch
from workbench.models.sites import AnyModel
from workbench.options import Count, DictionarySource, Natural, Texts
from workbench.results.intervals import POSITIVE, mean_interval, mean_of_draws
from workbench.runtime.kernels import linear, upload
from workbench.runtime.memory import halving
from workbench.sae.attachment import Attachment, as_atoms, check_origin, place, tensor_digest, trained_bos
from workbench.sae.metadata import in_stream
from workbench.sae.passages import StoredRows
from workbench.sae.runs import ModulePass, Readout, TextPass
from workbench.sae.saelens import load_sae

MAX_CARDS = 100
_BEFORE, _AFTER, _TOKENS, _CONTROLS = 14, 4, 10, 5
_PARTS_A_FETCH = 64  # of 1,024 rows, between two waits for the device


@torch.no_grad()
def atom_cards(
    model: AnyModel,
    dictionary: DictionarySource,
    texts: Texts = None,
    *,
    atoms: Natural | Sequence[int],
    effects: AtomAblation | None = None,
    examples: Natural = 8,
    site: str | None = None,
    readout: Readout = None,
    context: Count | None = None,
    bos: bool | None = None,
    max_tokens: Count | None = None,
    seed: Natural = 0,
) -> AtomCards:
    """A card for each atom: its top contexts, the tokens that it promotes and suppresses, and its histogram.

    `texts` is a text or an activation store; for any other `torch.nn.Module`, its input. The causal effect is
    measured on the top `examples`, against an edit of the same length along other atoms. `effects`, a result
    of `ablate_atoms`, adds each atom's effect on that task.
    """
    at = place(model, load_sae(dictionary, context=context), site, bos=bos)
    targets = as_atoms(atoms, at.dictionary.latents)
    check_count("examples", examples)
    check_count("seed", seed, 0)
    if len(targets) > MAX_CARDS:
        raise WorkbenchError(f"{len(targets)} cards are over the limit of {MAX_CARDS} a call. Split them.")
    if effects is not None and not isinstance(effects, AtomAblation):
        raise WorkbenchError(f"effects takes the result of wb.ablate_atoms, not a {type(effects).__name__}.")
    if effects is not None and effects.provenance["options"].get("dictionary") != at.dictionary.digest:
        raise WorkbenchError(
            "effects was measured with another dictionary. Pass ablate_atoms's result for this one."
        )
    reading = {"context": context or at.context, "bos": at.bos, "max_tokens": max_tokens}
    source = (
        _Text(model, at, texts, bos, reading) if isinstance(model, Model) else _Inputs(at, texts, readout)
    )
    firings, rows = _scan(at, targets, source.chunks())

    cards, generator, every = [], torch.Generator().manual_seed(seed), at.dictionary.directions
    for atom in progress(targets, "Describing atoms", unit="atom"):
        own = firings[firings["atom"] == atom]
        peaks = own.loc[own["z"].abs().sort_values(ascending=False, kind="stable").index]
        peaks = peaks.drop_duplicates("example").head(examples)
        counts, edges = np.histogram(
            own["z"], bins=30, range=(min(0, own["z"].min()), max(own["z"].max(), 0)) if len(own) else (0, 1)
        )
        changes = source.changes(peaks, _directions(every, atom, generator)) if len(peaks) else None
        cards.append(
            AtomCard(
                atom=atom,
                density=len(own) / rows,
                counts=counts,
                edges=edges,
                contexts=[source.context(own, peak) for peak in peaks.itertuples()],
                tokens=_lens(at, every[atom]),
                effect=None if changes is None else mean_interval(changes[0], bounds=POSITIVE),
                control=None if changes is None else mean_of_draws(list(changes[1:]), bounds=POSITIVE),
            )
        )
    return AtomCards(
        provenance=at.provenance(
            source.digest, {"atoms": targets, "examples": examples, **source.options}, seed
        ),
        notes=(*at.dictionary.caveats, *source.notes),
        cards=tuple(cards),
        measure=source.measure,
        task=None if effects is None else effects.to_frame(),
        metric=None if effects is None else effects.metric,
    )


def _scan(
    at: Attachment, atoms: list[int], chunks: Iterable[tuple[Tensor, Tensor]]
) -> tuple[pd.DataFrame, int]:
    """Every firing of `atoms` in chunks of states with their (example, position), and the row count."""
    waiting: list[tuple[Tensor, Tensor]] = []
    found, rows = [], 0

    def fetch() -> None:
        z, where = (torch.cat(parts).cpu() for parts in zip(*waiting, strict=True))
        waiting.clear()
        if not z.isfinite().all():
            raise WorkbenchError(
                f"{at.site.name} is NaN or infinite on this input. Run the model in float32."
            )
        row, column = z.nonzero().T
        columns = {"atom": torch.tensor(atoms)[column], "example": where[row, 0], "position": where[row, 1]}
        found.append(pd.DataFrame({name: x.numpy() for name, x in (columns | {"z": z[row, column]}).items()}))

    for states, places in chunks:
        index = upload(atoms, states.device)
        for h, where in zip(states.split(1024), places.split(1024), strict=True):
            # A code can hide a NaN behind its threshold.
            waiting.append((at.dictionary.encode(h)[:, index] + 0 * h.float().sum(1, keepdim=True), where))
        rows += len(states)
        if len(waiting) >= _PARTS_A_FETCH:
            fetch()
    if not rows:
        raise WorkbenchError("This input has no position at which the dictionary applies. Give longer text.")
    if waiting:
        fetch()
    return pd.concat(found, ignore_index=True), rows


def _directions(every: Tensor, atom: int, generator: torch.Generator) -> Float[Tensor, "runs width"]:
    """The atom's direction, then those of other atoms at its length."""
    others = (atom + 1 + torch.randint(max(1, len(every) - 1), (_CONTROLS,), generator=generator)) % len(
        every
    )
    return torch.cat([every[atom, None], normalize(every[others], dim=1) * every[atom].norm()])


class _Text:
    measure = "KL divergence of the next token"

    def __init__(
        self, model: Model, at: Attachment, texts: Any, bos: bool | None, reading: dict[str, Any]
    ) -> None:
        self.model, self.at, self.anatomy = model, at, model.anatomy
        if isinstance(texts, Store):
            check_origin(model, texts)
            self.source: Any = StoredRows(
                texts, at.dictionary, at.site.name, trained_bos(model, at.dictionary, bos)
            )
            self.digest, self.options, self.notes = texts.key, {}, (*texts.notes, *self.source.notes)
        else:
            texts = self.source = tokenize_corpus(model, texts, **reading)
            self.digest, self.options, self.notes = texts.digest, texts.options, texts.notes
        self.window = texts.window if isinstance(texts, Store) else texts.prompt

    def chunks(self) -> Iterable[tuple[Tensor, Tensor]]:
        if isinstance(self.source, StoredRows):
            places = torch.tensor(self.source.index[["window", "position"]].to_numpy())
            for chunk, rows in progress(self.source.chunks(), "Reading the store", unit="shard"):
                yield upload(chunk, site_device(self.model, self.at.site)), places[rows]
            return
        size = tokens_a_batch(self.model, int(self.source.lengths.max()), 8 * self.at.dictionary.width)
        runs = over_batches(
            self.source, lambda batch: TextPass(self.at, self.anatomy, batch.rows), batch_tokens=size
        )
        for batch, run in progress(runs, "Reading the text", unit="batch"):
            member, position = run.chosen.nonzero().T
            yield run.states, torch.stack([torch.from_numpy(batch.windows)[member], position], 1)

    def context(self, firings: pd.DataFrame, peak: Any) -> dict[str, Any]:
        start = max(0, peak.position - _BEFORE)
        ids = self.window(peak.example)[start : peak.position + 1 + _AFTER]
        near = firings[firings["example"] == peak.example].set_index("position")["z"]
        values = near.reindex(range(start, start + len(ids)), fill_value=0).tolist()
        return {
            "example": peak.example,
            "peak": peak.z,
            "tokens": self.model.token_text(ids),
            "values": values,
        }

    def changes(self, peaks: pd.DataFrame, directions: Tensor) -> Float[np.ndarray, "runs examples"]:
        """Remove each peak's activation along each direction, at that token alone."""
        prompts = [
            self.anatomy.prompt(self.window(peak.example)).read_at([peak.position], length=peak.position + 1)
            for peak in peaks.itertuples()
        ]
        z = torch.tensor(peaks["z"].to_numpy())[:, None]

        def measure(rows: Sequence[int]) -> Tensor:
            run = TextPass(replace(self.at, positions=[-1]), self.anatomy, [prompts[row] for row in rows])
            shifts = upload(-z[list(rows)] * directions[:, None], run.everywhere.device)
            atom, units = int(peaks["atom"].iloc[0]), upload(directions, shifts.device)

            def rule(unit: Tensor, h: Tensor) -> Tensor:
                return -self.at.dictionary.encode(h)[:, atom, None] * unit

            ends = [
                run.answers(shift, None, partial(rule, unit))
                for shift, unit in zip(shifts, units, strict=True)
            ]
            clean, *edited = map(self.anatomy.logits, [run.answers(), *ends])
            return torch.stack([kl_divergence(clean, logits) for logits in edited])

        found = torch.cat([part for _, part in halving([range(len(prompts))], measure)], 1)
        self.model.require_finite(found, "The effect of an atom")
        check_precision(self.model, len(prompts), lambda rows: measure(rows).mean(1), "an atom's effect")
        return found.cpu().numpy()


class _Inputs:
    measure = "size of the change in the read-out"
    notes: tuple[str, ...] = ()

    def __init__(self, at: Attachment, inputs: Any, readout: Readout) -> None:
        self.run = ModulePass(at, inputs, readout)
        self.digest, self.options = tensor_digest(self.run.states), dict[str, Any]()

    def chunks(self) -> Iterable[tuple[Tensor, Tensor]]:
        examples = self.run.chosen.nonzero()[:, 0].cpu()
        yield self.run.states, torch.stack([examples, torch.arange(len(examples))], 1)

    def context(self, firings: pd.DataFrame, peak: Any) -> dict[str, Any]:
        return {"example": peak.example, "peak": peak.z, "tokens": [], "values": []}

    def changes(self, peaks: pd.DataFrame, directions: Tensor) -> Float[np.ndarray, "runs examples"]:
        z, clean = torch.zeros(len(self.run.states), 1), self.run.finish()
        z[peaks["position"].tolist(), 0] = torch.tensor(peaks["z"].to_numpy())
        moved = [self.run.finish((-z * direction).to(self.run.states)) - clean for direction in directions]
        return torch.stack(moved).norm(dim=2)[:, peaks["example"].tolist()].cpu().numpy()


def direct_logits(
    model: Model, site: Site, directions: Float[Tensor, "atom width"]
) -> Float[Tensor, "atom token"] | None:
    """What directions at a site add to the centred logits by the direct path alone, if they have one."""
    if not model.shape.opened or (site.layer is None and site.kind != EMBED):
        return None
    anatomy = model.anatomy
    block, written = anatomy.blocks[site.layer or 0], directions.to(site_device(model, site), torch.float32)
    if site.kind == "attn.hook_z":
        weights = site.part(block.head_weights(anatomy.heads)[None, None])
        written = written @ weights.flatten(0, -2).float()
    elif site.kind == "mlp.hook_post":
        written = (
            written @ block.mlp.down.weight.float() * (block.mlp_post_norm.gain if block.mlp_post_norm else 1)
        )
    elif not in_stream(site.name):
        return None
    if anatomy.final_norm.centred:
        written = written - written.mean(1, keepdim=True)
    weight = anatomy.unembed.weight
    logits = (
        linear((written.to(model.device) * anatomy.final_norm.gain).to(weight.dtype), weight).float().cpu()
    )
    logits = logits[:, : None if model.tokenizer is None else len(model.tokenizer)]  # the rest are padding
    return logits.sub_(logits.mean(1, keepdim=True))


def _lens(at: Attachment, direction: Float[Tensor, " width"]) -> pd.DataFrame | None:
    """The tokens whose logits the atom's direction raises and lowers most."""
    model = at.model
    if not isinstance(model, Model) or (found := direct_logits(model, at.site, direction[None])) is None:
        return None
    columns: dict[str, Any] = {}
    for name, sign in (("promoted", 1), ("suppressed", -1)):
        ids = (sign * found[0]).topk(min(_TOKENS, found.shape[1])).indices
        columns |= {name: model.token_text(ids.tolist()), f"{name}_by": found[0, ids].tolist()}
    return pd.DataFrame(columns)
