import functools
from unittest import mock

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from gric_ray import Detector, InputError, Settings
from gric_ray.data.rows import Batch
from gric_ray.detection.fitting.priors import Priors
from gric_ray.detection.training import fit_detector
from gric_ray.detection.verdicts import adaptation
from tests.support.data import ROOT, blobs


@functools.cache
def fitted(seed):
    return fit_detector(blobs(200, seed), Priors(), Settings(detectors="fused")).detector


def with_one_kind(seed, normal=200):
    """Return normal rows, and then about a quarter as many strays that lie together."""
    kind = blobs(normal, 200 + seed)
    strays = kind.features[kind.labels == "c0"] + np.random.default_rng(seed).normal(size=16)
    return np.vstack([blobs(normal, 100 + seed).features, strays]).astype(np.float32)


def gain_and_false_alarms(detector, vectors, normal):
    table, truth = detector.judge(vectors, adapt=True)[0], np.arange(len(vectors)) >= normal
    gain = roc_auc_score(truth, table["ood_score"]) - roc_auc_score(truth, table["score_fused"])
    return gain, np.mean(table["is_ood"][:normal])


def test_adapting_finds_a_kind_of_stray_and_keeps_the_rate():
    gain, false_alarms = np.mean([gain_and_false_alarms(fitted(s), with_one_kind(s), 200) for s in range(10)], axis=0)
    assert gain > 0.02
    assert false_alarms < 0.06


def test_p_values_stay_valid_even_if_a_clean_set_is_adapted_to():
    with mock.patch.multiple(adaptation, suspects_form_a_cluster=lambda *_: True, confidence_in=lambda *_: 1.0):
        p = [fitted(seed).judge(blobs(200, 100 + seed).features, adapt=True)[0]["p_value"] for seed in range(10)]
    assert 0.025 < np.mean(np.array(p) <= 0.05) < 0.065


@pytest.mark.parametrize("seed", range(4))
def test_a_set_with_no_kind_of_stray_keeps_its_plain_scores(seed):
    normal, random = blobs(200, 100 + seed).features, np.random.default_rng(seed)
    repeated = random.normal(size=16) * 3 + random.normal(size=(5, 16)) * 1e-4
    for strays in (normal[:0], with_one_kind(seed)[200:202], repeated):
        assert fitted(seed).adaptation(Batch.of(np.vstack([normal, strays]).astype(np.float32))) is None


def test_a_clean_set_far_larger_than_the_trusted_one_is_not_adapted_to():
    detector = fit_detector(blobs(60, d=64), Priors(), Settings(detectors="fused")).detector
    assert sum(bool(detector.adaptation(blobs(600, seed, d=64))) for seed in range(1, 7)) <= 1


def test_rows_beyond_the_sample_are_learned_from():
    gains = {}
    with mock.patch.multiple(adaptation, SAMPLE_ROWS=100, LANDMARKS=100):
        for uses_all in (False, True):
            extended = adaptation.Adaptation._refitted_on_all_rows if uses_all else lambda sampled, *_: sampled
            with mock.patch.object(adaptation.Adaptation, "_refitted_on_all_rows", extended):
                found = [gain_and_false_alarms(fitted(s), with_one_kind(s, 2000), 2000) for s in range(6)]
            gains[uses_all], false_alarms = np.mean(found, axis=0)
            assert false_alarms < 0.065
    assert gains[True] > gains[False] > 0


def test_repeating_a_set_changes_nothing():
    vectors = with_one_kind(0, 100)
    with mock.patch.object(adaptation, "SAMPLE_ROWS", 150):  # fewer than the calibration images, so all rows are read
        once, often = (fitted(0).judge(np.tile(vectors, (times, 1)), adapt=True)[0] for times in (1, 20))
    assert once["ood_score"] != once["score_fused"]
    np.testing.assert_allclose(often["ood_score"][: len(once)], once["ood_score"])


def test_the_order_of_a_set_makes_no_difference():
    vectors = with_one_kind(0)
    forwards, backwards = (fitted(0).judge(some, adapt=True)[0] for some in (vectors, vectors[::-1]))
    assert forwards["ood_score"] != forwards["score_fused"]
    np.testing.assert_allclose(forwards["ood_score"], np.array(backwards["ood_score"])[::-1])


@pytest.mark.parametrize("trusted", [2, 5, 200])
@pytest.mark.parametrize("scored", [1, 3, 12])
def test_the_smallest_sets_can_be_adapted_to(trusted, scored):
    detector = fit_detector(blobs(trusted), Priors(), Settings(detectors="fused")).detector
    for vectors in (-blobs(scored, 1, classes=1).features, np.ones((scored, 16))):
        assert np.isfinite(detector.judge(vectors, adapt=True)[0]["ood_score"]).all()


def test_a_detector_of_format_2_adapts_and_one_of_format_1_says_why_it_cannot():
    older, newer = (Detector.load(ROOT / f"tests/formats/{number}") for number in (1, 2))
    strays = 1 + np.random.default_rng(0).normal(size=(40, newer.dimensions)) / 4
    assert np.all(newer.judge(strays, adapt=True)[0]["is_ood"])
    with pytest.raises(InputError, match="fit this one again"):
        older.judge(np.ones((3, older.dimensions)), adapt=True)
