"""The public functions: decompose the gates, probe them with edits, and scan several models."""

import gc
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import torch

from workbench.base.hashing import digest
from workbench.errors import WorkbenchError, check_choice
from workbench.gates.results import Gates, GateScan
from workbench.gates.study import GateJob, choose_layers, study
from workbench.gates.survey import SurveySettings
from workbench.inputs.corpus import read_corpus
from workbench.inputs.windows import TokenizedText, tokenize_corpus
from workbench.models.families import check_supported
from workbench.models.given import is_language_model
from workbench.models.loading import find_source, load_model, outline_model
from workbench.models.model import Model, require_model
from workbench.options import (
    Count,
    GateOptions,
    Layers,
    LoadOptions,
    ModelSource,
    Natural,
    Precision,
    ProbeOptions,
    Rule,
    Texts,
    WorkFolder,
)
from workbench.results.provenance import provenance


def decompose_gates(
    model: Model,
    texts: Texts = None,
    *,
    layers: Layers = None,
    skip: Natural = GateOptions.skip,
    against: Texts = None,
    context: Count | None = None,
    max_tokens: Count | None = None,
    bos: bool | None = None,
    drop_outliers: bool = False,
    sample_tokens: Natural = GateOptions.sample_tokens,
    batch_tokens: Count | None = None,
    seed: Natural = 0,
    checkpoint: WorkFolder = None,
) -> Gates:
    """Split each MLP gate's resting pre-activation into the carried mean, the norm's bias and its own bias.

    `texts` is anything that `read_corpus` takes, token ids included; the default is a small built-in sample.
    The first `skip` positions of each window are left out. `against` is a second corpus to compare with.
    After one pass over the text, the mean direction is removed at each layer on a random sample of
    `sample_tokens` tokens; 0 leaves that test out.

    `batch_tokens` defaults to what fits the device. Several ranks share the windows. With a `checkpoint`
    folder the sums are saved twice a minute, and the same call resumes a pass that was stopped.
    """
    return study(model, plan_gates(model, texts, against, GateOptions.of(locals())), checkpoint)


def probe_gates(
    model: Model,
    texts: Texts = None,
    *,
    layers: Layers = None,
    edit_layers: Layers = None,
    twin: bool = ProbeOptions.twin,
    skip: Natural = GateOptions.skip,
    against: Texts = None,
    context: Count | None = None,
    max_tokens: Count | None = None,
    bos: bool | None = None,
    drop_outliers: bool = False,
    sample_tokens: Natural = GateOptions.sample_tokens,
    batch_tokens: Count | None = None,
    seed: Natural = 0,
    checkpoint: WorkFolder = None,
) -> Gates:
    """`decompose_gates`, then doses, replacements and noise at `edit_layers`, and a twin with random weights.

    The edits run on the sample. By default they go to the one of `layers` nearest a third of the way up.
    """
    return study(model, plan_gates(model, texts, against, ProbeOptions.of(locals())), checkpoint)


def plan_gates(model: Model, texts: Any, against: Any, options: GateOptions) -> GateJob:
    """Read the texts and check the options, for a loaded model or an outline."""
    depth, edited, twin = require_model(model).shape.layers, tuple[int, ...](), False
    chosen = choose_layers("layers", options.layers, depth)
    if isinstance(options, ProbeOptions):
        usual = min(chosen, key=lambda layer: abs(layer - depth / 3))
        wanted, twin = usual if options.edit_layers is None else options.edit_layers, options.twin
        edited = choose_layers("edit_layers", wanted, depth)
    chosen = tuple(sorted({*chosen, *edited}))
    settings = SurveySettings.of(vars(options), layers=chosen, depth=depth if edited else chosen[-1] + 1)

    def read(source: Any) -> TokenizedText:
        return tokenize_corpus(model, source, **options.reading.keywords())

    return GateJob(read(texts), None if against is None else read(against), settings, edited, twin)


