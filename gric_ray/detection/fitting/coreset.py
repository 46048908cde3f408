"""A subset that leaves no row far from one of its members: greedy k-centre, on a sketch of the rows."""

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.neighbours import centred_sketch

_DIMENSIONS = 128
_CANDIDATES, _A_ROUND = 1024, 128


def coreset(vectors: Array, size: int) -> Array:
    """Row numbers. Each round chooses among the farthest rows, so that the rest are updated by one matrix product."""
    if len(vectors) <= size:
        return np.arange(len(vectors))
    points = centred_sketch(vectors, _DIMENSIONS)
    squares, gaps, chosen = (points**2).sum(axis=1), np.full(len(points), np.inf, np.float32), [0]
    fresh = np.array(chosen)
    while len(chosen) < size:
        gaps = np.minimum(gaps, squares + (squares[fresh, None] - (2 * points[fresh]) @ points.T).min(axis=0))
        gaps[fresh] = -np.inf
        candidates = np.argsort(-gaps, kind="stable")[:_CANDIDATES]
        some, left = points[candidates], gaps[candidates]
        apart = squares[candidates, None] + squares[candidates] - 2 * some @ some.T
        for _ in range(count := min(_A_ROUND, size - len(chosen))):
            chosen.append(candidates[best := left.argmax()])
            left = np.minimum(left, apart[best])
            left[best] = -np.inf
        fresh = np.array(chosen[-count:])
    return np.array(chosen)
