import numpy as np
import pytest

from gric_ray import Settings
from gric_ray.evaluation.metrics import drift, separation
from gric_ray.evaluation.published import beside_published
from gric_ray.fitting.calibration import achieved_rate, p_values, shortfall, threshold
from gric_ray.training import fit_detector
from tests.support.data import blob_knowledge, blobs


def test_p_values_count_ties_as_at_least_as_outlying():
    assert p_values(np.array([0.0, 2, 2.5, 9]), np.array([1.0, 2, 2, 3])).tolist() == [1, 0.8, 0.4, 0.2]


@pytest.mark.parametrize("seed", range(20))
def test_the_threshold_flags_what_the_p_value_flags(seed):
    random = np.random.default_rng(seed)
    calibration, scores = (
        np.sort(random.normal(size=random.integers(1, 200)).round(1)),
        random.normal(size=300).round(1),
    )
    rate = random.choice([0.01, 0.05, 0.1, 0.5])
    assert ((scores > threshold(calibration, rate)) == (p_values(scores, calibration) <= rate)).all()


@pytest.mark.parametrize("name", ["fused", "mahalanobis", "gric", "knn"])
def test_false_alarms_come_at_the_rate_asked(name):
    knowledge = blob_knowledge()
    p = np.array(
        [
            fit_detector(blobs(195, seed), knowledge, Settings(detectors=name, seed=seed))
            .detector.score(blobs(200, 10_000 + seed).features)["p_value"]
            .to_numpy()
            for seed in range(200)
        ]
    )
    for rate in (0.05, 0.2):
        shares = (p <= rate).mean(axis=1)
        assert achieved_rate(39, rate) == rate
        assert abs(shares.mean() - rate) < 3 * shares.std() / np.sqrt(len(shares))


def test_too_few_calibration_images_are_named():
    assert "at least 19" in shortfall(18, 0.05)
    assert shortfall(19, 0.05) is None


def test_metrics_on_a_case_worked_by_hand():
    found = separation(np.arange(1.0, 21), np.array([18.5, 19, 19.5, 30]))
    assert found["auroc"] == pytest.approx((18 + 18.5 + 19 + 20) / 80)
    assert (found["fpr95"], found["fpr95_ood_positive"]) == (0.5, 0.1)
    assert found["aupr_out"] == pytest.approx((1 + 2 / 3 + 3 / 5 + 4 / 6) / 4)


def test_drift_is_found_only_where_there_is_some():
    calibration, alike = np.random.default_rng(0).normal(size=(2, 300))
    assert (
        drift(calibration, [alike], len(alike))["p_value"]
        > 0.01
        > drift(calibration, [alike + 0.5], len(alike))["p_value"]
    )


def test_published_figures_stand_beside_ours():
    ours = [
        {"detector": d, "set": s, "auroc": a, "fpr95": 0.4}
        for d in ("mcm", "pca")
        for s, a in (("sun", 0.8), ("places", 0.9))
    ]
    rows = beside_published(ours)
    assert list(rows[2].values()) == ["mcm", "mean", *map(pytest.approx, (0.85, 0.4, 0.9077, 0.4274))]
    assert len(rows[5]) == 4
