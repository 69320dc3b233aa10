"""A model's activations at one site as rows, with what alignment and footprints need to know about each."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.atoms.alignment_nulls import Layout, layout_of
from workbench.atoms.alignment_stats import standardized
from workbench.atoms.controls import Basis
from workbench.atoms.dictionary import Dictionary
from workbench.atoms.edits import atoms_ablated, read_site
from workbench.atoms.placement import as_rows, place, reach_on, tensor_digest
from workbench.atoms.reach import Reach
from workbench.atoms.runs import module_chosen
from workbench.errors import WorkbenchError
from workbench.inputs.bos import wants_bos
from workbench.models.anatomy import wide
from workbench.models.identity import identify
from workbench.progress import progress
from workbench.results.provenance import provenance

Readout = Callable[[Any], Tensor] | None


class Rows(ABC):
    """`h` is [rows, width]. `examples` numbers each row's text or example, and copies of a text alike."""

    h: Float[Tensor, "rows width"]
    examples: Int[np.ndarray, " rows"] | None
    identity: dict[str, Any]
    site: Any
    notes: tuple[str, ...] = ()

    def __init__(self, model: Any, dictionary: Any, site: str | None, bos: bool | None = None) -> None:
        self.model, self.basis, self.site = model, dictionary, site or getattr(dictionary, "site", None)
        self.options: dict[str, Any] = {}
        self.context, self.bos = None, wants_bos(getattr(model, "tokenizer", None), bos)
        if isinstance(dictionary, Dictionary) or not hasattr(dictionary, "directions"):
            self.reach: Reach = (at := place(model, dictionary, site, bos=bos))
            self.basis, self.site, self.context, self.bos = at.dictionary, at.site.name, at.context, at.bos
            self.notes = at.dictionary.caveats
        elif self.site is None:  # a bare basis, such as principal components
            raise WorkbenchError("These directions do not say which site they are for. Name it with site=.")
        else:
            self.reach = reach_on(model, {})
        self.width = self.basis.directions.shape[1]

    @abstractmethod
    def spread(self, values: Any, what: str) -> np.ndarray:
        """The user's values, one a row."""

    @abstractmethod
    def readouts(self, readout: Readout) -> Iterator[tuple[Callable[[], Tensor], np.ndarray]]:
        """For each batch: a function that runs it and gives [points, ...], and each point's first row."""

    def layout(self, grid: Sequence[int] | None, groups: Any, null: str | None = None) -> Layout:
        labels = (
            self.spread(groups, "groups") if groups is not None else self.examples if grid is None else None
        )
        return layout_of(len(self.h), grid=grid, groups=labels, null=null)

    def concepts(self, concepts: Any) -> dict[str, Float[np.ndarray, " rows"]]:
        """Each concept, checked and standardised."""
        if not hasattr(concepts, "items") or not len(concepts):
            raise WorkbenchError("concepts maps at least one name to its values, as in {'height': heights}.")
        columns = {}
        for name, given in concepts.items():
            what = f"The concept {name!r}"
            values = self.spread(given, what)
            if values.dtype == object:  # what pandas makes of a column with gaps
                values = np.array(values.tolist())
            if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
                raise WorkbenchError(
                    f"{what} must hold finite real numbers. Drop missing values, and give labels as 0 and 1."
                )
            if (values == values[0]).all():
                raise WorkbenchError(f"{what} is {values[0]} on every row, so nothing can correlate with it.")
            columns[str(name)] = standardized(values.astype(np.float64))
        return columns

    @torch.no_grad()
    def change_sizes(
        self, basis: Basis, atoms: Sequence[int], readout: Readout, alpha: float
    ) -> tuple[Float[np.ndarray, "atoms points"], Int[np.ndarray, " points"]]:
        """The norm of the read-out's change when each atom is ablated alone, and each point's first row."""
        sizes: list[np.ndarray] = []
        starts, subset = [], _Subset(basis, list(atoms))
        for run, first_rows in progress(self.readouts(readout), "Footprints", unit="batch"):
            before, changes = _flat(run()), []
            if not sizes and (_flat(run()) - before).norm() > 1e-5 * before.norm():
                raise WorkbenchError(
                    "Two runs on the same input gave different outputs, and that noise would pass for a "
                    "footprint. Call model.eval(), and use a read-out that draws no random numbers."
                )
            for number in range(len(atoms)):
                with atoms_ablated(
                    self.model, subset, [number], alpha=alpha, site=self.site, reach=self.reach
                ):
                    changes.append((_flat(run()) - before).norm(dim=1))
            sizes.append(torch.stack(changes).cpu().double().numpy())
            starts.append(first_rows)
        order = np.argsort(np.concatenate(starts))
        joined = np.concatenate(sizes, axis=1)[:, order]
        if not np.isfinite(joined).all():
            raise WorkbenchError(
                "The read-out came out as NaN or infinite. Check readout= and the model's dtype."
            )
        return joined, np.concatenate(starts)[order]

    def provenance(
        self, columns: Sequence[np.ndarray], options: Mapping[str, Any], seed: int
    ) -> dict[str, Any]:
        dictionary = getattr(self.basis, "digest", None) or tensor_digest([self.basis.directions])
        where = {"site": self.site, "positions": self.reach.positions, "skip": self.reach.skip}
        about = {"dictionary": dictionary, **where, **self.options, **options}
        data = tensor_digest([self.h, *map(torch.tensor, columns)])
        return provenance(self.identity, data=data, options=about, seed=seed)


