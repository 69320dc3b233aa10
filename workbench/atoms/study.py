"""The whole study of an SAE: hold text out, train, evaluate, and test atoms on a task."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.activations.store import Store, open_store
from workbench.atoms.ablation import ablate_atoms, dose_atoms, rank_atoms
from workbench.atoms.cards import MAX_CARDS, atom_cards
from workbench.atoms.results import SaeStudy
from workbench.errors import WorkbenchError
from workbench.inputs.pairs import Pairs, read_pairs
from workbench.inputs.prompts import wants_bos
from workbench.inputs.windows import TokenizedText, tokenize_corpus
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
    SaeStudyOptions,
    TextOptions,
    Texts,
    TrainOptions,
    WorkFolder,
)
from workbench.runtime.memory import MemoryPlan
from workbench.sae.attachment import check_origin, place, trained_bos, window_of
from workbench.sae.dictionary import Dictionary
from workbench.sae.evaluation import evaluate_sae
from workbench.sae.saelens import load_sae
from workbench.sae.train import study_plan, train_sae

CONTEXT = 128


def study_sae(
    model: Model,
    texts: Texts = None,
    *,
    site: str | None = None,
    store: Store | str | os.PathLike[str] | None = None,
    dictionary: DictionarySource = None,
    test_texts: Texts = None,
    test_tokens: Natural = SaeStudyOptions.test_tokens,
    others: Sequence[DictionarySource] = (),
    pairs: PairSource = None,
    metric: MetricOption = SaeStudyOptions.metric,
    replacement: AtomReplacement = SaeStudyOptions.replacement,
    n_atoms: Count = SaeStudyOptions.n_atoms,
    architecture: Architecture = TrainOptions.architecture,
    latents: Count | None = None,
    k: Count | None = None,
    sparsity: float | None = None,
    steps: Count = TrainOptions.steps,
    batch_size: Count = TrainOptions.batch_size,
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
    job = plan_study(model, texts, test_texts, store, dictionary, SaeStudyOptions.of(locals()))
    job.plan.check()
    return run_study(model, job, pairs, others)


@dataclass(frozen=True)
class Job:
    """A study whose text has been read, in windows of `context`. It may predate the weights.

    `source` is the text or the store to train on, or the dictionary that is trained already.
    """

    options: SaeStudyOptions
    source: TokenizedText | Store | Dictionary
    store: Store | None
    test: TokenizedText
    site: str | None
    plan: MemoryPlan
    context: int
    bos: bool


def plan_study(
    model: Model,
    texts: Any,
    held_out: Any,
    store: Store | str | os.PathLike[str] | None,
    dictionary: Any,
    options: SaeStudyOptions,
) -> Job:
    """Read and divide the text, for a loaded model or an outline."""
    require_model(model)
    site, asked = options.site, options.reading
    if options.n_atoms > MAX_CARDS:
        raise WorkbenchError(f"n_atoms={options.n_atoms} is over the limit of {MAX_CARDS}. Lower it.")
    store = open_store(store) if isinstance(store, str | os.PathLike) else store
    dictionary = None if dictionary is None else load_sae(dictionary, context=asked.context)
    if store is not None and (texts is not None or asked.max_tokens is not None):
        raise WorkbenchError("A store is trained on whole. Leave out texts and max_tokens, or the store.")
    if dictionary is not None and options.training != TrainOptions(seed=options.training.seed):
        raise WorkbenchError("A dictionary is trained already. Leave it out, or the training options.")
    context, bos = _as_made(model, store, dictionary, asked)

    def read(text: Any, most: int | None) -> TokenizedText:
        return tokenize_corpus(model, text, context=context, bos=bos, max_tokens=most)

    # A given dictionary may have been trained on the text, so it too is judged on the end alone.
    needed = store is None if dictionary is None else texts is not None and held_out is None
    text = read(texts, asked.max_tokens) if needed else None
    if text is not None and held_out is None:
        text, test = hold_out(text, options.test_tokens)
    else:
        test = read(held_out, options.test_tokens)
    if dictionary is None and store is None:
        site = site or f"blocks.{model.shape.layers // 2}.hook_resid_pre"
    source = next(each for each in (dictionary, store, text) if each is not None)
    plan = study_plan(model, source, site, test, options.training)
    return Job(options, source, store, test, site, plan, context, bos)


def _as_made(
    model: Model, store: Store | None, dictionary: Dictionary | None, asked: TextOptions
) -> tuple[int, bool]:
    """The window and the BOS to read text with: by default, those of the dictionary or the store."""
    context, bos = asked.context, asked.bos
    if dictionary is not None:
        bos = trained_bos(model, dictionary, bos)
        context = context or min(window_of(dictionary.config["metadata"]) or 0, model.context)
    elif store is not None:
        stored = store.provenance["options"]
        bos = stored.get("bos") if bos is None else bos
        context = min(filter(None, [context, stored.get("context")]), default=None)
    return context or min(CONTEXT, model.context), wants_bos(model.tokenizer, bos)


def run_study(model: Model, job: Job, pairs: Any, others: Any) -> SaeStudy:
    """Whatever can be refused is refused before training starts."""
    options, source, halves = job.options, job.source, None
    others = [load_sae(other) for other in (others if isinstance(others, list | tuple) else [others])]
    if pairs is not None:
        pairs, encoding = read_pairs(pairs), replace(options.encoding, bos=job.bos)
        encoded = Metric(encode_pairs(model, pairs, **encoding.keywords()), options.metric).pairs
        longest = max(max(side.places) + 1 for row in encoded.rows for side in (row.clean, row.corrupted))
        if not isinstance(source, Dictionary) and longest > job.context:
            raise WorkbenchError(
                f"A prompt has {longest:,} tokens, and the SAE would be trained on windows of "
                f"{job.context:,}. Raise context (--context), and cache any store again with it."
            )
        halves = pairs.split(seed=options.training.seed)
    if job.store is not None:
        check_origin(model, job.store)
    if isinstance(source, Dictionary):
        dictionary = place(model, load_sae(source), job.site).located()
    else:
        origin, texts = (source, None) if isinstance(source, Store) else (model, source)
        trainer = replace(options.trainer, device=model.device)
        dictionary = train_sae(
            origin, texts, site=job.site, **options.training.keywords(), **trainer.keywords()
        )
    return _judge(model, dictionary, job, halves, others)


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
        chosen = ((int(text.documents[window]), text.prompt(window).marked) for window in windows)
        parts.append(TokenizedText(chosen, f"{name} of {text.name}", text.bos_id, text.options))
        parts[-1].notes = text.notes
    if text.documents[cut - 1] == text.documents[cut]:
        parts[1].notes += ("The held-out text starts inside a document, whose start is training text.",)
    return parts[0], parts[1]


def _judge(
    model: Model,
    dictionary: Dictionary,
    job: Job,
    pairs: tuple[Pairs, Pairs] | None,
    others: list[Dictionary],
) -> SaeStudy:
    """Evaluate a dictionary. With `pairs`, rank atoms on the first set and test the leaders on the second."""
    options, atoms, seed = job.options, job.options.n_atoms, job.options.training.seed
    task = {"metric": options.metric, "replacement": options.replacement, **options.encoding.keywords()}
    evaluation = evaluate_sae(model, dictionary, job.test, others=others, seed=seed)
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
        encoding = replace(options.encoding, bos=parts["ranking"].provenance["options"]["bos"])
        fit, other = (encode_pairs(model, half, **encoding.keywords()) for half in pairs)
        parts["doses"] = dose_atoms(model, dictionary, other.held_out(fit.fingerprints).sources, **test)
    else:  # a fair sample of the live atoms says more about a dictionary than its best ones
        live = np.flatnonzero(evaluation.density)
        leaders = np.random.default_rng(seed).permutation(live)[:atoms].tolist() or [0]
        remarks += [] if pairs is None else ["No atom supports the behaviour, so none was ablated."]
        remarks.append("The cards show atoms drawn at random from those that fire.")
    contexts = job.test if job.store is None else job.store
    effects = parts.get("ablation")
    cards = atom_cards(
        model, dictionary, contexts, atoms=leaders, effects=effects, bos=options.reading.bos, seed=seed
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
