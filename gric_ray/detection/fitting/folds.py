"""Splits the trusted set into cross-validation folds, keeping duplicates and groups in one fold."""

import functools
from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import BATCH_ROWS, UNLABELLED, Array, Batch, Grouping, Rows, classes_of, hash_vectors
from gric_ray.detection.fitting.near_duplicates import NearDuplicates, components
from gric_ray.detection.fitting.sampling import Sampler, Transform
from gric_ray.detection.fitting.statistics import Statistics
from gric_ray.errors import InputError

FOLDS = 10
POOL_ROWS, _POOL_VALUES = 100_000, 10**8
SAMPLE_ROWS = 10_000


@dataclass(frozen=True, eq=False)
class Split:
    """A sample of the trusted set (the pool), held in memory and divided into folds.

    The `pool` holds untransformed embeddings, in random order and without copies. Rows that share a number in `units`
    form one group, and count as one observation.

    Rows that do not fit in the pool contribute only to the statistics, where a single image or its copy has a
    negligible weight. A whole group's weight is not negligible, so with a grouping those rows are left out.
    """

    pool: Batch
    folds: Array
    units: Array
    copies: int  # how many duplicates were dropped from the pool
    rows: Rows
    sampler: Sampler
    uses_unpooled: bool

    @classmethod
    def plan(
        cls, rows: Rows, transform: Transform, *, seed: int, grouping: Grouping | None, calibrates: bool
    ) -> tuple[Self, Statistics]:
        """Sample the pool and assign its folds. Also returns the statistics of the transformed rows."""
        sampler = Sampler.fit(rows, lambda d: min(POOL_ROWS, max(SAMPLE_ROWS, _POOL_VALUES // max(d, 1))), seed)
        if sampler.seen < 1 + calibrates:
            raise InputError(
                f"fitting needs at least {1 + calibrates} usable trusted image{'s' * calibrates}, "
                f"but got n_samples={sampler.seen}"  # scikit-learn's estimator checks look for this wording
            )
        uses_unpooled = not (sampler.keeps_all or grouping)
        pool, others = sampler.split(rows, transform if uses_unpooled else None)
        pooled = sampler.seen - others.count if sampler.keeps_all or uses_unpooled else len(pool)

        # Rows are ordered by a random projection, which unlike a hash is stable under rounding differences.
        direction = np.random.default_rng(seed % 2**64).standard_normal(pool.features.shape[1:], np.float32)
        positions = pool.features @ direction
        near_duplicates = NearDuplicates.among(pool.features, pool.labels)
        units = unit_numbers(grouping(pool)) if grouping else np.arange(len(pool))
        pairs = np.concatenate([near_duplicates.copies, near_duplicates.possible_copies])
        folds = _assign_folds(_linked_sets(pairs, units), classes_of(pool.labels)[1], positions)
        if calibrates and not (keep := near_duplicates.rows_to_keep(positions)).all():
            pool, folds, units = pool[keep], folds[keep], units[keep]
        split = cls(pool, folds, units, pooled - len(pool), rows, sampler, uses_unpooled)
        return split, others.merge(split.statistics_of(transform))

    def folds_of(self, rows: Batch) -> Array:
        """Look up the folds of some of the pool's rows, by their embeddings, since ids may repeat."""
        return np.array([self._fold_by_hash[key] for key in hash_vectors(rows.features).tolist()], np.int64)

    @functools.cached_property
    def _fold_by_hash(self) -> dict[int, int]:
        return dict(zip(hash_vectors(self.pool.features).tolist(), self.folds.tolist(), strict=True))

    def statistics(self, transform: Transform) -> Statistics:
        """Compute the statistics of all rows. For a set larger than the pool, this takes another pass over it."""
        pooled = self.statistics_of(transform)
        return (
            self.sampler.split(self.rows, transform, collect_pool=False)[1].merge(pooled)
            if self.uses_unpooled
            else pooled
        )

    def statistics_of(self, transform: Transform, chosen: Array | None = None) -> Statistics:
        """Compute the statistics of the pool's `chosen` rows, or of the whole pool."""
        rows = np.arange(len(self.pool)) if chosen is None else np.flatnonzero(chosen)
        step = max(BATCH_ROWS, self.pool.features.shape[1])
        pieces = (self.pool[rows[at : at + step]] for at in range(0, max(len(rows), 1), step))
        return functools.reduce(Statistics.merge, (Statistics.of(transform(p.features), p.labels) for p in pieces))


def folds_by_score(vectors: Array, scores: Array) -> tuple[Array, Array]:
    """Assign folds to unlabelled rows, so that each gets a fair share of the high scores, and copies share one.

    Also returns a mask that keeps one row of each set of copies.
    """
    found = NearDuplicates.among(vectors, np.full(len(vectors), UNLABELLED, dtype=object))
    linked = _linked_sets(found.copies, np.arange(len(vectors)))
    return _assign_folds(linked, np.zeros(len(vectors)), -scores), found.rows_to_keep(np.arange(len(vectors)))


def unit_numbers(groups: Array) -> Array:
    """Number the groups. Each row without a group gets a number of its own."""
    names, positions = classes_of(groups)
    return np.where(groups == UNLABELLED, len(names) + np.arange(len(groups)), positions)


def _linked_sets(pairs: Array, units: Array) -> Array:
    """Number the sets of rows that must share a fold, because they are `pairs` of near-duplicates or in one group.

    A chain of links that joins more than a fold's worth of rows is a continuum rather than copies, and is ignored.
    """
    joined = components(units[pairs], units.max() + 1)[units]
    is_too_large = np.bincount(joined)[joined] > max(len(units) / FOLDS, 4)
    return np.unique(np.where(is_too_large, -1 - units, joined), return_inverse=True)[1]


def _assign_folds(linked_sets: Array, classes: Array, positions: Array) -> Array:
    """Assign folds round-robin, stratified by class, so that a rare class loses few images to any one fold."""
    ordered = linked_sets[np.lexsort((positions, classes))]
    firsts = np.unique(ordered, return_index=True)[1]
    return np.asarray(firsts.argsort().argsort() % FOLDS)[linked_sets]
