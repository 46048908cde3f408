"""DICE (Sun and Li, ECCV 2022): energy with only the weights whose W_ci·μ_i is above the 90th percentile."""

from typing import Self

import numpy as np

from gric_ray.detectors.energy import Energy
from gric_ray.detectors.react import React, ceiling
from gric_ray.fitting.evidence import Evidence
from gric_ray.fitting.knowledge import Head


def sparse_head(evidence: Evidence) -> Head:
    contribution = evidence.head.weight * evidence.statistics.mean
    return Head(evidence.head.weight * (contribution > np.percentile(contribution, 90)), evidence.head.bias)


class Dice(Energy):
    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        return cls(sparse_head(evidence))


class DiceReact(React):
    """On ReAct-clipped features."""

    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        return cls(sparse_head(evidence), ceiling(evidence))
