"""Detectors that fuse the PCA reconstruction error with the energy score (Guan et al., ICCV 2023)."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.priors import Head, Need
from gric_ray.detection.methods.base import Method
from gric_ray.detection.methods.pca import Pca
from gric_ray.detection.methods.react import ceiling


@dataclass(frozen=True)
class PcaEnergy(Method):
    """Scores by −(1 − r)·logsumexp(ℓ), where r is the score of `pca`."""

    name = "pca_energy"
    needs = frozenset({Need.HEAD})

    pca: Pca
    head: Head

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        return cls(Pca.fit(fit_inputs), fit_inputs.head)

    def score(self, h: Array) -> Array:
        return -(1 - self.pca.score(h)) * self.head.log_partition(h)


@dataclass(frozen=True)
class PcaReact(Method):
    """Scores like `pca_energy`, after clipping every image's features as in ReAct.

    The PCA's U and μ come from unclipped features.
    """

    name = "pca_react"
    needs = PcaEnergy.needs

    fusion: PcaEnergy
    ceiling: float

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        return cls(PcaEnergy.fit(fit_inputs), ceiling(fit_inputs))

    def score(self, h: Array) -> Array:
        return self.fusion.score(np.minimum(h, self.ceiling))
