"""One number a pair, read from the logits where its answers are due. Higher means more of the behaviour."""

import hashlib
import itertools
import math
import uuid
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.base.lineage import file_stamp
from workbench.errors import WorkbenchError, check_choice, suggest
from workbench.inputs.chat import Chat
from workbench.inputs.tables import column_key
from workbench.models.anatomy import wide
from workbench.models.answers import log_probabilities
from workbench.models.fingerprints import Fingerprints, UnhashableError, hashed
from workbench.models.pairs import EncodedPairs
from workbench.models.token_batch import pad
from workbench.options import MetricName
from workbench.results.intervals import fall_bounds, metric_bounds
from workbench.runtime.checkpoints import Checkpoint
from workbench.runtime.kernels import upload, users_default_device
from workbench.runtime.mapping import agreed

Values = Float[Tensor, " batch"]
Logits = Float[Tensor, "batch vocabulary"]
MetricOption = MetricName | Callable[[Logits, dict[str, Any]], Values]

LABELS = {
    "logit-diff": "logit difference",
    "log-odds": "log-odds",
    "prob-diff": "probability difference",
    "kl": "negative KL divergence",
}
_SIDES = ("answer", "wrong")


class Metric:
    """A metric bound to its pairs. `rows` picks the pairs that a batch holds.

    - `logit-diff`: the mean logit of the answers minus that of the wrong answers.
    - `log-odds`: the log of the answers' total probability over the wrong answers'.
    - `prob-diff`: the answers' total probability minus the wrong answers'.
    - `kl`: minus the KL divergence from the clean run's next-token distribution.
    - a function `(logits, batch)`, where `batch` maps each column of the pairs to this batch's cells.

    Where an answer has several tokens, its log-probability stands for its logit, and `kl` is summed over the
    read-out. A function still gets the logits at the prompt's last token.
    """

    def __init__(self, pairs: EncodedPairs, metric: MetricOption = "logit-diff") -> None:
        if is_probe(metric):
            raise WorkbenchError(
                "A probe can be the metric of circuits of edges and features only. Use a metric of the "
                "logits here."
            )
        if not callable(metric):
            check_choice("metric", metric, LABELS)
        self.pairs, self.anatomy, self.option = pairs, pairs.model.anatomy, metric
        self.name = metric if isinstance(metric, str) else getattr(metric, "__name__", "custom")
        self.needs_clean = metric == "kl"
        self.bounds, self.fall_bounds = metric_bounds(metric), fall_bounds(metric)
        self._few_logits = metric in ("logit-diff", "log-odds")
        for row in pairs.rows:
            present = (bool(row.answer), bool(row.wrong))
            if (self._few_logits and not all(present)) or (metric == "prob-diff" and not any(present)):
                raise WorkbenchError(
                    f"{row.source.place} has no {'wrong answer' if row.answer else 'answer'}, which the "
                    f"metric {metric!r} needs. Add the columns 'answer' and 'wrong', or use another metric."
                )
        self.readouts = [len(row.clean.readout) for row in pairs.rows]
        self.long = max(self.readouts, default=1) > 1
        self._few_logits &= not self.long
        sets = {side: [getattr(row, side) for row in pairs.rows] for side in _SIDES}
        self._sets = {} if self.long else {side: self._token_sets(own) for side, own in sets.items()}
        self._single = {side: all(len(each) == 1 for each in own) for side, own in sets.items()}

    def __call__(
        self,
        stream: Float[Tensor, "readout width"],
        rows: Sequence[int],
        clean: Float[Tensor, "readout width"] | None = None,
    ) -> Values:
        """Of the final norm's output at the read-out. Unembeds only what it needs. `kl` needs `clean`."""
        if self._few_logits:
            return self._difference(lambda ids: self.anatomy.logits(stream, ids), rows)
        reference = self.anatomy.logits(clean.detach()) if self.needs_clean and clean is not None else None
        return self.from_logits(self.anatomy.logits(stream), rows, reference)

    def from_logits(self, logits: Logits, rows: Sequence[int], clean: Logits | None = None) -> Values:
        logits = wide(logits).to(self.anatomy.device)
        if callable(self.option):
            return self._custom(self.option, logits, rows)
        if self.needs_clean:
            assert clean is not None, "the KL metric needs the clean run"
            return -self.divergence(clean, logits, rows)
        if self.long:
            sides = (self._logs(logits, rows, side) for side in _SIDES)
            return self._combine((x.exp() if self.option == "prob-diff" else x, real) for x, real in sides)
        source = logits if self._few_logits else logits.softmax(-1)
        return self._difference(lambda ids: source.gather(1, ids), rows)

    def divergence(self, clean: Logits, logits: Logits, rows: Sequence[int]) -> Values:
        """Each pair's KL divergence from `clean`, summed over its read-out."""
        each = kl_divergence(clean, logits)
        if not self.long:
            return each
        return torch.stack([part.sum() for part in each.split([self.readouts[row] for row in rows])])

    def take(self, x: Float[Tensor, "readout ..."], rows: Sequence[int], members: Iterable[int]) -> Tensor:
        """Of the read-out of `rows`, that of the pairs at these places among them."""
        starts = [0, *itertools.accumulate(self.readouts[row] for row in rows)]
        return x[upload([at for n in members for at in range(starts[n], starts[n + 1])], x.device)]

    def _logs(self, logits: Logits, rows: Sequence[int], side: str) -> tuple[Tensor, Tensor]:
        pairs = [self.pairs.rows[row] for row in rows]
        return log_probabilities(logits, [p.clean for p in pairs], [getattr(p, side) for p in pairs])

    @cached_property
    def fingerprint(self) -> str:
        """A name that another metric does not have. A function is known by its code and by what it gives on
        fixed logits, since two of one name can differ in their settings.
        """
        if isinstance(self.option, str):
            return self.option
        total = hashlib.sha256(getattr(getattr(self.option, "__code__", None), "co_code", b""))
        generator, rows = torch.Generator().manual_seed(0), range(len(self.pairs))
        noise = 4 * torch.randn(min(32, len(rows)), self.anatomy.vocabulary, generator=generator)
        logits = upload(noise, self.anatomy.device, self.anatomy.like.dtype)
        with torch.no_grad():
            parts = [rows[start : start + len(logits)] for start in range(0, len(rows), len(logits))]
            spread = (
                [at for at, row in enumerate(part) for _ in range(self.readouts[row])] for part in parts
            )
            given = zip((logits[upload(at, logits.device)] for at in spread), parts, strict=True)
            values = torch.cat([self.from_logits(x, list(part)) for x, part in given])
        total.update(values.float().cpu().numpy().tobytes())
        return f"{self.name} {total.hexdigest()[:16]}"

    @cached_property
    def content(self) -> str:
        """A hash of all that a user's function reads, or else a name that no saved progress has."""
        try:
            return hashed(Fingerprints(lambda path: str(file_stamp(path)))(self.option))
        except UnhashableError:
            return uuid.uuid4().hex

    def agreed(self, label: str, folder: Path | None, facts: Callable[[], dict[str, Any]]) -> Checkpoint:
        """`mapping.agreed`, for a job that also rests on these pairs and this metric."""
        return agreed(
            label,
            folder,
            lambda: {"pairs": self.pairs.digest, "metric": self.fingerprint} | facts(),
            lambda: {"function": self.content} if callable(self.option) else {},
        )

    def _token_sets(
        self, sets: list[tuple[int, ...]]
    ) -> tuple[Int[Tensor, "pair token"], Bool[Tensor, "pair token"]]:
        ids, sizes = pad(sets, self.pairs.model.device)
        return ids, torch.arange(ids.shape[1], device=ids.device) < sizes[:, None]

    def _difference(self, read: Callable[[Tensor], Tensor], rows: Sequence[int]) -> Values:
        index = upload(rows, self.anatomy.device)
        return self._combine((read(ids[index]), real[index]) for ids, real in self._sets.values())

    def _combine(self, both: Iterable[tuple[Float[Tensor, "batch answer"], Tensor]]) -> Values:
        sides = []
        for values, real in both:
            if self.option == "log-odds":
                sides.append(values.masked_fill(~real, -torch.inf).logsumexp(-1))
            else:
                sides.append((values * real).sum(-1) / (real.sum(-1) if self.option == "logit-diff" else 1))
        return sides[0] - sides[1]

    def _total_log(self, logits: Logits, rows: Sequence[int], side: str) -> Values:
        values, real = self._logs(logits, rows, side)
        return values.masked_fill(~real, -torch.inf).logsumexp(-1)

    def _custom(self, function: Callable[..., Any], logits: Logits, rows: Sequence[int]) -> Values:
        pairs = [self.pairs.rows[index] for index in rows]
        prompts = {side: [getattr(p.source, side) for p in pairs] for side in ("clean", "corrupted")}
        batch = _Batch(
            **{side: [x.tolist() if isinstance(x, Chat) else x for x in own] for side, own in prompts.items()}
        )
        batch.due = {
            f"{side}_logp": partial(self._total_log, logits, rows, side)
            for side in _SIDES
            if all(getattr(pair, side) for pair in pairs)
        }
        if self.long:
            starts = [0, *itertools.accumulate(self.readouts[row] for row in rows)]
            logits = logits[upload(starts[:-1], logits.device)]
        for side, (ids, _) in self._sets.items():
            if self._single[side]:
                batch[side] = ids[upload(rows, ids.device), 0]
            elif ids.shape[1]:
                batch[side] = [list(getattr(pair, side)) for pair in pairs]
        columns = [{**p.source._aliases, **p.source.extra} for p in pairs]
        if pairs[0].source.group is not None:
            batch["group"] = [pair.source.group for pair in pairs]
        for name in columns[0]:
            cells = [row.get(name, math.nan) for row in columns]
            if gaps := [
                p for p, cell in zip(pairs, cells, strict=True) if isinstance(cell, float) and cell != cell
            ]:
                batch.gaps[name] = gaps[0].source.place
            else:
                numeric = all(isinstance(cell, int | float) for cell in cells)
                batch[name] = upload(cells, logits.device) if numeric else cells
        with users_default_device():
            values = function(logits, batch)
        if not isinstance(values, Tensor) or values.shape != (len(pairs),):
            found = (
                f"shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
            )
            raise WorkbenchError(
                f"The metric {self.name} returned {found} for {len(pairs)} pairs. Return a tensor with one "
                "value a pair, not their mean."
            )
        if logits.requires_grad and not values.requires_grad:
            raise WorkbenchError(
                f"The metric {self.name} has no gradient. Compute it from the logits with torch operations, "
                "without argmax, comparisons, .item() or .detach()."
            )
        return values.to(logits)

    def require_finite(self, values: Float[Tensor, "pair ..."]) -> None:
        """Name the first pair whose value is not a number. `values` covers all pairs, in order."""
        bad = (~values.reshape(len(values), -1).sum(1).isfinite()).nonzero()
        if len(bad):
            self.pairs.model.require_finite(
                values[bad[0]].sum(), f"{self.pairs.rows[int(bad[0])].source.place}: the metric"
            )


