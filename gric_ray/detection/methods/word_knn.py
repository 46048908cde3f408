"""A nearest-neighbour detector that compares images by the words that describe them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from gric_ray.data.rows import Array, row_norms
from gric_ray.detection.fitting.inputs import WORD_COSINE_ROWS, FitInputs
from gric_ray.detection.fitting.priors import Need
from gric_ray.detection.methods.base import Method
from gric_ray.detection.methods.neglabel import TEMPERATURE

NEIGHBOURS = 3


@dataclass(frozen=True)
class WordKnn(Method):
    """Scores by −log of the mean Bhattacharyya coefficient to the three nearest trusted images.

    Each image is represented by its softmax over the lexicon, so only differences that words can describe count.
    """

    name = "word_knn"
    needs = frozenset({Need.LEXICON})

    words: Array  # (words, d) float32
    bank: Array  # (images, d) float32

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        return cls(
            fit_inputs.lexicon.astype(np.float32), fit_inputs.sample.features[:WORD_COSINE_ROWS].astype(np.float32)
        )

    def refit(self, fit_inputs: FitInputs) -> Self:
        refitted = replace(self, bank=fit_inputs.sample.features[:WORD_COSINE_ROWS])
        object.__setattr__(refitted, "_bank_roots", _sqrt_softmax(fit_inputs.word_cosines))
        object.__setattr__(refitted, "_wide_words", self._wide_words)
        return refitted

    @cached_property
    def _wide_words(self) -> Array:
        """The words in float64. Converting them anew would take most of the time that a single image needs."""
        return self.words.astype(np.float64)

    @cached_property
    def _bank_roots(self) -> Array:
        return _sqrt_softmax(self.bank.astype(np.float64) @ self._wide_words.T)

    def score(self, h: Array) -> Array:
        overlaps = _sqrt_softmax(h @ self._wide_words.T) @ self._bank_roots.T
        count = min(NEIGHBOURS, overlaps.shape[1])
        return -np.log(np.partition(overlaps, -count, axis=1)[:, -count:].mean(axis=1))


def _sqrt_softmax(cosines: Array) -> Array:
    """Return the square roots of each row's softmax."""
    roots = np.exp(cosines / (2 * TEMPERATURE))
    return roots / row_norms(roots)[:, None]
