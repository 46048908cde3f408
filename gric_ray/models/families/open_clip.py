"""Loads open_clip checkpoints, such as OpenAI's RN50x4. Needs the open-clip extra."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image

from gric_ray.data.decoding.preprocessing import Preprocessing
from gric_ray.errors import InputError, first_line
from gric_ray.models.checkpoint_files import OPEN_CLIP_WEIGHTS, read_config, weights_in, weights_to_load
from gric_ray.models.devices import to_device
from gric_ray.models.families.base import Family, ModelProperties, TextTower


class OpenClip(Family):
    """An image-text model in open_clip's format."""

    @staticmethod
    def can_load(folder: Path) -> bool:
        return weights_to_load(folder, weights_in(folder)) in [{name} for name in OPEN_CLIP_WEIGHTS]

    def properties(self) -> ModelProperties:
        model = self._load()
        config = model.visual.preprocess_cfg
        height, width = (config["size"],) * 2 if isinstance(config["size"], int) else config["size"]
        squashes = config["resize_mode"] == "squash"
        if not squashes and (config["resize_mode"] != "shortest" or height != width):
            raise InputError(f"the preprocessing of {self.folder} is not supported: it does more than resize and crop")
        preprocessing = Preprocessing(
            size=(height, width) if squashes else None,
            shortest_edge=None if squashes else height,
            crop=(height, width),
            rounds_crop=True,
            resample=Image.Resampling["BILINEAR" if config["interpolation"] == "bilinear" else "BICUBIC"].value,
            mean=tuple(255 * value for value in config["mean"]),
            std=tuple(255 * value for value in config["std"]),
        )
        dimensions = read_config(self.folder / "open_clip_config.json")["model_cfg"]["embed_dim"]
        return ModelProperties(preprocessing, dimensions, logit_scale=model.logit_scale.exp().item(), has_patches=False)

    def vision_tower(self) -> torch.nn.Module:
        return self._load().visual

    def text_tower(self, device: torch.device) -> TextTower:
        model, tokenizer = to_device(self._load(), device), _library().get_tokenizer(f"local-dir:{self.folder}")
        return lambda texts: model.encode_text(tokenizer(texts).to(device))

    def _load(self) -> Any:
        return _library().create_model(f"local-dir:{self.folder}", require_pretrained=True).eval()


def _library() -> Any:
    try:
        import open_clip
    except (ImportError, RuntimeError) as error:  # RuntimeError: a torchvision built for another torch
        raise InputError(f"this model needs the extra: pip install '.[open-clip]' ({first_line(error)})") from error
    return open_clip
