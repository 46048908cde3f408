"""Mahalanobis (Lee et al., NeurIPS 2018): min_c (h − μ_c)ᵀ Σ⁻¹ (h − μ_c), Σ pooled within classes and shrunk."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.detectors.base import Method
from gric_ray.fitting.evidence import Evidence
from gric_ray.fitting.rows import Array, unit


@dataclass(frozen=True)
class Mahalanobis(Method):
    mean: Array  # (d,)
    whitening: Array  # (d, d)
    centres: Array  # (classes, d), centred and whitened

    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        statistics = evidence.statistics
        centres = (statistics.class_means - statistics.mean) @ statistics.whitening
        return cls(statistics.mean, statistics.whitening, centres)

    def whiten(self, h: Array) -> Array:
        return (h - self.mean) @ self.whitening

    def score(self, h: Array) -> Array:
        z = self.whiten(h)
        nearest = np.argmax(z @ self.centres.T - (self.centres**2).sum(axis=1) / 2, axis=1)
        return ((z - self.centres[nearest]) ** 2).sum(axis=1)


class MahalanobisUnit(Mahalanobis):
    """On features scaled to unit length, which differs from `mahalanobis` only for classifiers."""

    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        return super().fit(evidence.normalised)

    def whiten(self, h: Array) -> Array:
        return super().whiten(unit(h))


class MahalanobisLog(Mahalanobis):
    """log(1 + distance), whose tail is light enough to be summed with other scores."""

    def score(self, h: Array) -> Array:
        return np.log1p(super().score(h))
