"""Conformal p-values from the scores of trusted images that the fit never saw."""

import math

import numpy as np

from gric_ray.fitting.rows import Array

# Batch shape moves a float64 score in its last digits; an image must still tie with itself.
_TIE = 1e-9


def p_values(scores: Array, calibration: Array) -> Array:
    """(1 + #{calibration scores ≥ score}) / (n + 1), for `calibration` sorted ascending."""
    below = np.searchsorted(calibration, scores - _TIE * np.abs(scores), side="left")
    return (1 + len(calibration) - below) / (len(calibration) + 1)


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
    return (
        f"Nothing can be flagged: a false-alarm rate of {rate:g} needs at least {math.ceil(1 / rate) - 1} "
        f"calibration images, and there are {n}. Add trusted images or raise the rate."
    )
