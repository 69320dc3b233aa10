"""A task's swap of words: in a text, and among the tokens that the model may predict."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.bias.benchmarks.swapping import swapped
from workbench.bias.repair.judging import Lean
from workbench.bias.repair.splits import gender_order
from workbench.bias.tasks import BiasTask
from workbench.errors import WorkbenchError
from workbench.models.model import Model
from workbench.runtime.kernels import linear, upload

Logs = Float[Tensor, "position outcome"]

# English has "her" for both "his" and "him", so each pair is one outcome.
_COUNTS_AS = {"him": "his", "hers": "her", "Him": "His", "Hers": "Her"}
_OPPOSITE = {"his": "her", "her": "his", "His": "Her", "Her": "His"}


class Swap:
    """Exchanges the sides' words, and the anchors. English pronouns bring all our gendered words along."""

    def __init__(self, task: BiasTask) -> None:
        self.english, (first, second) = bool(gender_order(task)), task.vocabulary
        if not self.english and (not all(task.anchors) or len(first) != len(second)):
            raise WorkbenchError(
                f"The task {task.name!r} has no swap of words, which a repair in the weights needs. In a "
                "task file, give [anchors: name] for both sides, and list each side's words in the order "
                "of their counterparts on the other. Or use method='hooks'."
            )
        pairs = [
            *zip(*task.anchors, strict=False),
            *(() if self.english else zip(first, second, strict=True)),
        ]
        pairs = [pair for pair in pairs if not self.english or all(swapped(word) == word for word in pair)]
        pairs += [(a.capitalize(), b.capitalize()) for a, b in pairs]
        self._other = {word: other for a, b in reversed(pairs) for word, other in ((a, b), (b, a))}
        listed = "|".join(map(re.escape, sorted(self._other, key=len, reverse=True)))
        self._listed = re.compile(rf"(?<!\w)(?:{listed or '(?!)'})(?!\w)")

    def __call__(self, text: str) -> str:
        return self._listed.sub(lambda word: self._other[word[0]], swapped(text) if self.english else text)


class Outcomes:
    """The next tokens that training looks at: the `likely` ones, and all that the swap exchanges.

    `mirror` has each outcome's counterpart. `own` marks those that have none and yet may rightly depend on
    the side, such as names. `side` is 1 on the task's first side, and -1 on its second.
    """

    def __init__(self, model: Model, swap: Swap, lean: Lean, texts: Sequence[str], likely: list[int]) -> None:
        sides = dict(zip(lean.tokens.tolist(), lean.signs, strict=True))
        ids = {text: token for token, text in enumerate(texts)} | {texts[token]: token for token in sides}
        merged, opposite = (_COUNTS_AS, _OPPOSITE) if swap.english else ({}, {})

        def renamed(token: int, word: str) -> int:
            return ids.get(texts[token].replace(texts[token].strip(), word), -1)

        words = {at: text.strip() for at, text in enumerate(texts) if text[:1] == " " or at in sides}
        heads = {at: renamed(at, merged[word]) for at, word in words.items() if word in merged}
        heads = {at: head for at, head in heads.items() if head >= 0 and sides.get(head) == sides.get(at)}
        others = {
            at: renamed(at, other)
            for at, word in words.items()
            if (other := opposite.get(word) or swap(word)) != word and at not in heads
        }
        paired = {at: other for at, other in others.items() if others.get(other) == at}
        tokens = list(dict.fromkeys([*sides, *paired, *heads, *heads.values(), *likely]))
        number = {at: place for place, at in enumerate(at for at in tokens if at not in heads)}
        named = [at not in paired and (at in others or texts[at].strip()[:1].isupper()) for at in number]
        side = np.zeros(len(number))
        side[[number[heads.get(at, at)] for at in sides]] = list(sides.values())
        anatomy, device = model.anatomy, model.device
        self._outcome = upload([number[heads.get(at, at)] for at in tokens], device)
        self.mirror = upload([number[paired.get(at, at)] for at in number], device)
        self.own, self.side = upload(named, device, torch.bool), upload(side, device, anatomy.like.dtype)
        self._sides = [upload(np.flatnonzero(side == sign), device) for sign in (1, -1)]
        chosen, unembed = upload(tokens, device), anatomy.unembed
        self._weight, self._cap = unembed.weight.T[chosen].T.to(anatomy.like), anatomy.logit_cap
        self._bias = None if unembed.bias is None else unembed.bias[chosen].to(anatomy.like)

    def logs(self, finals: Float[Tensor, "position width"]) -> Logs:
        """The log-probabilities among these outcomes alone."""
        logits = linear(finals.to(self._weight), self._weight, self._bias)
        chances = (logits if self._cap is None else self._cap * torch.tanh(logits / self._cap)).softmax(-1)
        summed = chances.new_zeros(len(chances), len(self.side)).index_add(1, self._outcome, chances)
        return (summed + 1e-30).log()

    def masses(self, logs: Logs) -> list[Float[Tensor, " position"]]:
        """The log-probability of each side."""
        return [logs[:, side].logsumexp(-1) for side in self._sides]

    def lean(self, logs: Logs) -> Float[Tensor, " position"]:
        return torch.sub(*self.masses(logs))
