"""Sets the score above which a box is flagged. It rises for a class whose sound boxes score high."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array

MISSING_THRESHOLD = 0.52

_FLOORS = {"wrong_label": 0.65, "misplaced": 0.18, "spurious": 0.6, "stray": 0.25}
_BINS, _MIN_BOXES = 200, 30
_STRAY_RATIO = 3.5  # sound boxes have a long tail of distances, so a stray must be this many times the median away
_SURELY_WRONG = 0.7  # another class rarely leads this far by chance, however alike the classes are
_SPREADS = 7  # a threshold is the median + this × (median − lower quartile)


@dataclass(frozen=True)
class ScoreCounts:
    """A (faults, classes, bins) histogram of the given boxes' scores."""

    counts: Array

    @classmethod
    def of(cls, scores: Mapping[str, Array], classes: Array, class_count: int) -> Self:
        counts = np.zeros((len(_FLOORS), class_count, _BINS), np.int64)
        for own, fault in zip(counts, _FLOORS, strict=True):
            np.add.at(own, (classes, np.clip(scores[fault] * _BINS, 0, _BINS - 1).astype(np.int64)), 1)
        return cls(counts)

    def __add__(self, other: "ScoreCounts") -> "ScoreCounts":
        return ScoreCounts(self.counts + other.counts)

    def thresholds(self) -> dict[str, Array]:
        """Return each class's threshold, by fault. A small class takes that of all boxes.

        The spread is measured below the median, where the faulty boxes are not.
        """
        is_large = self.counts.sum(axis=2, keepdims=True) >= _MIN_BOXES
        below = np.where(is_large, self.counts, self.counts.sum(axis=1, keepdims=True)).cumsum(axis=2)
        quartile, median = (((below < share * below[..., -1:]).sum(axis=2) + 0.5) / _BINS for share in (0.25, 0.5))
        fences = dict(zip(_FLOORS, median + _SPREADS * (median - quartile), strict=True))
        fences["stray"] = np.maximum(fences["stray"], _STRAY_RATIO * median[list(_FLOORS).index("stray")])
        fences["wrong_label"] = np.minimum(fences["wrong_label"], _SURELY_WRONG)
        return {fault: np.maximum(fences[fault], floor) for fault, floor in _FLOORS.items()}
