"""How likely a label is to be wrong, given each class's fit to the image and to its name."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import logsumexp

from gric_ray.data.rows import Array

# Without a floor, a few errors pass as well for classes that overlap, and none is flagged.
_ERROR_RATES = (0.04, 0.4)


@dataclass(frozen=True)
class LabelModel:
    """The true class follows softmax(Σ weight · clue), and at `error_rate` the label is another class instead.

    The weights are those that explain the given labels best, so names that describe the images badly get none.
    """

    weights: Array
    error_rate: float

    @classmethod
    def fit(cls, clues: Array, given: Array) -> Self:
        """`clues` are (images, classes, kinds), from fits that did not see the image."""
        from scipy.optimize import minimize  # slow to import

        if not len(given) or clues.shape[1] < 2:
            return cls(np.zeros(clues.shape[2]), _ERROR_RATES[0])
        centred = clues - clues.mean(axis=1, keepdims=True)
        scales = np.maximum(centred.std(axis=(0, 1)), 1e-9)
        own = (np.arange(len(given)), given)

        def loss(parameters: Array) -> float:
            logits, rate = centred @ (parameters[:-1] / scales), parameters[-1]
            right = np.exp(logits[own] - logsumexp(logits, axis=1))
            likelihood = (1 - rate) * right + rate * (1 - right) / (clues.shape[1] - 1)
            # Where classes lie far apart, any large weights fit; the first term then prefers the largest.
            return float(-2 * np.log1p(parameters[:-1].sum()) - np.log(likelihood).sum())

        bounds = [(0, 20)] * len(scales) + [_ERROR_RATES]
        best = minimize(loss, [1.0] * len(scales) + [0.05], bounds=bounds).x.round(3)
        return cls(best[:-1] / scales, float(best[-1]))

    def log_odds(self, logits: Array, given: Array) -> Array:
        """That the given label is wrong. With `given` −1 nothing is known of its class, and they are the prior's."""
        own, others = np.take_along_axis(logits, given[:, None], 1)[:, 0], logits.copy()
        np.put_along_axis(others, given[:, None], -np.inf, 1)
        fit_inputs = logsumexp(others, axis=1) - np.log(logits.shape[1] - 1) - own
        return np.asarray(np.log(self.error_rate / (1 - self.error_rate)) + np.where(given < 0, 0, fit_inputs))