class _Subset:
    """Some atoms of a basis. Each ablation meets the same state, which is therefore encoded only once."""

    def __init__(self, basis: Basis, atoms: list[int]) -> None:
        self.basis, self.atoms, self.directions = basis, atoms, basis.directions[atoms]
        self._last: tuple[Tensor, Tensor] | None = None

    def encode(self, h: Float[Tensor, "*rows width"]) -> Float[Tensor, "*rows atoms"]:
        if self._last is None or not torch.equal(h, self._last[0]):
            self._last = h.clone(), self.basis.encode(h)[..., self.atoms]
        return self._last[1]


class ModuleRows(Rows):
    """The output of a submodule of any network. The axes before the dictionary's width are rows."""

    def __init__(self, model: torch.nn.Module, dictionary: Any, inputs: Any, site: str | None) -> None:
        super().__init__(model, dictionary, site)
        self.inputs = inputs
        for name, part in model.named_modules():
            random = "Dropout" in type(part).__name__ and getattr(part, "p", 0) > 0
            if part.training and (random or getattr(part, "track_running_stats", False)):
                raise WorkbenchError(
                    f"{name} is in training mode, where it is random or learns from its input. Call "
                    "model.eval()."
                )
        state = as_rows(read_site(model, inputs, self.site), self.width, self.site, by_token=False)
        chosen = module_chosen(self.reach, state, inputs, self.site)
        self.shape, self.h = tuple(state.shape[:-1]), state[chosen]
        self._kept, self._each = chosen.flatten().nonzero()[:, 0].cpu().numpy(), math.prod(self.shape[1:])
        self.examples = self._kept // self._each if self._each > 1 else None
        self.identity = identify(model)

    def spread(self, values: Any, what: str) -> np.ndarray:
        array = as_array(values, what)
        if self.examples is not None and array.shape == self.shape[:1]:
            return array[self.examples]
        # A flat batch takes a field of any shape; otherwise a transposed field must not slip through.
        if array.size == math.prod(self.shape) and (
            len(self.shape) == 1 or array.squeeze().shape in self._shapes()
        ):
            return array.ravel()[self._kept]
        raise WorkbenchError(
            f"{what} has shape {list(array.shape)}, but the rows of {self.site} have shape "
            f"{list(self.shape)}. Give one value for each row or each example."
        )

    def readouts(self, readout: Readout) -> Iterator[tuple[Callable[[], Tensor], np.ndarray]]:
        def run() -> Tensor:
            output = self.model(self.inputs)
            value = output if readout is None else readout(output)
            return by_point(value, self.shape)

        # A point is a row or, where the read-out has one value an example, all the rows of that.
        points, first_rows = np.unique(self._kept // (math.prod(self.shape) // len(run())), return_index=True)
        yield lambda: run()[points], first_rows

    def _shapes(self) -> tuple[tuple[int, ...], ...]:
        return (math.prod(self.shape),), tuple(size for size in self.shape if size > 1)


def read_rows(model: Any, dictionary: Any, inputs: Any, *, site: str | None, bos: bool | None) -> Rows:
    if isinstance(model, torch.nn.Module):
        return ModuleRows(model, dictionary, inputs, site)
    from workbench.atoms.alignment_text import TextRows  # which builds on this module

    return TextRows(model, dictionary, inputs, site, bos)


def by_point(value: Any, shape: tuple[int, ...]) -> Tensor:
    """A read-out as [points, ...], where a point is a row of `shape` or else one example."""
    if isinstance(value, Tensor) and value.shape[: len(shape)] == shape:
        return value.flatten(0, len(shape) - 1)
    if isinstance(value, Tensor) and value.shape[:1] == shape[:1]:
        return value
    found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise WorkbenchError(
        f"The read-out gave {found}. Pass a readout= that gives a tensor whose shape starts with "
        f"{list(shape)}, or with the number of examples."
    )


def as_array(values: Any, what: str) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    try:
        return np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise WorkbenchError(f"{what} is not an array of values ({error}).") from error


def _flat(value: Tensor) -> Float[Tensor, "points values"]:
    return wide(value.reshape(len(value), -1))
