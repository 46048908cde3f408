"""Learns a score correction from a user's review decisions, by kernel ridge regression."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array, hash_vectors, l2_normalise
from gric_ray.detection.fitting.axes import Whitening
from gric_ray.detection.fitting.kernel_ridge import KernelRidge, kernel

MAX_EXAMPLES, TRUSTED_ROWS = 500, 1000
_PENALTY = 0.3
_STRENGTH, _MIN_CONFIDENCE, _FULL_CONFIDENCE_AT = 0.7, 0.25, 6


@dataclass(frozen=True)
class Feedback:
    """The stored embeddings of the images that a user removed or kept in review."""

    STORED_AS = "Lessons"

    removed: Array
    kept: Array

    @classmethod
    def of(cls, removed: Array, kept: Array) -> Self:
        """Drop exact copies, and keep a pseudo-random sample of at most MAX_EXAMPLES of each kind."""
        return cls(*(v[np.unique(hash_vectors(v), return_index=True)[1][:MAX_EXAMPLES]] for v in (removed, kept)))


@dataclass(frozen=True)
class FeedbackShift:
    """Predicts how far to move each score: up near removed images, and down near kept ones.

    The shift is in standard deviations of the trusted images' scores.
    """

    STORED_AS = "Pull"

    mean: Array
    whitening: Whitening
    points: Array
    weights: Array  # (points, 2): for similarity to removed images, and for the score reduction near kept ones
    centre: float
    spread: float
    strength: float

    @classmethod
    def fit(cls, feedback: Feedback, kept_excess: Array, trusted: Array, mean: Array, whitening: Whitening) -> Self:
        """Fit the regression on the reviewed images and a sample of the trusted ones.

        `kept_excess` says how many standard deviations each kept image scored above the trusted mean.
        """
        trusted, removed = trusted[:TRUSTED_ROWS], len(feedback.removed)
        points = l2_normalise(
            whitening(l2_normalise(np.concatenate([trusted, feedback.kept, feedback.removed])) - mean)
        )
        targets = np.zeros((len(points), 2))
        targets[len(trusted) : len(points) - removed, 1] = np.maximum(kept_excess, 0)
        targets[len(points) - removed :, 0] = 1
        ridge = KernelRidge.on(points, _PENALTY)
        weights, leave_one_out = ridge.weights(targets), ridge.leave_one_out(targets[:, 0])
        centre, spread = leave_one_out[: len(trusted)].mean(), max(leave_one_out[: len(trusted)].std(), 1e-3)
        # If the removed images do not predict one another, they will not predict new outliers either.
        separation = (np.median(leave_one_out[-removed:]) - centre) / spread if removed else 0
        strength = _STRENGTH * float(np.clip(separation / _FULL_CONFIDENCE_AT, _MIN_CONFIDENCE, 1))
        return cls(mean, whitening, points, weights, centre, spread, strength)

    def __call__(self, h: Array) -> Array:
        like_removed, reduction = (
            kernel(l2_normalise(self.whitening(l2_normalise(h) - self.mean)), self.points) @ self.weights
        ).T
        rise = np.logaddexp(0, (like_removed - self.centre) / self.spread) - np.log(2)
        return np.asarray(np.minimum(self.strength * rise, 20) - np.maximum(reduction, 0))
