"""Nearest neighbours among rows in memory, through faiss: exact for a few thousand, approximate beyond."""

import math

import numpy as np

from gric_ray.fitting.rows import BATCH_ROWS, Array, unit

EXACT_UP_TO = 12_000
_SKETCH_DIMENSIONS = 128
_PROBES = 2


def nearest_others(vectors: Array, count: int) -> tuple[Array, Array]:
    """(n, count) distances between unit-length rows, ascending, and the rows they lead to.

    Where fewer were found, the distance is infinite and the row is the row itself.
    """
    import faiss

    is_exact = len(vectors) <= EXACT_UP_TO
    points = centred_sketch(vectors, vectors.shape[1] if is_exact else _SKETCH_DIMENSIONS)
    n, d = points.shape
    if is_exact:
        squares, found = faiss.knn(points, points, count + 1)
    else:
        index = faiss.IndexIVFFlat(faiss.IndexFlatL2(d), d, math.isqrt(2 * n))
        index.cp.niter, index.cp.max_points_per_centroid, index.nprobe = 4, 40, _PROBES
        index.train(points)
        index.add(points)
        squares, found = index.search(points, count + 1)
    own = np.arange(n)[:, None]
    distances = np.where((found < 0) | (found == own), np.inf, np.sqrt(np.abs(squares)))
    order = np.argsort(distances, axis=1, kind="stable")[:, :count]
    distances, found = np.take_along_axis(distances, order, 1), np.take_along_axis(found, order, 1)
    return distances, np.where(np.isfinite(distances), found, own)


def centred_sketch(vectors: Array, dimensions: int) -> Array:
    """float32 points with about the distances of the unit-length rows. Centring keeps small distances precise."""
    d, centre = vectors.shape[1], unit(vectors[:BATCH_ROWS]).mean(axis=0)
    pieces = (
        (unit(vectors[at : at + BATCH_ROWS]) - centre).astype(np.float32) for at in range(0, len(vectors), BATCH_ROWS)
    )
    if d <= dimensions:
        return np.concatenate(list(pieces))
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(d, dimensions)))[0] * math.sqrt(d / dimensions)
    return np.concatenate([piece @ turn.astype(np.float32) for piece in pieces])
