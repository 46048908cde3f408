"""BATS (Zhu et al., NeurIPS 2022): the energy of h clipped, coordinate by coordinate, to μ ± λσ."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.detectors.base import Method
from gric_ray.fitting.evidence import Evidence
from gric_ray.fitting.knowledge import Head, Need
from gric_ray.fitting.rows import Array

WIDTH = 1.05


@dataclass(frozen=True)
class Bats(Method):
    needs = frozenset({Need.HEAD})

    head: Head
    low: Array  # (d,)
    high: Array  # (d,)

    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        mean, reach = evidence.statistics.mean, WIDTH * np.sqrt(evidence.statistics.variances)
        return cls(evidence.head, mean - reach, mean + reach)

    def score(self, h: Array) -> Array:
        return -self.head.log_partition(np.clip(h, self.low, self.high))
