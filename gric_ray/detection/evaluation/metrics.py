"""Metrics of how well scores separate out-of-distribution (OOD) from in-distribution (ID) images.

Larger scores are more outlying, and every metric is a fraction.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from gric_ray.data.rows import Array
from gric_ray.io.sorting import external_sort

METRICS = ("auroc", "fpr95", "fpr95_ood_positive", "aupr_in", "aupr_out")

_EXACT_KS_UP_TO = 10_000  # SciPy's own limit


def separation(id_scores: Array, ood_scores: Array) -> dict[str, float]:
    """Compute AUROC, FPR95 and AUPR from two arrays of scores."""
    return streamed_separation([id_scores], len(id_scores), [ood_scores], len(ood_scores))


def streamed_separation(id_scores: Iterable[Array], n: int, ood_scores: Iterable[Array], m: int) -> dict[str, float]:
    """Compute AUROC, FPR95 and AUPR exactly, from `n` ID and `m` OOD scores that need not fit in memory.

    It makes one pass over the sorted scores, taking equal ones together. FPR95 is the share of OOD at or below the
    ceil(0.95·n)-th smallest ID score; with OOD as the positive class, it is the share of ID at or above the
    ceil(0.95·m)-th largest OOD score. AUPR is average precision.
    """
    sums, below = dict.fromkeys(METRICS, 0.0), np.zeros((2, 1))
    id_rank, ood_rank = math.ceil(n * 95 / 100), math.ceil(m * 95 / 100)
    for counts in _counts_per_score(id_scores, ood_scores):
        up_to = below + counts.cumsum(axis=1)
        below = up_to[:, -1:]
        (ids, oods), (ids_up_to, oods_up_to) = counts, up_to
        ids_from, oods_from = n - ids_up_to + ids, m - oods_up_to + oods
        sums["auroc"] += oods @ (ids_up_to - ids / 2)
        sums["fpr95"] += oods[ids_up_to - ids < id_rank].sum()
        sums["fpr95_ood_positive"] += ids[oods_from - oods < ood_rank].sum()
        sums["aupr_in"] += ids @ (ids_up_to / (ids_up_to + oods_up_to))
        sums["aupr_out"] += oods @ (oods_from / (oods_from + ids_from))
    return {
        name: float(sums[name] / denominator) for name, denominator in zip(METRICS, (n * m, m, n, n, m), strict=True)
    }


def _counts_per_score(id_scores: Iterable[Array], ood_scores: Iterable[Array]) -> Iterator[Array]:
    """Yield (2, distinct scores) arrays that count the ID and OOD images with each score, in ascending order."""
    marked = (
        pa.table({"score": np.asarray(scores, np.float64), "is_ood": np.full(len(scores), is_ood)})
        for is_ood, pieces in ((False, id_scores), (True, ood_scores))
        for scores in pieces
    )
    last, pending = math.nan, np.zeros((2, 0))
    for table in external_sort(marked, [("score", "ascending")]):
        values, tie = np.unique(table["score"], return_inverse=True)
        oods = np.bincount(tie, np.asarray(table["is_ood"]))
        counts = np.array([np.bincount(tie) - oods, oods])
        if values[0] == last:
            counts[:, :1] += pending
        else:
            counts = np.hstack([pending, counts])
        last, pending = values[-1], counts[:, -1:]
        if counts.shape[1] > 1:
            yield counts[:, :-1]
    yield pending


def drift(calibration: Array, scores: Iterable[Array], count: int) -> dict[str, float]:
    """Test whether a set's `count` scores are distributed like the sorted calibration scores.

    This is the two-sample Kolmogorov-Smirnov test.
    """
    from scipy.stats import ks_2samp, kstwo  # slow to import

    n = len(calibration)
    if count <= _EXACT_KS_UP_TO:
        test = ks_2samp(calibration, np.concatenate(list(scores)), method="asymp" if min(n, count) > 100 else "auto")
        return {"distance": float(test.statistic), "p_value": float(test.pvalue)}

    def ranks(ordered: Array) -> Array:
        """Count the values below, and up to, each calibration score: the distributions differ most at one of these."""
        return np.array([np.searchsorted(ordered, calibration, "left"), np.searchsorted(ordered, calibration, "right")])

    distance = float(np.abs(sum(ranks(np.sort(some)) for some in scores) / count - ranks(calibration) / n).max())
    return {"distance": distance, "p_value": float(kstwo.sf(distance, round(n * count / (n + count))))}
