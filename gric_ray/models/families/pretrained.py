"""Helpers shared by the transformers families, for loading a model and reading its preprocessing."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from gric_ray.data.decoding.preprocessing import Preprocessing
from gric_ray.data.decoding.resize import resize
from gric_ray.errors import InputError


def load(auto_class: Any, folder: Path, *, unused: tuple[str, ...] = ()) -> Any:
    """Load a model in fp32, and refuse it if any weights are missing other than those named in `unused`."""
    model, info = auto_class.from_pretrained(
        folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    ignorable = ("num_batches_tracked", *unused)
    # transformers fills missing weights with random numbers, which would give scores that look fine.
    if missing := sorted(key for key in info["missing_keys"] if not any(map(key.__contains__, ignorable))):
        raise InputError(f"{folder} lacks {len(missing)} of its model's weights, such as {missing[0]}")
    return model.eval()


class PatchGrid(torch.nn.Module):
    """Returns a backbone's last hidden state as a grid of patches, without the class and register tokens."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return _as_grid(self.backbone(pixel_values=pixels).last_hidden_state)


class WithPatches(torch.nn.Module):
    """Gives a vision tower's embedding, then the patches that it was pooled from, and last the length of a patch."""

    def __init__(self, tower: Any) -> None:
        super().__init__()
        self.tower, self._states = tower, list[torch.Tensor]()
        backbone = getattr(tower.model, "vision_model", tower.model.base_model)
        backbone.register_forward_hook(lambda _module, _inputs, output: self._states.append(output.last_hidden_state))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        self._states.clear()
        embeddings = self.tower(pixels).float()
        patches = _as_grid(self._states.pop())
        return torch.cat(
            [embeddings, patches.flatten(1).float(), torch.full_like(embeddings[:, :1], patches.shape[3])], 1
        )


def _as_grid(state: torch.Tensor) -> torch.Tensor:
    if state.ndim == 4:
        return state.permute(0, 2, 3, 1)
    side = math.isqrt(state.shape[1])
    return state[:, -side * side :].unflatten(1, (side, side))


def preprocessing(folder: Path) -> Preprocessing:
    """Translate a checkpoint's image processor to a `Preprocessing`, or refuse one that cannot be reproduced."""
    processor = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    sizes: Any = processor.size or {}
    patch = None
    size, edge = (sizes.get("height"), sizes.get("width")), sizes.get("shortest_edge")
    crop = size
    if most := getattr(processor, "max_num_patches", None):
        patch = processor.patch_size
        crop = size = (most + 1, patch**2)
    elif edge and (share := getattr(processor, "crop_pct", None)):  # ConvNeXt's processor, which ResNet uses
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
        patch=patch,
        resample=int(processor.resample),
        mean=tuple(np.broadcast_to(np.multiply(mean, levels), 3).round(6).tolist()),
        std=tuple(np.broadcast_to(np.multiply(std, levels), 3).round(6).tolist()),
    )
    if None in crop or not _matches_processor(recipe, processor):
        raise InputError(
            f"the preprocessing of {folder} ({type(processor).__name__}) is not supported: "
            "it does more than resize and crop"
        )
    return recipe


def _matches_processor(recipe: Preprocessing, processor: Any) -> bool:
    """Check on a noise image that our preprocessing gives the same pixels as the image processor."""
    noise = Image.fromarray(np.random.default_rng(0).integers(64, 192, (301, 437, 3), dtype=np.uint8))
    given, ours = processor(noise), resize(noise, recipe)
    theirs = np.asarray(given["pixel_values"][0])
    if recipe.patch:
        used = int(np.prod(np.asarray(given["spatial_shapes"][0])))
        theirs, ours = theirs[:used].reshape(used, -1, 3), ours[:used]
    theirs = (theirs if recipe.patch else theirs.transpose(1, 2, 0)) * recipe.std + recipe.mean
    return bool(ours.shape == theirs.shape and np.abs(ours - theirs).max() < 2.5)
