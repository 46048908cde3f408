"""The virtual-logit matching (ViM) detector (Wang et al., CVPR 2022)."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.priors import Head, Need
from gric_ray.detection.methods.base import Method


@dataclass(frozen=True)
class Vim(Method):
    """Scores by α·‖residual of (h − o)‖ − logsumexp(ℓ), with the origin o = −W⁺b.

    The residual is the part that lies outside the trusted features' principal subspace.
    """

    name = "vim"
    needs = frozenset({Need.HEAD})

    head: Head
    origin: Array  # (d,)
    residual_axes: Array  # (d, d − principal dimensions)
    alpha: float

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        head, statistics, sample = fit_inputs.head, fit_inputs.statistics, fit_inputs.sample.features
        origin = -np.linalg.pinv(head.weight) @ head.bias
        # The subspace takes half of what the images can span, so that a small set leaves a residual to measure α on.
        residual_axes = statistics.axes_about(origin).after(min(len(origin), statistics.count) // 2)
        residual = np.linalg.norm((sample - origin) @ residual_axes, axis=1).mean()
        return cls(head, origin, residual_axes, float(head.logits(sample).max(axis=1).mean() / max(residual, 1e-9)))

    def score(self, h: Array) -> Array:
        residual = np.linalg.norm((h - self.origin) @ self.residual_axes, axis=1)
        return self.alpha * residual - self.head.log_partition(h)
