"""Records pytorch-ood's scores, which CI cannot compute: `python -m tests.detection.pytorch_ood_scores`."""

import json
from importlib import metadata
from pathlib import Path

import numpy as np
import torch

from tests.detection.test_detectors import HEAD, ROWS, TEXT
from tests.support.data import blobs

RECORD = Path(__file__).with_suffix(".json")
NEW = blobs(60, 1, world=1).features
PIXELS = torch.tensor(np.random.default_rng(1).integers(256, size=(60, 4, 4, 3), dtype=np.uint8))


def peer_scores():
    from pytorch_ood import detector as theirs

    x, y, new = torch.tensor(ROWS.features), torch.tensor([int(label[1:]) for label in ROWS.labels]), torch.tensor(NEW)
    layer, same = torch.nn.Linear(16, 4), torch.nn.Identity()
    layer.weight.data, layer.bias.data = torch.tensor(HEAD.weight).float(), torch.tensor(HEAD.bias).float()
    return {
        "msp": theirs.MaxSoftmax(layer)(new),
        "maxlogit": theirs.MaxLogit(layer)(new),
        "energy": theirs.EnergyBased(layer)(new),
        "mcm": theirs.MCM(same, torch.tensor(TEXT.plain))(new),
        "react": theirs.ReAct(same, layer).fit_feature_maps(x, y)(new),
        "dice": theirs.DICE(same, layer.weight, layer.bias, 0.9).fit_features(x, y)(new),
        "vim": theirs.ViM(same, 8, layer.weight, layer.bias).fit_features(x, y)(new),
        "knn": theirs.KNN(same, k=2).fit_features(x, y)(new),
        "gradnorm": theirs.GradNorm(layer, lambda name: name == "weight")(new),
        "mahalanobis": theirs.Mahalanobis(same).fit_features(x, y)(new),
        "odin": theirs.ODIN(torch.nn.Sequential(body(), layer), norm_std=[0.2] * 3)(PIXELS.permute(0, 3, 1, 2) / 51),
    }


def body():
    layer = torch.nn.Linear(48, 16, bias=False)
    layer.weight.data = torch.tensor(np.random.default_rng(0).normal(size=(16, 48)) / 20).float()
    return torch.nn.Sequential(torch.nn.Flatten(), layer, torch.nn.Tanh())


if __name__ == "__main__":
    scores = {name: [float(f"{value:.9g}") for value in values.tolist()] for name, values in peer_scores().items()}
    RECORD.write_text(json.dumps({"version": metadata.version("pytorch-ood"), "scores": scores}) + "\n")
