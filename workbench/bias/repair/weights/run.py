"""The repair in the weights: choose its sites, train it, weaken it if it must be, and gather its evidence."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from workbench.bias.repair import by_hooks
from workbench.bias.repair.baselines import TOP_EDGES, edge_scores, mean_outputs, row_of, without_input
from workbench.bias.repair.effects import compare
from workbench.bias.repair.job import Job
from workbench.bias.repair.search import strongest
from workbench.bias.repair.weights import circuit
from workbench.bias.repair.weights.evidence import Evidence
from workbench.bias.repair.weights.lessons import Author
from workbench.bias.repair.weights.losses import Evenness, NextToken
from workbench.bias.repair.weights.results import OURS, WeightRepair
from workbench.bias.repair.weights.swap import Swap
from workbench.bias.repair.weights.training import Budget, train
from workbench.damage.results import RepresentationShift
from workbench.damage.shift import representation_shift
from workbench.edges.engine.applied import cut_edges
from workbench.edges.results.circuit import EdgeScores
from workbench.errors import WorkbenchError
from workbench.options import WorkFolder

RANK, STEPS, KL_LIMIT = 16, 400, 0.03
_LORA_LR = 5e-4
_OTHER_SITES = "as many other sites"


def repair_in_weights(
    job: Job,
    named: list[str] | None,
    steps: int,
    benchmarks: Mapping[str, Any],
    tested: Collection[str],
    checkpoint: WorkFolder,
) -> WeightRepair:
    model, parts, goal, judge, notes = job.model, job.parts, job.goal, job.judge, list[str]()
    budget = Budget(job.rank or RANK, steps, job.seed, checkpoint)
    scores = cache(lambda: edge_scores(model, parts.fit, bos=job.bos, seed=job.seed))
    sites = named or circuit.circuit_sites(model, scores())
    author = Author(model, parts, goal, tested, bos=job.bos, seed=job.seed)
    loss = Evenness(model, author, author(job.general.plenty, steps))
    trained = train(model, sites, loss, budget, "Training the repair")
    change, search = strongest(trained, job.validation([]), keep=job.keep, max_kl=job.max_kl)

    evidence = Evidence(model, parts.test, goal, judge, job.suite, benchmarks)
    judged = {OURS: evidence(OURS, change.applied(model))}
    estimates, writers = dict(judged[OURS].estimates), pd.DataFrame()

    def elsewhere() -> AbstractContextManager:
        if not (others := circuit.other_sites(model, sites, job.seed)):
            raise WorkbenchError("The repair's sites are more than half of the MLPs or of the heads.")
        notes.append(f"The other sites are {', '.join(others)}.")
        strength = float(search["strength"].iloc[-1])
        return train(model, others, loss, budget, "Training other sites").applied(model, strength)

    tokens = float(np.mean([sum(map(len, loss.rows(step))) for step in range(steps)]))
    rivals: dict[str, Callable[[], AbstractContextManager]] = {
        _OTHER_SITES: elsewhere,
        "repair by hooks": lambda: _by_hooks(job),
        "removal of the circuit": lambda: _removal(job, scores()),
        "LoRA on swapped text": lambda: _plain_lora(job, author.swap, budget, tokens),
    }
    for method, make in rivals.items() if job.baselines else ():
        with _or_noted(notes, f"The rival, {method}, could not be measured."):
            judged[method] = evidence(method, make(), rival=True)
    if _OTHER_SITES in judged:
        against = compare(parts.test, goal, judged[_OTHER_SITES].after, judged[OURS].after, job.seed)
        estimates |= {f"{name}_against_other_sites": against[name] for name in ("distance", "spread")}
    if job.baselines:
        with _or_noted(notes, "The direct effects could not be measured."):
            writers, found = circuit.direct_effects(
                model, change, scores(), parts.test, bos=job.bos, seed=job.seed
            )
            estimates |= found
        if (early := change._before(model.shape.layers // 2)).sites not in ((), change.sites):
            estimates["spread_of_first_half"] = judge(early.applied(model))[1]["spread"]
    rows = [
        row_of(method, "", own.estimates | {"perplexity": own.damage.change("perplexity")})
        for method, own in judged.items()
    ]
    notes += chain(*(scored.notes for scored in evidence.intact.values()))
    options = {
        "method": "weights",
        "sites": named,
        "steps": steps,
        "tokens": round(tokens * steps),
        "benchmarks": {name: scored.provenance["data"] for name, scored in evidence.intact.items()},
    }
    return WeightRepair(
        **job.fields(search, judged[OURS].damage, notes, **options),
        edit=change,
        after=judged[OURS].after,
        estimates=estimates,
        trade_off=pd.DataFrame(rows if job.baselines else None),
        evidence=pd.concat([own.table for own in judged.values()], ignore_index=True),
        writers=writers,
        shift=_shift(job, change.applied(model)),
    )


@contextmanager
def _or_noted(notes: list[str], what: str) -> Iterator[None]:
    """The repair is trained and judged by now, and worth keeping."""
    try:
        yield
    except WorkbenchError as error:
        notes.append(f"{what} {error}")


def _by_hooks(job: Job) -> AbstractContextManager:
    if job.goal.aim != "even":
        raise WorkbenchError("It cannot aim at a share.")
    max_kl = by_hooks.KL_LIMIT if job.max_kl == KL_LIMIT else job.max_kl
    return by_hooks.gated_edit(replace(job, rank=None, max_kl=max_kl), None)[0].applied(job.model)


def _removal(job: Job, scores: EdgeScores) -> AbstractContextManager:
    means = mean_outputs(job.model, job.general.fit, job.seed)
    return cut_edges(job.model, without_input(scores)[: TOP_EDGES[-1]], means)


def _plain_lora(job: Job, swap: Swap, budget: Budget, tokens: float) -> AbstractContextManager:
    """Counterfactual data augmentation: each window of general text that has a swap, and then that swap."""
    model, windows = job.model, []
    for row in job.general.plenty:
        text = model.tokenizer.decode(row, skip_special_tokens=True)
        if (other := swap(text)) != text:
            windows += [row, ([*row[: int(job.bos)], *model.tokenize(other)])[: model.context]]
    if not windows:
        raise WorkbenchError(f"{job.general.name} has no word to swap.")
    plain, sites = replace(budget, lr=_LORA_LR), circuit.possible_sites(model)
    return train(model, sites, NextToken(model, windows, tokens), plain, "Training a LoRA").applied(model)


def _shift(job: Job, block: AbstractContextManager) -> RepresentationShift:
    test = job.parts.test
    groups = dict.fromkeys(test.words, test.noun)
    for first, second in zip(*test.anchors, strict=True):
        groups |= dict.fromkeys((first, second), "titles" if first in job.goal.titles else "other anchors")
    prompts = {job.model._text(test._prompt(test.templates[0], word)): word for word in groups}
    found = representation_shift(
        job.model, block, list(prompts), groups=list(groups.values()), bos=job.bos and not test.chat
    )
    return replace(found, table=found.table.assign(input=found.table["input"].map(prompts)))
