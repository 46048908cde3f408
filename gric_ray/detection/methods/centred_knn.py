"""A nearest-neighbour detector on mean-centred features."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array, l2_normalise
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.methods.base import Method
from gric_ray.detection.methods.knn import nearest_cosines


@dataclass(frozen=True)
class CentredKnn(Method):
    """Scores by one minus the mean cosine of h − μ to its five nearest sampled trusted images, centred the same way.

    It compares angles as `whitened_cosine` does, but to single images instead of class means, so it needs no labels.
    """

    name = "centred_knn"

    mean: Array  # (d,)
    bank: Array  # (sample, d) float32
    k: int = 5

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        mean = fit_inputs.statistics.mean
        return cls(mean, l2_normalise(fit_inputs.sample.features - mean).astype(np.float32))

    def score(self, h: Array) -> Array:
        return 1 - nearest_cosines(h - self.mean, self.bank, self.k).mean(axis=1)
