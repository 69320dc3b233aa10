"""The steps of `workbench sae` around training: hold text out, evaluate, and test atoms on a task."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.activations.store import Store
from workbench.atoms.ablation import ablate_atoms
from workbench.atoms.cards import atom_cards
from workbench.atoms.dictionary import Dictionary
from workbench.atoms.doses import dose_atoms
from workbench.atoms.evaluation import evaluate_sae
from workbench.atoms.ranking import rank_atoms
from workbench.atoms.study_result import SaeStudy
from workbench.errors import WorkbenchError
from workbench.inputs.corpus_tokens import TokenizedText
from workbench.inputs.pairs import Pairs
from workbench.models.model import Model


def hold_out(text: TokenizedText, most: int) -> tuple[TokenizedText, TokenizedText]:
    """Text to train on, and its last tenth, up to about `most` tokens.

    The cut falls between documents, unless they are so long that one side would be left with too little.
    """
    if len(text) < 2:
        raise WorkbenchError(f"{text.name} is too short to hold a part out. Give more text, or --held-out.")
    ends, wanted = text.lengths.cumsum(), min(most, text.tokens // 10)
    cut = int(np.clip(ends.searchsorted(text.tokens - wanted), 1, len(text) - 1))
    starts = np.flatnonzero(np.diff(text.documents)) + 1
    after = text.tokens - ends[starts - 1]
    starts = starts[(after >= wanted / 2) & (after <= text.tokens / 4)]
    if len(starts):
        cut = int(starts[np.abs(starts - cut).argmin()])
    stop = min(len(text), int(ends.searchsorted(ends[cut - 1] + 2 * most)) + 1)
    parts = []
    for name, windows in (("the start", range(cut)), ("the end", range(cut, stop))):
        chosen = ((int(text.documents[window]), text.window(window)) for window in windows)
        parts.append(TokenizedText(chosen, f"{name} of {text.name}", text.bos_id, text.options))
        parts[-1].notes = text.notes
    if text.documents[cut - 1] == text.documents[cut]:
        parts[1].notes += ("The held-out text starts inside a document, whose start is training text.",)
    return parts[0], parts[1]


def study_sae(
    model: Model,
    dictionary: Dictionary,
    held_out: TokenizedText,
    *,
    store: Store | None,
    others: Sequence[Dictionary],
    pairs: tuple[Pairs, Pairs] | None,
    task: dict[str, Any],
    atoms: int,
    seed: int,
) -> SaeStudy:
    """Evaluate a dictionary. With `pairs`, rank atoms on the first set and test the leaders on the second."""
    evaluation = evaluate_sae(model, dictionary, held_out, others=others, seed=seed)
    parts: dict[str, Any] = {}
    leaders: list[int] = []
    remarks: list[str] = []
    if pairs is not None:
        parts["ranking"] = rank_atoms(model, dictionary, pairs[0], **task)
        leaders = parts["ranking"].top(atoms)
    if pairs is not None and leaders:
        test = {"atoms": leaders, "seed": seed, **task}
        parts["ablation"] = ablate_atoms(
            model, dictionary, pairs[1], chosen_on=pairs[0], **test
        ).without_dictionary()
        parts["doses"] = dose_atoms(model, dictionary, pairs[1], **test)
    else:  # a fair sample of the live atoms says more about a dictionary than its best ones
        live = np.flatnonzero(evaluation.density)
        leaders = np.random.default_rng(seed).permutation(live)[:atoms].tolist() or [0]
        remarks += [] if pairs is None else ["No atom supports the behaviour, so none was ablated."]
        remarks.append("The cards show atoms drawn at random from those that fire.")
    contexts = held_out if store is None else store
    cards = atom_cards(model, dictionary, contexts, atoms=leaders, effects=parts.get("ablation"), seed=seed)
    notes = [note for part in (dictionary, evaluation, *parts.values()) for note in part.notes]
    return SaeStudy(
        provenance=evaluation.provenance | {"training": dictionary.provenance["options"]},
        notes=tuple(dict.fromkeys([*notes, *remarks])),
        dictionary=dictionary,
        evaluation=evaluation,
        cards=cards,
        **parts,
    )
