"""Plans a study of the gates, runs its passes and gathers their tables into a result."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench.base.progress import progress
from workbench.errors import WorkbenchError, check_count
from workbench.gates.decomposition import DRAWS, LayerGates, shift_summary, writer_table
from workbench.gates.edits import DOSE_RESPONSE, PANEL
from workbench.gates.report import judge
from workbench.gates.results import Gates
from workbench.gates.survey import OUTLIER, Survey, SurveySettings
from workbench.gates.trials import READOUTS, removal_columns, run_edits
from workbench.inputs.windows import TokenizedText
from workbench.models.families import require_neurons
from workbench.models.forward import activations
from workbench.models.identity import content_of, identify_as_released
from workbench.models.loading import random_twin
from workbench.models.model import Model
from workbench.models.precision import check_precision
from workbench.models.predict import add_batch, summing_device
from workbench.models.sites import resolve_sites
from workbench.models.token_batch import TokenBatch
from workbench.results.bootstrap import Bootstrap, too_few
from workbench.results.provenance import provenance
from workbench.runtime import ranks
from workbench.runtime.checkpoints import StateFile
from workbench.runtime.memory import HOST, MemoryPlan

_FIX = (
    "Lower sample_tokens (--sample-tokens), choose fewer layers, leave out the twin (--no-twin), or load the "
    "model with dtype='bfloat16'."
)


def gates_plan(surveys: Sequence[Survey], *, twin: bool) -> MemoryPlan:
    """For the main text, any second one, and the twin, which has sums and a sample of its own."""
    survey = surveys[0]
    model, layers, copies = survey.model, survey.settings.layers, 1 + twin
    plan = model.memory_plan(f"The gates of {model.name} at {len(layers)} layers", _FIX)
    add_batch(plan, model, survey.text, survey.batch_tokens, survey.token_bytes)
    sampled = sum(len(passage.tokens) for passage in ranks.shard(survey.sample))
    for layer in layers if sampled else ():
        size = max(4, model.dtype.itemsize) * sampled * model.shape.width
        plan.add("the sample's residual streams", copies * size, model.placement.layers[layer])
    for each in [*surveys, *[survey] * twin]:
        for (_, layer), (groups, size) in each.shapes.items():
            for device in {summing_device(model.placement.layers[layer]), HOST}:
                plan.add("sums", 8 * groups * size, device)
    # One layer's bootstrap draws, and a table of 13 columns with a row for each gate.
    plan.add("tables", 8 * model.shape.neurons * (12 * DRAWS + 2 * 13 * len(layers)))
    if twin:
        weights = model.placement.weight_bytes(model.shape, model.dtype)
        plan.add("the twin, as it is made", sum(weights.values()))
        for device, size in weights.items():
            plan.add("the twin's weights", size, device)
    return plan


_JUDGED_TOKENS = 128
CHECKPOINT_FORMAT = 2
CHECKPOINT_FILES = ("gates.safetensors", "against.safetensors")


def choose_layers(option: str, layers: Any, count: int) -> tuple[int, ...]:
    """Sorted layer numbers; all of them for None. Negative ones count from the end."""
    if layers is None:
        return tuple(range(count))
    layers = layers.tolist() if hasattr(layers, "tolist") else layers
    chosen = list(layers) if np.iterable(layers) else [layers]
    valid = all(
        isinstance(n, Integral) and not isinstance(n, bool) and -count <= int(n) < count for n in chosen
    )
    if not chosen or not valid:
        raise WorkbenchError(f"{option} must be layer numbers from 0 to {count - 1}, not {layers!r}.")
    return tuple(sorted({int(layer) % count for layer in chosen}))


@dataclass(frozen=True)
class GateJob:
    """A study whose text has been read and whose options have been checked. It may predate the weights."""

    text: TokenizedText
    against: TokenizedText | None
    settings: SurveySettings
    edit_layers: tuple[int, ...] = ()
    twin: bool = False

    def __post_init__(self) -> None:
        settings = self.settings
        check_count("skip", settings.skip, 0)
        check_count("sample_tokens", settings.sample_tokens, 1 if self.edit_layers else 0)
        check_count("batch_tokens", 1 if settings.batch_tokens is None else settings.batch_tokens)
        check_count("seed", settings.seed, 0)

    def surveys(self, model: Model) -> list[Survey]:
        require_neurons(model.config)
        surveys = [Survey(model, self.text, self.settings)]
        if self.against is not None:
            surveys.append(Survey(model, self.against, replace(self.settings, sample_tokens=0)))
        if self.edit_layers and surveys[0].documents < 2:
            raise WorkbenchError(
                f"Only one document of {self.text.name} is long enough, and each is edited along the mean of "
                "the others. Give two or more, such as the lines or paragraphs of the text."
            )
        return surveys

    def plan(self, model: Model) -> MemoryPlan:
        return gates_plan(self.surveys(model), twin=self.twin)


def study(model: Model, job: GateJob, checkpoint: str | os.PathLike[str] | None = None) -> Gates:
    with ranks.together("the study of the gates"):
        surveys = job.surveys(model)
        gates_plan(surveys, twin=job.twin).check()
        model.anatomy.require_no_hooks()
        _check_precision(model, job, surveys[0])
        _run(model, job, surveys, checkpoint)
        return _gather(model, job, *surveys)


def _check_precision(model: Model, job: GateJob, survey: Survey) -> None:
    skip = job.settings.skip
    sites = resolve_sites(model, [f"blocks.{n}.mlp.hook_pre" for n in job.settings.layers])

    @torch.no_grad()
    def resting(rows: list[int]) -> Tensor:
        windows = (
            job.text.prompt(survey.windows[row]).read_at((), length=skip + _JUDGED_TOKENS) for row in rows
        )
        found = (activations(TokenBatch.of(model.anatomy, [window]), sites) for window in windows)
        return torch.stack(
            [torch.cat([x[0, skip:].float().mean(0).cpu() for x in one.values()]) for one in found]
        ).mean(0)

    check_precision(model, len(survey.windows), resting, "the gates' resting values")


def _run(
    model: Model, job: GateJob, surveys: list[Survey], checkpoint: str | os.PathLike[str] | None
) -> None:
    """The passes over the texts. Their sums do not depend on the batch size, so a resume may change it."""

    def as_released() -> dict[str, Any]:
        released = identify_as_released(model)
        return {name: released[name] for name in ("weights", "checksum", "layout")}

    shared = checkpoint is not None or ranks.world() > 1
    identity = content_of(model) if shared else {}
    identity |= {name: np.asarray(value).tolist() for name, value in asdict(job.settings).items()}
    del identity["batch_tokens"]
    identity |= {"data": job.text.digest, "against": job.against and job.against.digest}
    extras = {"edit_layers": job.edit_layers, "twin": job.twin, "checkpoint": checkpoint is not None}
    ranks.same_job("the study of the gates", **identity, **extras)
    for survey, label, name in zip(surveys, ("Gates", "Second corpus"), CHECKPOINT_FILES, strict=False):
        if checkpoint is None:
            survey.run(label)
            continue
        with (saved := StateFile(checkpoint, name, CHECKPOINT_FORMAT, identity, as_released)).held():
            survey.run(label, saved)


def _gather(model: Model, job: GateJob, survey: Survey, second: Survey | None = None) -> Gates:
    text, against, settings, edit_layers = job.text, job.against, job.settings, job.edit_layers
    tables = _decompose(survey, second)
    tables["writers"] = writer_table(survey, Bootstrap(survey.counts, DRAWS, settings.seed))
    if edit_layers:
        edits = [
            run_edits(survey, layer, PANEL, held_out=True, readouts=READOUTS).table() for layer in edit_layers
        ]
        tables["edits"] = pd.concat(edits, ignore_index=True)
    if job.twin:
        tables |= _twin_tables(model, survey, edit_layers)

    options: dict[str, Any] = text.options | asdict(settings) | {"edit_layers": edit_layers, "twin": job.twin}
    options |= {"text": text.name, "against": against and f"{against.name} ({against.digest})"}
    del options["depth"], options["seed"]
    notes = _notes(survey)
    if job.twin and "edits" in model.identity:
        notes.append("The random twin carries none of the edits.")
    if second is not None:
        notes += [f"Second corpus: {note}" for note in _notes(second)]
    return Gates(
        tables=tables,
        means=np.array([survey.mean("stream", layer) for layer in settings.layers]),
        depth=survey.anatomy.layers,
        documents=survey.documents,
        positions=int(survey.counts.sum()),
        sampled_documents=len({passage.document for passage in survey.sample}),
        notes=tuple(dict.fromkeys(notes)),
        provenance=provenance(model.identity, data=text.digest, options=options, seed=settings.seed),
    )


def _decompose(
    survey: Survey, second: Survey | None = None, *, removal: bool = True
) -> dict[str, pd.DataFrame]:
    def gates_of(source: Survey, layer: int, offset: int) -> LayerGates:
        return LayerGates(source, layer, Bootstrap(source.counts, DRAWS, source.settings.seed + offset))

    rows, per_gate, shifts = [], [], []
    for layer in progress(survey.settings.layers, "Layers", unit="layer"):
        gates = gates_of(survey, layer, 0)
        row = gates.summary()
        row |= removal_columns(survey if removal else None, layer, row["mean_duty"])
        rows.append({**row, **judge(row)})
        per_gate.append(gates.table())
        if second is not None:
            other = gates_of(second, layer, 1)
            shifts.append(shift_summary(gates, other))
            per_gate[-1] = per_gate[-1].assign(resting_against=other.resting[0], duty_against=other.duty[0])
    layers = pd.DataFrame(rows)
    # The estimates come first and their intervals last, so that the table's first screen is the finding.
    layers = layers[sorted(layers.columns, key=lambda name: name.endswith(("_low", "_high")))]
    every = pd.concat(per_gate, ignore_index=True)
    every = every.astype(dict.fromkeys(every.select_dtypes("float"), "float32"))  # most of the saved size
    tables = {"layers": layers, "gates": every}
    return tables | ({"shift": pd.DataFrame(shifts)} if shifts else {})


def _twin_tables(model: Model, survey: Survey, edit_layers: tuple[int, ...]) -> dict[str, pd.DataFrame]:
    """The twin reads only the sample, all of which it keeps for its own doses."""
    twin, text = random_twin(model, survey.settings.seed), survey.sampled_text()
    twinned = Survey(twin, text, replace(survey.settings, sample_tokens=text.tokens)).run("Twin")
    doses = [
        run_edits(twinned, layer, DOSE_RESPONSE, held_out=True, readouts=["duty", "firing"]).table()
        for layer in edit_layers
    ]
    return {
        "twin": _decompose(twinned, removal=False)["layers"],
        "twin-edits": pd.concat(doses, ignore_index=True),
    }


def _notes(survey: Survey) -> list[str]:
    notes, settings = list(survey.text.notes), survey.settings
    if short := len(np.unique(survey.text.documents)) - survey.documents:
        notes.append(
            f"Documents left out for having no text past the first {settings.skip} tokens: {short:,}."
        )
    notes += too_few(survey.documents, "documents, such as the lines or paragraphs of a text", "any figure")
    if survey.outliers:
        fate = (
            "They were left out."
            if settings.drop_outliers
            else "They can pull the mean: pass drop_outliers=True (--drop-outliers) to leave them out."
        )
        notes.append(
            f"Positions with over {OUTLIER} times their window's median norm: {survey.outliers:,}. {fate}"
        )
    return notes
