"""A probe on held-out texts: its accuracy by group, and whether its attention marks what it needs."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from workbench.models.model import Model
from workbench.models.points import Site
from workbench.models.sites import resolve_sites
from workbench.probes.care import Student
from workbench.probes.linear import Classifier, Labels, balanced
from workbench.probes.reading import States, Texts, read_one
from workbench.results.intervals import CORRELATION, Estimate, share_interval

if TYPE_CHECKING:
    from workbench.probes.results import Probe

SHARES, _JUDGED, _SHOWN = (0.1, 0.2, 0.35, 0.5), 256, 8


def guess(probe: Classifier | Student, states: States, site: int) -> Labels:
    return (
        probe(states.pooled[site])
        if isinstance(probe, Classifier)
        else probe.read(states, site)[0].argmax(1).numpy()
    )


def accuracy(right: np.ndarray, texts: Texts) -> Estimate:
    return balanced(right, texts.labels, texts.copies)


def by_group(right: np.ndarray, texts: Texts) -> pd.DataFrame:
    members = {group: texts.groups == group for group in sorted(set(texts.groups))}
    return pd.DataFrame(
        {"group": group, "texts": int(own.sum())}
        | share_interval(right[own], texts.copies[own]).cells("accuracy", "")
        for group, own in members.items()
    )


def explain(
    model: Model, student: Student, site: Site, texts: Texts, classes: list[str], rng: np.random.Generator
) -> tuple[dict[str, Estimate], dict[str, Any]]:
    """Delete the tokens with the most attention, or keep only those, and run the model again."""
    rows = rng.permutation(len(texts.labels))[:_JUDGED]
    prompts, labels, copies = [texts.prompts[row] for row in rows], texts.labels[rows], texts.copies[rows]

    def read(some: list[Any]) -> tuple[States, Labels, list[np.ndarray]]:
        states = States.of(model, some, [site], "mean", keep=True, bos_id=model._bos_id)
        logits, shares = student.read(states, 0)
        return states, logits.argmax(1).numpy(), shares

    states, guesses, shares = read(prompts)
    places, table, leads = np.split(states.positions, states.sizes.cumsum()[:-1]), [], {}
    orders = {
        "accuracy": [at[np.argsort(-own)] for at, own in zip(places, shares, strict=True)],
        "random": list(map(rng.permutation, places)),
    }
    for test, sign in (("deletion", -1), ("insertion", 1)):
        gaps = []
        for share in SHARES:
            right = {}
            for name, order in orders.items():
                # On one token all classes attend alike, and the probe is blind. So two always stay.
                cuts = [max(1 + (sign > 0), round(share * len(own))) for own in order]
                gone = [
                    own[: min(n, max(0, len(own) - 2))] if sign < 0 else own[n:]
                    for own, n in zip(order, cuts, strict=True)
                ]
                right[name] = (
                    read([np.delete(ids, own).tolist() for ids, own in zip(prompts, gone, strict=True)])[1]
                    == labels
                )
            cells = [
                balanced(x, labels, copies).cells(name, "" if name == "accuracy" else None)
                for name, x in right.items()
            ]
            table.append({"test": test, "share": share} | cells[0] | cells[1])
            gaps.append(sign * (1.0 * right["accuracy"] - right["random"]))
        leads[f"lead {test}"] = balanced(np.mean(gaps, 0), labels, copies, CORRELATION)
    examples = [
        {
            "label": classes[label],
            "guess": classes[read_as],
            "tokens": model.token_text([ids[p] for p in at]),
            "attention": own.tolist(),
        }
        for ids, at, own, label, read_as in list(zip(prompts, places, shares, labels, guesses, strict=True))[
            :_SHOWN
        ]
    ]
    return leads, {"faithfulness": pd.DataFrame(table), "examples": tuple(examples)}


@torch.no_grad()
def accuracy_of(model: Model, probe: "Probe", labelled: Any) -> pd.DataFrame:
    """`Probe.accuracy`."""
    probe._check_weights(model)
    options = probe.provenance["options"]
    texts = Texts.of(model, read_one(labelled), probe.classes, options["bos"], None, 0)
    sites, care = resolve_sites(model, probe.site), probe.student is not None
    states = States.of(model, texts.prompts, sites, options["pool"], keep=care, bos_id=model._bos_id)
    own = (
        Classifier(**probe.linear)
        if probe.student is None
        else Student(**{name: torch.tensor(x) for name, x in probe.student.items()})
    )
    return by_group(guess(own, states, 0) == texts.labels, texts)
