"""Paints red on a thumbnail where `patch_knn` found the image unusual."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image

from gric_ray.data.decoding.preprocessing import Preprocessing
from gric_ray.data.decoding.thumbnails import Painter
from gric_ray.data.rows import Array
from gric_ray.data.sources.parquet_embeddings import stored_embeddings
from gric_ray.detection.detector import Detector
from gric_ray.detection.methods import PatchKnn
from gric_ray.io import tables
from gric_ray.results.folder import ResultSet
from gric_ray.results.layout import EMBEDDINGS_DIR, FolderLayout, pixel_score_folders

_RED, _MAX_OPACITY = (255, 30, 0), 170


def painters(result: ResultSet, layout: FolderLayout, detector: Detector, ids: Collection[str]) -> dict[str, Painter]:
    """Return, by id, what paints each heat map. Heat is 0 at a trusted image's median score, and 1 past its top 5%."""
    subfolder, images = pixel_score_folders(detector).get("patch_knn"), result.images
    if subfolder is None or detector.encoder is None or not images.is_current:
        return {}
    if not tables.parts(folder := layout.inside(subfolder).of_set(EMBEDDINGS_DIR, result.name)):
        return {}
    usual, high = np.quantile(detector.calibration["patch_knn"], [0.5, 0.95])
    span = max(1.5 * (high - usual), 1e-9)
    return {
        id_: partial(_painted, (PatchKnn.heat_map(numbers) - usual) / span, detector.encoder.preprocessing)
        for batch, _ in replace(stored_embeddings(folder).files, only_ids=frozenset(ids)).read()
        for id_, numbers in zip(batch.ids, batch.features, strict=True)
    }


def _painted(heat: Array, preprocessing: Preprocessing, thumbnail: Image.Image) -> Image.Image:
    """Paint the heat map over the part of the image that the model saw."""
    height, width = preprocessing.resized(thumbnail.height, thumbnail.width)
    (top, left), scale = preprocessing.crop_corner(height, width), np.divide(thumbnail.size, (width, height))
    corner, size = (np.rint(scale * pair).astype(int).tolist() for pair in ((left, top), preprocessing.crop[::-1]))
    opacity = Image.fromarray((_MAX_OPACITY * heat.clip(0, 1)).astype(np.uint8)).resize(size, Image.Resampling.BILINEAR)
    result = thumbnail.copy()
    result.paste(_RED, tuple(corner), opacity)
    return result
