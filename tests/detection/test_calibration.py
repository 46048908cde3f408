import numpy as np
import pytest

from gric_ray import OutlierDetector, Settings
from gric_ray.data.rows import Batch, by_folder
from gric_ray.detection.evaluation.metrics import drift, separation
from gric_ray.detection.evaluation.published import beside_published
from gric_ray.detection.fitting import folds, neighbours
from gric_ray.detection.fitting.calibration import achieved_rate, one_score_per_unit, p_values, shortfall, threshold
from gric_ray.detection.fitting.priors import Priors
from gric_ray.detection.training import fit_detector
from tests.support.data import blob_priors, blobs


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
    priors = blob_priors()
    detectors = [fit_detector(blobs(199, seed), priors, Settings(detectors=name)).detector for seed in range(60)]
    p = np.array([d.score(blobs(1000, 10_000 + n).features)["p_value"].to_numpy() for n, d in enumerate(detectors)])
    for rate in (0.05, 0.2):
        shares = (p <= rate).mean(axis=1)
        assert achieved_rate(199, rate) == rate
        assert 0.75 * rate < shares.mean() < rate + 3 * shares.std() / np.sqrt(len(shares))
        assert shares.std() < 1.4 * np.sqrt(rate * (1 - rate) / 200)


def shots(count, seed, *, each, noise):
    """`each` rows around each of `count` points, in more dimensions than there are points."""
    rows = Batch.concatenate([blobs(count, seed, d=256)] * each)
    features = rows.features + noise * np.random.default_rng(seed + 1).standard_normal(rows.features.shape, np.float32)
    return Batch.of(features, rows.labels, [f"{id_}/{n}" for n, id_ in enumerate(rows.ids)])


def flagged_share(trusted, normal, detectors="mahalanobis", **options):
    detector = fit_detector(trusted, Priors(), Settings(detectors=detectors), **options).detector
    return np.mean(detector.score(normal.features)["is_ood"]), len(detector.calibration[detector.verdict])


@pytest.mark.parametrize("name", ["fused", "mahalanobis", "knn"])
@pytest.mark.parametrize("noise", [0, 0.1], ids=["exact", "near"])
def test_copies_count_once(name, noise):
    normal = shots(1000, 7, each=1, noise=noise)
    share, count = flagged_share(shots(200, 0, each=3, noise=noise), normal, name)
    assert count == 200
    assert share == pytest.approx(flagged_share(shots(200, 0, each=1, noise=noise), normal, name)[0], abs=0.025)


def test_copies_are_found_past_the_exact_search_and_the_pool(monkeypatch):
    monkeypatch.setattr(neighbours, "EXACT_UP_TO", 100)
    monkeypatch.setattr(folds, "POOL_ROWS", 4000)
    share, count = flagged_share(shots(2000, 0, each=3, noise=0.05), shots(2000, 7, each=1, noise=0.05), "knn")
    assert 0.025 < share < 0.07
    assert count < 2020


def test_groups_stay_in_one_fold_and_count_once():
    trusted, normal = shots(60, 0, each=20, noise=1), shots(1000, 7, each=1, noise=1)
    assert flagged_share(trusted, normal)[0] > 0.5
    share, count = flagged_share(trusted, normal, grouping=by_folder)
    assert (share < 0.08, count) == (True, 60)


def test_each_unit_weighs_one():
    assert one_score_per_unit(np.array([3.0, 1, 2]), np.array([7, 5, 6])).tolist() == [1, 2, 3]
    assert one_score_per_unit(np.array([9.0, 8, 7, 6, 1]), np.array([0, 0, 0, 0, 1])).tolist() == [1, 9]


def test_small_tight_classes_are_no_copies():
    assert flagged_share(labelled_by_folder(shots(20, 0, each=6, noise=0.05)), blobs(5, d=256))[1] == 120


def labelled_by_folder(rows):
    return Batch(rows.ids, by_folder(rows), rows.features)


def test_classes_of_one_image_keep_the_rate():
    trusted = labelled_by_folder(shots(200, 0, each=1, noise=1))
    normal = shots(200, 0, each=4, noise=1)[200:]
    assert flagged_share(trusted, normal, "fused")[0] < 0.06


def test_every_trusted_image_calibrates_past_ten_thousand():
    fit = fit_detector(blobs(21_000), Priors(), Settings(detectors="mahalanobis", false_alarm_rate=5e-5))
    assert len(fit.detector.calibration["mahalanobis"]) > 20_900
    assert np.all(fit.detector.score(-blobs(5, 1).features)["is_ood"])


def test_a_separate_calibration_set_is_used_whole_but_for_copies():
    trusted, held = blobs(100), blobs(50, 1)
    fit = fit_detector(trusted, Priors(), Settings(), Batch.concatenate([held, held[:5], trusted[:5]]))
    np.testing.assert_allclose(
        fit.detector.calibration["fused"], np.sort(fit.detector.score(held.features)["ood_score"])
    )
    assert fit.notes[-1].startswith("10 calibration images are copies")
    assert "expect more false alarms" in fit_detector(trusted, Priors(), Settings(), trusted).notes[-1]


def test_a_calibration_set_of_videos_keeps_the_rate():
    def videos(count, seed):
        scenes, noise = blobs(count, seed).features, np.random.default_rng(seed).normal(size=(count * 20, 16))
        return np.repeat(scenes, 20, axis=0) + noise / 10, np.repeat(np.arange(count), 20)

    shares, trusted, normal = [], blobs(100).features, videos(300, 1)[0][::20]
    for seed in range(2, 32):
        frames, groups = videos(25, seed)
        detector = OutlierDetector("mahalanobis").fit(trusted, calibration=frames, calibration_groups=groups)
        assert len(detector.detector_.calibration["mahalanobis"]) == 25
        shares.append(np.mean(detector.predict(normal) == -1))
    assert 0.02 < np.mean(shares) < 0.055


def test_a_numpy_integer_is_a_seed():
    assert type(Settings(seed=np.int64(3)).seed) is int
    assert OutlierDetector(random_state=np.uint8(3)).fit(blobs(50).features).detector_.fit_count == 50


def test_too_few_calibration_images_are_named():
    assert "at least 19 trusted images" in shortfall(18, 0.05)
    assert "Add 899," in shortfall(100, 0.001)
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
