"""Where pytorch-ood has the same detector, ours ranks images as it does. It needs torchvision, so it is optional."""

import pytest
import torch
from scipy.stats import spearmanr

from gric_ray import Settings
from gric_ray.decoding.preprocessing import Preprocessing
from gric_ray.detectors.odin import Odin
from gric_ray.encoders.odin import OdinRuntime
from gric_ray.encoders.tower import Tower
from gric_ray.training import fit_detector
from tests.mathematics.test_detectors import CLASSIFIER, HEAD, ROWS, TEXT
from tests.support.data import blobs

theirs = pytest.importorskip("pytorch_ood.detector")

X, Y = torch.tensor(ROWS.features), torch.tensor([int(label[1:]) for label in ROWS.labels])
NEW = torch.tensor(blobs(200, 1, world=1).features)
LAYER = torch.nn.Linear(16, 4)
LAYER.weight.data, LAYER.bias.data = torch.tensor(HEAD.weight).float(), torch.tensor(HEAD.bias).float()
SAME = torch.nn.Identity()
PEERS = {
    "msp": lambda: theirs.MaxSoftmax(LAYER)(NEW),
    "maxlogit": lambda: theirs.MaxLogit(LAYER)(NEW),
    "energy": lambda: theirs.EnergyBased(LAYER)(NEW),
    "mcm": lambda: theirs.MCM(SAME, torch.tensor(TEXT.plain))(NEW),
    "react": lambda: theirs.ReAct(SAME, LAYER).fit_feature_maps(X, Y)(NEW),
    "dice": lambda: theirs.DICE(SAME, LAYER.weight, LAYER.bias, 0.9).fit_features(X, Y)(NEW),
    "vim": lambda: theirs.ViM(SAME, 8, LAYER.weight, LAYER.bias).fit_features(X, Y)(NEW),
    "knn": lambda: theirs.KNN(SAME, k=2).fit_features(X, Y)(NEW),
    "gradnorm": lambda: theirs.GradNorm(LAYER, lambda name: name == "weight")(NEW),
    "mahalanobis": lambda: theirs.Mahalanobis(SAME).fit_features(X, Y)(NEW),
}


@pytest.mark.parametrize("name", PEERS)
def test_the_ranking_agrees(name):
    detector = fit_detector(ROWS, TEXT if name == "mcm" else CLASSIFIER, Settings(detectors=name), ROWS).detector
    agreement = spearmanr(detector.score(NEW.numpy())["ood_score"], PEERS[name]().detach()).statistic
    assert agreement > (0.9 if name == "mahalanobis" else 0.9999)  # theirs does not shrink the covariance


def test_odins_ranking_agrees():
    torch.manual_seed(0)
    body = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 16), torch.nn.Tanh())
    tower = Tower(body, Preprocessing(crop=(4, 4), resample=2, mean=(0, 0, 0), std=(51, 51, 51)))
    pixels = torch.randint(0, 256, (100, 4, 4, 3), dtype=torch.uint8)
    ours = OdinRuntime(tower, Odin(HEAD), torch.device("cpu"), unit_length=False)(list(pixels.numpy()))
    peer = theirs.ODIN(torch.nn.Sequential(body, LAYER), norm_std=[0.2] * 3)(pixels.permute(0, 3, 1, 2) / 51)
    torch.testing.assert_close(torch.tensor(ours[:, 0]), peer, rtol=0, atol=1e-7)
