"""Nearest neighbours through faiss: exact for a few thousand rows, approximate beyond, and in cells past memory."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gric_ray.data.rows import BATCH_ROWS, Array, lengths, unit

EXACT_UP_TO = 12_000
SKETCH_DIMENSIONS = 128
_IN_TWO_CELLS = 0.25


def nearest_others(vectors: Array, count: int, probes: int = 2) -> tuple[Array, Array]:
    """(n, count) distances between unit-length rows, ascending, and the rows they lead to.

    Where fewer were found, the distance is infinite and the row is the row itself.
    """
    import faiss

    is_exact = len(vectors) <= EXACT_UP_TO
    points = centred_sketch(vectors, vectors.shape[1] if is_exact else SKETCH_DIMENSIONS)
    n, d = points.shape
    if is_exact:
        squares, found = faiss.knn(points, points, count + 1)
    else:
        index = faiss.IndexIVFFlat(faiss.IndexFlatL2(d), d, math.isqrt(2 * n))
        index.cp.niter, index.cp.max_points_per_centroid, index.nprobe = 4, 40, probes
        index.train(points)
        index.add(points)
        squares, found = index.search(points, count + 1)
    own = np.arange(n)[:, None]
    distances = np.where((found < 0) | (found == own), np.inf, np.sqrt(np.abs(squares)))
    order = np.argsort(distances, axis=1, kind="stable")[:, :count]
    distances, found = np.take_along_axis(distances, order, 1), np.take_along_axis(found, order, 1)
    return distances, np.where(np.isfinite(distances), found, own)


@dataclass(frozen=True)
class Cells:
    """Divides rows so that close ones share a cell. Those within `margin` of a border go to both sides of it."""

    centres: Array
    margin: float

    @classmethod
    def around(cls, sample: Array, count: int) -> Self:
        import faiss

        means = faiss.Kmeans(sample.shape[1], min(count, len(sample)), niter=8, min_points_per_centroid=1)
        means.train(unit(sample).astype(np.float32))
        cells = cls(np.asarray(means.centroids), 0)
        return replace(cells, margin=float(np.quantile(cells._nearest_two(sample)[1], _IN_TWO_CELLS)))

    def members(self, vectors: Array) -> list[Array]:
        """The rows of each cell."""
        cells, to_border = self._nearest_two(vectors)
        cells[to_border >= self.margin, 1] = -1
        return [np.flatnonzero((cells == cell).any(axis=1)) for cell in range(len(self.centres))]

    def _nearest_two(self, vectors: Array) -> tuple[Array, Array]:
        import faiss

        squares, cells = faiss.knn(unit(vectors).astype(np.float32), self.centres, 2)
        apart = lengths(self.centres[cells[:, 0]] - self.centres[cells[:, 1]].astype(np.float64))
        return cells, (squares[:, 1] - squares[:, 0]) / (2 * apart)


def centred_sketch(vectors: Array, dimensions: int) -> Array:
    """Centring keeps small distances precise."""
    return sketch(vectors, dimensions, unit(vectors[:BATCH_ROWS]).mean(axis=0))


def sketch(vectors: Array, dimensions: int, centre: Array | float = 0.0) -> Array:
    """float32 points with about the distances of the unit-length rows. Every process draws the same projection."""
    d, starts = vectors.shape[1], range(0, max(len(vectors), 1), BATCH_ROWS)
    pieces = ((unit(vectors[at : at + BATCH_ROWS]) - centre).astype(np.float32) for at in starts)
    if d <= dimensions:
        return np.concatenate(list(pieces))
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(d, dimensions)))[0] * math.sqrt(d / dimensions)
    return np.concatenate([piece @ turn.astype(np.float32) for piece in pieces])
