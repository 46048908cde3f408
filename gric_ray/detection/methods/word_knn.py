"""Images name themselves: −log of the mean Bhattacharyya coefficient to the three nearest trusted images.

Each image is its softmax over the lexicon, so only differences that words can describe count.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from gric_ray.data.rows import Array, lengths
from gric_ray.detection.fitting.inputs import WORDED_ROWS, FitInputs
from gric_ray.detection.fitting.priors import Need
from gric_ray.detection.methods.base import Method
from gric_ray.detection.methods.neglabel import TEMPERATURE

NEIGHBOURS = 3


@dataclass(frozen=True)
class WordKnn(Method):
    name = "word_knn"
    needs = frozenset({Need.LEXICON})

    words: Array  # (words, d) float32
    bank: Array  # (images, d) float32

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        return cls(fit_inputs.lexicon.astype(np.float32), fit_inputs.sample.features[:WORDED_ROWS].astype(np.float32))

    def refit(self, fit_inputs: FitInputs) -> Self:
        refitted = replace(self, bank=fit_inputs.sample.features[:WORDED_ROWS])
        object.__setattr__(refitted, "_bank_roots", _roots(fit_inputs.word_cosines))
        return refitted

    @cached_property
    def _bank_roots(self) -> Array:
        return _roots(self.bank.astype(np.float64) @ self.words.T)

    def score(self, h: Array) -> Array:
        overlaps = _roots(h @ self.words.T) @ self._bank_roots.T
        count = min(NEIGHBOURS, overlaps.shape[1])
        return -np.log(np.partition(overlaps, -count, axis=1)[:, -count:].mean(axis=1))


def _roots(cosines: Array) -> Array:
    """The square roots of each row's softmax."""
    roots = np.exp(cosines / (2 * TEMPERATURE))
    return roots / lengths(roots)[:, None]
