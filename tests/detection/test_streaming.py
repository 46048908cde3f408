"""What is computed a piece at a time equals what is computed whole."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.stats import ks_2samp
from sklearn.metrics import average_precision_score, roc_auc_score

from gric_ray.detection.evaluation.metrics import drift, streamed_separation
from gric_ray.io.sorting import external_sort


@pytest.mark.parametrize("seed", range(8))
def test_sorting_on_disk_equals_sorting_in_memory(seed):
    random = np.random.default_rng(seed)
    count = int(random.integers(1, 6000))
    table = pa.table({"a": random.integers(1 + 10**seed // 10, size=count), "b": random.permutation(count).astype(str)})
    cuts = np.sort(random.integers(count, size=80))
    pieces = (table[start:stop] for start, stop in zip([0, *cuts], [*cuts, count], strict=True))
    keys = [("a", "descending"), ("b", "ascending")]
    assert pa.concat_tables(external_sort(pieces, keys, run_bytes=1024)) == table.sort_by(keys)


@pytest.mark.parametrize("decimals", [0, 2, 12])
def test_streamed_metrics_equal_scikit_learns(decimals):
    random = np.random.default_rng(decimals)
    inliers, outliers = (random.normal(mean, size=n).round(decimals) for mean, n in ((0, 400_000), (1, 300_001)))
    found = streamed_separation(np.array_split(inliers, 9), len(inliers), np.array_split(outliers, 7), len(outliers))
    scores, is_ood = np.concatenate([inliers, outliers]), np.arange(700_001) >= 400_000
    assert found["auroc"] == pytest.approx(roc_auc_score(is_ood, scores))
    assert found["aupr_out"] == pytest.approx(average_precision_score(is_ood, scores))
    assert found["aupr_in"] == pytest.approx(average_precision_score(~is_ood, -scores))
    assert found["fpr95"] == pytest.approx(np.mean(outliers <= np.sort(inliers)[379_999]))
    distance = drift(np.sort(inliers[:500]), np.array_split(outliers, 7), len(outliers))["distance"]
    assert distance == pytest.approx(ks_2samp(inliers[:500], outliers, method="asymp").statistic)
