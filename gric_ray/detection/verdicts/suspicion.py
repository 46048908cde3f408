"""Turns a set's own scores into regression targets for `--adapt`, and tests whether there is anything to learn."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.kernel_ridge import KernelRidge
from gric_ray.detection.fitting.neighbours import nearest_others

MIN_EVIDENCE, MIN_EVIDENCE_KEPT = 2.0, 0.6
_SUSPECT_LEVEL, _NEIGHBOURS = 1.5, 3
_TAIL, _SHARE_RANGE = 0.2, (0.05, 0.9)


@dataclass(frozen=True)
class SuspicionCurve:
    """A sigmoid from a score to a suspicion between 0 and 1. A set's estimated strays lie above its midpoint."""

    midpoint: float = np.inf
    width: float = 1.0

    @classmethod
    def of(cls, trusted_scores: Array, scores: Array) -> Self:
        """Estimate the share of strays from how few scores are in the normal range (Storey's estimator)."""
        normal_share = np.mean(scores <= np.quantile(trusted_scores, 1 - _TAIL)) / (1 - _TAIL)
        stray_share = np.clip(1 - normal_share, *_SHARE_RANGE)
        return cls(float(np.quantile(scores, 1 - stray_share)), max(float(trusted_scores.std()), 1e-9))

    def __call__(self, scores: Array) -> Array:
        return np.asarray(expit((scores - self.midpoint) / self.width))


def has_a_kind_of_stray(ridge: KernelRidge, points: Array, levels: Array, signs: Array) -> bool:
    """Tell whether a set's suspects resemble one another more than they resemble the trusted images' suspects.

    `levels` are standardised scores, and `signs` are positive for the set and negative for trusted images. The evidence
    is like a z-score for how well the other points predict each target. It must mostly remain when each point's nearest
    neighbours are left out too. A new photo session of the trusted classes makes many tiny clusters, and fails that.
    """
    targets = signs * expit(levels - _SUSPECT_LEVEL)
    if len(points) <= 2 * _NEIGHBOURS:
        return False
    with_neighbours = _evidence(targets, ridge.leave_one_out(targets))
    without = _evidence(targets, ridge.leave_neighbours_out(targets, nearest_others(points, _NEIGHBOURS)[1]))
    return with_neighbours >= MIN_EVIDENCE and without >= MIN_EVIDENCE_KEPT * with_neighbours


def _evidence(targets: Array, predictions: Array) -> float:
    agreement = targets * predictions
    return float(agreement.sum() / max(np.linalg.norm(agreement), 1e-300))
