"""The ZOC detector (Esmaeilpour et al., AAAI 2022)."""

from typing import Self

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.methods.neglabel import TEMPERATURE, NegLabel

CANDIDATES = 35
_SAME_TEXT = 0.999


class Zoc(NegLabel):
    """Scores by the softmax mass on candidate names for the image, against the trusted class names.

    The paper's candidates come from a trained caption decoder. Here they are the image's likeliest lexicon words.
    """

    name = "zoc"

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        is_other = (fit_inputs.lexicon @ fit_inputs.plain.T).max(axis=1) < _SAME_TEXT
        return cls(fit_inputs.plain, fit_inputs.lexicon[is_other])

    def score(self, h: Array) -> Array:
        candidates = np.sort(h @ self.negatives.T, axis=1)[:, -CANDIDATES:]
        unseen, seen = (np.exp(cosines / TEMPERATURE).sum(axis=1) for cosines in (candidates, h @ self.prompts.T))
        return unseen / (unseen + seen)
