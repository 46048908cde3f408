"""ReAct (Sun et al., NeurIPS 2021): the energy of min(h, c), c the 90th percentile of ID activations."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.detectors.base import Method
from gric_ray.fitting.evidence import Evidence
from gric_ray.fitting.knowledge import Head, Need
from gric_ray.fitting.rows import Array


def ceiling(evidence: Evidence) -> float:
    return float(np.percentile(evidence.sample.features, 90))


@dataclass(frozen=True)
class React(Method):
    needs = frozenset({Need.HEAD})

    head: Head
    ceiling: float

    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        return cls(evidence.head, ceiling(evidence))

    def score(self, h: Array) -> Array:
        return -self.head.log_partition(np.minimum(h, self.ceiling))
