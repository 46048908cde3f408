"""Keeps a short code of each image's embedding, to fetch a few thousand of them or find look-alikes in milliseconds.

The codes take 256 bytes an image in a temporary file. Only their signs, 32 bytes an image, stay in memory.
"""

import functools
import os
import tempfile

import numpy as np

from gric_ray.data.rows import Array, row_norms
from gric_ray.detection.verdicts.review_order import DIMENSIONS

_LOOK_ALIKES = 200


class PointIndex:
    """Holds points for images numbered from 0 to `count` − 1. They may be added in any order, and some never."""

    def __init__(self, count: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115, closed with this object
        self._places = np.full(count, -1, np.int32)  # of each image's code in the file
        self._signs = np.zeros((DIMENSIONS // 64, count), np.uint64)
        self.look_alikes = functools.lru_cache(256)(self._look_alikes)

    def __del__(self) -> None:
        self._file.raw.close()

    def add(self, images: Array, points: Array) -> None:
        codes = np.rint(points * (127 / np.maximum(np.abs(points).max(axis=1, keepdims=True), 1e-9))).astype(np.int8)
        self._places[images] = self._file.tell() // DIMENSIONS + np.arange(len(images))
        self._signs[:, images] = np.packbits(points > 0, axis=1).view(np.uint64).T
        self._file.write(codes.tobytes())
        self._file.flush()

    def has(self, images: Array) -> Array:
        """Return a mask of the images that have a point. The number −1 stands for one that is unknown."""
        return np.asarray((images >= 0) & (self._places[images] >= 0))

    def points(self, images: Array) -> Array:
        file = self._file.fileno()
        codes = b"".join(os.pread(file, DIMENSIONS, place * DIMENSIONS) for place in self._places[images].tolist())
        points = np.frombuffer(codes, np.int8).reshape(-1, DIMENSIONS).astype(np.float32)
        return np.asarray(points / np.maximum(row_norms(points), 1)[:, None])

    def _look_alikes(self, image: int) -> Array:
        """Return the images that share the most signs with this one."""
        differences = np.zeros(len(self._places), np.uint16)
        for word in self._signs:
            differences += np.bitwise_count(word ^ word[image])
        limit = np.searchsorted(np.bincount(differences).cumsum(), _LOOK_ALIKES)
        near = np.flatnonzero(differences <= limit)
        return np.asarray(near[np.argsort(differences[near], kind="stable")[:_LOOK_ALIKES]])
