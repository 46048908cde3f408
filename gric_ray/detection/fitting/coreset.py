"""Selects a coreset: a subset of rows that leaves no row far from one of its members."""

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.neighbours import centred_sketch

_SKETCH_DIMENSIONS = 128
_CANDIDATES, _PICKS_PER_ROUND = 1024, 128


def coreset(vectors: Array, size: int) -> Array:
    """Return the indices of `size` rows, chosen by greedy k-centre on a random projection of the rows.

    Each round picks several rows from among the farthest, so that one matrix product updates all other distances.
    """
    if len(vectors) <= size:
        return np.arange(len(vectors))
    points = centred_sketch(vectors, _SKETCH_DIMENSIONS)
    squares, gaps, chosen = (points**2).sum(axis=1), np.full(len(points), np.inf, np.float32), [0]
    latest = np.array(chosen)
    while len(chosen) < size:
        gaps = np.minimum(gaps, squares + (squares[latest, None] - (2 * points[latest]) @ points.T).min(axis=0))
        gaps[latest] = -np.inf
        candidates = np.argsort(-gaps, kind="stable")[:_CANDIDATES]
        candidate_points, candidate_gaps = points[candidates], gaps[candidates]
        pairwise = squares[candidates, None] + squares[candidates] - 2 * candidate_points @ candidate_points.T
        for _ in range(count := min(_PICKS_PER_ROUND, size - len(chosen))):
            chosen.append(candidates[best := candidate_gaps.argmax()])
            candidate_gaps = np.minimum(candidate_gaps, pairwise[best])
            candidate_gaps[best] = -np.inf
        latest = np.array(chosen[-count:])
    return np.array(chosen)
