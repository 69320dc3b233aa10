"""The rules that turn a node's measurements into tables, a group and a sentence. They name no node.

An effect *counts* if its interval excludes zero and it is over `FLOOR` of the gap between clean and corrupted
prompts. A part *carries* an effect if corrupting that part alone gives half of it or more on the judging
pairs, both on average and pair by pair, with intervals that exclude zero.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import astuple
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from workbench.edges.explain.runs import RELATIONS, TOKENS, Choice, Node
from workbench.edges.graph import Graph
from workbench.edges.places import Spans
from workbench.edges.results.explanation import ALL, ROLES, UNEXPLAINED, amount, in_words
from workbench.models.answers import answer_text, spelt
from workbench.results.intervals import (
    ANY,
    SHARE,
    Bounds,
    Estimate,
    mean_interval,
    share_interval,
)

Row = dict[str, Any]
Rows = Iterator[tuple[Any, ...]]
Values = Float[np.ndarray, " pair"]

TESTS = ("whole", "route", "pattern", "values", "later patterns frozen")
_MLP_TESTS = ("whole", "route", "neurons", "control neurons", TESTS[4])
_PATHS = ("total", "direct")
# The columns of what each of these methods of an account yields.
TABLES = {
    "tests": "test path pairs effect low high",
    "attention": "position span in_route clean clean_low clean_high corrupted corrupted_low corrupted_high",
    "qk": "span query key term low high",
    "tokens": "side token share low high",
    "neurons": "neuron score low high",
}
FLOOR = 0.002
LEAST_ATTENTION = 0.05
_ELSEWHERE = 0.25  # the attention at other positions that shows a relation to be no accident of the template
_QK_PARTS = 3
_ANSWER, _WRONG, _ATTENDED = ROLES
_WAYS = {
    "steering": "by changing where later heads look",
    "relay": "mostly through later nodes",
    "": "in total",
}
_PATTERNS = {
    "duplicate": ("duplicate-token head", "an earlier copy of its token"),
    "induction": ("induction head", "the token after an earlier copy of its token"),
    "previous": ("previous-token head", "the previous token"),
    "itself": ("", "itself"),
}


class Sample:
    """The pairs, of which those in `judging` took no part in any choice."""

    def __init__(self, spans: Spans, judging: Int[np.ndarray, " pair"], gaps: Values) -> None:
        self.spans, self.pairs, self.present = spans, spans.pairs, spans.present
        self.factors, self.judging = spans.pairs.factors, np.isin(np.arange(len(gaps)), judging)
        self.gap = self.mean(gaps)

    def mean(self, values: Values, rows: Any = slice(None), bounds: Bounds = ANY) -> Estimate:
        if not len(values[rows]):
            return Estimate(np.nan, np.nan, np.nan)
        return mean_interval(values[rows], self.factors[rows], bounds)

    def counts(self, effect: Estimate) -> bool:
        return effect.low * effect.high > 0 and abs(effect.value) > max(FLOOR * abs(self.gap.value), 1e-5)

    @cached_property
    def goal(self) -> str:
        """What the metric prefers, by name where all pairs agree."""
        sides = {(pair.answer, pair.wrong) for pair in self.pairs.rows}
        if len(sides) > 1 or any(len(side) != 1 for side in next(iter(sides))):
            return "the answer" if all(answer for answer, _ in sides) else "the metric"
        return " over ".join(f"“{answer_text(self.pairs.model, side[0]).strip()}”" for side in sides.pop())


class Account:
    """One node. `terms` and each of `neurons` have a mean that chooses, and a mean and margin that judge."""

    def __init__(
        self, sample: Sample, node: Node, choice: Choice, measures: np.ndarray, terms: Any, neurons: list[Any]
    ) -> None:
        self.sample, self.node, self.choice, self._terms, self._neurons = sample, node, choice, terms, neurons
        sizes = [2 * len(TESTS), 2 * len(sample.spans.names), 2 * len(RELATIONS), 1]
        effects, attention, self._related, self._attended, ids = np.split(measures, np.cumsum(sizes), 1)
        self._attention, self._ids = (
            attention.reshape(len(ids), 2, -1),
            ids.reshape(-1, 2, TOKENS).astype(int),
        )
        self._is_head = node.head is not None
        names = [(test, path) for test in (TESTS if self._is_head else _MLP_TESTS) for path in _PATHS]
        self._effects = dict(zip(names, effects.T, strict=True))
        self._here = sample.judging & sample.present[:, choice.positions].any(1)
        self._position = " and ".join(sample.spans.names[at] for at in sorted(choice.positions))
        total, direct = (sample.mean(self._effects["whole", path]) for path in _PATHS)
        direct_leads = 2 * abs(direct.value) >= abs(total.value) or not sample.counts(total)
        self.path = "direct" if sample.counts(direct) and direct_leads else "total"
        self.effect = direct if self.path == "direct" else total

    def row(self) -> Row:
        sample, effects = self.sample, self._effects
        total, direct = effects["whole", "total"], effects["whole", "direct"]
        row: Row = {}
        for name, values in {"total": total, "direct_change": direct, "indirect": total - direct}.items():
            row |= sample.mean(values).cells(name)
        words = dict.fromkeys(("path", "through", "position", "attends", "group", "sentence"), "")
        if not sample.counts(self.effect):
            return row | words
        carriers = [test for test in TESTS[2:4] if self._is_head and self._carries(effects[test, self.path])]
        through = " and ".join(carriers) or "neurons" * self._few_neurons()
        return row | words | {"path": self.path, "through": through} | self._story()

    def _story(self) -> Row:
        names, choice = self.sample.spans.names, self.choice
        position, where = names[choice.positions[0]], in_words(self._position)
        looks = not self._is_head or self._looking(0).value >= LEAST_ATTENTION
        if not (looks and self._carries(self._effects["route", self.path])):
            what = "its attention from one span to a few others" if self._is_head else "any one span"
            route = self.sample.mean(self._effects["route", self.path], self.sample.judging)
            unsure = route.value / self.effect.value >= 0.5 and not route.low * route.high > 0
            why = (
                "these pairs are too few to trace that"
                if unsure
                else "no simple account fits: that was not traced"
            )
            return {
                "group": UNEXPLAINED,
                "sentence": f"{self._does()}, but {why} to {what}{self._by_neurons()}.",
            }
        if not self._is_head:
            sentence = f"works at {where} and {self._does()}{self._by_neurons()}."
            role = self._role("MLP" if self.node.number else "input")
            return {"position": position, "group": f"{role} at {position}", "sentence": sentence}
        target = names[choice.sources[0]]
        role, seen, share = self._relation() or ("", in_words(target), self._looking(0).value)
        looked, instead = [f"to {seen} ({share:.2f})"], ""
        for span in choice.sources[1:]:
            clean, corrupted = (self._looking(side, span).value for side in (0, 1))
            if corrupted > 2 * clean:
                instead += f", on corrupted prompts to {in_words(names[span])} ({corrupted:.2f}),"
            elif not role:
                looked.append(f"to {in_words(names[span])} ({clean:.2f})")
        sentence = f"attends from {where} {' and '.join(looked)}{instead}{self._copies()} and "
        group = f"{self._role('head')}, {position} to {target}"
        if role and self.path != "direct":
            group = f"{role} at {position}"
        sentence = f"{sentence.replace(',,', ',')}{self._does()}."
        return {"position": position, "attends": target, "group": group, "sentence": sentence}

    def _carries(self, values: Values) -> bool:
        rows, whole = self.sample.judging, self._effects["whole", self.path]
        own, alike = (self.sample.mean(values * np.sign(x), rows) for x in (self.effect.value, whole))
        on_average = 2 * own.value >= max(abs(whole[rows].mean()), abs(self.effect.value))
        by_pair = 2 * alike.value >= np.abs(whole[rows]).mean()
        return bool(on_average and by_pair and own.low > 0 and alike.low > 0)

    @cached_property
    def _job(self) -> str:
        """How the effect reaches the logits, if that is confirmed."""
        if self.path == "direct":
            return "mover" if self._is_head else "writer"
        whole = self._effects["whole", "total"]
        if not self.choice.direct and self._carries(whole - self._effects[TESTS[4], "total"]):
            return "steering"
        return "relay" * self._carries(whole - self._effects["whole", "direct"])

    def _role(self, noun: str) -> str:
        return " ".join(filter(None, ("negative" * bool(self.effect.value < 0), self._job, noun)))

    def _does(self) -> str:
        low, high = sorted(np.abs([self.effect.low, self.effect.high]))
        size = Estimate(abs(self.effect.value), low, high)
        way, total = _WAYS.get(self._job, "directly"), self.sample.mean(self._effects["whole", "total"])
        if self.path == "direct" and total.value / self.effect.value < 0.5:
            way += f", though later nodes leave a total effect of {amount(total)}"
        return (
            f"adds {amount(size)} {'more' if self.effect.value > 0 else 'less'} to {self.sample.goal} than "
            f"on corrupted prompts, {way}"
        )

    def _looking(self, side: int, span: int | None = None) -> Estimate:
        span = self.choice.sources[0] if span is None else span
        return self.sample.mean(self._attention[:, side, span], self._here, SHARE)

    def _relation(self) -> tuple[str, str, float] | None:
        """The role, words and share of the relation that has most of the attention not on the first token.

        A head that reads the changed span whatever it holds can fit one by accident, and any the previous
        token.
        """
        (shares, elsewhere), source = np.split(self._related[self._here].mean(0), 2), self.choice.sources[0]
        others, best = self._attention[self._here, 0, int(source > 0) :].sum(1).mean(), int(shares.argmax())
        if (name := RELATIONS[best]) == "itself":
            sure = source in self.choice.positions
        else:
            stays = (
                source == self.sample.spans.changed and 2 * self._looking(1).value > self._looking(0).value
            )
            sure = elsewhere[best] >= _ELSEWHERE or not (name == "previous" or stays)
        return (*_PATTERNS[name], shares[best]) if sure and 2 * shares[best] > others else None

    def _copies(self) -> str:
        """Only a direct effect shows that the logits take up what a head writes."""
        for side, verb in enumerate(("copies", "suppresses")):
            if self.path == "direct" and self._frequency(side, _ATTENDED).low > 0.5:
                return f", {verb} the attended token,"
        return ""

    def _few_neurons(self) -> bool:
        """Whether the chosen neurons carry the effect, and more of it than their control."""
        if not self.node.neurons:
            return False
        ours, control = (self._effects[test, self.path] for test in _MLP_TESTS[2:4])
        lead = self.sample.mean((ours - control) * np.sign(self.effect.value), self.sample.judging)
        return self._carries(ours) and bool(lead.low > 0)

    def _by_neurons(self) -> str:
        if not self._few_neurons():
            return ""
        effect = self.sample.mean(self._effects["neurons", self.path], self.sample.judging)
        return f"; {len(self.choice.neurons)} of its neurons have an effect of {amount(effect)}"

    def tests(self) -> Rows:
        for (test, path), values in self._effects.items():
            skipped = test == TESTS[4] and (path == "direct" or self.choice.direct)
            if not skipped and ("neurons" not in test or self.node.neurons):
                chosen = test in _MLP_TESTS[1:4]
                rows = self.sample.judging if chosen else slice(None)
                yield test, path, "judging" if chosen else "all", *astuple(self.sample.mean(values, rows))

    def attention(self) -> Rows:
        names = self.sample.spans.names
        for span in range(len(names) * self._is_head):
            shares = (end for side in (0, 1) for end in astuple(self._looking(side, span)))
            yield self._position, names[span], span in self.choice.sources, *shares

    def qk(self) -> Rows:
        """The sum, each side's leading parts, and the leading terms. Pairs without the spans are left out."""
        if not self._is_head:
            return
        first, *judged = self._terms
        names, anatomy = self.sample.spans.names, self.sample.pairs.model.anatomy
        target = self.choice.sources[0]
        share = (self._here & self.sample.present[:, target])[self.sample.judging].mean()
        mean, half = (values / (share or np.nan) for values in judged)
        parts = [*Graph.of(anatomy).nodes[: len(first) - 3], "biases", "edits and clipping", ALL]
        queries, keys = (
            np.argsort(-own[:-1], kind="stable")[:_QK_PARTS] for own in (first[:, -1], first[-1])
        )
        best = np.argsort(-first[:-1, :-1].ravel(), kind="stable")[:_QK_PARTS]
        terms = zip(*np.divmod(best, len(first) - 1), strict=True)
        for at in [(-1, -1), *((i, -1) for i in queries), *((-1, j) for j in keys), *terms]:
            if at == (-1, -1) or first[at] > 1e-5:
                yield names[target], parts[at[0]], parts[at[1]], *_ends(mean[at], half[at])

    def tokens(self) -> Rows:
        """How often a token is among those that the node's change moves most."""
        model, choosing = self.sample.pairs.model, ~self.sample.judging | self.sample.judging.all()
        for side, verb in enumerate(("promotes", "suppresses")):
            seen = Counter(token for token in self._ids[choosing, side].ravel().tolist() if token >= 0)
            common = [token for token, _ in seen.most_common(TOKENS)]
            roles = ROLES[: 2 + self._is_head] * bool(common)
            for token, text in zip([*roles, *common], [*roles, *model.token_text(common)], strict=True):
                yield verb, text, *astuple(self._frequency(side, token))

    def _frequency(self, side: int, token: int | str) -> Estimate:
        rows = self.sample.pairs.rows
        wanted: Any = {
            _ANSWER: [[spelt(each)[0] for each in pair.answer] for pair in rows],
            _WRONG: [[spelt(each)[0] for each in pair.wrong] for pair in rows],
            _ATTENDED: self._attended,
        }.get(str(token), [token] * len(rows))
        found = np.array(
            [np.isin(own, ids).any() for own, ids in zip(wanted, self._ids[:, side], strict=True)]
        )
        here = self._here if self._here.any() else self.sample.judging
        return share_interval(found[here], self.sample.factors[here])

    def neurons(self) -> Rows:
        for _, mean, half in self._neurons:
            for at in self.choice.neurons:
                yield f"{self.node.name}.n{at}", *_ends(mean[0, at], half[0, at])


def _ends(mean: float, margin: float) -> tuple[float, float, float]:
    return mean, mean - margin, mean + margin