def scan_gates(
    models: Iterable[ModelSource] | Mapping[str, ModelSource],
    texts: Texts = None,
    *,
    device: Any = None,
    device_map: Any = None,
    dtype: Precision | torch.dtype | None = None,
    checkpoint: WorkFolder = None,
    **options: Annotated[Any, Rule(options_of="probe_gates")],
) -> GateScan:
    """`probe_gates` on several models, as one table and figure. `options` go to it.

    `models` holds names, folders or loaded models, in a list or under labels in a dict. Those that are not
    loaded yet are loaded one at a time, with `device` or `device_map`, and `dtype`. Each model has a
    numbered folder within `checkpoint`.
    """
    loading, probing = LoadOptions.of(locals()), ProbeOptions.of(options)
    for name in options:
        check_choice("option", name, ("against", *probing.keywords()))
    named, texts, against = _label(models), _rereadable(texts), _rereadable(options.get("against"))
    vocabularies = set()
    for source in named.values():  # a fault in the last model must not cost the run of the first
        if isinstance(source, str | os.PathLike):
            config = find_source(source, None)[1]
            check_supported(config)
        else:
            config = _described(source).config
        choose_layers("layers", probing.layers, config.num_hidden_layers)
        choose_layers("edit_layers", probing.edit_layers, config.num_hidden_layers)
        vocabularies.add(config.vocab_size)
    if len(vocabularies) > 1 and any(map(_holds_ids, (texts, against))):
        raise WorkbenchError(
            "Token ids belong to one vocabulary, and these models differ. Give text instead."
        )
    results = {}
    for number, (name, source) in enumerate(named.items()):
        model = source if isinstance(source, Model) else load_model(source, **loading.keywords())
        folder = None if checkpoint is None else Path(checkpoint, str(number))
        results[name] = study(model, plan_gates(model, texts, against, probing), folder)
        del model
        gc.collect()  # a bridge holds reference cycles
    made = {name: result.provenance for name, result in results.items()}
    first = next(iter(made.values()))
    return GateScan(
        results=results,
        notes=_merged_notes(results),
        provenance=provenance(
            {"models": {name: {key: one[key] for key in _IDENTITY} for name, one in made.items()}},
            data=digest([one["data"] for one in made.values()]),
            options={key: value for key, value in first["options"].items() if _shared(made, key)},
            seed=first["seed"],
        ),
    )


_IDENTITY = ("model", "revision", "weights", "dtype")


def _described(source: Any) -> Any:
    """A model, or the name and configuration of somebody else's, which is copied only when its turn comes."""
    return outline_model(source) if is_language_model(source) else require_model(source)


def _label(models: Any) -> dict[str, Any]:
    if not isinstance(models, Iterable) or isinstance(models, str):
        raise WorkbenchError("A scan takes a list of models. For one model, call probe_gates.")
    if isinstance(models, Mapping):
        named = {str(name): source for name, source in models.items()}
    else:
        named = {}
        for source in models:
            name = os.fspath(source) if isinstance(source, str | os.PathLike) else _described(source).name
            name = (
                os.path.basename(os.path.abspath(name)) if os.path.isdir(os.path.expanduser(name)) else name
            )
            named[f"{name} ({len(named) + 1})" if name in named else name] = source
    if not named:
        raise WorkbenchError("The list of models is empty. Give at least one.")
    return named


def _rereadable(texts: Any) -> Any:
    if isinstance(texts, Iterator):
        raise WorkbenchError(
            "Each model reads the text anew, and a generator runs once. Give a list or a file."
        )
    return texts


def _holds_ids(texts: Any) -> bool:
    return any(not isinstance(document, str) for _, document in islice(read_corpus(texts), 1))


def _shared(made: Mapping[str, Any], option: str) -> bool:
    return len({digest(one["options"][option]) for one in made.values()}) == 1


def _merged_notes(results: Mapping[str, Gates]) -> tuple[str, ...]:
    """A note that every model has is given once; the others name their model."""
    notes = [
        note if all(note in other.notes for other in results.values()) else f"{name}: {note}"
        for name, result in results.items()
        for note in result.notes
    ]
    return tuple(dict.fromkeys(notes))
