"""Flags blank, dark, overexposed, blurred, tiny and oddly shaped images, relative to the rest of their collection."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array

FLAGS = ("blank", "dark", "overexposed", "blurred", "tiny", "odd_shape")
_WHITE, _MIN_FILL = 245, 0.25


def _measures(image_stats: Array) -> Array:
    """Compute a positive measure for each of FLAGS, smaller for a worse picture.

    An extra last column holds the share of pixels that are not white, a second test for overexposure.
    """
    darkest, white = _exposure(image_stats)
    width, height = (np.maximum(image_stats[side], 1).astype(np.float64) for side in ("width", "height"))
    return np.column_stack(
        [
            np.ptp(image_stats["thumbnail"], axis=(1, 2)) + 0.5,
            image_stats["brightest"] + 0.5,
            255.5 - darkest,
            image_stats["sharpness"] + 1e-3,
            np.sqrt(width * height),
            np.minimum(width, height) / np.maximum(width, height),
            1.01 - white,
        ]
    )


def _exposure(image_stats: Array) -> tuple[Array, Array]:
    """Return each picture's darkest grey level and its share of white. A white backdrop counts for neither."""
    darkest, white = image_stats["darkest"].astype(np.float64), image_stats["white"].copy()
    for row in np.flatnonzero(white > 0.5):
        thumbnail = image_stats["thumbnail"][row]
        if _is_on_a_backdrop(is_subject := thumbnail < _WHITE):
            darkest[row], white[row] = min(darkest[row], np.quantile(thumbnail[is_subject], 0.25)), 0
    return darkest, white


def _is_on_a_backdrop(is_subject: Array) -> bool:
    """Tell whether the pixels that are not white form a subject, unlike the specks that overexposure leaves.

    A subject is compact, and touches one side of the picture at most.
    """
    rows, columns = (np.asarray(is_subject.any(axis=axis)) for axis in (1, 0))
    touched_sides = rows[[0, -1]].sum() + columns[[0, -1]].sum()
    return bool(touched_sides <= 1 and is_subject.sum() > _MIN_FILL * rows.sum() * columns.sum())


# For each measure: the share of the collection's median under which it is bad, and the value above which it never is.
_MEDIAN_SHARES = np.array([0.1, 0.3, 0.3, 0.27, 0.3, 0.5, 0.25])
_ALWAYS_FINE = np.array([4, 64, 64, 4, 128, 0.45, 0.25])
# A limit is also capped at this share of the lower quartile, so that a large minority, such as night shots, passes.
_QUARTILE_SHARE = 0.7


@dataclass(frozen=True)
class QualityBaseline:
    """The limit for each quality measure, below which a picture of this collection is flagged."""

    limits: Array

    @classmethod
    def of(cls, image_stats: Array) -> Self:
        """Derive the limits from the image statistics of a sample of the collection."""
        measures = _measures(image_stats[image_stats["width"] > 0])
        if not len(measures):
            return cls(np.zeros(len(_MEDIAN_SHARES)))
        quartile, median = np.quantile(measures, [0.25, 0.5], axis=0)
        if len(measures) < 10:  # too few to have a large minority
            quartile = median
        limits = np.minimum(np.minimum(_MEDIAN_SHARES * median, _QUARTILE_SHARE * quartile), _ALWAYS_FINE)
        limits[0] = max(limits[0], 2)  # a flat frame is blank whatever the rest of the collection is like
        return cls(limits)

    def are_unreadable(self, image_stats: Array) -> Array:
        """Tell which pictures are blank, dark, overexposed or blurred: their embeddings say nothing of the subject."""
        return np.asarray((self.badness(image_stats)[:, :4] > 1).any(axis=1))

    def badness(self, image_stats: Array) -> Array:
        """Return, as (n, flags), the factor by which each measure misses its limit. A value over 1 is flagged."""
        ratios = self.limits / _measures(image_stats) * (image_stats["width"] > 0)[:, None]
        ratios[:, 2] = np.maximum(ratios[:, 2], ratios[:, -1])
        # A blank, dark, overexposed or tiny picture cannot have sharp edges, so it is not also called blurred.
        ratios[(ratios[:, [0, 1, 2, 4]] > 1).any(axis=1), 3] = 0
        return np.asarray(ratios[:, : len(FLAGS)])
