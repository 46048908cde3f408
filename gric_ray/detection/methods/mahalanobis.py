"""The Mahalanobis detector (Lee et al., NeurIPS 2018), and two variants."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.features import Features, Operand
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.methods.base import SharingMethod


@dataclass(frozen=True)
class Mahalanobis(SharingMethod):
    """Scores by the squared Mahalanobis distance to the nearest class mean: min_c (h − μ_c)ᵀ Σ⁻¹ (h − μ_c).

    Σ is the pooled within-class covariance, with shrinkage.
    """

    name = "mahalanobis"

    mean: Array  # (d,)
    whitening: Array  # (d, d)
    centres: Array  # (classes, d), centred and whitened

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        statistics = fit_inputs.statistics
        return cls(statistics.mean, statistics.whitening, statistics.whitened_class_means)

    @cached_property
    def squared_lengths(self) -> Array:
        return (self.centres**2).sum(axis=1)

    @cached_property
    def _operands(self) -> tuple[Operand, ...]:
        return tuple(map(Operand.of, (self.mean, self.whitening, self.centres)))

    def whiten(self, features: Features) -> tuple[Array, Array]:
        """Return the whitened features, and their dot products with the class centres."""
        mean, whitening, centres = self._operands
        whitened = features.whitened(mean, whitening)
        return whitened.h, whitened.dots(centres)

    def score_shared(self, features: Features) -> Array:
        z, products = self.whiten(features)
        nearest = np.argmax(products - self.squared_lengths / 2, axis=1)
        return ((z - self.centres[nearest]) ** 2).sum(axis=1)


class MahalanobisUnit(Mahalanobis):
    """Scores like `mahalanobis` on features scaled to unit length, which makes a difference only for classifiers."""

    name = "mahalanobis_unit"

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        return super().fit(fit_inputs.normalised)

    def whiten(self, features: Features) -> tuple[Array, Array]:
        return super().whiten(features.normalised())


class MahalanobisLog(Mahalanobis):
    """Scores by log(1 + Mahalanobis score), whose tail is light enough to be summed with other scores."""

    def score_shared(self, features: Features) -> Array:
        return np.log1p(super().score_shared(features))
