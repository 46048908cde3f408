"""Loads image encoders such as DINOv2 through transformers."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel

from gric_ray.errors import InputError
from gric_ray.models.checkpoints import read_config
from gric_ray.models.families import pretrained
from gric_ray.models.families.base import Family, ModelProperties

# transformers gives some encoders a dense layer on the class token that their checkpoints never trained.
_UNTRAINED = "pooler.dense"


class VisionOnly(Family):
    """An image encoder with neither a text tower nor a classification head."""

    @staticmethod
    def can_load(folder: Path) -> bool:
        config = read_config(folder / "config.json")
        return "model_type" in config and "num_channels" in config

    def properties(self) -> ModelProperties:
        recipe = pretrained.preprocessing(self.folder)
        with torch.inference_mode():
            return ModelProperties(recipe, self.vision_tower()(torch.zeros(1, 3, *recipe.crop)).shape[1])

    def vision_tower(self) -> torch.nn.Module:
        return _Pooled(self._load())

    def patch_tower(self) -> torch.nn.Module:
        return pretrained.PatchGrid(self._load())

    def _load(self) -> Any:
        model = pretrained.load(AutoModel, self.folder, unused=(_UNTRAINED,))
        if getattr(model.config, "mask_ratio", 0):
            raise InputError(f"{self.folder} hides random patches of each image; set mask_ratio to 0 in its config")
        return model


class _Pooled(torch.nn.Module):
    """Returns the model's pooled output, or its class token if it has no trained pooler."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self._pools = not any(_UNTRAINED in name for name, _ in model.named_modules())

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        output = self.model(pixel_values=pixels)
        pooled = output.get("pooler_output") if self._pools else None
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
