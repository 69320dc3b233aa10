"""A behaviour to explain: one number for each example, and how it moves when directions are ablated."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.errors import WorkbenchError, check_choice
from workbench.inputs.prompts import by_length
from workbench.models.metrics import LABELS, Metric, MetricOption
from workbench.models.model import Model
from workbench.models.pairs import EncodedPairs, encode_pairs
from workbench.models.points import SUMS
from workbench.models.precision import check_precision
from workbench.models.predict import HOST_TOKENS, layer_bytes, tokens_a_batch
from workbench.options import AtomReplacement, PairOptions
from workbench.results.intervals import Estimate, fall_bounds, mean_interval, mean_of_draws, metric_bounds
from workbench.runtime.kernels import upload
from workbench.runtime.memory import check_memory, free_memory, halving
from workbench.sae.attachment import Attachment, tensor_digest
from workbench.sae.bases import Basis
from workbench.sae.passages import row_hashes
from workbench.sae.runs import ModulePass, Readout, Rule, Shift, TextPass

Values = Float[np.ndarray, " examples"]
RowRule = Callable[
    [Shift, Int[Tensor, " rows"]], Shift
]  # a `Rule` that is told which of a task's rows it has
_TOKENS_AT_ONCE = 1024


class Task(ABC):
    """`states` are the site's rows that may be edited, and `owners` gives each one's example.

    Where `reference` is set, an ablation moves a coefficient to its value on those rows instead of to zero.
    `fingerprints` has hashes of each example's own input, and then of any other that it rests on.
    """

    at: Attachment
    states: Float[Tensor, "rows width"]
    owners: Int[Tensor, " rows"]
    reference: Float[Tensor, "rows width"] | None = None
    baseline: Values
    corrupted: Values | None = None
    groups: Int[np.ndarray, " examples *factor"]
    fingerprints: Int[np.ndarray, "examples side form"]
    label: str
    digest: str
    options: dict[str, Any]
    notes: tuple[str, ...] = ()

    @abstractmethod
    def effects(self, shift: Shift, rule: RowRule | None = None) -> Values:
        """How far each example's metric falls when `shift` is added to `states`."""

    @abstractmethod
    def gradient(self) -> Float[Tensor, "rows width"]:
        """Each example's metric, differentiated at its own `states`."""

    def coefficients(self, basis: Basis) -> Iterator[tuple[slice, Float[Tensor, "part atoms"]]]:
        """How much of each direction a full ablation removes, for a part of the rows at a time."""
        for start in range(0, len(self.states), _TOKENS_AT_ONCE):
            part = slice(start, start + _TOKENS_AT_ONCE)
            z = basis.encode(self.states[part])
            yield part, z if self.reference is None else z - basis.encode(self.reference[part])

    def products(self, basis: Basis) -> Float[Tensor, "rows atoms"] | None:
        """Each atom's z_k (d_k . gradient) at each row, where one state and gradient a row do not give it."""
        return None

    def level(self, values: Values) -> Estimate:
        """The mean of the metric itself."""
        return mean_interval(values, self.groups, metric_bounds(self.options.get("metric")))

    def fall(self, draws: Sequence[Values]) -> Estimate:
        """The mean of `effects`, over the examples and over the random draws of a control."""
        return mean_of_draws(draws, self.groups, fall_bounds(self.options.get("metric")))

    def check_precision(self, measure: Callable[["Task"], Any], what: str) -> None:
        """Refuse if `measure`, a reported quantity of a task, is off because the model has 16 bits."""
        return None  # a plain module is taken in the type that it has

    def provenance(self, options: dict[str, Any], seed: int | None = None) -> dict[str, Any]:
        return self.at.provenance(self.digest, self.options | options, seed)

    def _check(self) -> None:
        if not len(self.states):
            raise WorkbenchError(
                "No input has a position at which the dictionary applies. Check positions=; without it, the "
                "first token, any BOS and whatever its training left out are left alone."
            )
        _finite(self.states.sum(1).cpu().numpy(), f"The activation at {self.at.site.name}")
        _finite(self.baseline, "The metric")


