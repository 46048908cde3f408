"""The BATS detector (Zhu et al., NeurIPS 2022)."""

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
    """Scores by the energy of h after clipping each coordinate to its typical range, μ ± λσ."""

    name = "bats"
    needs = frozenset({Need.HEAD})

    head: Head
    low: Array  # (d,)
    high: Array  # (d,)

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        mean, half_width = fit_inputs.statistics.mean, WIDTH * np.sqrt(fit_inputs.statistics.variances)
        return cls(fit_inputs.head, mean - half_width, mean + half_width)

    def score(self, h: Array) -> Array:
        return -self.head.log_partition(np.clip(h, self.low, self.high))
