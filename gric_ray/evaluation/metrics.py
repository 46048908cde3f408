"""How well scores tell OOD from ID. Larger scores are more outlying, and every metric is a fraction."""

import math

import numpy as np
from scipy.stats import ks_2samp
from sklearn.metrics import average_precision_score, roc_auc_score

from gric_ray.fitting.rows import Array


def separation(id_scores: Array, ood_scores: Array) -> dict[str, float]:
    scores = np.concatenate([id_scores, ood_scores])
    is_ood = np.arange(len(scores)) >= len(id_scores)
    return {
        "auroc": float(roc_auc_score(is_ood, scores)),
        "fpr95": _passed_at_95(id_scores, ood_scores),
        "fpr95_ood_positive": _passed_at_95(-ood_scores, -id_scores),
        "aupr_in": float(average_precision_score(~is_ood, -scores)),
        "aupr_out": float(average_precision_score(is_ood, scores)),
    }


def _passed_at_95(kept: Array, others: Array) -> float:
    """The share of `others` at or below the ceil(0.95·n)-th smallest of `kept`."""
    rank = math.ceil(len(kept) * 95 / 100) - 1
    return float(np.mean(others <= np.partition(kept, rank)[rank]))


def drift(calibration: Array, scores: Array) -> dict[str, float]:
    """The two-sample Kolmogorov-Smirnov test of a set's scores against the calibration scores."""
    test = ks_2samp(calibration, scores, method="asymp" if min(len(calibration), len(scores)) > 100 else "auto")
    return {"distance": float(test.statistic), "p_value": float(test.pvalue)}
