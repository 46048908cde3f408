"""The energy detector (Liu et al., NeurIPS 2020)."""

from dataclasses import dataclass
from typing import Self

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.priors import Head, Need
from gric_ray.detection.methods.base import Method


@dataclass(frozen=True)
class Energy(Method):
    """Scores by the free energy of the logits ℓ: −logsumexp(ℓ)."""

    name = "energy"
    needs = frozenset({Need.HEAD})

    head: Head

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        return cls(fit_inputs.head)

    def score(self, h: Array) -> Array:
        return -self.head.log_partition(h)
