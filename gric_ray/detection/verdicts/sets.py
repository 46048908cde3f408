"""Is a set normal, and how many strays has it? All from where its scores rank among the calibration scores."""

import bisect
import functools
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import gammaln, ndtr

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.calibration import achieved_rate
from gric_ray.detection.verdicts.false_discovery import PValueCounts

LEVEL = 0.01
CONFIDENCE = 0.95
_TAIL = 0.2
_BOUND_AT = (0.01, 0.05, 0.2)
_PERMUTATIONS, _PERMUTED_UP_TO, _EXACTLY_UP_TO = 4000, 1000, 20_000


@dataclass(frozen=True)
class Verdict:
    """`kind` is normal, strays (a minority stands out) or shift (the set as a whole has moved)."""

    abnormal: bool
    p_value: float
    kind: str
    strays_estimate: int
    strays_at_least: int
    expected_false_flags: float

    @classmethod
    def of(cls, tally: PValueCounts, n: int, *, flagged: int, cut: float) -> Self:
        """`tally` is of p-values against `n` calibration images. `flagged` images had a p-value of `cut` or less."""
        counts = _counts(tally, n)
        m, p_value = tally.total, _p_value(counts)
        abnormal = p_value <= LEVEL
        at_least = _at_least(counts) if abnormal else 0
        estimate = max(round(m * _share(counts, _TAIL)), at_least)
        kind = "normal" if not abnormal else "shift" if _has_shifted(counts) else "strays"
        false_flags = min((m - estimate) * achieved_rate(n, cut), flagged)
        return cls(abnormal, p_value, kind, estimate, at_least, round(false_flags, 1))

    def __str__(self) -> str:
        chance = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.2g}"
        strays = f"about {self.strays_estimate:,} strays, at least {self.strays_at_least:,}"
        return {
            "normal": f"normal ({chance})",
            "strays": f"ABNORMAL ({chance}): {strays}",
            "shift": f"ABNORMAL ({chance}): the whole set has shifted; {strays}",
        }[self.kind]


def is_abnormal(tally: PValueCounts, n: int) -> bool:
    return _p_value(_counts(tally, n)) <= LEVEL


def _counts(tally: PValueCounts, n: int) -> Array:
    return np.bincount(np.rint(tally.p_values * (n + 1)).astype(int) - 1, tally.counts, n + 1).astype(np.int64)


def _p_value(counts: Array) -> float:
    """`counts[r]` images have r calibration scores above them. The statistic is Σ max(0, −log(rank share / 0.2))."""
    n, m = len(counts) - 1, int(counts.sum())
    total = n + m

    def up_to(ranks: Array) -> Array:
        """The sum of the terms of the first `ranks` ranks, in closed form, since a set may have billions."""
        k = np.minimum(ranks, int(_TAIL * (total + 1)))
        return np.asarray(k * np.log(_TAIL * (total + 1)) - gammaln(k + 1))

    ends = np.cumsum(counts) + np.arange(n + 1)
    statistic, everyone = float((up_to(ends) - up_to(ends - counts)).sum()), float(up_to(np.array(total)))
    if (fewer := min(m, n)) > _PERMUTED_UP_TO:
        terms = np.maximum(-np.log((np.arange(100_000) + 0.5) / 100_000 / _TAIL), 0)
        return float(ndtr((everyone * m / total - statistic) / np.sqrt(terms.var() * m * n / total)))
    sums = _permuted(total, fewer)
    by_chance = sums if fewer == m else everyone - sums
    return float((1 + np.sum(by_chance >= statistic - 1e-9 * (1 + everyone))) / (1 + _PERMUTATIONS))


@functools.lru_cache(16)
def _permuted(total: int, count: int) -> Array:
    random = np.random.default_rng(0)
    ranks = np.array([random.choice(total, count, replace=False, shuffle=False) for _ in range(_PERMUTATIONS)]) + 1
    return np.asarray(np.maximum(-np.log(ranks / (_TAIL * (total + 1))), 0).sum(axis=1))


def _ranks(counts: Array, p: float) -> int:
    return int(np.clip(p * len(counts), 1, max(len(counts) - 1, 1)))


def _share(counts: Array, p: float) -> float:
    """Storey's estimate of the share of strays: what normal images cannot account for among the p-values up to `p`."""
    ranks = _ranks(counts, p)
    return float(max(1 - counts[ranks:].sum() / counts.sum() / (1 - ranks / len(counts)), 0))


def _at_least(counts: Array) -> int:
    """The fewest strays that leave no more normal images in a tail than its beta-binomial law allows."""
    from scipy.stats import beta, betabinom  # slow to import

    m, risk, fewest = int(counts.sum()), (1 - CONFIDENCE) / len(_BOUND_AT), 0
    for ranks in {_ranks(counts, p) for p in _BOUND_AT}:
        seen, law = int(counts[:ranks].sum()), (ranks, len(counts) - ranks)

        def explains(strays: int, seen: int = seen, law: tuple[int, int] = law) -> bool:
            normal, needed = m - strays, seen - strays
            if needed <= 0:
                return True
            if m <= _EXACTLY_UP_TO:
                return bool(betabinom.pmf(np.arange(needed), normal, *law).sum() < 1 - risk)
            share = beta.isf(risk / 2, *law)  # half the risk for the calibration images' luck, half for the set's
            return bool(needed <= normal * share + 3 * np.sqrt(normal * share * (1 - share)))

        fewest = max(fewest, bisect.bisect_left(range(seen + 1), True, key=explains))
    return fewest


def _has_shifted(counts: Array) -> bool:
    """Strays sit in the far tail and leave the rest in place. A shift also empties the half that looks most normal."""
    n, m, moved, far = len(counts) - 1, counts.sum(), _share(counts, 0.5), _share(counts, 0.05)
    error = np.sqrt(1 / m + 1 / n)
    return bool(moved - error > 0.5 or moved - 2 * error > 1.5 * far)
