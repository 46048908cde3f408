"""Mahalanobis (Lee et al., NeurIPS 2018): min_c (h − μ_c)ᵀ Σ⁻¹ (h − μ_c), Σ pooled within classes and shrunk."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from gric_ray.detectors.base import Method
from gric_ray.fitting.evidence import Evidence
from gric_ray.fitting.rows import Array, on_sphere
from gric_ray.fitting.sharing import dots, shared


@shared
def _whiten(h: Array, mean: Array, whitening: Array) -> Array:
    return (h - mean) @ whitening


@dataclass(frozen=True)
class Mahalanobis(Method):
    mean: Array  # (d,)
    whitening: Array  # (d, d)
    centres: Array  # (classes, d), centred and whitened

    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        statistics = evidence.statistics
        return cls(statistics.mean, statistics.whitening, statistics.whitened_class_means)

    @cached_property
    def squared_lengths(self) -> Array:
        return (self.centres**2).sum(axis=1)

    def whiten(self, h: Array) -> Array:
        return _whiten(h, self.mean, self.whitening)

    def score(self, h: Array) -> Array:
        z = self.whiten(h)
        nearest = np.argmax(dots(z, self.centres) - self.squared_lengths / 2, axis=1)
        return ((z - self.centres[nearest]) ** 2).sum(axis=1)


class MahalanobisUnit(Mahalanobis):
    """On features scaled to unit length, which differs from `mahalanobis` only for classifiers."""

    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        return super().fit(evidence.normalised)

    def whiten(self, h: Array) -> Array:
        return super().whiten(on_sphere(h))


class MahalanobisLog(Mahalanobis):
    """log(1 + distance), whose tail is light enough to be summed with other scores."""

    def score(self, h: Array) -> Array:
        return np.log1p(super().score(h))
