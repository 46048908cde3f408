"""Estimates how likely each label is to be wrong, from how well every class matches the image."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit, logit, logsumexp

from gric_ray.data.rows import Array

# Bounds on the error rate. Without a floor, overlapping classes explain a few errors as well, and none is flagged.
_ERROR_RATES = (0.04, 0.4)


@dataclass(frozen=True)
class LabelModel:
    """A classifier with label noise, used to find wrong labels.

    The true class follows softmax(Σ weight · feature), and with probability `error_rate` the given label is another
    class. The weights are fitted to the given labels, so class names that describe the images badly get no weight.
    """

    weights: Array
    error_rate: float

    @classmethod
    def fit(cls, features: Array, given: Array) -> Self:
        """Fit by maximum likelihood. `features` are (images, classes, kinds), predicted out of fold."""
        from scipy.optimize import minimize  # slow to import

        if not len(given) or features.shape[1] < 2:
            return cls(np.zeros(features.shape[2]), _ERROR_RATES[0])
        centred = features - features.mean(axis=1, keepdims=True)
        scales = np.maximum(centred.std(axis=(0, 1)), 1e-9)
        own = (np.arange(len(given)), given)

        def loss(parameters: Array) -> float:
            logits, rate = centred @ (parameters[:-1] / scales), parameters[-1]
            right = np.exp(logits[own] - logsumexp(logits, axis=1))
            likelihood = (1 - rate) * right + rate * (1 - right) / (features.shape[1] - 1)
            # Where classes lie far apart, any large weights fit; the first term then prefers the largest.
            return float(-2 * np.log1p(parameters[:-1].sum()) - np.log(likelihood).sum())

        bounds = [(0, 20)] * len(scales) + [_ERROR_RATES]
        best = minimize(loss, [1.0] * len(scales) + [0.05], bounds=bounds).x.round(3)
        return cls(best[:-1] / scales, float(best[-1]))

    def probability_of_given(self, log_odds: Array, classes: int) -> Array:
        """Turn the result of `log_odds` back into the classifier's probability of each given label."""
        return np.asarray(expit(logit(self.error_rate) - np.log(classes - 1) - log_odds))

    def log_odds(self, logits: Array, given: Array) -> Array:
        """Return the log-odds that each given label is wrong. An unknown class (−1) gets the prior odds."""
        own, others = np.take_along_axis(logits, given[:, None], 1)[:, 0], logits.copy()
        np.put_along_axis(others, given[:, None], -np.inf, 1)
        log_ratio = logsumexp(others, axis=1) - np.log(logits.shape[1] - 1) - own
        return np.asarray(np.log(self.error_rate / (1 - self.error_rate)) + np.where(given < 0, 0, log_ratio))
