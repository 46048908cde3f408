"""Finds near-duplicates among the trusted images, from their embeddings alone.

Each distance is judged relative to the distances around it, because no absolute threshold works: two different solar
cells are closer than a photo and its re-saved copy.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from gric_ray.data.rows import Array, classes_of
from gric_ray.detection.fitting.neighbours import nearest_others

NEIGHBOURS = 9
# Thresholds on a pair's distance, relative to the distance to the farthest of those neighbours with the same label.
COPY_RATIO, POSSIBLE_COPY_RATIO = 0.3, 0.75
_POSSIBLE_COPIES_PER_ROW = 2


@dataclass(frozen=True)
class NearDuplicates:
    """Pairs of rows that show the same picture, as (pairs, 2) arrays of row indices.

    `copies` are certain. `possible_copies` may be a small re-saved copy, or may be two shots of one scene.
    """

    copies: Array
    possible_copies: Array

    @classmethod
    def among(cls, vectors: Array, labels: Array) -> Self:
        """Find the pairs by a nearest-neighbour search."""
        distances, others = nearest_others(vectors, NEIGHBOURS)
        radii = neighbourhood_radii(distances, others, labels)
        radius, d = np.minimum(radii[:, None], radii[others]), vectors.shape[1]
        is_copy = are_copies(distances, radius, d)
        is_possible_copy = (distances < min(POSSIBLE_COPY_RATIO, _chance_ratio(0.3, d)) * radius) & (
            np.arange(NEIGHBOURS) < _POSSIBLE_COPIES_PER_ROW
        )
        return cls(*(np.column_stack([np.nonzero(links)[0], others[links]]) for links in (is_copy, is_possible_copy)))

    def rows_to_keep(self, order: Array) -> Array:
        """Return a mask that drops each copy of a kept row that comes earlier in `order`.

        Only copies of kept rows are dropped, so a chain of small steps does not collapse into one row.
        """
        keep, pairs = np.ones(len(order), bool), self.copies
        pairs = np.where((order[pairs[:, 0]] <= order[pairs[:, 1]])[:, None], pairs, pairs[:, ::-1])
        for earlier, later in pairs[np.argsort(order[pairs[:, 0]], kind="stable")].tolist():
            keep[later] &= not keep[earlier]
        return keep


def neighbourhood_radii(distances: Array, others: Array, labels: Array) -> Array:
    """Return each row's distance to the farthest of its neighbours that has the same label.

    Other labels are ignored, or a small class that is far from all others would look like copies of one picture.
    """
    classes = classes_of(labels)[1]
    return np.asarray(
        np.where(np.isfinite(distances) & (classes[others] == classes[:, None]), distances, 0).max(axis=1)
    )


def are_copies(distances: Array, radius: Array, dimensions: int, ratio: float = COPY_RATIO) -> Array:
    """Tell which distances mean a copy: those that are tiny, or below `ratio` times the neighbourhood's radius."""
    chance_ratio = _chance_ratio(1e-3, dimensions)
    return np.asarray((distances < min(ratio, chance_ratio) * radius) | (distances < min(1e-3, chance_ratio**2)))


def _chance_ratio(probability: float, dimensions: int) -> float:
    """Return the share of their usual distance within which distinct points fall with this probability.

    This matters in few dimensions, where distinct points often come close.
    """
    return float(probability ** (1 / max(dimensions - 1, 1)))


def components(pairs: Array, count: int) -> Array:
    """Label the connected components of a graph with `count` nodes and the edges `pairs`."""
    graph = coo_array((np.ones(len(pairs), bool), (pairs[:, 0], pairs[:, 1])), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1])
