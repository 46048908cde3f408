"""Draws a random sample of distinct rows (the pool) that is small enough to hold in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array, Batch, Rows, hash_vectors
from gric_ray.detection.fitting.statistics import Statistics

Transform = Callable[[Array], Array]


@dataclass(frozen=True)
class Sampler:
    """Samples the rows whose embeddings have the smallest hashes, so that exact copies are sampled once.

    Rows with a hash of `max_hash` or less are in the pool. `seen` counts all rows.
    """

    seed: int
    max_hash: np.uint64
    seen: int
    keeps_all: bool

    @classmethod
    def fit(cls, rows: Rows, size: Callable[[int], int], seed: int) -> Self:
        """Find the hash threshold in one pass. `size` maps the number of dimensions to the pool's size."""

        def of_batch(batch: Batch) -> tuple[int, int, Array]:
            return len(batch), size(batch.features.shape[1]), np.unique(hash_vectors(batch.features, seed))

        def merge_smallest(a: tuple[int, int, Array], b: tuple[int, int, Array]) -> tuple[int, int, Array]:
            hashes = np.concatenate([a[2], b[2][b[2] < a[2][a[1]]] if len(a[2]) > a[1] else b[2]])
            hashes.sort(kind="stable")  # a stable sort merges two sorted runs in linear time
            return a[0] + b[0], a[1], hashes[np.diff(hashes, prepend=~hashes[:1]) != 0][: a[1] + 1]

        seen, pool_size, hashes = rows.reduce(of_batch, merge_smallest)
        return cls(seed, hashes[:pool_size].max(initial=0), seen, len(hashes) <= pool_size)

    def split(self, rows: Rows, transform: Transform | None, *, collect_pool: bool = True) -> tuple[Batch, Statistics]:
        """Collect the pool in hash order and, given a `transform`, the statistics of all other rows."""

        def of_batch(batch: Batch) -> tuple[list[Batch], Statistics]:
            in_pool = hash_vectors(batch.features, self.seed) <= self.max_hash
            others = batch[~in_pool if transform else slice(0)]
            features = transform(others.features) if transform else others.features
            return [self._distinct(batch[in_pool & collect_pool])], Statistics.of(features, others.labels)

        def merge(
            a: tuple[list[Batch], Statistics], b: tuple[list[Batch], Statistics]
        ) -> tuple[list[Batch], Statistics]:
            return [batch for batch in a[0] + b[0] if len(batch)] or a[0], a[1].merge(b[1])

        pieces, others = rows.reduce(of_batch, merge)
        joined = Batch.concatenate(pieces)
        pieces.clear()
        return self._distinct(joined), others

    def _distinct(self, batch: Batch) -> Batch:
        """Sort rows by hash and drop exact copies, keeping the copy whose label and id sort first."""
        hashes = hash_vectors(batch.features, self.seed)
        order = np.arange(len(batch))
        if len(np.unique(hashes)) < len(hashes):
            order = np.array(sorted(order, key=lambda row: (batch.labels[row], batch.ids[row])))
        return batch[order[np.unique(hashes[order], return_index=True)[1]]]
