"""The fusion of Guan et al. (ICCV 2023): −(1 − r)·logsumexp(ℓ), r the score of `pca`."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.detectors.base import Method
from gric_ray.detectors.pca import Pca
from gric_ray.detectors.react import ceiling
from gric_ray.fitting.evidence import Evidence
from gric_ray.fitting.knowledge import Head, Need
from gric_ray.fitting.rows import Array


@dataclass(frozen=True)
class PcaEnergy(Method):
    needs = frozenset({Need.HEAD})

    pca: Pca
    head: Head

    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        return cls(Pca.fit(evidence), evidence.head)

    def score(self, h: Array) -> Array:
        return -(1 - self.pca.score(h)) * self.head.log_partition(h)


@dataclass(frozen=True)
class PcaReact(Method):
    """On ReAct-clipped features, for every image alike. U and μ come from unclipped features."""

    needs = PcaEnergy.needs

    fusion: PcaEnergy
    ceiling: float

    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        return cls(PcaEnergy.fit(evidence), ceiling(evidence))

    def score(self, h: Array) -> Array:
        return self.fusion.score(np.minimum(h, self.ceiling))
