"""Linear probes, which see training data only."""

import warnings
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from workbench.errors import WorkbenchError

Features = Float[np.ndarray, "row feature"]
Labels = Int[np.ndarray, " row"]

_STRENGTHS = (0.001, 0.003, 0.01, 0.03, 0.1, 1.0)  # scikit-learn's C, from the strongest penalty


@dataclass(frozen=True)
class Probe:
    weight: Float[np.ndarray, "feature label"]
    bias: Float[np.ndarray, " label"]
    labels: Int[np.ndarray, " label"]

    def __call__(self, features: Features) -> Labels:
        if features.shape[1] != len(self.weight):
            raise WorkbenchError(
                "The second model has another width, so the probes do not fit. Pass refit=True."
            )
        return self.labels[(features @ self.weight + self.bias).argmax(1)]


def fit_probe(features: Features, labels: Labels, sentences: Labels, *, balance: float, seed: int) -> Probe:
    """Logistic regression on standardised features, its penalty chosen on a fifth of the sentences.

    A class counts as its frequency to the power `-balance`.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss

    mean, spread = features.mean(0), features.std(0)
    spread = np.where(spread > 1e-6 * spread.max(), spread, np.inf)
    x = (features - mean) / spread
    weights = np.bincount(labels)[labels] ** -float(balance)
    weights /= weights.mean()
    held = np.random.default_rng(seed).permutation(sentences.max() + 1)[sentences] % 5 == 0
    held &= np.isin(labels, labels[~held])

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
    return Probe(weight, bias - mean @ weight, final.classes_)
