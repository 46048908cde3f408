"""PCA reconstruction error (Guan et al., ICCV 2023): r = ‖(I − UUᵀ)(h − μ)‖ / ‖h‖."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.detectors.base import Method
from gric_ray.fitting.evidence import Evidence
from gric_ray.fitting.rows import Array


@dataclass(frozen=True)
class Pca(Method):
    mean: Array  # (d,)
    axes: Array  # (d, components)

    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        axes = evidence.statistics.axes_about(evidence.statistics.mean)
        components = np.searchsorted(np.cumsum(axes.values), evidence.settings.pca_variance * axes.values.sum()) + 1
        return cls(evidence.statistics.mean, axes.vectors[:, :components])

    def score(self, h: Array) -> Array:
        centred = h - self.mean
        residual = np.linalg.norm(centred - centred @ self.axes @ self.axes.T, axis=1)
        return residual / np.maximum(np.linalg.norm(h, axis=1), 1e-12)
