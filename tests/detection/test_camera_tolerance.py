from unittest import mock

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from gric_ray import Detector, Settings
from gric_ray.data.rows import Batch
from gric_ray.detection.fitting.feedback import Feedback
from gric_ray.detection.fitting.nuisance import MAX_COPIES, AlteredCopies, choose_originals
from gric_ray.detection.fitting.priors import Priors
from gric_ray.detection.training import fit_detector
from gric_ray.detection.verdicts import adaptation
from tests.support.data import blobs

D = 96
CAMERA = np.random.default_rng(5).normal(size=(2, D))


def resaved(features, seed=0):
    return features + np.random.default_rng(seed).uniform(0.3, 1, (len(features), 2)) @ CAMERA


def copies_of(originals):
    return AlteredCopies(originals, resaved(originals.features))


def fit(rows=None, **options):
    return fit_detector(rows or blobs(300, d=D), Priors(), Settings(detectors="fused,knn"), **options)


def auroc(detector, normal, others):
    scores = detector.score(np.vstack([normal, others]))["ood_score"]
    return roc_auc_score(np.arange(len(scores)) >= len(normal), scores)


def test_a_change_of_camera_is_tolerated_and_strays_are_still_found(tmp_path):
    normal, others = blobs(400, 1, d=D).features, blobs(400, 2, d=D).features
    strays = others + np.random.default_rng(0).normal(size=D) * 0.7
    plain, tolerant = fit().detector, fit(make_copies=copies_of).detector
    assert auroc(plain, normal, resaved(others, 1)) > 0.9
    assert auroc(tolerant, normal, resaved(others, 1)) == pytest.approx(0.5, abs=0.1)
    assert auroc(tolerant, normal, strays) > auroc(plain, normal, strays) - 0.02
    assert auroc(tolerant, normal, others + 4 * CAMERA.sum(axis=0)) > 0.99
    assert 0.02 < np.mean(tolerant.score(normal)["is_ood"]) < 0.08
    assert tolerant.score(others)["score_knn"] == plain.score(others)["score_knn"]
    tolerant.save(tmp_path)
    assert Detector.load(tmp_path).score(strays) == tolerant.score(strays)


def test_decisions_do_not_undo_the_tolerance():
    normal, strays = blobs(300, 1, d=D).features, blobs(20, 2, d=D, world=1).features
    taught = (fit(make_copies=make, feedback=Feedback.of(strays, strays[:0])).detector for make in (None, copies_of))
    plain, tolerant = (np.mean(detector.score(resaved(normal, 1))["is_ood"]) for detector in taught)
    assert tolerant < plain / 3


def test_adapting_does_not_undo_the_tolerance():
    detector = fit(make_copies=copies_of).detector
    unforeseen = np.random.default_rng(9).normal(size=D) * 0.3  # no two ways of re-saving move images quite alike
    day = resaved(blobs(200, 1, d=D).features, 1) + unforeseen
    assert np.mean(detector.judge(day, adapt=True)[0]["is_ood"]) < 0.2
    with mock.patch.object(adaptation, "has_learned_a_shift", return_value=False):
        assert np.mean(detector.judge(day, adapt=True)[0]["is_ood"]) > 0.4


def test_a_fit_says_when_it_gets_too_few_copies():
    found = fit(make_copies=lambda originals: copies_of(originals[:3]))
    assert "cannot learn to tolerate" in found.notes[0]
    np.testing.assert_array_equal(found.detector.calibration["fused"], fit().detector.calibration["fused"])


def test_nearly_the_same_images_are_altered_when_the_trusted_set_grows():
    trusted = blobs(2000, d=D)
    before, after = (
        set(choose_originals(rows, 0).ids) for rows in (trusted, Batch.concatenate([blobs(100, 1, d=D), trusted]))
    )
    assert len(before) == len(after) == MAX_COPIES
    assert len(before - after) < 20
