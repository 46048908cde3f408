"""What transformers checkpoints share: loading, and reading the image processor's recipe."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from gric_ray.decoding.preprocessing import Preprocessing
from gric_ray.decoding.resize import resize
from gric_ray.errors import InputError


def load(auto_class: Any, folder: Path) -> Any:
    model, info = auto_class.from_pretrained(
        folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    # transformers fills missing weights with random numbers, which would give scores that look fine.
    if missing := sorted(key for key in info["missing_keys"] if not key.endswith("num_batches_tracked")):
        raise InputError(f"{folder} lacks {len(missing)} of its model's weights, such as {missing[0]}")
    return model.eval()


def preprocessing(folder: Path) -> Preprocessing:
    processor = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    size, edge = (processor.size.get("height"), processor.size.get("width")), processor.size.get("shortest_edge")
    crop = size
    if edge and (share := getattr(processor, "crop_pct", None)):  # ConvNeXt's processor, which ResNet uses
        crop = size = (edge, edge)
        edge = int(edge / share) if edge < 384 else None
    elif getattr(processor, "do_center_crop", False):
        crop = processor.crop_size["height"], processor.crop_size["width"]
    levels = 1 / processor.rescale_factor if processor.do_rescale else 1
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    recipe = Preprocessing(
        size=None if edge else size,
        shortest_edge=edge,
        crop=crop,
        resample=int(processor.resample),
        mean=tuple(np.broadcast_to(np.multiply(mean, levels), 3).round(6).tolist()),
        std=tuple(np.broadcast_to(np.multiply(std, levels), 3).round(6).tolist()),
    )
    if None in crop or not _agrees(recipe, processor):
        raise InputError(f"the preprocessing of {folder} ({type(processor).__name__}) is more than resize and crop")
    return recipe


def _agrees(recipe: Preprocessing, processor: Any) -> bool:
    noise = Image.fromarray(np.random.default_rng(0).integers(64, 192, (301, 437, 3), dtype=np.uint8))
    theirs = np.asarray(processor(noise)["pixel_values"][0]).transpose(1, 2, 0) * recipe.std + recipe.mean
    ours = resize(noise, recipe)
    return bool(ours.shape == theirs.shape and np.abs(ours - theirs).max() < 2.5)
