"""The ReAct detector (Sun et al., NeurIPS 2021)."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.priors import Head, Need
from gric_ray.detection.methods.base import Method


def ceiling(fit_inputs: FitInputs) -> float:
    """Return ReAct's clipping threshold c, the 90th percentile of the trusted images' activations."""
    return float(np.percentile(fit_inputs.sample.features, 90))


@dataclass(frozen=True)
class React(Method):
    """Scores by the energy of the clipped features min(h, c)."""

    name = "react"
    needs = frozenset({Need.HEAD})

    head: Head
    ceiling: float

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        return cls(fit_inputs.head, ceiling(fit_inputs))

    def score(self, h: Array) -> Array:
        return -self.head.log_partition(np.minimum(h, self.ceiling))
