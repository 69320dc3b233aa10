"""Train probes on labelled text, beside shuffled labels and a model with random weights."""

from dataclasses import asdict
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
import torch

from workbench.base.hashing import digest
from workbench.base.progress import progress
from workbench.errors import WorkbenchError, check_choice, check_count
from workbench.inputs.prompts import wants_bos
from workbench.models.loading import random_twin
from workbench.models.model import Model
from workbench.models.points import PATTERN, RESID_POST, Site
from workbench.models.predict import site_shape
from workbench.models.sites import resolve_sites
from workbench.options import Count, Natural, TableSource
from workbench.probes.care import TEACHER_LAYERS, fit_care
from workbench.probes.judging import accuracy, by_group, explain, guess
from workbench.probes.linear import balanced, fit_probe
from workbench.probes.reading import States, Texts, read_labelled
from workbench.probes.results import Probe
from workbench.results.intervals import CORRELATION
from workbench.results.provenance import provenance

Method = Literal["linear", "care"]
Pool = Literal["mean", "last"]
FEWEST, MAX_CLASSES = 5, 100


@torch.no_grad()
def train_probe(
    model: Model,
    labelled: TableSource,
    *,
    test: TableSource = None,
    site: str | list[str] | None = None,
    method: Method = "linear",
    pool: Pool = "mean",
    max_examples: Count = 4000,
    bos: bool | None = None,
    seed: Natural = 0,
) -> Probe:
    """Whether the labels of some texts can be read from `site`, or from the stream that leaves each layer.

    `labelled` has the columns `text`, `label` and perhaps `group`, or is a list of such tuples. Without
    `test`, a fifth is held out. At most `max_examples` of each are used. The linear probe reads the `mean`
    over a text's tokens or its `last`. `method="care"` adds an attention probe, which shows the tokens that
    it reads.
    """
    check_choice("method", method, get_args(Method))
    check_choice("pool", pool, get_args(Pool))
    check_count("max_examples", max_examples, 2 * FEWEST)
    check_count("seed", seed, 0)
    sets, bos = read_labelled(labelled, test, seed), wants_bos(model.tokenizer, bos)
    classes = sorted({each.label for each in sets[0].examples})
    train, held_out = (Texts.of(model, found, classes, bos, max_examples, seed) for found in sets)
    _check_classes(classes, train, held_out)
    asked, care = resolve_sites(model, site or f"blocks.*.{RESID_POST}"), method == "care"
    if any(each.kind == PATTERN for each in asked):
        raise WorkbenchError("An attention pattern has no fixed width to probe. Use attn.hook_z.")
    teachers = [_teachers(model, each) if care else [] for each in asked]
    sites = list(dict.fromkeys([*asked, *(each for own in teachers for each in own)]))
    _check_memory(model, sites, [*train.prompts, *held_out.prompts], care)

    rng, right = np.random.default_rng(seed), dict[tuple[int, str, str], np.ndarray]()
    fitted: dict[tuple[int, str], tuple[Any, float]] = {}
    for source in ("probe", "random_model"):
        reader = model if source == "probe" else random_twin(model, seed)
        seen, new = (
            States.of(reader, each.prompts, sites, pool, keep=care, bos_id=model._bos_id)
            for each in (train, held_out)
        )
        runs = {source: train.labels} | (
            {"shuffled": rng.permutation(train.labels)} if source == "probe" else {}
        )
        for n in progress(range(len(asked)), "Fitting probes", unit="site"):
            if not np.ptp(seen.pooled[n], axis=0).any():
                raise WorkbenchError(
                    f"{sites[n].name} is constant over these texts, so no probe can read it. Choose another."
                )
            for run, labels in runs.items():
                found: dict[str, Any] = {
                    "linear": fit_probe(seen.pooled[n], labels, train.copies, balance=1, seed=seed)
                }
                if care:
                    found["care"] = fit_care(
                        seen, n, list(map(sites.index, teachers[n])), labels, train.copies, model.device, seed
                    )
                for name, own in found.items():
                    right[n, name, run] = guess(own[0], new, n) == held_out.labels
                    if run == "probe":
                        fitted[n, name] = own
        del reader, seen, new

    best = {
        name: min(range(len(asked)), key=lambda n: fitted[n, name][1])
        for name in dict.fromkeys(("linear", method))
    }
    rows = []
    for n, name in fitted:
        row = {"site": sites[n].name, "method": name} | accuracy(right[n, name, "probe"], held_out).cells(
            "accuracy", ""
        )
        for control in ("shuffled", "random_model"):
            row |= accuracy(right[n, name, control], held_out).cells(control)
        rows.append(row)
    own = right[best[method], method, "probe"]
    rivals = {control: right[best[method], method, control] for control in ("shuffled", "random_model")}
    rivals |= {"linear": right[best["linear"], "linear", "probe"]} if care else {}
    estimates = {"accuracy": accuracy(own, held_out)} | {
        name: accuracy(x, held_out) for name, x in rivals.items()
    }
    estimates |= {
        f"lead {name}": balanced(1.0 * own - x, held_out.labels, held_out.copies, CORRELATION)
        for name, x in rivals.items()
    }
    explained: dict[str, Any] = {}
    if care:
        student = fitted[best["care"], "care"][0]
        leads, explained = explain(model, student, sites[best["care"]], held_out, classes, rng)
        estimates |= leads
        explained["student"] = {name: x.cpu().numpy() for name, x in vars(student).items()}
    options = {
        "method": method,
        "pool": pool,
        "bos": bos,
        "train": len(train.labels),
        "test": len(held_out.labels),
    }
    notes = [note for found in sets for note in found.notes]
    notes += [
        f"{max_examples:,} of the {len(found.examples):,} texts of {found.name} were used."
        for found in sets
        if len(found.examples) > max_examples
    ]
    data = digest([[each.prompts, each.labels.tolist(), each.groups.tolist()] for each in (train, held_out)])
    return Probe(
        provenance=provenance(model.identity, data=data, options=options, seed=seed),
        notes=tuple(dict.fromkeys(notes)),
        table=pd.DataFrame(rows),
        groups=by_group(own, held_out),
        estimates=estimates,
        classes=tuple(classes),
        sites={name: sites[n].name for name, n in best.items()},
        linear=asdict(fitted[best["linear"], "linear"][0]),
        **explained,
    )


