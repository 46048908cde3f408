"""ZOC (Esmaeilpour et al., AAAI 2022): the softmax mass on candidate names for the image, against the ID names.

The paper's candidates come from a trained caption decoder. Here they are the image's likeliest lexicon words.
"""

from typing import Self

import numpy as np

from gric_ray.detectors.neglabel import TEMPERATURE, NegLabel
from gric_ray.fitting.evidence import Evidence
from gric_ray.fitting.rows import Array

CANDIDATES = 35
_SAME_TEXT = 0.999


class Zoc(NegLabel):
    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        is_other = (evidence.lexicon @ evidence.plain.T).max(axis=1) < _SAME_TEXT
        return cls(evidence.plain, evidence.lexicon[is_other])

    def score(self, h: Array) -> Array:
        candidates = np.sort(h @ self.negatives.T, axis=1)[:, -CANDIDATES:]
        unseen, seen = (np.exp(cosines / TEMPERATURE).sum(axis=1) for cosines in (candidates, h @ self.prompts.T))
        return unseen / (unseen + seen)
