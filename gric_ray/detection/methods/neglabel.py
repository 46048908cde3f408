"""NegLabel (Jiang et al., ICLR 2024): the share of softmax mass on words unlike the ID names."""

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
    """The negative words are the half of the lexicon whose 0.95 quantile of cosine to the ID prompts is lowest."""

    name = "neglabel"
    needs = frozenset({Need.NAMES, Need.LEXICON})

    prompts: Array  # (prompts, d)
    negatives: Array  # (words, d)

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        likeness = np.quantile(fit_inputs.lexicon @ fit_inputs.plain.T, 0.95, axis=1)
        return cls(fit_inputs.plain, fit_inputs.lexicon[likeness <= np.median(likeness)])

    def log_odds(self, h: Array) -> Array:
        sharp = h / TEMPERATURE
        # A cosine over 0.01 is at most 100, so the sums cannot overflow.
        negative, positive = (np.exp(sharp @ words.T).sum(axis=1) for words in (self.negatives, self.prompts))
        return np.log(negative / positive)

    def score(self, h: Array) -> Array:
        return expit(self.log_odds(h))
