"""The deep nearest-neighbour detector (Sun et al., ICML 2022)."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array, l2_normalise
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.methods.base import Method


def nearest_cosines(h: Array, bank: Array, count: int) -> Array:
    """Return each row's `count` largest cosines to the unit-length `bank`, as (n, count) with the smallest first."""
    count = min(count, len(bank))
    return np.partition(l2_normalise(h) @ bank.T, -count, axis=1)[:, -count:]


@dataclass(frozen=True)
class Knn(Method):
    """Scores by the cosine distance to the k-th nearest image in a sample of the trusted set."""

    name = "knn"

    bank: Array  # (sample, d) float32
    k: int

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        bank = l2_normalise(fit_inputs.sample.features).astype(np.float32)
        return cls(bank, fit_inputs.settings.neighbours or max(1, len(bank) // 200))

    def score(self, h: Array) -> Array:
        return 1 - nearest_cosines(h, self.bank, self.k)[:, 0]
