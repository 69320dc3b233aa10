"""The whole study of an SAE: hold text out, train, evaluate, and test atoms on a task."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from workbench.activations.store import Store, open_store
from workbench.atoms.ablation import ablate_atoms
from workbench.atoms.cards import MAX_CARDS, atom_cards
from workbench.atoms.dictionary import Dictionary
from workbench.atoms.doses import dose_atoms
from workbench.atoms.evaluation import evaluate_sae
from workbench.atoms.lens import load_sae
from workbench.atoms.needs import study_plan
from workbench.atoms.placement import check_origin, place, trained_bos
from workbench.atoms.ranking import rank_atoms
from workbench.atoms.reach import window_of
from workbench.atoms.study_result import SaeStudy
from workbench.atoms.train import train_sae
from workbench.errors import WorkbenchError, check_choice, check_count
from workbench.inputs.bos import wants_bos
from workbench.inputs.corpus_tokens import TokenizedText, tokenize_corpus
from workbench.inputs.pairs import Pairs, read_pairs
from workbench.memory import MemoryPlan
from workbench.models.metrics import Metric, MetricOption
from workbench.models.model import Model, require_model
from workbench.models.pairs import encode_pairs
from workbench.options import (
    Architecture,
    AtomReplacement,
    Count,
    DictionarySource,
    Natural,
    PairSource,
    Texts,
    WorkFolder,
)

CONTEXT = 128
USUAL = {"architecture": "topk", "steps": 1000, "batch_size": 1024}


def study_sae(
    model: Model,
    texts: Texts = None,
    *,
    site: str | None = None,
    store: Store | str | os.PathLike[str] | None = None,
    dictionary: DictionarySource = None,
    test_texts: Texts = None,
    test_tokens: Natural = 8192,
    others: Sequence[DictionarySource] = (),
    pairs: PairSource = None,
    metric: MetricOption = "logit-diff",
    replacement: AtomReplacement = "zero",
    n_atoms: Count = 5,
    architecture: Architecture = "topk",
    latents: Count | None = None,
    k: Count | None = None,
    sparsity: float | None = None,
    steps: Count = 1000,
    batch_size: Count = 1024,
    lr: float | None = None,
    autocast: bool | None = None,
    context: Count | None = None,
    max_tokens: Count | None = None,
    bos: bool | None = None,
    seed: Natural = 0,
    checkpoint: WorkFolder = None,
) -> SaeStudy:
    """Train an SAE on `texts` or on a `store`, or take a trained `dictionary`, and judge it on held-out text.

    `site` defaults to the stream that enters the middle layer, and `test_texts` to the end of `texts`. With
    `pairs`, atoms are ranked on one half, and the leading `n_atoms` are ablated and dosed on the other.
    Without them the cards show atoms drawn at random. `others` are SAEs from other seeds, to match atoms
    with. The training options are those of `train_sae`.
    """
    training: dict[str, Any] = {"architecture": architecture, "steps": steps, "batch_size": batch_size}
    training |= {"latents": latents, "k": k, "sparsity": sparsity, "lr": lr}
    check_choice("replacement", replacement, get_args(AtomReplacement))
    check_count("seed", seed, 0)
    check_count("n_atoms", n_atoms)
    if n_atoms > MAX_CARDS:
        raise WorkbenchError(f"n_atoms={n_atoms} is over the limit of {MAX_CARDS}. Lower it.")
    if metric == "kl":
        raise WorkbenchError("The KL divergence has no gradient at the clean run. Rank with another metric.")
    store = open_store(store) if isinstance(store, str | os.PathLike) else store
    dictionary = None if dictionary is None else load_sae(dictionary, context=context)
    others = [load_sae(other) for other in (others if isinstance(others, list | tuple) else [others])]
    reading: dict[str, Any] = {"context": context, "max_tokens": max_tokens, "bos": bos}
    reading["test_tokens"] = test_tokens
    job = prepare(model, texts, test_texts, site, store, dictionary, training, **reading)

    # Whatever can be refused is refused before training starts.
    job.plan.check()
    halves = None
    if pairs is not None:
        pairs = read_pairs(pairs)
        encoded = Metric(encode_pairs(model, pairs, bos=job.bos), metric).pairs
        longest = max(len(side) for row in encoded.rows for side in (row.clean, row.corrupted))
        if dictionary is None and longest > job.context:
            raise WorkbenchError(
                f"A prompt has {longest:,} tokens, and the SAE would be trained on windows of "
                f"{job.context:,}. Raise context (--context), and cache any store again with it."
            )
        halves = pairs.split(seed=seed)
    if store is not None:
        check_origin(model, store)
    if dictionary is not None:
        dictionary = place(model, dictionary, site).located()
    else:
        data = (model, job.training) if store is None else (store,)
        training |= {"site": job.site, "device": model.device, "autocast": autocast}
        dictionary = train_sae(*data, seed=seed, checkpoint=checkpoint, **training)
    task = {"metric": metric, "replacement": replacement, "bos": bos}
    return _judge(
        model,
        dictionary,
        job.test,
        store=store,
        others=others,
        pairs=halves,
        task=task,
        atoms=n_atoms,
        seed=seed,
    )


@dataclass(frozen=True)
class Job:
    """A study whose text has been read. `whole` is all of `texts`, where it was needed."""

    whole: TokenizedText | None
    training: TokenizedText | None
    test: TokenizedText
    site: str | None
    plan: MemoryPlan
    context: int
    bos: bool


def prepare(
    model: Model,
    texts: Any,
    held_out: Any,
    site: str | None,
    store: Store | None,
    dictionary: Dictionary | None,
    training: dict[str, Any],
    *,
    test_tokens: int,
    context: int | None,
    max_tokens: int | None,
    bos: bool | None,
) -> Job:
    """Read and divide the text, for a loaded model or an outline."""
    require_model(model)
    check_count("test_tokens", test_tokens, 2)
    if store is not None and (texts is not None or max_tokens is not None):
        raise WorkbenchError("A store is trained on whole. Leave out texts and max_tokens, or the store.")
    if dictionary is not None and any(value != USUAL.get(name) for name, value in training.items()):
        raise WorkbenchError("A dictionary is trained already. Leave it out, or the training options.")
    if dictionary is not None:
        bos = trained_bos(model, dictionary, bos)
        context = context or min(window_of(dictionary.config["metadata"]) or 0, model.context)
    elif store is not None:
        stored = store.provenance["options"]
        bos = stored.get("bos") if bos is None else bos
        context = min(filter(None, [context, stored.get("context")]), default=None)
    bos = wants_bos(model.tokenizer, bos)
    reading: dict[str, Any] = {"context": context or min(CONTEXT, model.context), "bos": bos}

    # A given dictionary may have been trained on the text, so it too is judged on the end alone.
    needed = store is None if dictionary is None else texts is not None and held_out is None
    whole = source = tokenize_corpus(model, texts, max_tokens=max_tokens, **reading) if needed else None
    if whole is not None and held_out is None:
        source, test = hold_out(whole, test_tokens)
    else:
        test = tokenize_corpus(model, held_out, max_tokens=test_tokens, **reading)
    if dictionary is None and store is None:
        site = site or f"blocks.{model.shape.layers // 2}.hook_resid_pre"
    given = next(each for each in (dictionary, store, source) if each is not None)
    return Job(whole, source, test, site, study_plan(model, given, site, test, training), **reading)


def hold_out(text: TokenizedText, most: int) -> tuple[TokenizedText, TokenizedText]:
    """Text to train on, and its last tenth, up to about `most` tokens.

    The cut falls between documents, unless they are so long that one side would be left with too little.
    """
    if len(text) < 2:
        raise WorkbenchError(f"{text.name} is too short to hold a part out. Give more text, or --test-text.")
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


def _judge(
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
        bos = parts["ranking"].provenance["options"]["bos"]
        fit, other = (encode_pairs(model, half, bos=bos) for half in pairs)
        parts["doses"] = dose_atoms(model, dictionary, other.held_out(fit.fingerprints).sources, **test)
    else:  # a fair sample of the live atoms says more about a dictionary than its best ones
        live = np.flatnonzero(evaluation.density)
        leaders = np.random.default_rng(seed).permutation(live)[:atoms].tolist() or [0]
        remarks += [] if pairs is None else ["No atom supports the behaviour, so none was ablated."]
        remarks.append("The cards show atoms drawn at random from those that fire.")
    contexts = held_out if store is None else store
    effects = parts.get("ablation")
    cards = atom_cards(
        model, dictionary, contexts, atoms=leaders, effects=effects, bos=task["bos"], seed=seed
    )
    notes = [note for part in (dictionary, evaluation, cards, *parts.values()) for note in part.notes]
    return SaeStudy(
        provenance=evaluation.provenance | {"training": dictionary.provenance["options"]},
        notes=tuple(dict.fromkeys([*notes, *remarks])),
        dictionary=dictionary,
        evaluation=evaluation,
        cards=cards,
        **parts,
    )
