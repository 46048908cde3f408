"""Where pytorch-ood has the same detector, ours ranks images as its recorded scores do."""

import json

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

from gric_ray import Settings
from gric_ray.data.decoding.preprocessing import Preprocessing
from gric_ray.detection.methods.odin import Odin
from gric_ray.detection.training import fit_detector
from gric_ray.models.backends.tower import Tower
from gric_ray.models.odin_runtime import OdinRuntime
from tests.detection.pytorch_ood_scores import NEW, PIXELS, RECORD, body
from tests.detection.test_detectors import CLASSIFIER, HEAD, ROWS, TEXT

THEIRS = json.loads(RECORD.read_text())["scores"]


@pytest.mark.parametrize("name", sorted(THEIRS.keys() - {"odin"}))
def test_the_ranking_agrees(name):
    detector = fit_detector(ROWS, TEXT if name == "mcm" else CLASSIFIER, Settings(detectors=name), ROWS).detector
    agreement = spearmanr(detector.score(NEW)["ood_score"], THEIRS[name]).statistic
    assert agreement > (0.9 if name == "mahalanobis" else 0.9999)  # theirs does not shrink the covariance


def test_odins_scores_agree():
    tower = Tower(body(), Preprocessing(crop=(4, 4), resample=2, mean=(0, 0, 0), std=(51, 51, 51)))
    ours = OdinRuntime(tower, Odin(HEAD), torch.device("cpu"), unit_length=False)(list(PIXELS.numpy()))
    np.testing.assert_allclose(ours[:, 0], THEIRS["odin"], rtol=0, atol=1e-7)
