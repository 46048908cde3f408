"""The LogitNorm detector (Wei et al., ICML 2022)."""

from typing import Self

import numpy as np
from scipy.special import softmax

from gric_ray.data.rows import Array, classes_of
from gric_ray.detection.fitting.heads import train_head
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.priors import Need
from gric_ray.detection.fitting.statistics import Statistics
from gric_ray.detection.methods.msp import Msp

TEMPERATURE = 0.04


class LogitNorm(Msp):
    """Scores by the maximum softmax probability of a head trained with cross-entropy on ℓ / (τ‖ℓ‖).

    The paper trains the whole network. Here the embeddings stay fixed, and the head starts from the class means.
    """

    name = "logitnorm"
    needs = frozenset({Need.LABELS})

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        sample = fit_inputs.sample
        names, classes = classes_of(sample.labels)
        targets = np.eye(len(names))[classes]

        def gradient(logits: Array) -> Array:
            norms = np.sqrt((logits**2).sum(axis=1, keepdims=True) + 1e-4)
            scaled = logits / norms
            errors = (softmax(scaled / TEMPERATURE, axis=1) - targets) / TEMPERATURE
            return (errors - scaled * (errors * scaled).sum(axis=1, keepdims=True)) / norms

        start = 4 * Statistics.of(sample.features, sample.labels).class_offsets
        return cls(train_head(sample.features, start, gradient, rate=0.02))
