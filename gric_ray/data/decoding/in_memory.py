"""Turns a Pillow image or an array into the RGB image that its file would give."""

from typing import Any

import numpy as np
from PIL import Image

from gric_ray.data.decoding.decode import as_shown, exif_transpose, raster_if_deep
from gric_ray.data.decoding.levels import Levels, Raster
from gric_ray.data.decoding.limits import Limits
from gric_ray.data.decoding.pillow_limits import pillow_limits
from gric_ray.data.decoding.pixel_values import as_real_numbers
from gric_ray.errors import BadImageError, first_line
from gric_ray.io.numpy_files import bands_last

_MAX_PLAIN_BANDS = 4  # grey, grey with alpha, RGB or RGBA
_OVERSHOOT = 0.2  # how far bicubic resizing may leave floats outside 0 to 1
_MAX_NORMALISED = 8  # floats that stay below this were normalised for some model, and do not run from 0 to 255


def is_array(value: object) -> bool:
    """Tell whether NumPy can take a value as an array, as it can a tensor. A Pillow image does not count."""
    return hasattr(value, "__array__") and hasattr(value, "shape")


def rgb_of(value: object, limits: Limits, levels: Levels | None) -> Image.Image:
    """Return an upright RGB image. Raises BadImageError, or NoWindowError for values that need a window."""
    if isinstance(value, Image.Image):
        return _of_pillow(value, limits, levels)
    if is_array(value):
        return _of_array(value, limits, levels)
    raise BadImageError(f"not an image: its type is {type(value).__name__}")


def _of_pillow(image: Image.Image, limits: Limits, levels: Levels | None) -> Image.Image:
    limits.check(image.width * image.height, 0)
    if not image.width * image.height:
        raise BadImageError("not an image: it has no pixels")
    try:
        with pillow_limits(limits.pixels):
            image.load()
            picture = raster_if_deep(image) if levels else image
            # Pillow has no conversion to RGB for a few modes, such as La.
            picture = picture if isinstance(picture, Raster) else as_shown(picture, None, levels)
    except MemoryError:
        raise
    except Exception as error:  # an image that was only opened is decoded now, and codecs raise almost anything
        raise BadImageError(f"damaged image: {first_line(error)}") from error
    return as_shown(picture, exif_transpose(image), levels)


def _of_array(array: Any, limits: Limits, levels: Levels | None) -> Image.Image:
    try:
        values = np.asarray(array)
        values = bands_last(values[0] if values.ndim == 4 and len(values) == 1 else values)
    except (TypeError, ValueError, RuntimeError) as error:  # torch refuses a tensor on a GPU, or with gradients
        raise BadImageError(f"not an image: {first_line(error)}") from error
    height, width, bands = values.shape
    limits.check(height * width, 0)
    raster, known = Raster(as_real_numbers(values)), levels or Levels()
    if raster.kind in known.spans or (known.bands and bands > 1):
        return as_shown(raster, None, levels)
    if bands > _MAX_PLAIN_BANDS:
        raise BadImageError(
            f"too many bands: an array of the shape {np.shape(array)} has {bands}; "
            "choose some with --bands, or pass a stack of images as a list"
        )
    if (pixels := _as_eight_bits(raster.values, may_guess=not (known.windows or known.given))) is None:
        return as_shown(raster, None, levels)
    return as_shown(Image.fromarray(pixels[:, :, 0] if bands == 1 else pixels), None, levels)


def _as_eight_bits(values: np.ndarray, *, may_guess: bool) -> np.ndarray | None:
    """Return an ordinary picture's values as uint8, or None if they are measurements that need a window.

    If it `may_guess`, floats from 0 to 1 are an ordinary picture, and so are numbers from 0 to 255 in any type but
    the 16-bit integers that scientific cameras use.
    """
    if values.dtype == np.uint8:
        return values
    is_float = values.dtype.kind == "f"
    if not may_guess or (values.itemsize == 2 and not is_float):
        return None
    low, high = values.min(), values.max()
    if is_float and low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT:
        return np.rint(values.clip(0, 1) * np.float32(255)).astype(np.uint8)
    if low >= 0 and high <= 255 and (not is_float or high > _MAX_NORMALISED):
        return np.rint(values).astype(np.uint8)
    return None
