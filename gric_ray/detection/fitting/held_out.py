"""Records which images a detector was calibrated on, and their scores by class."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import UNLABELLED, Array, classes_of
from gric_ray.detection.fitting.calibration import p_values


@dataclass(frozen=True)
class HeldOut:
    """Describes the calibration images, each of which is scored by a fit that never saw it.

    Rows are in random order. `folds` is −1 for a separate calibration set. Rows that share a number in `units` count as
    one observation.
    """

    ids: Array
    labels: Array
    folds: Array
    units: Array


@dataclass(frozen=True)
class ClassScores:
    """The main method's calibration scores by class, which give each class's false-alarm rate at any threshold."""

    labels: tuple[str, ...]
    classes: Array
    scores: Array

    @classmethod
    def of(cls, labels: Array, scores: Array) -> Self | None:
        """Group scores by label. Returns None if there is only one label."""
        names, classes = classes_of(labels)
        return cls(tuple(names.tolist()), classes.astype(np.int32), scores) if len(names) > 1 else None

    def flagged(self, calibration: Array, rate: float) -> dict[str, tuple[int, int]]:
        """Count, for each label, the images and how many of them would be flagged."""
        images = np.bincount(self.classes).tolist()
        flagged = np.bincount(self.classes, p_values(self.scores, calibration) <= rate).astype(int).tolist()
        return {label: (n, k) for label, n, k in zip(self.labels, images, flagged, strict=True) if label != UNLABELLED}
