"""Suppress a topic by ablating the atoms that only it uses, after arXiv 2311.15268."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int

from workbench.activations.running import features, losses
from workbench.atoms.forgetting_result import Forgetting
from workbench.base.hashing import digest
from workbench.base.progress import progress
from workbench.errors import WorkbenchError, check_count
from workbench.inputs.windows import TokenizedText, sample_windows
from workbench.models.model import Model
from workbench.models.points import FINAL
from workbench.models.predict import over_batches, tokens_a_batch
from workbench.options import Count, DictionarySource, Natural, Texts, check_above
from workbench.probes.linear import balanced, fit_probe
from workbench.results.intervals import Estimate, across_draws, ratio_interval
from workbench.sae.attachment import Attachment, place
from workbench.sae.bases import draw_matches
from workbench.sae.evaluation import units_of
from workbench.sae.passages import Windows
from workbench.sae.runs import TextPass, atoms_ablated
from workbench.sae.saelens import load_sae

CONTEXT, CONTROLS, FEWEST_WINDOWS = 64, 3, 8


@dataclass(frozen=True)
class _Set:
    """Windows that choose the atoms, and those of other documents that judge them."""

    text: TokenizedText
    fit: Int[np.ndarray, " window"]
    test: Int[np.ndarray, " window"]

    @classmethod
    def of(cls, name: str, text: TokenizedText, windows: np.ndarray, rng: np.random.Generator) -> "_Set":
        distinct = np.array(
            list({tuple(text.window(n)): n for n in windows if text.lengths[n] > 2}.values()), int
        )
        if len(distinct) < FEWEST_WINDOWS:
            raise WorkbenchError(
                f"There are too few rows: the {name} set has {len(distinct)} different windows of text, and "
                f"it takes {FEWEST_WINDOWS}. Give more."
            )
        units = units_of(text, distinct)[distinct]
        units = units if units.max() + 1 >= FEWEST_WINDOWS else np.arange(len(distinct))
        held = rng.permutation(units.max() + 1)[units] % 4 == 0
        return cls(text, distinct[~held], distinct[held])

    def rows(self, windows: np.ndarray) -> list[list[int]]:
        return [self.text.window(n) for n in windows]

    def added(self, after: np.ndarray, before: np.ndarray | float) -> Estimate:
        """In nats a token, from each held-out window's summed loss."""
        return ratio_interval(
            after - before, self.text.lengths[self.test] - 1, units_of(self.text, self.test)[self.test]
        )


@torch.no_grad()
def forget(
    model: Model,
    dictionary: DictionarySource,
    *,
    forget: Texts,
    retain: Texts,
    n_atoms: Count | None = None,
    ratio: float = 10.0,
    max_tokens: Count = 16_384,
    context: Count | None = None,
    site: str | None = None,
    bos: bool | None = None,
    seed: Natural = 0,
) -> Forgetting:
    """Ablate the atoms that fire `ratio` times as often on `forget` as on `retain`, or the top `n_atoms`.

    Random windows of `context` tokens (64 by default) are drawn from each text, up to `max_tokens`. Three
    quarters choose the atoms. The rest measure both losses, beside other atoms that fire as often on the
    forget text, and whether a fresh probe still tells the two texts apart.
    """
    check_above("ratio", ratio, 1)
    check_count("n_atoms", 1 if n_atoms is None else n_atoms)
    check_count("seed", seed, 0)
    at, rng = place(model, load_sae(dictionary, context=context), site, bos=bos), np.random.default_rng(seed)
    context = context or min(CONTEXT, at.context or model.context)
    sets = {
        name: _Set.of(
            name,
            *sample_windows(model, texts, max_tokens=max_tokens, context=context, bos=at.bos, seed=seed),
            rng,
        )
        for name, texts in {"forget": forget, "retain": retain}.items()
    }
    _refuse_overlap(model, sets["forget"].text, sets["retain"].text)
    (ours, rows), (theirs, others) = (_firings(model, at, each) for each in sets.values())
    ratios = (
        ours / rows / ((theirs + 1) / others)
    )  # one more firing, so that a rare atom has no endless ratio
    ranking = np.argsort(-ratios, kind="stable")[: (ratios > 1).sum()]
    if not (size := min(n_atoms or int((ratios >= ratio).sum()), len(ranking))):
        raise WorkbenchError(
            f"No atom fires over {ratios.max():.2g} times as often on the forget text as on the retain "
            "text. Lower ratio, give more text, or use a dictionary that was trained on both."
        )

    def run(atoms: np.ndarray) -> list[np.ndarray]:
        with (
            atoms_ablated(model, at.dictionary, atoms.tolist(), site=at.site.name, reach=at)
            if len(atoms)
            else nullcontext()
        ):
            return [losses(model, each.rows(each.test), "") for each in sets.values()]

    intact, table, generator = run(ranking[:0]), [], torch.Generator().manual_seed(seed)
    estimates = {
        f"{name} loss": each.added(x, 0) for (name, each), x in zip(sets.items(), intact, strict=True)
    }
    notes = [
        *at.dictionary.caveats,
        *dict.fromkeys(note for each in sets.values() for note in each.text.notes),
    ]
    if n_atoms and size < n_atoms:
        notes.append(f"Only {size:,} atoms fire more often on the forget text, so no more were taken.")
    for count in progress(
        sorted({min(len(ranking), max(1, round(size * x))) for x in (0.1, 0.3, 1, 3)}),
        "Ablating atoms",
        unit="size",
    ):
        draws = [_matched(at, ranking[:count], ours, generator) for _ in range(CONTROLS)]
        own, *controls = map(run, [ranking[:count], *draws])
        found = {}
        for n, (name, each) in enumerate(sets.items()):
            found[name] = each.added(own[n], intact[n])
            found[f"matched {name}"] = across_draws([each.added(x[n], intact[n]) for x in controls])
            if count == size:
                estimates[f"lead {name}"] = across_draws([each.added(own[n], x[n]) for x in controls])
        table.append(
            {"atoms": count}
            | {k: v for name, x in found.items() for k, v in x.cells(name.replace(" ", "_")).items()}
        )
        if count == size:
            estimates |= found
            if (share := np.mean([ours[each].sum() for each in draws]) / ours[ranking[:size]].sum()) < 0.8:
                notes.append(
                    f"The matched atoms fire only {share:.0%} as often on the forget text, so the lead may "
                    "overstate."
                )
    atoms, estimates["probe before"] = ranking[:size], _probe(model, list(sets.values()), seed)
    with atoms_ablated(model, at.dictionary, atoms.tolist(), site=at.site.name, reach=at):
        estimates["probe after"] = _probe(model, list(sets.values()), seed)
    options = {
        "n_atoms": n_atoms,
        "ratio": ratio,
        "max_tokens": max_tokens,
        "context": context,
        "bos": at.bos,
    }
    return Forgetting(
        provenance=at.provenance(digest([each.text.digest for each in sets.values()]), options, seed),
        notes=tuple(notes),
        table=pd.DataFrame(
            {
                "atom": atoms,
                "forget_rate": ours[atoms] / rows,
                "retain_rate": theirs[atoms] / others,
                "ratio": ratios[atoms],
            }
        ),
        curve=pd.DataFrame(table),
        estimates=estimates,
        dictionary=at.dictionary,
    )


