"""The trusted images as a fit that never saw them scores them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import UNLABELLED, Array, classes_of
from gric_ray.detection.fitting.calibration import p_values


@dataclass(frozen=True)
class HeldOut:
    """In drawn order. `folds` are −1 for a separate calibration set. Rows of one of the `units` count once."""

    ids: Array
    labels: Array
    folds: Array
    units: Array


@dataclass(frozen=True)
class ClassScores:
    """The verdict's calibration scores by class, from which each class's false-alarm rate follows at any rate."""

    labels: tuple[str, ...]
    classes: Array
    scores: Array

    @classmethod
    def of(cls, labels: Array, scores: Array) -> Self | None:
        names, classes = classes_of(labels)
        return cls(tuple(names.tolist()), classes.astype(np.int32), scores) if len(names) > 1 else None

    def flagged(self, calibration: Array, rate: float) -> dict[str, tuple[int, int]]:
        """By label, how many images there are, and how many of them would be flagged."""
        images = np.bincount(self.classes).tolist()
        flagged = np.bincount(self.classes, p_values(self.scores, calibration) <= rate).astype(int).tolist()
        return {label: (n, k) for label, n, k in zip(self.labels, images, flagged, strict=True) if label != UNLABELLED}
