"""Set where a fitted edit takes the words, from the leans that they still show under it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.linear_model import RidgeCV

from workbench.bias.repair.edit import GatedEdit
from workbench.bias.repair.effects import Goal
from workbench.bias.repair.prompts import Lean, Prompt
from workbench.bias.repair.search import Runs
from workbench.models.model import Model

_PENALTIES = np.logspace(-2, 3, 11)  # times the total variance of the words' streams


class Draft(NamedTuple):
    """An edit that takes each word to the average one.

    `slope` is the lean's mean gradient at a word, and `moving` spans what moves with a token's position.
    """

    edit: GatedEdit
    slope: Float[np.ndarray, " width"]
    moving: Float[np.ndarray, "width octave"]


class Aimer:
    """Finishes the draft of any layer at any rank, on the prompts that it was fitted on."""

    def __init__(
        self, model: Model, lean: Lean, prompts: Sequence[Prompt], drafts: Mapping[int, Draft], goal: Goal
    ) -> None:
        self._lean, self._drafts = lean, drafts
        self._prompts = [prompt for prompt in prompts if prompt.edited]
        self._runs = Runs(model, [prompt.ids for prompt in self._prompts], list(drafts))
        before = self._runs.leans(lean, self._runs.intact)
        self._start, self._target = before.mean(), goal.target(before)

    def __call__(self, layer: int, rank: int) -> GatedEdit:
        """Move the centre to the target, then also take out whatever lean a word's stream still predicts.

        That lean is what earlier blocks have passed on already, and what a gradient does not foresee.
        """
        whole, slope, moving = self._drafts[layer]
        directions = whole.directions[:, :rank].copy()
        step = np.linalg.pinv((slope @ directions)[None])[:, 0]  # the shortest that adds 1 to the lean

        def moved(edit: GatedEdit, lean: float) -> GatedEdit:
            centre = edit.centre + lean * step @ np.linalg.pinv(edit._reads)
            return replace(edit, centre=centre.astype(np.float32))

        edit = moved(replace(whole, directions=directions), self._target - self._start)
        left = self._leans(edit)
        streams = self._runs.means(layer, [prompt.edited for prompt in self._prompts]) - edit.centre
        weights = self._predictor(streams - streams @ moving @ moving.T, left)
        edit = replace(edit, reads=(directions + np.outer(weights, step)).astype(np.float32))
        edit = moved(edit, self._target - left.mean() + streams.mean(0) @ weights)
        return moved(edit, self._target - self._leans(edit).mean())

    def _leans(self, edit: GatedEdit) -> Float[np.ndarray, " prompt"]:
        return self._runs.leans(self._lean, self._runs.edited(edit))

    def _predictor(
        self, streams: Float[np.ndarray, "prompt width"], leans: Float[np.ndarray, " prompt"]
    ) -> Float[np.ndarray, " width"]:
        """Ridge regression of each word's lean, less its templates' mean, on its stream."""
        words, templates = np.array([(prompt.word, prompt.template) for prompt in self._prompts]).T
        own = pd.Series(leans) - pd.Series(leans).groupby(templates).transform("mean")
        features = pd.DataFrame(streams).groupby(words).mean().to_numpy()
        ridge = RidgeCV(alphas=_PENALTIES * max(features.var(0).sum(), 1e-12))
        return ridge.fit(features, own.groupby(words).mean()).coef_
