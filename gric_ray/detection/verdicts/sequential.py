"""Tests an endless stream of images for strays, so that reading the result any number of times adds no false alarms.

The test bets that, from some image on, more images fall in a tail of the calibration scores than normal ones would.
Its evidence is a sum of likelihood ratios over every such starting point, as in the e-detectors of Shin, Ramdas and
Rinaldo. The starting points have weights that sum to one, so Ville's inequality bounds the chance of any false alarm.
"""

import numpy as np
from scipy.special import betaincinv

from gric_ray.data.rows import Array

# The chance of ever raising an alarm on a normal stream is shared among three causes.
_LEARNED_RISK, _FIXED_RISK, _CALIBRATION_RISK = 0.03, 0.01, 0.01
LEVEL = 0.05

_TAILS = (0.0, 0.01, 0.05, 0.2)  # as p-values; 0 stands for the smallest that the calibration allows
_STRAY_SHARES = np.array([0.04, 0.1, 0.3])  # what the bets expect
_TOLERANCE = 0.02  # a share of strays added to the calibration images, as real streams differ a little from them
_PRIOR_IMAGES = 2000  # the scale of the weights of the starting points
_MAX_EVIDENCE = 30  # of one bet, so that an alarm ends soon after the strays do


class SequentialTest:
    """Says, after each image, whether the latest images have more high scores than normal ones would.

    If the stream's images and the calibration images are independent draws from one distribution, the chance that it
    ever says so is at most `LEVEL`, however long the stream is.

    It compares with two baselines. The learned one is each tail's share of all images so far, which grows exact and so
    shows small, sudden changes. The fixed one is an upper confidence bound from the calibration images alone, which
    shows strays that came too gradually for the other.
    """

    def __init__(self, calibration_images: int) -> None:
        n = max(calibration_images, 1)
        ranks = np.unique(np.maximum((np.array(_TAILS) * (n + 1)).astype(int), 1))
        self._cutoffs = (ranks + 0.5) / (n + 1)
        # The true share of normal images above the k-th highest of n scores follows Beta(k, n + 1 − k).
        bounds = betaincinv(ranks, n + 1 - ranks, 1 - _CALIBRATION_RISK / len(ranks))
        self._fixed_shares = _TOLERANCE + (1 - _TOLERANCE) * bounds
        self._seen_in_tails, self._seen = ranks + _TOLERANCE * (n + 1 - ranks), n + 1
        self._learned, self._fixed = _Bets(len(ranks), _LEARNED_RISK), _Bets(len(ranks), _FIXED_RISK)
        self.images = 0

    def add(self, p_value: float) -> None:
        """Take the next image's conformal p-value into account."""
        is_in_tail, weight = p_value < self._cutoffs, _weight_after(self.images) - _weight_after(self.images + 1)
        self._learned.settle(is_in_tail, self._seen_in_tails / self._seen, weight)
        self._fixed.settle(is_in_tail, self._fixed_shares, weight)
        self.images += 1
        if not self.is_abnormal:  # the baseline is frozen during an alarm, or it would learn the strays
            self._seen_in_tails += is_in_tail
            self._seen += 1

    @property
    def evidence(self) -> float:
        """The evidence for strays, scaled so that 1 or more is an alarm."""
        return max(self._learned.evidence, self._fixed.evidence)

    @property
    def is_abnormal(self) -> bool:
        return self.evidence >= 1


class _Bets:
    """The bets against one baseline: one for each tail and each share of strays."""

    def __init__(self, tails: int, risk: float) -> None:
        self._wealth, self._risk = np.zeros((tails, len(_STRAY_SHARES))), risk

    def settle(self, is_in_tail: Array, normal_shares: Array, weight: float) -> None:
        """Stake `weight` more, on strays that begin now, and multiply by one image's likelihood ratios."""
        ratios = 1 + _STRAY_SHARES * (is_in_tail / normal_shares - 1)[:, None]
        staked = self._wealth + weight * self._risk / self._wealth.size
        self._wealth = np.minimum(staked * ratios, _MAX_EVIDENCE)

    @property
    def evidence(self) -> float:
        return float(self._wealth.sum())


def _weight_after(images: int) -> float:
    """Return the total weight of the starting points after this many images."""
    return float((1 + images / _PRIOR_IMAGES) ** -0.5)
