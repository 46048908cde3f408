"""Holds the scores of up to millions of images as arrays, in which a hash stands for each image's set and id."""

import functools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.kernel_ridge import ScoreScale
from gric_ray.results.layout import AUDIT
from gric_ray.reviewing.filters import Filter
from gric_ray.reviewing.queries import HASH, NONE_DECIDED, ResultQueries

MAX_IMAGES = 2_000_000  # of a larger set, the highest-scoring ones


@dataclass(frozen=True)
class ImageScores:
    """The images that a filter lets through, sorted by their HASH. An image's number is its place here."""

    hashes: Array
    scores: Array
    has_other_finding: Array  # an audit flagged it, but not as a stray
    worst_first: Array

    @classmethod
    def read(cls, queries: ResultQueries, asked: Filter) -> Self:
        other = "NOT (is_clean OR is_stray)" if asked.part == AUDIT else "false"
        sql = f"SELECT {HASH} AS hash, coalesce({asked.score}, 0)::FLOAT AS score, {other} AS other FROM chosen"
        if queries.counts(asked, NONE_DECIDED)["images"] > MAX_IMAGES:
            sql += f" ORDER BY score DESC, hash LIMIT {MAX_IMAGES}"
        hashes, scores, has_other_finding = queries.arrays(asked, sql)
        order = np.argsort(hashes)
        worst_first = np.argsort(-scores[order], kind="stable").astype(np.int32)
        return cls(hashes[order], scores[order], has_other_finding[order], worst_first)

    def __len__(self) -> int:
        return len(self.hashes)

    @functools.cached_property
    def other_findings_worst_first(self) -> Array:
        return np.asarray(self.worst_first[self.has_other_finding[self.worst_first]])

    def standardised(self, scale: ScoreScale) -> Self:
        return replace(self, scores=scale.standardised(self.scores))

    def numbers_of(self, hashes: Array) -> Array:
        """Return the number of each image, or −1 if it is not here."""
        if not len(self):
            return np.full(len(hashes), -1)
        places = np.searchsorted(self.hashes, hashes) % len(self)
        return np.where(self.hashes[places] == hashes, places, -1)

    def mask_of(self, hashes: Array) -> Array:
        mask, numbers = np.zeros(len(self), bool), self.numbers_of(hashes)
        mask[numbers[numbers >= 0]] = True
        return mask
