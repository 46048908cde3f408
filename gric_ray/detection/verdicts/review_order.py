"""Learns from a reviewer's decisions which images to show next, and estimates how many strays are still unseen.

A kernel ridge regression learns by how much each decision (1 to remove, 0 to keep) differs from what the image's score
predicted, and raises or lowers the scores of similar images. Trusted images count as kept. Scores are standardised.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit

from gric_ray.data.rows import Array, l2_normalise
from gric_ray.detection.fitting.kernel_ridge import KernelRidge, kernel, ridge_weights

DIMENSIONS = 256
WHITENING = 0.5  # 0 leaves each principal axis its variance, and 1 gives all the same
PENALTY = 0.3
STRENGTH = 14.0  # a prediction of 1 raises a score by so many standard deviations
TOP_REMOVAL_CHANCE = 0.6  # that is assumed for the highest scores, before any decision

# The chance of being a stray is a logistic curve of the learned score. These are the mean and standard deviation of the
# priors on its midpoint and on the logarithm of its slope.
MIDPOINT, LOG_SLOPE = (4.0, 2.0), (0.25, 0.3)

MAX_TRUSTED = 500
_PRESUMED_NORMAL = 2 / 3  # of a set, from its lowest score up
_BATCH_ROWS = 1024


@dataclass(frozen=True)
class Projection:
    """Maps embeddings to the short, unit-length points that the regression works on.

    The points are randomly rotated, so that each coordinate's sign tells equally much about them.
    """

    centre: Array
    matrix: Array  # (d, DIMENSIONS)

    @classmethod
    def of(cls, sample: Array, trusted: Array) -> Self:
        """Fit on a sample of the set, and on trusted images if there are any."""
        centre = l2_normalise(trusted if len(trusted) else sample).mean(axis=0)
        centred = l2_normalise(np.vstack([sample, trusted])) - centre
        variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
        variances, axes = np.maximum(variances[-DIMENSIONS:], 1e-12), axes[:, -DIMENSIONS:]
        rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((DIMENSIONS, len(variances))))[0].T
        return cls(centre, axes * (variances + variances.mean()) ** (-WHITENING / 2) @ rotation)

    def __call__(self, embeddings: Array) -> Array:
        centred = (l2_normalise(embeddings) - self.centre).astype(np.float32)
        return l2_normalise(centred @ self.matrix.astype(np.float32)).astype(np.float32)


@dataclass(frozen=True)
class Examples:
    """The images to learn from: the trusted ones first, and then those with a decision."""

    points: Array
    scores: Array
    is_stray: Array
    trusted_count: int

    @classmethod
    def of_trusted(cls, points: Array, scores: Array) -> Self:
        return cls(points, scores, np.zeros(len(scores), bool), len(scores))

    def with_decisions(self, points: Array, scores: Array, is_stray: Array) -> "Examples":
        joined = zip((self.points, self.scores, self.is_stray), (points, scores, is_stray), strict=True)
        points, scores, is_stray = map(np.concatenate, joined)
        return Examples(points, scores, is_stray, self.trusted_count)

    def learned_scores(self, points: Array, scores: Array) -> Array:
        """Return the scores of other images, corrected by these examples."""
        weights = ridge_weights(self.points, self._surprises, PENALTY).astype(np.float32)
        starts = range(0, max(len(points), 1), _BATCH_ROWS)
        predictions = np.concatenate([kernel(points[at : at + _BATCH_ROWS], self.points) @ weights for at in starts])
        return np.asarray(scores + STRENGTH * predictions)

    def stray_chances(self, learned_scores: Array) -> Array:
        """Return each undecided image's chance of being a stray, calibrated on the decisions' leave-one-out scores."""
        held_out = self.scores + STRENGTH * KernelRidge.on(self.points, PENALTY).leave_one_out(self._surprises)
        midpoint, slope = _logistic_curve(held_out[self.trusted_count :], self.is_stray[self.trusted_count :])
        return np.asarray(expit(slope * (learned_scores - midpoint)))

    @property
    def _surprises(self) -> Array:
        return np.asarray(self.is_stray - TOP_REMOVAL_CHANCE * expit(self.scores - 2))


def presumed_normal(scores: Array) -> Array:
    """Return the places of some low-scoring images, to stand in for trusted ones when estimating the unseen strays.

    With no example of a normal image, a run of removals raises every score, and the estimate is ten times too high.
    The order does without them, since they would hold back the look-alikes of a stray that scored low.
    """
    low = np.argsort(scores)[: round(_PRESUMED_NORMAL * len(scores))]
    return np.random.default_rng(0).permutation(low)[:MAX_TRUSTED]


def _logistic_curve(scores: Array, is_stray: Array) -> tuple[float, float]:
    """Return the most probable midpoint and slope."""
    from scipy.optimize import minimize  # slow to import

    means, deviations = np.transpose([MIDPOINT, LOG_SLOPE])

    def loss(curve: Array) -> float:
        log_odds = np.exp(curve[1]) * (scores - curve[0])
        misfit = np.logaddexp(0, np.where(is_stray, -log_odds, log_odds)).sum()
        return float(misfit + (((curve - means) / deviations) ** 2).sum() / 2)

    midpoint, log_slope = minimize(loss, means, method="Nelder-Mead").x
    return float(midpoint), float(np.exp(log_slope))
