"""PCA reconstruction error (Guan et al., ICCV 2023): r = ‖(I − UUᵀ)(h − μ)‖ / ‖h‖."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.detectors.base import Method
from gric_ray.fitting.evidence import Evidence
from gric_ray.fitting.rows import Array
from gric_ray.fitting.statistics import principal_axes


@dataclass(frozen=True)
class Pca(Method):
    mean: Array  # (d,)
    axes: Array  # (d, components)

    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        values, axes = principal_axes(evidence.statistics.covariance)
        components = np.searchsorted(np.cumsum(values), evidence.settings.pca_variance * values.sum()) + 1
        return cls(evidence.statistics.mean, axes[:, :components])

    def score(self, h: Array) -> Array:
        centred = h - self.mean
        residual = np.linalg.norm(centred - centred @ self.axes @ self.axes.T, axis=1)
        return residual / np.maximum(np.linalg.norm(h, axis=1), 1e-12)