def _check_classes(classes: list[str], train: Texts, held_out: Texts) -> None:
    if len(classes) < 2:
        raise WorkbenchError(
            f"Every training text has the label {classes[0]!r}: that is one class only. Give two or more."
        )
    if alike := [name for name in classes if name != name.lower() and name.lower() in classes]:
        raise WorkbenchError(
            f"The labels {alike[0]!r} and {alike[0].lower()!r} differ only in case. Spell them alike, or "
            "apart."
        )
    if len(classes) > MAX_CLASSES:
        raise WorkbenchError(
            f"{len(classes):,} labels are over the limit of {MAX_CLASSES} classes. Group them."
        )
    distinct = np.unique(np.stack([train.labels, train.copies], 1), axis=0)[:, 0]
    if (counts := np.bincount(distinct, minlength=len(classes))).min() < FEWEST:
        raise WorkbenchError(
            f"There are too few rows: {counts.min()} different training texts have the label "
            f"{classes[counts.argmin()]!r}, and a probe needs {FEWEST}. Give more."
        )
    if missing := set(range(len(classes))) - set(held_out.labels):
        raise WorkbenchError(
            f"There are too few rows: no held-out text has the label {classes[min(missing)]!r}. Give more."
        )


def _teachers(model: Model, site: Site) -> list[Site]:
    """The site, and the same one in the two layers before it."""
    layers = range(max(0, (site.layer or 0) - TEACHER_LAYERS + 1), site.layer or 0)
    return [
        *(
            one
            for n in layers
            for one in resolve_sites(model, site.name.replace(f".{site.layer}.", f".{n}.", 1))
        ),
        site,
    ]


def _check_memory(model: Model, sites: list[Site], prompts: list[Any], tokens: bool) -> None:
    plan = model.memory_plan("Probes", "Lower max_examples, or name fewer sites.")
    rows = len(prompts) + tokens * sum(map(len, prompts))
    plan.add("activations", 4 * rows * sum(int(np.prod(site_shape(model, site, 1))) for site in sites))
    for device, size in model.placement.weight_bytes(model.shape, model.dtype).items():
        plan.add("a model with random weights", size, device)
    plan.check()
