"""One number a pair, read from the logits at the last token. Higher always means more of the behaviour."""

import hashlib
import math
import uuid
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.base.lineage import file_stamp
from workbench.errors import WorkbenchError, check_choice, suggest
from workbench.inputs.tables import column_key
from workbench.models.anatomy import wide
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


class Metric:
    """A metric bound to its pairs. `rows` picks the pairs that a batch holds.

    - `logit-diff`: the mean logit of the answers minus that of the wrong answers.
    - `log-odds`: the log of the answers' total probability over the wrong answers'.
    - `prob-diff`: the answers' total probability minus the wrong answers'.
    - `kl`: minus the KL divergence from the clean run's next-token distribution.
    - a function `(logits, batch)`, where `batch` maps each column of the pairs to this batch's cells.
    """

    def __init__(self, pairs: EncodedPairs, metric: MetricOption = "logit-diff") -> None:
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
        self._answer = self._token_sets([row.answer for row in pairs.rows])
        self._wrong = self._token_sets([row.wrong for row in pairs.rows])
        self._single = {
            side: all(len(getattr(row, side)) == 1 for row in pairs.rows) for side in ("answer", "wrong")
        }

    def __call__(
        self,
        stream: Float[Tensor, "batch width"],
        rows: Sequence[int],
        clean: Float[Tensor, "batch width"] | None = None,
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
            return -kl_divergence(clean, logits)
        source = logits if self._few_logits else logits.softmax(-1)
        return self._difference(lambda ids: source.gather(1, ids), rows)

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
        logits = upload(noise, self.anatomy.device, self.anatomy.final_norm.gain.dtype)
        with torch.no_grad():
            parts = [rows[start : start + len(logits)] for start in range(0, len(rows), len(logits))]
            values = torch.cat([self.from_logits(logits[: len(part)].clone(), list(part)) for part in parts])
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
        sides = []
        for ids, real in (self._answer, self._wrong):
            values, real = read(ids[index]), real[index]
            if self.option == "log-odds":
                sides.append(values.masked_fill(~real, -torch.inf).logsumexp(-1))
            else:
                sides.append((values * real).sum(-1) / (real.sum(-1) if self.option == "logit-diff" else 1))
        return sides[0] - sides[1]

    def _custom(self, function: Callable[..., Any], logits: Logits, rows: Sequence[int]) -> Values:
        pairs = [self.pairs.rows[index] for index in rows]
        batch = _Batch(clean=[p.source.clean for p in pairs], corrupted=[p.source.corrupted for p in pairs])
        for side, (ids, _) in (("answer", self._answer), ("wrong", self._wrong)):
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


def kl_divergence(reference: Logits, logits: Logits) -> Values:
    """KL(reference || logits) in nats."""
    target = reference.to(logits.dtype).log_softmax(-1)
    return (target.exp() * (target - logits.log_softmax(-1))).sum(-1)


class _Batch(dict[str, Any]):
    """Cells by `column_key`. `gaps` has the place of a missing number in each column that has one."""

    def __init__(self, **columns: Any) -> None:
        super().__init__(columns)
        self.gaps: dict[str, str] = {}

    def __missing__(self, name: str) -> Any:
        if (key := column_key(name)) in self:
            return self[key]
        if key in self.gaps:
            raise WorkbenchError(
                f"{self.gaps[key]}: the metric's {name!r} is missing. Fill it in, or delete the row."
            )
        raise WorkbenchError(
            f"The metric asked for {name!r}; the pairs have {', '.join(self)}.{suggest(name, self)}"
        )
