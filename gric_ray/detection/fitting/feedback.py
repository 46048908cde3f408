"""What reviewed images teach: kernel ridge regression from them and from some trusted images."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array, hash_vectors, unit
from gric_ray.detection.fitting.axes import Whitening

MOST_EXAMPLES, TRUSTED_ROWS = 500, 1000
_SHARPNESS, _RIDGE = 3.0, 0.3
_STRENGTH, _LEAST_TRUST, _FULL_TRUST_AT = 0.7, 0.25, 6


@dataclass(frozen=True)
class Feedback:
    """Embeddings, as stored."""

    STORED_AS = "Lessons"

    removed: Array
    kept: Array

    @classmethod
    def of(cls, removed: Array, kept: Array) -> Self:
        """Copies count once, and of many a draw is taken."""
        return cls(*(v[np.unique(hash_vectors(v), return_index=True)[1][:MOST_EXAMPLES]] for v in (removed, kept)))


@dataclass(frozen=True)
class FeedbackShift:
    """How far to move a score, in standard deviations of the trusted scores."""

    STORED_AS = "Pull"

    mean: Array
    whitening: Whitening
    points: Array
    weights: Array  # (points, 2): towards the removed, and the relief of the kept
    centre: float
    spread: float
    strength: float

    @classmethod
    def fit(cls, feedback: Feedback, kept_excess: Array, trusted: Array, mean: Array, whitening: Whitening) -> Self:
        """`kept_excess` is by how many deviations each kept image had scored above the trusted mean."""
        trusted, removed = trusted[:TRUSTED_ROWS], len(feedback.removed)
        points = unit(whitening(unit(np.concatenate([trusted, feedback.kept, feedback.removed])) - mean))
        targets = np.zeros((len(points), 2))
        targets[len(trusted) : len(points) - removed, 1] = np.maximum(kept_excess, 0)
        targets[len(points) - removed :, 0] = 1
        inverse = np.linalg.inv(_kernel(points, points) + _RIDGE * np.eye(len(points)))
        weights = inverse @ targets
        left_out = targets[:, 0] - weights[:, 0] / np.diag(inverse)  # each image's value without itself
        centre, spread = left_out[: len(trusted)].mean(), max(left_out[: len(trusted)].std(), 1e-3)
        # Removed images that do not foretell one another will not foretell new strays either.
        foretold = (np.median(left_out[-removed:]) - centre) / spread if removed else 0
        strength = _STRENGTH * float(np.clip(foretold / _FULL_TRUST_AT, _LEAST_TRUST, 1))
        return cls(mean, whitening, points, weights, centre, spread, strength)

    def __call__(self, h: Array) -> Array:
        towards, relief = (_kernel(unit(self.whitening(unit(h) - self.mean)), self.points) @ self.weights).T
        rise = np.logaddexp(0, (towards - self.centre) / self.spread) - np.log(2)
        return np.asarray(np.minimum(self.strength * rise, 20) - np.maximum(relief, 0))


def _kernel(a: Array, b: Array) -> Array:
    return np.asarray(np.exp(_SHARPNESS * (a @ b.T - 1)))
