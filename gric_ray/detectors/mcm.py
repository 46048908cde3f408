"""Maximum concept matching (Ming et al., NeurIPS 2022): −max softmax(cos(h, T) / τ)."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from scipy.special import softmax

from gric_ray.detectors.base import SharingMethod
from gric_ray.fitting.evidence import Evidence
from gric_ray.fitting.features import Features, Operand
from gric_ray.fitting.knowledge import Need
from gric_ray.fitting.rows import Array


@dataclass(frozen=True)
class Mcm(SharingMethod):
    """With the plain prompts."""

    needs = frozenset({Need.TWO_NAMES})

    prompts: Array  # (classes, d)
    temperature: float

    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        return cls(evidence.plain, evidence.settings.temperature)

    @cached_property
    def _prompts(self) -> Operand:
        return Operand.of(self.prompts)

    def score_shared(self, features: Features) -> Array:
        return -softmax(features.dots(self._prompts) / self.temperature, axis=1).max(axis=1)


class McmInformative(Mcm):
    """With the informative prompts: GRIC without its mask."""

    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        return cls(evidence.informative, evidence.settings.temperature)
