"""A detector that measures the angle to the nearest class mean, after partial whitening."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array, l2_normalise, row_norms
from gric_ray.detection.fitting.axes import Whitening
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.priors import Need
from gric_ray.detection.methods.base import Method

SHRINKAGE = 0.8
MAX_AXES = 256


@dataclass(frozen=True)
class ClassCosine(Method):
    """Scores by the cosine to the nearest class mean: −max_c cos(A(h − μ), A(μ_c − μ)).

    A only damps the directions of largest within-class variance. Full whitening would also magnify those of smallest
    variance, which hold compression noise and little else.
    """

    name = "class_cosine"
    needs = frozenset({Need.LABELS})

    mean: Array  # (d,)
    whitening: Whitening
    directions: Array  # (centres, d)

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        statistics = fit_inputs.statistics
        axes, counts = statistics.within_class_axes, statistics.class_counts
        whitening = axes.whitening(SHRINKAGE, MAX_AXES)
        centres = whitening(statistics.class_offsets)
        # Sampling error lengthens the mean of a rare class, which would lower the cosines of all its images. Subtract
        # it.
        gains = np.pad(1 - whitening.damping, (0, len(axes.values) - len(whitening.damping)), constant_values=1)
        scatter = (
            whitening.scale**2 * axes.values @ gains**2 * statistics.count / max(statistics.count - len(counts), 1)
        )
        squares = row_norms(centres) ** 2
        true_lengths = np.sqrt(np.maximum(squares - scatter / counts, np.maximum(squares / 2, 1e-300)))
        return cls(statistics.mean, whitening, centres / true_lengths[:, None])

    def score(self, h: Array) -> Array:
        return -self.cosines(h).max(axis=1)

    def cosines(self, h: Array) -> Array:
        """Return the (n, centres) cosines of each row to each centre."""
        return l2_normalise(self.whitening(h - self.mean)) @ self.directions.T