class PairsTask(Task):
    """A metric of each clean prompt. Atoms are ablated in a chat's template too, where answers are read."""

    def __init__(
        self, at: Attachment, pairs: EncodedPairs, metric: MetricOption, replacement: str = "zero"
    ) -> None:
        self.at, self.pairs, self.metric = at, pairs, Metric(pairs, metric)
        self.groups, self.digest, self.notes = pairs.factors, pairs.digest, pairs.notes
        self.fingerprints, self._given = pairs.fingerprints, (metric, replacement)
        at.check_length(
            max(max(side.places) + 1 for row in pairs.rows for side in (row.clean, row.corrupted))
        )
        self._own_sums = self.metric.anatomy.edits().cuts is not None and at.site.kind in SUMS
        if self._own_sums and replacement == "counterfactual":
            raise WorkbenchError(
                f"Under cut edges each reader has its own sum at {at.site.name}, and an atom no one value on "
                "the corrupted prompt. Use replacement='zero'."
            )
        self.label = LABELS.get(self.metric.name, self.metric.name)
        self.options = {"metric": self.metric.name, "replacement": replacement, **pairs.options}
        batches = halving(self._planned(), partial(self._run, at, side="clean"), unit="pair")
        self.batches, self.passes = zip(*batches, strict=True)
        self.states = torch.cat([run.states for run in self.passes])
        self.members = [run.chosen.nonzero()[:, 0] for run in self.passes]
        owners = zip(self.batches, self.members, strict=True)
        numbers = torch.cat([members.new_tensor(rows)[members] for rows, members in owners])
        self.owners = upload(numbers, self.states.device)
        with torch.no_grad():
            self.clean = [run.answers() for run in self.passes]
            self.baseline = self._values(self.clean)
            if any(row.clean != row.corrupted for row in pairs.rows):
                others = [self._run(replace(at, positions=None), rows, "corrupted") for rows in self.batches]
                self.corrupted = self._values([run.answers() for run in others])
                if replacement == "counterfactual":
                    self.reference = torch.cat(
                        [self._aligned(batch, run) for batch, run in enumerate(others)]
                    )
            elif replacement == "counterfactual":
                raise WorkbenchError("The corrupted prompts equal the clean ones. Use replacement='zero'.")
        self._check()

    @torch.no_grad()
    def effects(self, shift: Shift, rule: RowRule | None = None) -> Values:
        sizes, rows, values = [len(members) for members in self.members], [], []
        moved, rule = (shift.any(1) | self._own_sums).cpu().split(sizes), rule if self._own_sums else None
        for batch, part in enumerate(shift.split(sizes)):
            # A prompt on which nothing changes has no effect, so it does not run.
            touched = self.members[batch][moved[batch]].unique().tolist()
            for members, found in halving([touched], partial(self._shifted, batch, part, rule), unit="pair"):
                rows += [self.batches[batch][member] for member in members]
                values.append(found)
        effects = np.zeros(len(self.baseline))
        if rows:
            effects[rows] = self.baseline[rows] - torch.cat(values).cpu().double().numpy()
        return _finite(effects, "The metric after an edit")

    def gradient(self) -> Tensor:
        return self._slopes(self.states.shape[1], lambda shift: (shift, None))

    def products(self, basis: Basis) -> Tensor | None:
        def scaled(weights: Tensor) -> tuple[None, Rule]:
            return None, lambda h: (basis.encode(h) * weights) @ basis.directions.to(h)

        return self._slopes(len(basis.directions), scaled) if self._own_sums else None

    def _slopes(self, width: int, change: Callable[[Tensor], tuple[Shift | None, Rule | None]]) -> Tensor:
        """The metric's gradient at zero in some numbers for each row, of which `change` makes an edit."""

        def of(batch: int, members: Sequence[int]) -> Tensor:
            with torch.enable_grad():
                numbers = self.states.new_zeros(len(self._rows(batch, members)), width, requires_grad=True)
                total = self._measure(batch, members, *change(numbers)).sum()
            return torch.autograd.grad(total, numbers)[0]

        return torch.cat(
            [
                part
                for batch, rows in enumerate(self.batches)
                for _, part in halving([range(len(rows))], partial(of, batch), unit="pair")
            ]
        )

    def check_precision(self, measure: Callable[[Task], Any], what: str) -> None:
        def on(rows: list[int]) -> Any:
            return measure(PairsTask(self.at, self.pairs.take(rows), *self._given))

        check_precision(self.pairs.model, len(self.pairs), on, what)

    def _planned(self) -> list[list[int]]:
        """Batches whose backward pass fits, once the states of all the pairs are known to."""
        model, lengths = self.pairs.model, [len(row.clean) for row in self.pairs.rows]
        layer = self.at.site.layer or 0
        held = 4 * sum(lengths) * (2 * model.shape.width + 5 * self.at.dictionary.width)
        check_memory(held, "Give fewer or shorter pairs.", model.placement.layers[layer])
        graph = (model.shape.layers - layer) * layer_bytes(model, max(lengths)) / 2
        # On the host, batches are kept small for speed, so only real want of memory should shrink them more.
        kept = graph if model.device.type == "cuda" or graph * HOST_TOKENS > free_memory() / 2 else 0
        return list(by_length(lengths, tokens_a_batch(model, max(lengths), kept)))

    def _rows(self, batch: int, members: Sequence[int]) -> Tensor:
        """Which of a batch's states belong to these of its prompts."""
        return torch.isin(self.members[batch], torch.tensor(members)).nonzero()[:, 0]

    def _shifted(self, batch: int, shift: Shift, rule: RowRule | None, members: Sequence[int]) -> Tensor:
        rows = upload(self._rows(batch, members), shift.device)
        among_all = rows + sum(map(len, self.members[:batch]))
        return self._measure(batch, members, shift[rows], rule and (lambda h: rule(h, among_all)))

    def _run(self, at: Attachment, rows: list[int], side: str) -> TextPass:
        prompts = [getattr(self.pairs.rows[row], side) for row in rows]
        return TextPass(at, self.metric.anatomy, prompts, template=True)

    def _measure(self, batch: int, members: Sequence[int], shift: Shift | None, rule: Rule | None) -> Tensor:
        stream, members = self.passes[batch].answers(shift, members, rule), list(members)
        return self.metric(
            stream,
            [self.batches[batch][member] for member in members],
            self.metric.take(self.clean[batch], self.batches[batch], members),
        )

    def _values(self, streams: list[Tensor]) -> Values:
        values = np.zeros(len(self.pairs))
        found = torch.cat(list(map(self.metric, streams, self.batches, self.clean)))
        values[np.concatenate(self.batches)] = found.cpu().double().numpy()
        return values

    def _aligned(self, batch: int, corrupted: TextPass) -> Tensor:
        """The corrupted run's state at the counterpart of each row of the clean run's."""
        clean = self.passes[batch]
        places = [self.pairs.rows[row].counterparts() for row in self.batches[batch]]
        members, positions = clean.chosen.nonzero().T.tolist()
        stand_ins = [places[member][position] for member, position in zip(members, positions, strict=True)]
        # A stand-in that the dictionary was not trained on, such as a first token, would give a wild code.
        device = corrupted.everywhere.device
        usable = upload(corrupted.chosen[members, stand_ins][:, None], device)
        rows, columns = upload([members, stand_ins], device, torch.long)
        return torch.where(usable, corrupted.everywhere[rows, columns], clean.states)


