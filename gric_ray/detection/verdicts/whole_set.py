"""Tests whether a set as a whole is abnormal, and estimates how many outliers (strays) it has.

Everything follows from where its scores rank among the calibration scores.
"""

import bisect
import functools
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import gammaln, ndtr

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.calibration import achieved_rate
from gric_ray.detection.verdicts.changes import Change
from gric_ray.detection.verdicts.false_discovery import PValueCounts

LEVEL = 0.01
CONFIDENCE = 0.95
_TAIL = 0.2
_BOUND_TAILS = (0.01, 0.05, 0.2)
_PERMUTATIONS, _PERMUTED_UP_TO, _EXACTLY_UP_TO = 4000, 1000, 20_000


@dataclass(frozen=True)
class Verdict:
    """The result of testing a whole set against the calibration images.

    `kind` is "normal", "strays" (a minority of outliers) or "shift" (the whole distribution has moved).
    `strays_at_least` is a 95% lower confidence bound on the number of outliers. `changes` says how the files differ
    from the trusted ones in size, format, compression, brightness, sharpness or colour, even if the set is normal.
    """

    abnormal: bool
    p_value: float
    kind: str
    strays_estimate: int
    strays_at_least: int
    expected_false_flags: float
    changes: tuple[Change, ...] = ()

    def __post_init__(self) -> None:
        """Accept the changes as run.json has them."""
        changes = tuple(Change(**change) if isinstance(change, dict) else change for change in self.changes)
        object.__setattr__(self, "changes", changes)

    @classmethod
    def of(cls, p_counts: PValueCounts, n: int, *, flagged: int, cut: float) -> Self:
        """Test a set, given its p-values against `n` calibration images.

        `flagged` is the number of images with a p-value of `cut` or less.
        """
        counts = _rank_counts(p_counts, n)
        m, p_value = p_counts.total, _set_p_value(counts)
        abnormal = p_value <= LEVEL
        at_least = _outlier_lower_bound(counts) if abnormal else 0
        estimate = max(round(m * _outlier_share(counts, _TAIL)), at_least)
        kind = "normal" if not abnormal else "shift" if _has_shifted(counts) else "strays"
        false_flags = min((m - estimate) * achieved_rate(n, cut), flagged)
        return cls(abnormal, p_value, kind, estimate, at_least, round(false_flags, 1))

    def __str__(self) -> str:
        chance = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.2g}"
        noun = "stray" if self.strays_estimate == 1 else "strays"
        strays = f"about {self.strays_estimate:,} {noun}, at least {self.strays_at_least:,}"
        return {
            "normal": f"normal ({chance})",
            "strays": f"ABNORMAL ({chance}): {strays}",
            "shift": f"ABNORMAL ({chance}): the whole set has shifted; {strays}",
        }[self.kind]


def _rank_counts(p_counts: PValueCounts, n: int) -> Array:
    """Count, for each r from 0 to n, the images that have r calibration scores above them."""
    return np.bincount(np.rint(p_counts.p_values * (n + 1)).astype(int) - 1, p_counts.counts, n + 1).astype(np.int64)


def _set_p_value(counts: Array) -> float:
    """Test whether the set has more high scores than chance allows, given its `_rank_counts`.

    The statistic is Σ max(0, −log(rank share / 0.2)). Its null distribution comes from permutations, or from a normal
    approximation when both samples are large.
    """
    n, m = len(counts) - 1, int(counts.sum())
    total = n + m

    def sum_up_to(ranks: Array) -> Array:
        """Sum the terms of the first `ranks` ranks in closed form, since a set may have billions of images."""
        k = np.minimum(ranks, int(_TAIL * (total + 1)))
        return np.asarray(k * np.log(_TAIL * (total + 1)) - gammaln(k + 1))

    ends = np.cumsum(counts) + np.arange(n + 1)
    statistic, all_terms = float((sum_up_to(ends) - sum_up_to(ends - counts)).sum()), float(sum_up_to(np.array(total)))
    if (fewer := min(m, n)) > _PERMUTED_UP_TO:
        terms = np.maximum(-np.log((np.arange(100_000) + 0.5) / 100_000 / _TAIL), 0)
        return float(ndtr((all_terms * m / total - statistic) / np.sqrt(terms.var() * m * n / total)))
    sums = _null_statistics(total, fewer)
    by_chance = sums if fewer == m else all_terms - sums
    return float((1 + np.sum(by_chance >= statistic - 1e-9 * (1 + all_terms))) / (1 + _PERMUTATIONS))


@functools.lru_cache(16)
def _null_statistics(total: int, count: int) -> Array:
    """Simulate the test statistic for `count` ranks drawn at random from `total`."""
    random = np.random.default_rng(0)
    ranks = np.array([random.choice(total, count, replace=False, shuffle=False) for _ in range(_PERMUTATIONS)]) + 1
    return np.asarray(np.maximum(-np.log(ranks / (_TAIL * (total + 1))), 0).sum(axis=1))


def _tail_ranks(counts: Array, p: float) -> int:
    """Count the ranks whose p-value is at most `p`, leaving at least one on each side."""
    return int(np.clip(p * len(counts), 1, max(len(counts) - 1, 1)))


def _outlier_share(counts: Array, p: float) -> float:
    """Estimate the share of outliers from the excess of p-values up to `p` (Storey's estimator)."""
    ranks = _tail_ranks(counts, p)
    return float(max(1 - counts[ranks:].sum() / counts.sum() / (1 - ranks / len(counts)), 0))


def _outlier_lower_bound(counts: Array) -> int:
    """Return a lower confidence bound on the number of outliers.

    It is the fewest that leave no more normal images in a tail than their beta-binomial distribution allows.
    """
    from scipy.stats import beta, betabinom  # slow to import

    m, risk, fewest = int(counts.sum()), (1 - CONFIDENCE) / len(_BOUND_TAILS), 0
    for ranks in {_tail_ranks(counts, p) for p in _BOUND_TAILS}:
        seen, shape = int(counts[:ranks].sum()), (ranks, len(counts) - ranks)

        def is_plausible(strays: int, seen: int = seen, shape: tuple[int, int] = shape) -> bool:
            normal, needed = m - strays, seen - strays
            if needed <= 0:
                return True
            if m <= _EXACTLY_UP_TO:
                return bool(betabinom.pmf(np.arange(needed), normal, *shape).sum() < 1 - risk)
            share = beta.isf(risk / 2, *shape)  # the calibration sample and the set each get half of the risk
            return bool(needed <= normal * share + 3 * np.sqrt(normal * share * (1 - share)))

        fewest = max(fewest, bisect.bisect_left(range(seen + 1), True, key=is_plausible))
    return fewest


def _has_shifted(counts: Array) -> bool:
    """Tell a shift of the whole distribution from a minority of outliers.

    Outliers sit in the far tail and leave the rest in place. A shift also empties the half that looks most normal.
    """
    n, m, moved, far = len(counts) - 1, counts.sum(), _outlier_share(counts, 0.5), _outlier_share(counts, 0.05)
    error = np.sqrt(1 / m + 1 / n)
    return bool(moved - error > 0.5 or moved - 2 * error > 1.5 * far)
