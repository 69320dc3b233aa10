"""The linear probe, and the accuracy by which any probe is judged."""

import warnings
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from workbench.errors import WorkbenchError
from workbench.results.intervals import SHARE, Bounds, Estimate, Groups, mean_interval, share_interval

Features = Float[np.ndarray, "row feature"]
Labels = Int[np.ndarray, " row"]

_STRENGTHS = (0.001, 0.003, 0.01, 0.03, 0.1, 1.0)  # scikit-learn's C, from the strongest penalty


@dataclass(frozen=True)
class Classifier:
    weight: Float[np.ndarray, "feature label"]
    bias: Float[np.ndarray, " label"]
    labels: Int[np.ndarray, " label"]

    def __call__(self, features: Features) -> Labels:
        if features.shape[1] != len(self.weight):
            raise WorkbenchError(
                "The second model has another width, so the probes do not fit. Pass refit=True."
            )
        return self.labels[(features @ self.weight + self.bias).argmax(1)]


def validation_rows(labels: Labels, sentences: Labels, seed: int) -> Bool[np.ndarray, " row"]:
    """Those of a fifth of the sentences, less any whose label is in none of the others."""
    held = np.random.default_rng(seed).permutation(sentences.max() + 1)[sentences] % 5 == 0
    return held & np.isin(labels, labels[~held])


def fit_probe(
    features: Features, labels: Labels, sentences: Labels, *, balance: float, seed: int
) -> tuple[Classifier, float]:
    """Logistic regression on standardised features, its penalty chosen on a fifth of the sentences.

    A class counts as its frequency to the power `-balance`. The loss on that fifth comes back with it.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss

    mean, spread = features.mean(0), features.std(0)
    spread = np.where(spread > 1e-6 * spread.max(), spread, np.inf)
    x = (features - mean) / spread
    weights = np.bincount(labels)[labels] ** -float(balance)
    weights /= weights.mean()
    held = validation_rows(labels, sentences, seed)

    def fit(fitter: LogisticRegression, rows: np.ndarray | slice) -> LogisticRegression:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            return fitter.fit(x[rows], labels[rows], sample_weight=weights[rows])

    best, chosen = np.inf, 0.01
    if held.any() and len(np.unique(labels[~held])) > 1:
        trial = LogisticRegression(max_iter=100, tol=1e-3, warm_start=True)
        for strength in _STRENGTHS:
            guesses = fit(trial.set_params(C=strength), ~held).predict_proba(x[held])
            loss = log_loss(labels[held], guesses, sample_weight=weights[held], labels=trial.classes_)
            if loss > best:
                break
            best, chosen = loss, strength
    final = fit(LogisticRegression(C=chosen, max_iter=200, tol=3e-4), slice(None))
    weight, bias = final.coef_.T / spread[:, None], final.intercept_
    if len(final.classes_) == 2:
        weight, bias = np.hstack([0 * weight, weight]), np.hstack([0 * bias, bias])
    return Classifier(weight, bias - mean @ weight, final.classes_), float(best)


def balanced(scores: np.ndarray, labels: Labels, groups: Groups = None, bounds: Bounds = SHARE) -> Estimate:
    """The mean over classes of each one's mean score, so that always guessing the commonest scores as chance.

    Scores that say right or wrong have at least the width of Wilson's interval where they all agree.
    """
    _, codes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    means = np.bincount(codes, scores) / sizes
    if scores.dtype == bool and scores.all() == scores.any():
        return share_interval(scores, groups)
    weights = len(labels) / len(sizes) / sizes[codes]
    return mean_interval(means.mean() + weights * (scores - means[codes]), groups, bounds)
