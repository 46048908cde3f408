"""NegLabel (Jiang et al., ICLR 2024): the share of softmax mass on words unlike the ID names."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit

from gric_ray.detectors.base import Method
from gric_ray.fitting.evidence import Evidence
from gric_ray.fitting.knowledge import Need
from gric_ray.fitting.rows import Array

TEMPERATURE = 0.01


@dataclass(frozen=True)
class NegLabel(Method):
    """The negative words are the half of the lexicon whose 0.95 quantile of cosine to the ID prompts is lowest."""

    needs = frozenset({Need.NAMES, Need.LEXICON})

    prompts: Array  # (prompts, d)
    negatives: Array  # (words, d)

    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        likeness = np.quantile(evidence.lexicon @ evidence.plain.T, 0.95, axis=1)
        return cls(evidence.plain, evidence.lexicon[likeness <= np.median(likeness)])

    def log_odds(self, h: Array) -> Array:
        sharp = h / TEMPERATURE
        # A cosine over 0.01 is at most 100, so the sums cannot overflow.
        negative, positive = (np.exp(sharp @ words.T).sum(axis=1) for words in (self.negatives, self.prompts))
        return np.log(negative / positive)

    def score(self, h: Array) -> Array:
        return expit(self.log_odds(h))
