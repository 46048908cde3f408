"""Nearest-neighbour search with faiss.

It is exact for a few thousand rows, and approximate beyond that. Rows that do not fit in memory are first partitioned
into cells.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gric_ray.data.rows import BATCH_ROWS, Array, l2_normalise, row_norms

EXACT_UP_TO = 12_000
SKETCH_DIMENSIONS = 128
_BORDER_SHARE = 0.25


def nearest_others(vectors: Array, count: int, probes: int = 2) -> tuple[Array, Array]:
    """Find each row's `count` nearest other rows, after scaling the rows to unit length.

    Returns (n, count) distances in ascending order, and the neighbours' indices. Where fewer were found, the distance
    is infinite and the index is the row's own.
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
    """A k-means partition of the rows, so that each cell can be searched on its own.

    Rows within `margin` of a border go to the cells on both sides of it.
    """

    centres: Array
    margin: float

    @classmethod
    def around(cls, sample: Array, count: int) -> Self:
        """Fit up to `count` cells to a sample, with a margin that puts a quarter of its rows in two cells."""
        import faiss

        means = faiss.Kmeans(sample.shape[1], min(count, len(sample)), niter=8, min_points_per_centroid=1)
        means.train(l2_normalise(sample).astype(np.float32))
        cells = cls(np.asarray(means.centroids), 0)
        return replace(cells, margin=float(np.quantile(cells._nearest_two(sample)[1], _BORDER_SHARE)))

    def members(self, vectors: Array) -> list[Array]:
        """Return the row indices of each cell."""
        cells, to_border = self._nearest_two(vectors)
        cells[to_border >= self.margin, 1] = -1
        return [np.flatnonzero((cells == cell).any(axis=1)) for cell in range(len(self.centres))]

    def _nearest_two(self, vectors: Array) -> tuple[Array, Array]:
        """Return each row's two nearest cells, and its distance to the border between them."""
        import faiss

        squares, cells = faiss.knn(l2_normalise(vectors).astype(np.float32), self.centres, 2)
        centre_distances = row_norms(self.centres[cells[:, 0]] - self.centres[cells[:, 1]].astype(np.float64))
        return cells, (squares[:, 1] - squares[:, 0]) / (2 * centre_distances)


def centred_sketch(vectors: Array, dimensions: int) -> Array:
    """Compute a `sketch` of the rows after centring them, which keeps small distances precise in float32."""
    return sketch(vectors, dimensions, l2_normalise(vectors[:BATCH_ROWS]).mean(axis=0))


def sketch(vectors: Array, dimensions: int, centre: Array | float = 0.0) -> Array:
    """Randomly project the unit-length rows to at most `dimensions` float32 values, roughly preserving distances.

    The seed is fixed, so every process uses the same projection.
    """
    d, starts = vectors.shape[1], range(0, max(len(vectors), 1), BATCH_ROWS)
    pieces = ((l2_normalise(vectors[at : at + BATCH_ROWS]) - centre).astype(np.float32) for at in starts)
    if d <= dimensions:
        return np.concatenate(list(pieces))
    projection = np.linalg.qr(np.random.default_rng(0).normal(size=(d, dimensions)))[0] * math.sqrt(d / dimensions)
    return np.concatenate([piece @ projection.astype(np.float32) for piece in pieces])