class ModuleTask(Task):
    """A read-out of any module, with one number for each example."""

    def __init__(self, at: Attachment, inputs: Any, readout: Readout) -> None:
        self.at, self.run = at, ModulePass(at, inputs, readout)
        self.states, self.owners = self.run.states, self.run.chosen.nonzero()[:, 0]
        with torch.no_grad():
            self.baseline = self._measure(None).cpu().double().numpy()
        self.groups, self.digest = np.arange(len(self.baseline)), tensor_digest(self.states)
        whole = isinstance(inputs, Tensor) and len(inputs) == len(self.baseline)
        self.fingerprints = row_hashes(inputs if whole else self.run.everywhere)[:, None, None]
        self.label = "output" if readout is None else "read-out"
        self.options = {"readout": readout and getattr(readout, "__name__", type(readout).__name__)}
        self._check()

    def held_out(self, fit: np.ndarray) -> "ModuleTask":
        """As `EncodedPairs.held_out`. Only a tensor can be divided; other input is held out whole or not."""
        seen, inputs = np.isin(self.fingerprints.ravel(), fit), self.run.inputs
        if not seen.any():
            return self
        counted = f"{seen.sum():,} of the {len(seen):,} examples are in chosen_on too"
        if seen.all() or not isinstance(inputs, Tensor) or len(inputs) != len(seen):
            self.options["held_out"] = False
            self.notes = (f"{counted}. They are not held out, so the figures are optimistic.",)
            return self
        rest = ModuleTask(self.at, inputs[torch.from_numpy(~seen)], self.run.readout)
        rest.notes = (f"{counted}, and were left out.",)
        return rest

    @torch.no_grad()
    def effects(self, shift: Shift, rule: RowRule | None = None) -> Values:
        return _finite(
            self.baseline - self._measure(shift).cpu().double().numpy(), "The read-out after an edit"
        )

    def gradient(self) -> Tensor:
        with torch.enable_grad():
            shift = torch.zeros_like(self.states, requires_grad=True)
            total = self._measure(shift).sum()
        found = torch.autograd.grad(total, shift, allow_unused=True)[0] if total.requires_grad else None
        if found is None:
            raise WorkbenchError(
                f"The read-out has no gradient at {self.at.site.name}. Compute it from the output with torch "
                "operations, without argmax, comparisons or .detach()."
            )
        return found

    def _measure(self, shift: Shift | None) -> Tensor:
        values = self.run.finish(shift)
        if values.shape[1] != 1:
            raise WorkbenchError(
                f"The read-out has {values.shape[1]} numbers for each example. Pass a readout= that gives "
                "one, such as lambda output: output[:, 0]."
            )
        return values[:, 0]


def open_task(
    at: Attachment,
    data: Any,
    *,
    metric: MetricOption,
    readout: Readout,
    replacement: str,
    encoding: PairOptions,
    chooser: Task | None = None,
) -> Task:
    """The task on `data`, less the examples that `chooser` has seen."""
    check_choice("replacement", replacement, get_args(AtomReplacement))
    if isinstance(at.model, Model):
        if readout is not None:
            raise WorkbenchError("readout= is for plain modules. For a language model, pass metric=.")
        pairs = encode_pairs(at.model, data, **replace(encoding, bos=at.bos).keywords())
        return PairsTask(at, pairs.held_out(chooser.fingerprints) if chooser else pairs, metric, replacement)
    if metric != "logit-diff" or replacement != "zero":
        raise WorkbenchError(
            "metric= and replacement= need a model from wb.load_model. For a module, pass readout=."
        )
    task = ModuleTask(at, data, readout)
    return task.held_out(chooser.fingerprints) if chooser else task


def _finite(values: np.ndarray, what: str) -> np.ndarray:
    if not np.isfinite(values).all():
        raise WorkbenchError(
            f"{what} came out as NaN or infinite. Check the metric, and run the model in float32."
        )
    return values
