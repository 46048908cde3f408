"""CLIP and SigLIP, through transformers."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

from gric_ray.encoders.families import pretrained
from gric_ray.encoders.families.base import Family, TextTower, Traits, read_config


class ImageText(Family):
    @staticmethod
    def reads(folder: Path) -> bool:
        return read_config(folder / "config.json").get("model_type") in ("clip", "siglip")

    def traits(self) -> Traits:
        model = pretrained.load(AutoModel, self.folder)
        config = model.config
        dimensions = config.projection_dim if config.model_type == "clip" else config.vision_config.hidden_size
        return Traits(pretrained.preprocessing(self.folder), dimensions, logit_scale=model.logit_scale.exp().item())

    def vision_tower(self) -> torch.nn.Module:
        model = pretrained.load(AutoModel, self.folder)
        del model.text_model
        return _ImageFeatures(model)

    def text_tower(self, device: torch.device) -> TextTower:
        model, tokenizer = pretrained.load(AutoModel, self.folder), AutoTokenizer.from_pretrained(self.folder)
        del model.vision_model
        model.to(device)
        length = model.config.text_config.max_position_embeddings
        # SigLIP pools the last position, and was trained on lower case padded to full length with no mask.
        padding = "max_length" if model.config.model_type == "siglip" else "longest"

        def encode(texts: list[str]) -> torch.Tensor:
            lowered = [text.lower() for text in texts]
            tokens = tokenizer(lowered, padding=padding, truncation=True, max_length=length, return_tensors="pt")
            return model.get_text_features(input_ids=tokens["input_ids"].to(device)).pooler_output

        return encode


class _ImageFeatures(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model.get_image_features(pixel_values=pixels).pooler_output
