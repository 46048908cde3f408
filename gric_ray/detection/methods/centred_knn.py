"""One minus the mean cosine of h − μ to its five nearest sampled ID images, centred the same way."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array, unit
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.methods.base import Method
from gric_ray.detection.methods.knn import nearest_cosines


@dataclass(frozen=True)
class CentredKnn(Method):
    """What `whitened_cosine` asks of class means, asked of single images where there are no labels."""

    name = "centred_knn"

    mean: Array  # (d,)
    bank: Array  # (sample, d) float32
    k: int = 5

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        mean = fit_inputs.statistics.mean
        return cls(mean, unit(fit_inputs.sample.features - mean).astype(np.float32))

    def score(self, h: Array) -> Array:
        return 1 - nearest_cosines(h - self.mean, self.bank, self.k).mean(axis=1)
