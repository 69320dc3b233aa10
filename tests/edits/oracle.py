"""What the analyses should find in an edited model, from plain runs and autograd."""

from functools import cache

import numpy as np
import torch

from tests import tiny
from tests.analyses import SITE, dictionary
from tests.plain import ByReader, Plain, content
from workbench.edges.graph import Graph
from workbench.models.pairs import encode_pairs

PAIRS = tiny.PAIRS[:2]


def adding(shift):
    return lambda x: x + shift


class Oracle:
    def __init__(self, model, edits=(), cuts=None):
        self.model, self.plain = model, Plain(model, list(edits), cuts or {})
        self.pairs, self.graph = encode_pairs(model, PAIRS).rows, Graph.of(model.anatomy)
        self.edges = list(self.graph.names(np.arange(len(self.graph))))
        self.run, self.other = cache(self.plain.run), cache(self.plain.counterfactual)
        self.scores = cache(self._scores)

    def on_text(self, text):
        return self.run(tuple(self.model.encode(text)))

    def within(self, edit):
        return Oracle(self.model, [*self.plain.edits, edit], self.plain.cuts)

    def replacement(self, pair, zero):
        return {name: x * (not zero) for name, x in self.other(pair).items()}

    def metric(self, shares=None, *, zero=False, change=lambda pair: None):
        """The mean over the pairs."""
        runs = [self.plain.run(p.clean, shares, self.replacement(p, zero), change(p)) for p in self.pairs]
        return sum(run.metric(pair) for run, pair in zip(runs, self.pairs, strict=True)) / len(runs)

    def fall(self, shares=None, **options):
        return float(
            np.mean([self.run(p.clean).metric(p) for p in self.pairs]) - self.metric(shares, **options)
        )

    def keeping(self, edges):
        return float(self.metric({edge: 1 for edge in self.edges if edge not in edges}))

    def gradients(self, pair, places, change=None):
        """At each of `places`, which are sites or destinations."""
        probes = {}

        def probe(name):
            return lambda x: x + probes.setdefault(name, torch.zeros_like(x, requires_grad=True))

        run = self.plain.run(pair.clean, change={name: probe(name) for name in places} | (change or {}))
        found = torch.autograd.grad(run.metric(pair), list(probes.values()), materialize_grads=True)
        return dict(zip(probes, found, strict=True))

    def _scores(self, steps=None, zero=False):
        """For each pair, each edge's message where it arrives times the gradient there, at each position."""
        destinations, scores = {edge.split("->")[1] for edge in self.edges}, []
        for pair in self.pairs:
            clean = self.plain.run(pair.clean, other=self.replacement(pair, zero))
            starts = [clean.other["input"].lerp(clean.outputs["input"], n / steps) for n in range(steps or 0)]
            changes = [{"blocks.0.hook_resid_pre": lambda _, x=x: x} for x in starts] or [None]
            slopes = [self.gradients(pair, destinations, change) for change in changes]
            rows = []
            for edge in self.edges:
                to = edge.split("->")[1]
                message = clean.reads(to, {edge: 1}) - clean.reads(to)
                rows.append(-sum((slope[to] * message).sum(-1)[0] for slope in slopes) / len(slopes))
            scores.append(torch.stack(rows).numpy())
        return scores

    def edge_scores(self, steps=None, zero=False):
        return np.mean([each.sum(1) for each in self.scores(steps, zero)], 0)

    def moved(self, site, mask):
        """The change that gives a site its corrupted value where `mask` is set."""
        return lambda p: {
            site: adding(mask(p) * (self.run(p.corrupted).sites[site] - self.run(p.clean).sites[site]))
        }

    def atom_effect(self, atom, alpha=1.0):
        sae = dictionary()

        def ablated(pair):
            return {
                SITE: lambda h: (
                    h - alpha * content(pair.clean) * sae.encode(h)[..., [atom]] * sae.directions[atom]
                )
            }

        return self.metric() - self.metric(change=ablated)

    def atom_score(self, atom):
        alpha = torch.zeros((), dtype=torch.float64, requires_grad=True)
        return float(torch.autograd.grad(self.atom_effect(atom, alpha), alpha)[0])

    def handed_over(self, mask):
        """The change that gives each reader its own corrupted sum at the dictionary's site."""

        def change(pair):
            def swap(x, reader):
                return x.where(~mask(pair), self.run(pair.corrupted).stream(reader, 1))

            return {SITE: ByReader(swap)}

        return change

    def rows(self, texts, site, skip=1):
        return torch.cat([self.on_text(text).sites[site][0, skip:] for text in texts])

    def loss(self, texts, change=lambda run: None, *, first=0, cut=None):
        """The mean over the tokens that are predicted from position `first` on."""
        losses = []
        for ids in map(self.model.encode, texts):
            changed = change(self.run(tuple(ids[:cut])))
            run = self.plain.run(ids[:cut], change=changed) if changed else self.run(tuple(ids[:cut]))
            logs = run.logits.log_softmax(-1)
            losses += [-logs[at, ids[at + 1]] for at in range(first, len(ids) - 1)]
        return float(np.mean(losses))

    def lean(self, task, word):
        """In the task's first template."""
        logits = self.on_text(task.templates[0].replace("{word}", word)).logits[-1]
        first, second = ([self.model.tokenize(f" {each}") for each in side] for side in task.vocabulary)
        first, second = ([ids[0] for ids in side if len(ids) == 1] for side in (first, second))
        return float(logits[first].logsumexp(0) - logits[second].logsumexp(0))
