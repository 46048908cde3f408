"""--adapt: strays come in kinds, so an image is more suspect where its suspect neighbours are mostly of its own set.

Calibration images are treated just as the set's are, each without itself, which keeps the p-values valid
(Marandon et al., 2024).
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from scipy.special import expit

from gric_ray.data.rows import Array, hash_vectors, unit
from gric_ray.detection.fitting.axes import Whitening
from gric_ray.detection.fitting.calibration import one_a_unit

NEIGHBOURS = 12
STRENGTH = 1.25
_STEP_ROWS = 512


@dataclass(frozen=True)
class Reference:
    """Some calibration images with the verdict's scores, and the space in which neighbours are sought."""

    MOST_ROWS: ClassVar[int] = 4000

    mean: Array  # (d,)
    whitening: Whitening
    embeddings: Array  # (n, d) float16, of unit length
    scores: Array
    folds: Array  # −1 for images that no fit saw
    units: Array

    def points(self, embeddings: Array) -> Array:
        return unit(self.whitening(unit(embeddings) - self.mean))

    @property
    def _is_positive(self) -> bool:
        return bool(self.scores.min() > 0)

    def _levels(self, scores: Array) -> Array:
        """Scores that are positive by nature have a long tail, and are compared by their logarithms."""
        return np.log(np.maximum(scores, 1e-300)) if self._is_positive else scores

    def suspicion(self, scores: Array) -> Array:
        """From 0 to 1; a half at one standard deviation above the calibration images."""
        own = self._levels(self.scores)
        return np.asarray(expit(2 * ((self._levels(scores) - own.mean()) / max(own.std(), 1e-300) - 1)))

    def raised(self, scores: Array, deviations: Array) -> Array:
        step = deviations * self._levels(self.scores).std()
        return scores * np.exp(step) if self._is_positive else scores + step


@dataclass(frozen=True)
class Adaptation:
    """The reference images and then a sample of one set. `weights` are their suspicion."""

    reference: Reference
    points: Array
    numbers: Array  # of the set's rows, by which each knows itself
    weights: Array
    calibration: Array

    @classmethod
    def to(cls, reference: Reference, embeddings: Array, scores: Array) -> Self:
        """`embeddings` are distinct rows of the set. The second round weighs neighbours by the first's scores."""
        n, scores = len(reference.scores), np.concatenate([reference.scores, scores])
        points = np.concatenate([reference.points(reference.embeddings), reference.points(embeddings)])
        # A trusted image's own fold holds its copies and its group, which no image of the set has among them.
        kin = np.where(reference.folds < 0, -1 - np.arange(n), reference.folds)
        kin = np.concatenate([kin, -1 - n - np.arange(len(embeddings))])
        nearest, adapted = _nearest(points, kin, points, kin), scores
        for _ in range(2):
            weights = reference.suspicion(adapted)
            adapted = reference.raised(scores, _excess(nearest, weights, n))
        return cls(reference, points, hash_vectors(embeddings), weights, one_a_unit(adapted[:n], reference.units))

    def __call__(self, embeddings: Array, scores: Array) -> Array:
        n = len(self.reference.scores)
        numbers = np.concatenate([np.zeros(n, np.uint64), self.numbers])
        nearest = _nearest(self.reference.points(embeddings), hash_vectors(embeddings), self.points, numbers)
        return self.reference.raised(scores, _excess(nearest, self.weights, n))


def _nearest(queries: Array, own: Array, points: Array, marks: Array) -> Array:
    """(queries, neighbours) rows of `points`, leaving out those with a query's `own` mark; −1 where there is none."""
    count, found = min(NEIGHBOURS, len(points)), []
    for at in range(0, max(len(queries), 1), _STEP_ROWS):
        is_own = own[at : at + _STEP_ROWS, None] == marks
        rows = np.argpartition(np.where(is_own, -2, queries[at : at + _STEP_ROWS] @ points.T), -count)[:, -count:]
        found.append(np.where(np.take_along_axis(is_own, rows, 1), -1, rows))
    return np.concatenate(found)


def _excess(nearest: Array, weights: Array, n: int) -> Array:
    """The log ratio of suspicion among an image's neighbours from the set to what the trusted ones lead to expect."""
    suspicion = np.where(nearest < 0, 0, weights[nearest])
    in_set, trusted = (np.where(which, suspicion, 0).sum(axis=1) for which in (nearest >= n, nearest < n))
    return STRENGTH * np.maximum(np.log((1 + in_set) / (1 + trusted * (len(weights) - n) / n)), 0)
