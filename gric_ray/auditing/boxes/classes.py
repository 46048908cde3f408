"""Predicts a box's class from its patches or from its crop, and measures how unlike every class it is."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.auditing.boxes.geometry import sizes_of
from gric_ray.auditing.boxes.patch_maps import AnnotatedImage
from gric_ray.auditing.boxes.ridge import FOLDS, FoldSums, Linear
from gric_ray.data.rows import Array, l2_normalise

_SIZE_FEATURES, _SIZE_WEIGHT = 2, 0.15
_PENALTY = 1.0  # in units of the features' total variance
_PATCH_WEIGHT_BESIDE_CROP = 0.3


def patch_features(image: AnnotatedImage, boxes: Array) -> Array:
    """Describe boxes by the mean of their patches' features, and by their size."""
    log_sizes = np.log(np.maximum(sizes_of(boxes), 0.25 / image.grid.side))
    return np.hstack(
        [l2_normalise(image.grid.inner_weights(boxes) @ image.tokens), _SIZE_WEIGHT * log_sizes], dtype=np.float32
    )


def crop_features(embeddings: Array, of_patches: Array) -> Array:
    """Join the crops' embeddings with the patch features, which know a box's size and surroundings."""
    return np.hstack([l2_normalise(embeddings), _PATCH_WEIGHT_BESIDE_CROP * of_patches], dtype=np.float32)


def add_examples(sums: FoldSums, fold: int, features: Array, classes: Array, counts: Array) -> None:
    """Add labelled boxes to a class head's statistics. `counts` are the classes' sizes; rare ones weigh more."""
    targets = classes[:, None] == np.arange(len(counts))
    sums.add(fold, features, targets, np.sqrt(counts.mean() / np.maximum(counts[classes], 1)))


@dataclass(frozen=True)
class ClassVerdicts:
    """For each box: the likeliest class, by how much it leads, and how far another class leads the box's own."""

    best: Array
    margin: Array
    rival_margin: Array  # from −1 to 1, or about so


@dataclass(frozen=True)
class ClassHead:
    scores: list[Linear]

    @classmethod
    def of(cls, sums: FoldSums) -> Self:
        return cls(sums.fit(lambda _, variance: _PENALTY * variance))

    def __call__(self, fold: int, features: Array, classes: Array) -> ClassVerdicts:
        """Judge boxes of one fold. A proposed box has the class −1."""
        scores = self.scores[fold](features)
        is_own = classes[:, None] == np.arange(scores.shape[1])
        second, first = np.sort(np.pad(scores, ((0, 0), (1, 0))), axis=1)[:, -2:].T
        rival_margin = np.where(is_own, -np.inf, scores).max(axis=1, initial=0) - (scores * is_own).sum(axis=1)
        return ClassVerdicts(scores.argmax(axis=1), first - second, rival_margin)


@dataclass(frozen=True)
class Novelty:
    """Measures a box's cosine distance from the nearest class mean. A few strays of one kind hardly move a mean."""

    means: list[Array]

    @classmethod
    def of(cls, sums: FoldSums) -> Self:
        means = []
        for _, mean, covariance in map(sums.moments_without, range(FOLDS)):
            width = len(covariance)
            totals = covariance[:, width:] + np.outer(mean[:width], mean[width:])
            means.append(l2_normalise(totals[:-_SIZE_FEATURES].T).astype(np.float32))
        return cls(means)

    def __call__(self, fold: int, features: Array) -> Array:
        return np.asarray(np.clip(1 - (features[:, :-_SIZE_FEATURES] @ self.means[fold].T).max(axis=1), 0, 1))
