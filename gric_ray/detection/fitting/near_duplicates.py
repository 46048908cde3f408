"""Which trusted images repeat one another, judged by their embeddings alone.

A distance counts only beside the distances around it: two solar cells are closer than a photo and its re-saved copy.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from gric_ray.data.rows import Array, classes_of
from gric_ray.detection.fitting.neighbours import nearest_others

NEIGHBOURS = 9
# Shares of the distance to the farthest of those neighbours that has the same label.
COPY, KIN = 0.3, 0.75
_KIN_EACH = 2


@dataclass(frozen=True)
class NearDuplicates:
    """(pairs, 2) rows. `copies` are one picture. `kin` may be, as a small re-saved copy is, or may be two shots."""

    copies: Array
    kin: Array

    @classmethod
    def among(cls, vectors: Array, labels: Array) -> Self:
        distances, others = nearest_others(vectors, NEIGHBOURS)
        radii = radii_of(distances, others, labels)
        reach, d = np.minimum(radii[:, None], radii[others]), vectors.shape[1]
        is_copy = are_copies(distances, reach, d)
        is_kin = (distances < min(KIN, _by_chance(0.3, d)) * reach) & (np.arange(NEIGHBOURS) < _KIN_EACH)
        return cls(*(np.column_stack([np.nonzero(links)[0], others[links]]) for links in (is_copy, is_kin)))

    def firsts(self, order: Array) -> Array:
        """Whether each row is no copy of an earlier one that stays. A chain of small steps does not become one row."""
        stays, pairs = np.ones(len(order), bool), self.copies
        pairs = np.where((order[pairs[:, 0]] <= order[pairs[:, 1]])[:, None], pairs, pairs[:, ::-1])
        for earlier, later in pairs[np.argsort(order[pairs[:, 0]], kind="stable")].tolist():
            stays[later] &= not stays[earlier]
        return stays


def radii_of(distances: Array, others: Array, labels: Array) -> Array:
    """Within the label, or a small class that is far from all others would pass for one picture."""
    classes = classes_of(labels)[1]
    return np.asarray(
        np.where(np.isfinite(distances) & (classes[others] == classes[:, None]), distances, 0).max(axis=1)
    )


def are_copies(distances: Array, reach: Array, dimensions: int, share: float = COPY) -> Array:
    rare = _by_chance(1e-3, dimensions)
    return np.asarray((distances < min(share, rare) * reach) | (distances < min(1e-3, rare**2)))


def _by_chance(probability: float, dimensions: int) -> float:
    """In few dimensions, distinct points come close: within this share of their usual distance, with this chance."""
    return float(probability ** (1 / max(dimensions - 1, 1)))


def components(pairs: Array, count: int) -> Array:
    """A number for each of `count` rows, which linked rows share."""
    graph = coo_array((np.ones(len(pairs), bool), (pairs[:, 0], pairs[:, 1])), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1])
