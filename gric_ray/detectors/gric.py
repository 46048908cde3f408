"""GRIC: −max softmax(cos(h_masked, T_informative) / τ). The text embeddings stay whole."""

from dataclasses import dataclass
from typing import Self

from gric_ray.detectors.base import Method
from gric_ray.detectors.mcm import McmInformative
from gric_ray.fitting.evidence import Evidence
from gric_ray.fitting.mask import Mask
from gric_ray.fitting.rows import Array


@dataclass(frozen=True)
class Gric(Method):
    needs = McmInformative.needs

    mask: Mask
    matching: McmInformative

    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        return cls(evidence.mask, McmInformative.fit(evidence))

    def score(self, h: Array) -> Array:
        return self.matching.score(self.mask.apply(h, renormalise=True))
