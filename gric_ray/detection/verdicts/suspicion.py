"""Turns a set's own scores into regression targets for `--adapt`, and tests whether there is anything to learn."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.kernel_ridge import KernelRidge
from gric_ray.detection.fitting.neighbours import nearest_others

MIN_EVIDENCE, MIN_SHARE_WITHOUT_NEIGHBOURS = 2.0, 0.7
_SUSPECT_Z_SCORE, _NEIGHBOURS = 1.5, 3
_TAIL, _SHARE_RANGE = 0.2, (0.02, 0.9)
# The estimated share of strays, in standard errors, at which adapting starts, and at which it has its full effect.
CONFIDENCE_RAMP, _CONFIDENCE_TAIL = (1.5, 3.5), 0.1
_MAX_GROWTH, MAX_EXTRA_SHARE = 1.5, 0.25


@dataclass(frozen=True)
class SuspicionCurve:
    """A sigmoid from a score to a suspicion between 0 and 1. A set's estimated strays lie above its midpoint."""

    midpoint: float = np.inf
    width: float = 1.0

    @classmethod
    def of(cls, trusted_scores: Array, scores: Array) -> Self:
        stray_share = np.clip(_stray_share(trusted_scores, scores, _TAIL), *_SHARE_RANGE)
        return cls(float(np.quantile(scores, 1 - stray_share)), max(float(trusted_scores.std()), 1e-9))

    def __call__(self, scores: Array) -> Array:
        return np.asarray(expit((scores - self.midpoint) / self.width))


def suspects_form_a_cluster(ridge: KernelRidge, points: Array, z_scores: Array, side_weights: Array) -> bool:
    """Tell whether a set's suspects resemble one another more than they resemble the calibration images' suspects.

    `side_weights` are positive for the set, and negative for calibration images. The evidence grows with how well the
    other points predict each target. Most of it must remain when each point's nearest neighbours are left out too. A
    new photo session of the trusted classes makes many tiny clusters, and fails that.
    """
    targets = side_weights * expit(z_scores - _SUSPECT_Z_SCORE)
    with_neighbours = _evidence(targets, ridge.leave_one_out(targets))
    without = _evidence(targets, ridge.leave_neighbours_out(targets, neighbours_among(points)))
    return (
        with_neighbours >= MIN_EVIDENCE and without + 1 >= MIN_SHARE_WITHOUT_NEIGHBOURS * with_neighbours
    )  # 1 allows for noise


def confidence_in(trusted_scores: Array, scores: Array) -> float:
    """Say, from 0 to 1, how clearly a set's adapted scores show strays.

    Where strays are few, the rounds find a chance cluster of normal images, and raising that would bury the strays.
    """
    variance = _CONFIDENCE_TAIL / (1 - _CONFIDENCE_TAIL) * (1 / len(trusted_scores) + 1 / len(scores))
    return float(
        np.interp(_stray_share(trusted_scores, scores, _CONFIDENCE_TAIL) / variance**0.5, CONFIDENCE_RAMP, (0, 1))
    )


def has_learned_a_shift(plain: tuple[Array, Array], adapted: tuple[Array, Array]) -> bool:
    """Tell whether adapting finds far more strays than the plain scores suggest. Each pair is (calibration, set).

    It has then learned what sets normal images apart, such as a new camera, and would flag them for that.
    """
    before, after = (max(_stray_share(*scores, _TAIL), 0) for scores in (plain, adapted))
    return after > _MAX_GROWTH * before + MAX_EXTRA_SHARE


def neighbours_among(points: Array) -> Array:
    """Return each point's nearest others. Left out with it, a few look-alikes cannot raise one another's scores."""
    return nearest_others(points, min(_NEIGHBOURS, len(points) - 1))[1]


def _stray_share(trusted_scores: Array, scores: Array, tail: float) -> float:
    """Estimate a set's share of strays from how few of its scores are below the trusted `tail` (Storey's estimator)."""
    return float(1 - np.mean(scores <= np.quantile(trusted_scores, 1 - tail)) / (1 - tail))


def _evidence(targets: Array, predictions: Array) -> float:
    agreement = targets * predictions
    return float(agreement.sum() / max(np.linalg.norm(agreement), 1e-300))
