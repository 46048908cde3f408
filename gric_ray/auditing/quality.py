"""Bad pictures, judged against the usual picture of their collection."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array

FLAGS = ("blank", "dark", "overexposed", "blurred", "tiny", "odd_shape")


def _measures(image_stats: Array) -> Array:
    """(n, flags) positive numbers, each smaller for a worse picture; and last the share of white."""
    width, height = (np.maximum(image_stats[side], 1).astype(np.float64) for side in ("width", "height"))
    return np.column_stack(
        [
            np.ptp(image_stats["thumbnail"], axis=(1, 2)) + 0.5,
            image_stats["brightest"] + 0.5,
            255.5 - image_stats["darkest"],
            image_stats["sharpness"] + 1e-3,
            np.sqrt(width * height),
            np.minimum(width, height) / np.maximum(width, height),
            1.01 - image_stats["white"],
        ]
    )


# For each measure: the share of the collection's median under which it is bad, and the value above which it never is.
_SHARES = np.array([0.1, 0.3, 0.3, 0.27, 0.3, 0.5, 0.25])
_ENOUGH = np.array([4, 64, 64, 4, 128, 0.45, 0.25])
_QUARTILE_SHARE = 0.7  # of the lower quartile, so that a large minority, such as the night shots, is no fault


@dataclass(frozen=True)
class QualityBaseline:
    limits: Array

    @classmethod
    def of(cls, image_stats: Array) -> Self:
        measures = _measures(image_stats[image_stats["width"] > 0])
        if not len(measures):
            return cls(np.zeros(len(_SHARES)))
        quartile, median = np.quantile(measures, [0.25, 0.5], axis=0)
        if len(measures) < 10:  # too few to have a large minority
            quartile = median
        limits = np.minimum(np.minimum(_SHARES * median, _QUARTILE_SHARE * quartile), _ENOUGH)
        limits[0] = max(limits[0], 2)  # a flat frame is blank in any company
        return cls(limits)

    def are_unreadable(self, image_stats: Array) -> Array:
        """The embedding of a blank, dark, overexposed or blurred picture says nothing of its subject."""
        return np.asarray((self.badness(image_stats)[:, :4] > 1).any(axis=1))

    def badness(self, image_stats: Array) -> Array:
        """(n, flags): how many times past its limit each measure is. Over 1 is flagged."""
        ratios = self.limits / _measures(image_stats) * (image_stats["width"] > 0)[:, None]
        ratios[:, 2] = np.maximum(ratios[:, 2], ratios[:, -1])
        # Without light or pixels, an edge cannot be sharp.
        ratios[(ratios[:, [0, 1, 2, 4]] > 1).any(axis=1), 3] = 0
        return np.asarray(ratios[:, : len(FLAGS)])
