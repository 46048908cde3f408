"""A bounded draw of distinct rows, held in memory. Equal vectors draw one number, so they are drawn once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array, Batch, Rows, hash_vectors
from gric_ray.detection.fitting.statistics import Statistics

Transform = Callable[[Array], Array]


@dataclass(frozen=True)
class Sampler:
    """Rows that drew `last` or less are in the pool. `seen` counts every row."""

    seed: int
    last: np.uint64
    seen: int
    takes_all: bool

    @classmethod
    def hold(cls, rows: Rows, size: Callable[[int], int], seed: int) -> Self:
        """`size` gives the pool's size for a number of dimensions."""

        def of_batch(batch: Batch) -> tuple[int, int, Array]:
            return len(batch), size(batch.features.shape[1]), np.unique(hash_vectors(batch.features, seed))

        def least(a: tuple[int, int, Array], b: tuple[int, int, Array]) -> tuple[int, int, Array]:
            numbers = np.concatenate([a[2], b[2][b[2] < a[2][a[1]]] if len(a[2]) > a[1] else b[2]])
            numbers.sort(kind="stable")  # two sorted runs, which this merges
            return a[0] + b[0], a[1], numbers[np.diff(numbers, prepend=~numbers[:1]) != 0][: a[1] + 1]

        seen, most, numbers = rows.reduce(of_batch, least)
        return cls(seed, numbers[:most].max(initial=0), seen, len(numbers) <= most)

    def divide(self, rows: Rows, transform: Transform | None, *, gathers: bool = True) -> tuple[Batch, Statistics]:
        """The pool in drawn order, and with a `transform` the statistics of the other rows."""

        def of_batch(batch: Batch) -> tuple[list[Batch], Statistics]:
            drawn = hash_vectors(batch.features, self.seed) <= self.last
            others = batch[~drawn if transform else slice(0)]
            features = transform(others.features) if transform else others.features
            return [self._distinct(batch[drawn & gathers])], Statistics.of(features, others.labels)

        def merge(
            a: tuple[list[Batch], Statistics], b: tuple[list[Batch], Statistics]
        ) -> tuple[list[Batch], Statistics]:
            return [batch for batch in a[0] + b[0] if len(batch)] or a[0], a[1].merge(b[1])

        pieces, others = rows.reduce(of_batch, merge)
        joined = Batch.concatenate(pieces)
        pieces.clear()
        return self._distinct(joined), others

    def _distinct(self, batch: Batch) -> Batch:
        """Of exact copies, the one with the first label and id stays."""
        numbers = hash_vectors(batch.features, self.seed)
        order = np.arange(len(batch))
        if len(np.unique(numbers)) < len(numbers):
            order = np.array(sorted(order, key=lambda row: (batch.labels[row], batch.ids[row])))
        return batch[order[np.unique(numbers[order], return_index=True)[1]]]
