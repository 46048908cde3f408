"""The calibration images that a detector keeps, so that `--adapt` can treat them as it treats a scored set."""

from dataclasses import dataclass
from typing import ClassVar

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.axes import Whitening
from gric_ray.detection.fitting.nuisance import Nuisance
from gric_ray.io.serialisation import added_field


@dataclass(frozen=True, kw_only=True)
class Reference:
    """Calibration images in random order, with their held-out scores from the detector's main method."""

    MOST_ROWS: ClassVar[int] = 4000

    mean: Array  # (d,), of the unit-length trusted embeddings
    whitening: Whitening | None = added_field(None)  # unused, but older detectors have it
    embeddings: Array  # (n, d) float16, of unit length
    scores: Array
    folds: Array  # −1 for images that no fit saw
    units: Array
    nuisance: Nuisance | None = added_field(None)  # the directions that the main method ignores
