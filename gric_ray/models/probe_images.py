"""Provides a few real images that need no download, for calibrating quantisation and comparing precisions."""

from collections.abc import Iterator

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from gric_ray.data.decoding.preprocessing import Preprocessing
from gric_ray.data.decoding.resize import resize
from gric_ray.data.rows import Array


def probe_images(preprocessing: Preprocessing, *, few: bool = True) -> list[Array]:
    """Return preprocessed views of scikit-learn's two sample photos.

    The views are the whole photo, a detail and a grey blur. Unless `few`, a corner, a pale and a dark view are added.
    """
    return [resize(view, preprocessing) for photo in load_sample_images().images for view in _views(photo, few)]


def held_out_images(preprocessing: Preprocessing) -> list[Array]:
    """Return views that `probe_images` does not have, to check a quantisation that was calibrated on those."""
    parts = (np.s_[200:, :330], np.s_[:280, 340:, ::-1], np.s_[::-6, ::6])
    photos = load_sample_images().images
    return [resize(Image.fromarray(photo[part]), preprocessing) for photo in photos for part in parts]


def _views(photo: Array, few: bool) -> Iterator[Image.Image]:
    yield Image.fromarray(photo)
    yield Image.fromarray(photo[100:330, 200:430])
    yield Image.fromarray(photo[200:260, 300:360]).convert("L").convert("RGB")
    if not few:
        yield Image.fromarray(photo[:120, :160])
        yield Image.fromarray(photo[::-1, :, ::-1] // 3 + 160)
        yield Image.fromarray(photo.swapaxes(0, 1)[100:400, 100:400] // 2).convert("L").convert("RGB")
