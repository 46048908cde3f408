"""Loads image classifiers through transformers."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForImageClassification

from gric_ray.detection.fitting.priors import Head
from gric_ray.errors import InputError
from gric_ray.models.checkpoints import read_config
from gric_ray.models.families import pretrained
from gric_ray.models.families.base import Family, ModelProperties


class Classifier(Family):
    """An image classifier. Its embedding is the input of the last linear layer, and that layer is its head."""

    @staticmethod
    def can_load(folder: Path) -> bool:
        architectures = read_config(folder / "config.json").get("architectures") or []
        return any(name.endswith("ForImageClassification") for name in architectures)

    def properties(self) -> ModelProperties:
        model, _, layer = self._load()
        weight = layer.weight.detach().double().numpy()
        bias = np.zeros(len(weight)) if layer.bias is None else layer.bias.detach().double().numpy()
        labels = tuple(str(model.config.id2label[row]) for row in range(len(weight)))
        return ModelProperties(
            pretrained.preprocessing(self.folder), layer.in_features, head=Head(weight, bias), labels=labels
        )

    def vision_tower(self) -> torch.nn.Module:
        model, name, _ = self._load()
        model.set_submodule(name, torch.nn.Identity())
        return _Features(model)

    def patch_tower(self) -> torch.nn.Module:
        return pretrained.PatchGrid(self._load()[0].base_model)

    def _load(self) -> tuple[Any, str, torch.nn.Linear]:
        model = pretrained.load(AutoModelForImageClassification, self.folder)
        name, layer = [(n, m) for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)][-1]
        if layer.out_features != model.config.num_labels:
            raise InputError(f"the last linear layer of {self.folder} ({name}) does not give its logits")
        return model, name, layer


class _Features(torch.nn.Module):
    def __init__(self, headless: Any) -> None:
        super().__init__()
        self.model = headless

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values=pixels).logits
