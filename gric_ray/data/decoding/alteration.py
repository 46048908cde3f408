"""Alters an image as everyday handling does, without changing what it shows: re-saving, resizing and exposure."""

import io

import numpy as np
from PIL import Image, ImageEnhance

VERSION = 1  # raise it with any change here, so that stored embeddings of altered copies are made again

_EXPOSURE_SHARE, _LOG_GAINS = 0.3, (0.15, 0.4)
_SCALES, _QUALITIES = (0.5, 1.0), (40, 90)
_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)
_LONGEST_JPEG_SIDE = 65_500


def altered(image: Image.Image, model_side: int, seed: int) -> Image.Image:
    """Return a darker or brighter copy of an RGB image, or more often a smaller one that was saved as a JPEG."""
    random = np.random.default_rng(seed)
    if random.random() < _EXPOSURE_SHARE:
        return ImageEnhance.Brightness(image).enhance(np.exp(random.choice([-1, 1]) * random.uniform(*_LOG_GAINS)))
    # A large photo is first brought near the model's size. Otherwise the model's own resizing would hide the change.
    scale = random.uniform(*_SCALES) * min(1, 2 * model_side / min(image.size), _LONGEST_JPEG_SIDE / max(image.size))
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    resized, jpeg = image.resize(size, _FILTERS[random.integers(len(_FILTERS))]), io.BytesIO()
    resized.info.clear()  # a long comment or profile would not fit in a JPEG
    resized.save(jpeg, "JPEG", quality=round(random.uniform(*_QUALITIES)))
    return Image.open(jpeg, formats=["JPEG"]).convert("RGB")
