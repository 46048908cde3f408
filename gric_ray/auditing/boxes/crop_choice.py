"""Chooses the boxes whose crops are worth encoding, because their patches leave their class in doubt."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.auditing.boxes.scoring import Columns
from gric_ray.auditing.boxes.thresholds import MISSING_THRESHOLD
from gric_ray.data.rows import Array

MIN_IOU = 0.4  # a box that fits worse shows no object well enough to have a class

_MIN_MARGIN, _MIN_AREA = 0.4, 1  # the area is in patches
_MAX_DOUBTFUL_SHARE, _MIN_BOXES = 0.25, 8
_EXAMPLES_PER_CLASS = 100


@dataclass(frozen=True)
class Doubts:
    """Counts, for each class, its well-placed boxes and those among them that are too small or too doubtful."""

    boxes: Array
    doubtful: Array

    @classmethod
    def of(cls, scores: Columns, class_count: int) -> Self:
        counted = (scores["class"] >= 0) & (scores["predicted_iou"] >= MIN_IOU)
        masks = counted, counted & _is_doubtful(scores)
        return cls(*(np.bincount(scores["class"][mask], minlength=class_count) for mask in masks))

    def __add__(self, other: "Doubts") -> "Doubts":
        return Doubts(self.boxes + other.boxes, self.doubtful + other.doubtful)

    @property
    def need_crops(self) -> bool:
        """Whether patches fail on any class. A few doubtful boxes are not worth loading a second model for."""
        is_hard = (self.boxes >= _MIN_BOXES) & (self.doubtful > _MAX_DOUBTFUL_SHARE * self.boxes)
        return len(self.boxes) > 1 and bool(is_hard.any())

    def to_crop(self, scores: Columns, draws: Array) -> Array:
        """Choose the doubtful and the suspect boxes, and some others of each class to compare them with.

        `draws` has a random number from 0 to 1 for each box.
        """
        is_example = draws * self.boxes[scores["class"]] < _EXAMPLES_PER_CLASS
        of_given = (scores["predicted_iou"] >= MIN_IOU) & (
            _is_doubtful(scores) | (scores["rival_margin"] > 0) | is_example
        )
        of_proposed = (scores["missing"] > MISSING_THRESHOLD) & _is_doubtful(scores)
        return np.where(scores["class"] >= 0, of_given, of_proposed)


def _is_doubtful(scores: Columns) -> Array:
    return np.asarray((scores["margin"] < _MIN_MARGIN) | (scores["area"] < _MIN_AREA))
