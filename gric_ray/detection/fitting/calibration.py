"""Conformal p-values from the scores of trusted images that the fit never saw."""

import math

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.folds import POOL_ROWS

# Batch shape moves a float64 score in its last digits; an image must still tie with itself.
_TIE = 1e-9


def p_values(scores: Array, calibration: Array) -> Array:
    """(1 + #{calibration scores ≥ score}) / (n + 1), for `calibration` sorted ascending."""
    below = np.searchsorted(calibration, scores - _TIE * np.abs(scores), side="left")
    return (1 + len(calibration) - below) / (len(calibration) + 1)


def one_a_unit(scores: Array, units: Array) -> Array:
    """As many sorted scores as there are units: quantiles at which each unit's rows weigh one together.

    This is the hierarchical conformal prediction of Lee, Barber and Willett (2023).
    """
    order, (_, places, sizes) = np.argsort(scores), np.unique(units, return_inverse=True, return_counts=True)
    weight_up_to = np.cumsum(1 / sizes[places][order])
    return scores[order][np.searchsorted(weight_up_to, np.arange(1, len(sizes) + 1) - 1e-6)]


def _ranks_flagged(n: int, rate: float) -> int:
    return int(np.count_nonzero(np.arange(1, n + 2) / (n + 1) <= rate))


def threshold(calibration: Array, rate: float) -> float:
    """The score above which an image is flagged; infinite when there are too few calibration images."""
    ranks = _ranks_flagged(len(calibration), rate)
    if not ranks:
        return math.inf
    score = float(calibration[-ranks])
    return score + _TIE * abs(score)


def achieved_rate(n: int, rate: float) -> float:
    """The expected share of false alarms: p-values come in steps of 1 / (n + 1)."""
    return _ranks_flagged(n, rate) / (n + 1)


def shortfall(n: int, rate: float) -> str | None:
    """What to tell the user when `n` calibration images cannot flag anything at this rate."""
    if _ranks_flagged(n, rate):
        return None
    needed = math.ceil(1 / rate - 1e-9) - 1
    how = " as --calibration" * (needed > POOL_ROWS)
    return (
        f"Nothing can be flagged: a false-alarm rate of {rate:g} needs at least {needed:,} trusted images to "
        f"calibrate on, with copies and groups counted once, and there are {n:,}. "
        f"Add {needed - n:,}{how}, or raise the rate."
    )
