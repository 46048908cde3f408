"""Chooses the images that represent a collection best, by greedy facility location on their embeddings.

An image is covered as far as it resembles its nearest labelled or chosen image. Each pick is the one that adds most to
the total coverage, so the first picks are the typical images of the largest uncovered regions.
"""

import heapq
from collections.abc import Iterator

import numpy as np

from gric_ray.data.rows import Array, row_norms

CELL_ROWS = 4096  # the most that are compared with one another at once, which takes 67 MB

_SHARPNESS = 2.0  # the similarity is exp(2 (cosine − 1)), as in detection/fitting/kernel_ridge.py
_BLOCK_ROWS = 512


def covering_order(candidates: Array, labelled: Array, count: int) -> Array:
    """Return the indices of up to `count` candidates, best first.

    Both arrays are (n, d) float32 embeddings of unit length, and both are centred in place.
    """
    centre = (candidates.sum(axis=0) + labelled.sum(axis=0)) / max(len(candidates) + len(labelled), 1)
    for points in (candidates, labelled):
        points -= centre
        points /= np.maximum(row_norms(points), 1e-12)[:, None]
    # Each cell's gains only fall, so the largest gains overall are a greedy order for all cells together.
    picks = [
        (-gain, int(cell[row]))
        for cell in _cells(candidates, np.arange(len(candidates)))
        for row, gain in _greedy_picks(candidates[cell], labelled, count)
    ]
    return np.array([row for _, row in sorted(picks, key=lambda pick: pick[0])[:count]], np.int64)


def _similarities(a: Array, b: Array) -> Array:
    values = a @ b.T
    values -= 1
    values *= _SHARPNESS
    return np.asarray(np.exp(values, out=values))


def _greedy_picks(points: Array, labelled: Array, count: int) -> Iterator[tuple[int, float]]:
    """Yield each pick with the coverage that it adds. A gain can only fall, so few need computing again."""
    covered = np.zeros(len(points), np.float32)
    for start in range(0, len(labelled), _BLOCK_ROWS):
        np.maximum(covered, _similarities(points, labelled[start : start + _BLOCK_ROWS]).max(axis=1), out=covered)
    similarities = _similarities(points, points)
    bounds = [(-np.inf, row) for row in range(len(points))]  # a heap of each row's last known gain, negated
    while bounds and count:
        _, row = heapq.heappop(bounds)
        gain = float(np.maximum(similarities[row] - covered, 0).sum())
        if bounds and gain < -bounds[0][0]:
            heapq.heappush(bounds, (-gain, row))
        else:
            yield row, gain
            covered, count = np.maximum(covered, similarities[row]), count - 1


def _cells(points: Array, rows: Array) -> Iterator[Array]:
    """Halve the rows along the direction in which they vary most, until each part has at most `CELL_ROWS`."""
    if len(rows) <= CELL_ROWS:
        yield rows
        return
    direction = np.linalg.eigh(np.atleast_2d(np.cov(points[rows[:: len(rows) // CELL_ROWS]].T)))[1][:, -1]
    blocks = np.array_split(rows, len(rows) // _BLOCK_ROWS + 1)
    along = np.concatenate([points[block] @ direction.astype(np.float32) for block in blocks])
    for half in np.array_split(rows[np.argsort(along, kind="stable")], 2):
        yield from _cells(points, half)
