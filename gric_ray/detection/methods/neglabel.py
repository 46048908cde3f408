"""The NegLabel detector (Jiang et al., ICLR 2024)."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.priors import Need
from gric_ray.detection.methods.base import Method

TEMPERATURE = 0.01


@dataclass(frozen=True)
class NegLabel(Method):
    """Scores by the share of softmax mass that falls on negative words, which are unlike the class names.

    The negative words are the half of the lexicon whose 0.95 quantile of cosine to the class prompts is lowest.
    """

    name = "neglabel"
    needs = frozenset({Need.NAMES, Need.LEXICON})

    prompts: Array  # (prompts, d)
    negatives: Array  # (words, d)

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        similarity = np.quantile(fit_inputs.lexicon @ fit_inputs.plain.T, 0.95, axis=1)
        return cls(fit_inputs.plain, fit_inputs.lexicon[similarity <= np.median(similarity)])

    def log_odds(self, h: Array) -> Array:
        """Return the log ratio of the softmax mass on the negative words to that on the prompts."""
        scaled = h / TEMPERATURE
        # A cosine divided by 0.01 is at most 100, so the sums cannot overflow.
        negative, positive = (np.exp(scaled @ words.T).sum(axis=1) for words in (self.negatives, self.prompts))
        return np.log(negative / positive)

    def score(self, h: Array) -> Array:
        return expit(self.log_odds(h))
