"""The DICE detector (Sun and Li, ECCV 2022), alone and combined with ReAct."""

from typing import Self

import numpy as np

from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.priors import Head
from gric_ray.detection.methods.energy import Energy
from gric_ray.detection.methods.react import React, ceiling


def sparse_head(fit_inputs: FitInputs) -> Head:
    """Keep only the head's weights whose contribution W_ci·μ_i is above the 90th percentile."""
    contribution = fit_inputs.head.weight * fit_inputs.statistics.mean
    return Head(fit_inputs.head.weight * (contribution > np.percentile(contribution, 90)), fit_inputs.head.bias)


class Dice(Energy):
    """Scores by the energy of a sparsified head."""

    name = "dice"

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        return cls(sparse_head(fit_inputs))


class DiceReact(React):
    """Scores by the energy of a sparsified head, on features clipped as in ReAct."""

    name = "dice_react"

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        return cls(sparse_head(fit_inputs), ceiling(fit_inputs))
