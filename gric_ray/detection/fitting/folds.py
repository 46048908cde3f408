"""Divides the trusted set into folds, with copies and groups kept together, for scores of images a fit never saw."""

import functools
from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import BATCH_ROWS, UNLABELLED, Array, Batch, Grouping, Rows, classes_of
from gric_ray.detection.fitting.near_duplicates import NearDuplicates, components
from gric_ray.detection.fitting.sampling import Sampler, Transform
from gric_ray.detection.fitting.statistics import Statistics
from gric_ray.errors import InputError

FOLDS = 10
POOL_ROWS, _POOL_NUMBERS = 100_000, 10**8
SAMPLE_ROWS = 10_000


@dataclass(frozen=True, eq=False)
class Split:
    """The `pool` is as stored, in drawn order and without copies. Rows of one of the `units` count once together.

    Past the pool's size, other rows add only to the statistics, where no one image or its copy has any weight to
    speak of. A group has, so then they are left out.
    """

    pool: Batch
    folds: Array
    units: Array
    copies: int  # found in the pool
    rows: Rows
    sampler: Sampler
    uses_others: bool

    @classmethod
    def plan(
        cls, rows: Rows, transform: Transform, *, seed: int, grouping: Grouping | None, calibrates: bool
    ) -> tuple[Self, Statistics]:
        """Also returns the statistics of the transformed rows."""
        sampler = Sampler.hold(rows, lambda d: min(POOL_ROWS, max(SAMPLE_ROWS, _POOL_NUMBERS // max(d, 1))), seed)
        if sampler.seen < 1 + calibrates:
            raise InputError(
                f"fitting needs at least {1 + calibrates} usable trusted images, and n_samples={sampler.seen}"
            )
        uses_others = not (sampler.takes_all or grouping)
        pool, others = sampler.divide(rows, transform if uses_others else None)
        drawn = sampler.seen - others.count if sampler.takes_all or uses_others else len(pool)

        # Unlike the lottery, a place along one direction is the same for embeddings that differ by rounding.
        direction = np.random.default_rng(seed % 2**64).standard_normal(pool.features.shape[1:], np.float32)
        places = pool.features @ direction
        near_duplicates = NearDuplicates.among(pool.features, pool.labels)
        units = _units(grouping(pool)) if grouping else np.arange(len(pool))
        folds = _folds(_families(near_duplicates, units), classes_of(pool.labels)[1], places)
        if calibrates and not (stays := near_duplicates.firsts(places)).all():
            pool, folds, units = pool[stays], folds[stays], units[stays]
        split = cls(pool, folds, units, drawn - len(pool), rows, sampler, uses_others)
        return split, others.merge(split.statistics_of(transform))

    def statistics(self, transform: Transform) -> Statistics:
        """Of all rows. For a set larger than the pool, that takes another pass."""
        pooled = self.statistics_of(transform)
        return self.sampler.divide(self.rows, transform, gathers=False)[1].merge(pooled) if self.uses_others else pooled

    def statistics_of(self, transform: Transform, chosen: Array | None = None) -> Statistics:
        """Of some rows of the pool."""
        rows = np.arange(len(self.pool)) if chosen is None else np.flatnonzero(chosen)
        step = max(BATCH_ROWS, self.pool.features.shape[1])
        pieces = (self.pool[rows[at : at + step]] for at in range(0, max(len(rows), 1), step))
        return functools.reduce(Statistics.merge, (Statistics.of(transform(p.features), p.labels) for p in pieces))


def _units(groups: Array) -> Array:
    names, places = classes_of(groups)
    return np.where(groups == UNLABELLED, len(names) + np.arange(len(groups)), places)


def _families(near_duplicates: NearDuplicates, units: Array) -> Array:
    """Rows that must share a fold. Links that join over a fold's worth are a continuum, and are not followed."""
    pairs = units[np.concatenate([near_duplicates.copies, near_duplicates.kin])]
    joined = components(pairs, units.max() + 1)[units]
    is_continuum = np.bincount(joined)[joined] > max(len(units) / FOLDS, 4)
    return np.unique(np.where(is_continuum, -1 - units, joined), return_inverse=True)[1]


def _folds(families: Array, classes: Array, places: Array) -> Array:
    """Dealt out class by class, so that a rare class loses few images to any one fold."""
    external_sort = families[np.lexsort((places, classes))]
    firsts = np.unique(external_sort, return_index=True)[1]
    return np.asarray(firsts.argsort().argsort() % FOLDS)[families]
