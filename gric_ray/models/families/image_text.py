"""Loads CLIP, SigLIP and SigLIP 2 through transformers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

from gric_ray.data.decoding.preprocessing import SHAPE_BASE, Preprocessing
from gric_ray.models.checkpoints import read_config
from gric_ray.models.devices import to_device
from gric_ray.models.families import pretrained
from gric_ray.models.families.base import Family, ModelProperties, TextTower


class ImageText(Family):
    """A contrastive model with an image tower and a text tower."""

    @staticmethod
    def can_load(folder: Path) -> bool:
        return read_config(folder / "config.json").get("model_type") in ("clip", "siglip", "siglip2")

    def properties(self) -> ModelProperties:
        model = pretrained.load(AutoModel, self.folder)
        config = model.config
        dimensions = config.projection_dim if config.model_type == "clip" else config.vision_config.hidden_size
        recipe = pretrained.preprocessing(self.folder)
        return ModelProperties(
            recipe, dimensions, logit_scale=model.logit_scale.exp().item(), has_patches=not recipe.patch
        )

    def vision_tower(self) -> torch.nn.Module:
        model = pretrained.load(AutoModel, self.folder)
        del model.text_model
        if model.config.model_type == "siglip2":  # its fixed-size checkpoints say siglip
            return _FlexibleFeatures(model, pretrained.preprocessing(self.folder))
        return _ImageFeatures(model)

    def patch_tower(self) -> torch.nn.Module:
        return pretrained.PatchGrid(pretrained.load(AutoModel, self.folder).vision_model)

    def tokenizer(self) -> Callable[[list[str]], torch.Tensor]:
        config, tokenizer = AutoConfig.from_pretrained(self.folder), AutoTokenizer.from_pretrained(self.folder)
        # SigLIP pools the last position, and was trained on lower case padded to full length with no mask.
        padding = "longest" if config.model_type == "clip" else "max_length"
        options = {"padding": padding, "truncation": True, "max_length": config.text_config.max_position_embeddings}
        return lambda texts: tokenizer([text.lower() for text in texts], return_tensors="pt", **options)["input_ids"]

    def text_tower(self, device: torch.device) -> TextTower:
        model, tokens = pretrained.load(AutoModel, self.folder), self.tokenizer()
        del model.vision_model
        to_device(model, device)
        return lambda texts: model.get_text_features(input_ids=tokens(texts).to(device)).pooler_output


class _ImageFeatures(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model.get_image_features(pixel_values=pixels).pooler_output


class _FlexibleFeatures(_ImageFeatures):
    """Embeds images with a variable-resolution (NaFlex) SigLIP 2.

    It takes the patches, and the shape of their grid, as `data/decoding/resize.py` packs them.
    """

    def __init__(self, model: Any, preprocessing: Preprocessing) -> None:
        super().__init__(model)
        self._mean, self._std = preprocessing.mean[0], preprocessing.std[0]

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        digits = (pixels[:, 0, -1, :4].float() * self._std + self._mean).round().long()
        shapes = digits[:, ::2] * SHAPE_BASE + digits[:, 1::2]
        patches = pixels[:, :, :-1].permute(0, 2, 3, 1).flatten(2)
        used = torch.arange(patches.shape[1], device=pixels.device) < shapes.prod(dim=1, keepdim=True)
        features = self.model.get_image_features(
            pixel_values=patches, pixel_attention_mask=used.int(), spatial_shapes=shapes
        )
        return features.pooler_output
