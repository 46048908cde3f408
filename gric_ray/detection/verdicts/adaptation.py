"""Implements `--adapt`, which raises the scores of images that lie in a suspicious cluster of their own set.

Outliers tend to come in kinds, so an image is more suspicious if its suspicious neighbours are mostly from its own set
rather than calibration images. Calibration images are adjusted in the same way, each leaving itself out, which keeps
the p-values valid (Marandon et al., 2024).
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from scipy.special import expit

from gric_ray.data.rows import Array, hash_vectors, l2_normalise
from gric_ray.detection.fitting.axes import Whitening
from gric_ray.detection.fitting.calibration import one_score_per_unit

NEIGHBOURS = 12
STRENGTH = 1.25
_BATCH_ROWS = 512


@dataclass(frozen=True)
class Reference:
    """The calibration images that a detector keeps for `--adapt`, with their scores from its main method.

    `mean` and `whitening` define the space in which neighbours are searched.
    """

    MOST_ROWS: ClassVar[int] = 4000

    mean: Array  # (d,)
    whitening: Whitening
    embeddings: Array  # (n, d) float16, of unit length
    scores: Array
    folds: Array  # −1 for images that no fit saw
    units: Array

    def points(self, embeddings: Array) -> Array:
        """Map embeddings to the neighbour-search space: centred, whitened and of unit length."""
        return l2_normalise(self.whitening(l2_normalise(embeddings) - self.mean))

    @property
    def _is_positive(self) -> bool:
        return bool(self.scores.min() > 0)

    def _comparable(self, scores: Array) -> Array:
        """Take logarithms if all calibration scores are positive, since such scores have a long tail."""
        return np.log(np.maximum(scores, 1e-300)) if self._is_positive else scores

    def suspicion(self, scores: Array) -> Array:
        """Map scores to weights from 0 to 1, with 0.5 at one standard deviation above the calibration mean."""
        levels = self._comparable(self.scores)
        return np.asarray(expit(2 * ((self._comparable(scores) - levels.mean()) / max(levels.std(), 1e-300) - 1)))

    def raised(self, scores: Array, deviations: Array) -> Array:
        """Raise scores by a number of standard deviations of the calibration scores."""
        step = deviations * self._comparable(self.scores).std()
        return scores * np.exp(step) if self._is_positive else scores + step


@dataclass(frozen=True)
class Adaptation:
    """Adjusts the scores of one set. Call it with embeddings and their scores.

    `points` holds the reference images and then a sample of the set, and `weights` their suspicion. `calibration` holds
    the adjusted calibration scores.
    """

    reference: Reference
    points: Array
    hashes: Array  # of the sampled rows, so that no image counts as its own neighbour
    weights: Array
    calibration: Array

    @classmethod
    def to(cls, reference: Reference, embeddings: Array, scores: Array) -> Self:
        """Fit to distinct rows of a set. It takes two rounds; the second weighs neighbours by the first's scores."""
        n, scores = len(reference.scores), np.concatenate([reference.scores, scores])
        points = np.concatenate([reference.points(reference.embeddings), reference.points(embeddings)])
        # A trusted image may not have neighbours from its own fold, which holds its copies and its group. Images of the
        # set have no such relatives among the trusted images.
        exclusion_keys = np.where(reference.folds < 0, -1 - np.arange(n), reference.folds)
        exclusion_keys = np.concatenate([exclusion_keys, -1 - n - np.arange(len(embeddings))])
        nearest, adapted = _nearest(points, exclusion_keys, points, exclusion_keys), scores
        for _ in range(2):
            weights = reference.suspicion(adapted)
            adapted = reference.raised(scores, _score_increase(nearest, weights, n))
        return cls(
            reference, points, hash_vectors(embeddings), weights, one_score_per_unit(adapted[:n], reference.units)
        )

    def __call__(self, embeddings: Array, scores: Array) -> Array:
        n = len(self.reference.scores)
        hashes = np.concatenate([np.zeros(n, np.uint64), self.hashes])
        nearest = _nearest(self.reference.points(embeddings), hash_vectors(embeddings), self.points, hashes)
        return self.reference.raised(scores, _score_increase(nearest, self.weights, n))


def _nearest(queries: Array, query_keys: Array, points: Array, point_keys: Array) -> Array:
    """Find each query's nearest `points`, skipping those that share its key.

    Returns (queries, neighbours) indices, with −1 where there is no neighbour.
    """
    count, found = min(NEIGHBOURS, len(points)), []
    for at in range(0, max(len(queries), 1), _BATCH_ROWS):
        is_excluded = query_keys[at : at + _BATCH_ROWS, None] == point_keys
        rows = np.argpartition(np.where(is_excluded, -2, queries[at : at + _BATCH_ROWS] @ points.T), -count)[:, -count:]
        found.append(np.where(np.take_along_axis(is_excluded, rows, 1), -1, rows))
    return np.concatenate(found)


def _score_increase(nearest: Array, weights: Array, n: int) -> Array:
    """Compute how many standard deviations to add to each score. The first `n` points are the trusted ones.

    It is the log ratio of the suspicion among an image's neighbours from the set to what its trusted neighbours
    predict.
    """
    suspicion = np.where(nearest < 0, 0, weights[nearest])
    in_set, trusted = (np.where(which, suspicion, 0).sum(axis=1) for which in (nearest >= n, nearest < n))
    return STRENGTH * np.maximum(np.log((1 + in_set) / (1 + trusted * (len(weights) - n) / n)), 0)
