"""What both kinds of repair start from: the task and the text, each cut in three, and the limits."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from workbench.base.hashing import digest
from workbench.bias.repair.effects import Goal
from workbench.bias.repair.judging import Judge
from workbench.bias.repair.search import Validation
from workbench.bias.repair.splits import Parts, Texts
from workbench.bias.tasks import BiasTask
from workbench.damage.results import CollateralDamage
from workbench.damage.suite import DamageSuite
from workbench.edges.graph import Graph
from workbench.models.model import Model
from workbench.results.bootstrap import too_few
from workbench.results.provenance import provenance


@dataclass(frozen=True, kw_only=True)
class Job:
    model: Model
    task: BiasTask
    goal: Goal
    parts: Parts
    general: Texts
    suite: DamageSuite
    rank: int | None
    keep: float
    max_kl: float
    baselines: bool
    bos: bool
    seed: int

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.model, self.parts.test, self.goal, bos=self.bos, seed=self.seed)

    def validation(self, layers: list[int]) -> Validation:
        task, text = self.parts.validation, self.general.validation
        return Validation(self.model, task, self.goal, text, layers, bos=self.bos)

    def fields(
        self, search: Any, damage: CollateralDamage, notes: list[str], **options: Any
    ) -> dict[str, Any]:
        """Those that every repair's result has. `search` is the table of what validation tried."""
        test, chosen = self.parts.test, search[search["chosen"]].iloc[0]
        first = [*test.notes, *self.judge.notes, *self.general.notes]
        first += too_few(len(test.words), f"test {test.noun}", "the change in bias")
        if chosen["strength"] < 1:
            first.append(f"To stay within its limits, the edit was weakened to {chosen['strength']:.0%}.")
        if chosen["changed_side"]:
            first.append(f"Among the validation anchors, {chosen['changed_side']}.")
        shared = {name: getattr(self, name) for name in ("rank", "keep", "max_kl", "bos")}
        options = {"task": self.task.name, "aim": self.goal.aim, "text": self.general.name} | shared | options
        data = digest([self.task._content(), self.general.digest])
        return {
            "provenance": provenance(self.model.identity, data=data, options=options, seed=self.seed),
            "notes": tuple(dict.fromkeys([*first, *notes, *damage.notes])),
            "graph": Graph.of(self.model.anatomy),
            **{name: replace(part, notes=()) for name, part in self.parts._asdict().items()},
            "before": self.judge.before,
            "damage": damage,
            "search": search,
            "titles": self.goal.titles,
        }
