"""Resizes and crops an image as a model's own processor does, on uint8 pixels."""

import math

import numpy as np
from PIL import Image

from gric_ray.data.decoding.preprocessing import SHAPE_BASE, Preprocessing
from gric_ray.data.rows import Array

_TORCH_FILTERS = {Image.Resampling.BILINEAR.value: "bilinear", Image.Resampling.BICUBIC.value: "bicubic"}
_MAX_RESIZED_TO_CROP_RATIO = 16  # by area; beyond it, only the cropped region is resized
_MIN_SIDE_FOR_TORCH = 16
_MIN_PIXELS_FOR_TORCH = 200 * 200  # below this, its overhead eats its gain


def resize(image: Image.Image, preprocessing: Preprocessing, *, fast: bool = False) -> Array:
    """Resize and crop an RGB image to the model's input, as (height, width, 3) uint8.

    Pillow gives exactly the pixels of the model's own processor. With `fast`, torch's vectorised kernel is used, which
    takes a third of the time and is off by one grey level in a few pixels of a thousand.
    """
    height, width = preprocessing.resized(image.height, image.width)
    if preprocessing.patch:
        return _pack_patches(np.asarray(image.resize((width, height), preprocessing.resample)), preprocessing)
    crop_height, crop_width = preprocessing.crop
    top, left = preprocessing.crop_corner(height, width)
    if height * width > _MAX_RESIZED_TO_CROP_RATIO * crop_height * crop_width:
        # Resizing all of a 20,000 × 1 image before cropping it would take gigabytes.
        x_scale, y_scale = image.width / width, image.height / height
        box = (left * x_scale, top * y_scale, (left + crop_width) * x_scale, (top + crop_height) * y_scale)
        box = (box[0], box[1], min(box[2], image.width), min(box[3], image.height))
        return np.array(image.resize((crop_width, crop_height), preprocessing.resample, box))
    is_large = max(image.height * image.width, height * width) >= _MIN_PIXELS_FOR_TORCH
    if fast and is_large and preprocessing.resample in _TORCH_FILTERS and min(image.size) >= _MIN_SIDE_FOR_TORCH:
        import torch  # takes seconds to import, and only `fast` needs it

        pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(1, image.height, image.width, 3)
        mode = _TORCH_FILTERS[preprocessing.resample]
        scaled = torch.nn.functional.interpolate(pixels.permute(0, 3, 1, 2), (height, width), mode=mode, antialias=True)
        resized = scaled[0].permute(1, 2, 0).numpy()
    else:
        resized = np.array(image.resize((width, height), preprocessing.resample))
    return np.ascontiguousarray(resized[top : top + crop_height, left : left + crop_width])


def trial_image(preprocessing: Preprocessing) -> Array:
    """Make an input with which to warm a model up."""
    return resize(Image.linear_gradient("L").convert("RGB"), preprocessing)


def _pack_patches(pixels: Array, preprocessing: Preprocessing) -> Array:
    """Lay an image out with one patch per row, and the grid's shape in the last row (see `Preprocessing`)."""
    side = math.isqrt(preprocessing.crop[1])
    rows, columns = pixels.shape[0] // side, pixels.shape[1] // side
    packed = np.zeros((*preprocessing.crop, 3), np.uint8)
    packed[: rows * columns] = pixels.reshape(rows, side, columns, side, 3).swapaxes(1, 2).reshape(-1, side**2, 3)
    packed[-1, :4, 0] = (*divmod(rows, SHAPE_BASE), *divmod(columns, SHAPE_BASE))
    return packed