def is_probe(metric: object) -> bool:
    return getattr(metric, "kind", None) == "probe"


def metric_of(pairs: EncodedPairs, metric: Any) -> Metric:
    """For an analysis that runs only `Metric.anatomy`, in which a probe can take the place of the logits."""
    return metric._as_metric(pairs) if is_probe(metric) else Metric(pairs, metric)


def require_direction(metric: MetricOption) -> None:
    if metric == "kl":
        raise WorkbenchError(
            "The KL divergence has no gradient on the clean run, so there is no direction to read along. "
            "Give the pairs answers, and use a metric such as 'logit-diff'."
        )


def kl_divergence(reference: Logits, logits: Logits) -> Values:
    """KL(reference || logits) in nats."""
    target = reference.to(logits.dtype).log_softmax(-1)
    return (target.exp() * (target - logits.log_softmax(-1))).sum(-1)


class _Batch(dict[str, Any]):
    """Cells by `column_key`. `gaps` has the place of a missing number in each column that has one.

    `due` has what is computed only if it is asked for.
    """

    def __init__(self, **columns: Any) -> None:
        super().__init__(columns)
        self.gaps: dict[str, str] = {}
        self.due: dict[str, Callable[[], Tensor]] = {}

    def __missing__(self, name: str) -> Any:
        if (key := column_key(name)) in self:
            return self[key]
        if key in self.due:
            return self.due[key]()
        if key in _SIDES and f"{key}_logp" in self.due:
            raise WorkbenchError(
                f"The metric asked for {name!r}, but answers here have several tokens. Use "
                f"batch['{key}_logp'], which is their log-probability."
            )
        if key in self.gaps:
            raise WorkbenchError(
                f"{self.gaps[key]}: the metric's {name!r} is missing. Fill it in, or delete the row."
            )
        raise WorkbenchError(
            f"The metric asked for {name!r}; the pairs have {', '.join(self)}.{suggest(name, self)}"
        )
