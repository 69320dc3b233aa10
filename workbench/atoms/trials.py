"""Ablations of atoms on a task, and of the directions that they are compared with."""

from collections.abc import Iterable, Sequence

import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from workbench.atoms.tasks import Task, Values
from workbench.errors import warn
from workbench.runtime.kernels import upload
from workbench.sae.bases import Basis, draw_matches
from workbench.sae.runs import Shift


class Trials:
    """Ablates any of the directions in `wanted`, whose coefficients are encoded once."""

    def __init__(self, task: Task, basis: Basis, wanted: Iterable[int]) -> None:
        listed = sorted(set(wanted))
        self.task = task
        self.basis = basis
        self.columns = {atom: column for column, atom in enumerate(listed)}
        index = upload(listed, task.states.device, torch.long)
        self.z = torch.cat([z[:, index] for _, z in task.coefficients(basis)])
        self.directions = basis.directions[listed].to(self.z)
        self._measured: dict[tuple[frozenset[int], float], Values] = {}

    def share(self, atoms: Sequence[int]) -> Shift:
        """The sum of z_k d_k over `atoms`, at each row."""
        columns = upload([self.columns[atom] for atom in atoms], self.z.device, torch.long)
        return self.z[:, columns] @ self.directions[columns]

    def share_of(self, atoms: Sequence[int], h: Shift, rows: Int[Tensor, " rows"]) -> Shift:
        """`share`, for other states at those rows."""
        return self.basis.encode(h)[:, list(atoms)] @ self.basis.directions[list(atoms)].to(h)

    def size(self, atoms: Sequence[int]) -> float:
        """The root mean square length of that share."""
        return float(self.share(atoms).square().sum(1).mean().sqrt())

    def effects(self, atoms: Sequence[int], alpha: float) -> Values:
        key = frozenset(atoms), alpha
        if key not in self._measured:
            self._measured[key] = self.task.effects(
                -alpha * self.share(atoms), lambda h, rows: -alpha * self.share_of(atoms, h, rows)
            )
        return self._measured[key]


class Rivals(Trials):
    """Each part is a basis, its picks, and the rows on which they are judged. Ablates the picks by rank."""

    def __init__(self, task: Task, parts: Sequence[tuple[Basis, list[int], Tensor]]) -> None:
        self.task, self._measured = task, {}
        self.parts = [(Trials(task, basis, picks), picks, judged) for basis, picks, judged in parts]

    def share(self, atoms: Sequence[int]) -> Shift:
        shares = [own.share([picks[at] for at in atoms]) * rows[:, None] for own, picks, rows in self.parts]
        return torch.stack(shares).sum(0)

    def share_of(self, atoms: Sequence[int], h: Shift, rows: Int[Tensor, " rows"]) -> Shift:
        shares = [
            own.share_of([picks[at] for at in atoms], h, rows) * judged[rows, None]
            for own, picks, judged in self.parts
        ]
        return torch.stack(shares).sum(0)


class Matcher:
    """Draws random atoms that are as active on a task as the `targets`, and never one of them."""

    def __init__(self, task: Task, targets: Sequence[int], count: int, seed: int) -> None:
        dictionary = task.at.dictionary
        total = torch.stack([z.abs().sum(0) for _, z in task.coefficients(dictionary)]).sum(0)
        self.activity, self.norms = total.cpu() / len(task.states), dictionary.directions.norm(dim=1)
        self.targets, self.count, self.generator = list(targets), count, torch.Generator().manual_seed(seed)

    def idle_notes(self) -> list[str]:
        """Warn of targets that are never active, whose zero effect says nothing about them."""
        idle = [atom for atom in self.targets if self.activity[atom] == 0]
        if not idle:
            return []
        note = f"Atoms {idle} have nothing to remove at these positions, so their effect is zero."
        warn(note)
        return [note]

    def like(self, atom: int, taken: Sequence[int] = ()) -> list[int]:
        return draw_matches(
            self.activity, self.norms, atom, self.count, [*self.targets, *taken], self.generator
        )

    def sets(self) -> list[list[int]]:
        """Sets with one match for each target; none where too few other atoms are active."""
        drawn = []
        for _ in range(self.count):
            taken: list[int] = []
            for atom in self.targets:
                taken += self.like(atom, taken)[:1]
            drawn.append(taken)
        return [taken for taken in drawn if len(taken) == len(self.targets)]


def rivals(scores: pd.Series, signs: Sequence[float], by_size: pd.Series) -> list[int]:
    """For each sign in turn, the direction not yet taken whose score is strongest that way.

    Directions whose scores tie, as all do under a metric with no gradient, go by `by_size`.
    """
    left, chosen = scores[by_size.sort_values(ascending=False, kind="stable").index], []
    for sign in signs[: len(scores)]:
        chosen.append(int((left * sign if sign else left.abs()).idxmax()))
        left = left.drop(chosen[-1])
    return chosen


def strongest(effects: Sequence[Values]) -> float:
    """The mean effect of the control that does most either way, which an average would cancel."""
    return max((float(each.mean()) for each in effects), key=abs, default=float("nan"))
