"""BATS (Zhu et al., NeurIPS 2022): the energy of h clipped, coordinate by coordinate, to μ ± λσ."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.priors import Head, Need
from gric_ray.detection.methods.base import Method

WIDTH = 1.05


@dataclass(frozen=True)
class Bats(Method):
    name = "bats"
    needs = frozenset({Need.HEAD})

    head: Head
    low: Array  # (d,)
    high: Array  # (d,)

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        mean, reach = fit_inputs.statistics.mean, WIDTH * np.sqrt(fit_inputs.statistics.variances)
        return cls(fit_inputs.head, mean - reach, mean + reach)

    def score(self, h: Array) -> Array:
        return -self.head.log_partition(np.clip(h, self.low, self.high))
