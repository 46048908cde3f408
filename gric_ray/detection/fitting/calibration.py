"""Turns scores into conformal p-values, using the scores of trusted images that the fit never saw."""

import math

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.folds import POOL_ROWS

# The batch shape can change a float64 score in its last digits, and an image must still tie with itself.
_TIE_TOLERANCE = 1e-9


def p_values(scores: Array, calibration: Array) -> Array:
    """Compute conformal p-values, (1 + #{calibration scores ≥ score}) / (n + 1). `calibration` is sorted ascending."""
    below = np.searchsorted(calibration, scores - _TIE_TOLERANCE * np.abs(scores), side="left")
    return (1 + len(calibration) - below) / (len(calibration) + 1)


def one_score_per_unit(scores: Array, units: Array) -> Array:
    """Reduce calibration scores to one per unit, so that a group of related images counts once.

    The result is sorted. It holds quantiles of the scores, weighted so that each unit's rows sum to one. This is the
    hierarchical conformal prediction of Lee, Barber and Willett (2023).
    """
    order, (_, unit_index, sizes) = np.argsort(scores), np.unique(units, return_inverse=True, return_counts=True)
    weight_up_to = np.cumsum(1 / sizes[unit_index][order])
    return scores[order][np.searchsorted(weight_up_to, np.arange(1, len(sizes) + 1) - 1e-6)]


def _ranks_flagged(n: int, rate: float) -> int:
    """Count how many of the n + 1 possible p-values are at most `rate`."""
    return int(np.count_nonzero(np.arange(1, n + 2) / (n + 1) <= rate))


def threshold(calibration: Array, rate: float) -> float:
    """Return the score above which an image is flagged. It is infinite if there are too few calibration images."""
    ranks = _ranks_flagged(len(calibration), rate)
    if not ranks:
        return math.inf
    score = float(calibration[-ranks])
    return score + _TIE_TOLERANCE * abs(score)


def achieved_rate(n: int, rate: float) -> float:
    """Return the expected false-alarm rate, which can be below `rate` as p-values come in steps of 1 / (n + 1)."""
    return _ranks_flagged(n, rate) / (n + 1)


def shortfall(n: int, rate: float) -> str | None:
    """Return a warning if `n` calibration images are too few to flag anything at this rate, or else None."""
    if _ranks_flagged(n, rate):
        return None
    needed = math.ceil(1 / rate - 1e-9) - 1
    how = " as --calibration" * (needed > POOL_ROWS)
    return (
        f"Nothing can be flagged: a false-alarm rate of {rate:g} needs at least {needed:,} trusted images to "
        f"calibrate on, with copies and groups counted once, and there {'is' if n == 1 else 'are'} {n:,}. "
        f"Add {needed - n:,}{how}, or raise the rate."
    )
