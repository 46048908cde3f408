"""The PCA reconstruction error detector (Guan et al., ICCV 2023)."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.methods.base import Method


@dataclass(frozen=True)
class Pca(Method):
    """Scores by the relative reconstruction error r = ‖(I − UUᵀ)(h − μ)‖ / ‖h‖, with U the leading principal axes."""

    name = "pca"

    mean: Array  # (d,)
    axes: Array  # (d, components)

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        axes = fit_inputs.statistics.axes_about(fit_inputs.statistics.mean)
        components = np.searchsorted(np.cumsum(axes.values), fit_inputs.settings.pca_variance * axes.values.sum()) + 1
        return cls(fit_inputs.statistics.mean, axes.vectors[:, :components])

    def score(self, h: Array) -> Array:
        centred = h - self.mean
        residual = np.linalg.norm(centred - centred @ self.axes @ self.axes.T, axis=1)
        return residual / np.maximum(np.linalg.norm(h, axis=1), 1e-12)
