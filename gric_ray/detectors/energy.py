"""Energy (Liu et al., NeurIPS 2020): −logsumexp(ℓ)."""

from dataclasses import dataclass
from typing import Self

from gric_ray.detectors.base import Method
from gric_ray.fitting.evidence import Evidence
from gric_ray.fitting.knowledge import Head, Need
from gric_ray.fitting.rows import Array


@dataclass(frozen=True)
class Energy(Method):
    needs = frozenset({Need.HEAD})

    head: Head

    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        return cls(evidence.head)

    def score(self, h: Array) -> Array:
        return -self.head.log_partition(h)
