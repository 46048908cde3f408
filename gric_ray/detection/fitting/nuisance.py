"""Finds the directions in which an embedding moves when its image is saved again, resized or exposed differently."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array, Batch, l2_normalise, row_norms

MIN_COPIES, MAX_COPIES = 24, 200
# At most one direction is removed for every 12 copies, and for every 24 dimensions.
COPIES_PER_DIRECTION, DIMENSIONS_PER_DIRECTION = 12, 24
# A direction is content, and no nuisance, if alterations add less than this share to the images' own variance along it.
_MIN_MOVED = 0.25


@dataclass(frozen=True)
class AlteredCopies:
    """The embeddings of some trusted images, and row for row those of a mildly altered copy of each."""

    originals: Batch
    altered: Array


@dataclass(frozen=True)
class Nuisance:
    """The directions of embedding space that say how an image was taken or stored, rather than what it shows."""

    mean: Array  # (d,), of the unit-length trusted embeddings
    directions: Array  # (k, d), orthonormal
    low: Array  # (k,): how far from the mean the images and their copies reach along each direction
    high: Array

    @classmethod
    def fit(cls, copies: AlteredCopies, mean: Array) -> Self:
        """Take the leading singular vectors of the differences between the copies and their originals."""
        originals = l2_normalise(copies.originals.features)
        differences = l2_normalise(copies.altered) - originals
        count = min(len(differences) // COPIES_PER_DIRECTION, len(mean) // DIMENSIONS_PER_DIRECTION)
        directions = np.linalg.svd(differences, full_matrices=False)[2][:count]
        moved, content = np.mean((differences @ directions.T) ** 2, axis=0), np.var(originals @ directions.T, axis=0)
        directions = directions[moved > _MIN_MOVED * content + 1e-12]
        reach = (np.concatenate([originals, originals + differences]) - mean) @ directions.T
        return cls(mean, directions, reach.min(axis=0), reach.max(axis=0))

    def removed_from(self, embeddings: Array) -> Array:
        """Give (n, d) embeddings the trusted mean along these directions. Each keeps its length.

        What goes beyond the reach of mild alterations remains, so that a drastic change still counts.
        """
        unit = l2_normalise(embeddings)
        unit -= np.clip((unit - self.mean) @ self.directions.T, self.low, self.high) @ self.directions
        return l2_normalise(unit) * row_norms(np.asarray(embeddings, np.float64))[:, None]


def choose_originals(pool: Batch, seed: int) -> Batch:
    """Choose the trusted images to alter, at random.

    The choice follows the embeddings, so it is the same under any file names, and survives rounding differences.
    """
    direction = np.random.default_rng(seed % 2**64).standard_normal(pool.features.shape[1:], np.float32)
    lottery = (pool.features @ direction / row_norms(pool.features) * 100) % 1
    return pool[np.argsort(lottery, kind="stable")[:MAX_COPIES]]