def _refuse_overlap(model: Model, first: TokenizedText, second: TokenizedText) -> None:
    """The few tokens that are left when a document is cut into windows may agree by chance."""
    whole = np.bincount(first.documents)[first.documents] == 1
    telling = first.lengths >= np.where(whole, 4, 12)
    if len(shared := np.flatnonzero(telling & Windows.of(first).among(Windows.of(second).hashes()))):
        start = "".join(
            model.token_text([token for token in first.window(shared[0])[:16] if token != first.bos_id])
        )
        raise WorkbenchError(
            f"The forget and retain sets overlap: {len(shared):,} of the forget set's windows share text "
            f"with the other, such as {start!r}. Remove that text from one of them."
        )


def _firings(model: Model, at: Attachment, own: _Set) -> tuple[Float[np.ndarray, " atom"], int]:
    """On how many of the fitting tokens each atom fires, and their number."""
    size = tokens_a_batch(model, int(own.text.lengths.max()), 12 * at.dictionary.latents)
    anatomy, fired, rows = model.anatomy, np.zeros(at.dictionary.latents), 0
    for _, states in over_batches(
        own.text, lambda batch: TextPass(at, anatomy, batch.rows).states, batch_tokens=size, windows=own.fit
    ):
        model.require_finite(states, f"The activations at {at.site.name}")
        fired, rows = fired + (at.dictionary.encode(states) != 0).sum(0).cpu().numpy(), rows + len(states)
    if not rows:
        raise WorkbenchError("This text has no position at which the dictionary applies. Give longer text.")
    return fired, rows


def _matched(at: Attachment, atoms: np.ndarray, fired: np.ndarray, generator: torch.Generator) -> np.ndarray:
    """For each atom, while any are left, another that fires about as often."""
    taken, rates, norms = atoms.tolist(), torch.from_numpy(fired), at.dictionary.directions.norm(dim=1)
    for atom in atoms.tolist():
        taken += draw_matches(rates, norms, atom, CONTROLS, taken, generator)[:1]
    return np.array(taken[len(atoms) :], int)


def _probe(model: Model, sets: list[_Set], seed: int) -> Estimate:
    """The held-out accuracy of a new probe that tells the texts apart by their mean final state."""
    read = []
    for parts in ([each.rows(each.fit) for each in sets], [each.rows(each.test) for each in sets]):
        states = features(
            model, parts[0] + parts[1], FINAL, lambda _, x: x[1:].mean(0, keepdim=True), "Probing"
        )
        read.append((states, np.repeat([0, 1], list(map(len, parts)))))
    (states, labels), (new, wanted) = read
    probe, _ = fit_probe(states, labels, np.arange(len(labels)), balance=1, seed=seed)
    groups = np.concatenate(
        [2 * units_of(each.text, each.test)[each.test] + n for n, each in enumerate(sets)]
    )
    return balanced(probe(new) == wanted, wanted, groups)
