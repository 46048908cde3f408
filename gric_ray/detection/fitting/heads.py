"""Trains a linear head on labelled embeddings, for the baselines that are defined by a training loss."""

from collections.abc import Callable

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.priors import Head

_STEPS, _MOMENTUM, _DECAY = 200, 0.9, 1e-3


def train_head(features: Array, start: Array, gradient: Callable[[Array], Array], rate: float) -> Head:
    """Train a linear head by gradient descent with momentum, from the weights `start`.

    `gradient` maps (n, outputs) logits to the derivative of each row's loss. The number of steps is fixed, so that
    rounding cannot change where training stops. Features are centred and scaled to a mean squared length of one, and a
    constant feature provides the bias.
    """
    mean = features.mean(axis=0)
    scale = 1 / max(np.sqrt(((features - mean) ** 2).sum(axis=1).mean()), 1e-12)
    x = np.column_stack([(features - mean) * scale, np.full(len(features), 0.5)])
    weights, velocity = np.pad(start * scale, ((0, 0), (0, 1))), 0.0
    for _ in range(_STEPS):
        velocity = _MOMENTUM * velocity + gradient(x @ weights.T).T @ x / len(x) + _DECAY * weights
        weights -= rate * velocity
    weight = weights[:, :-1] * scale
    return Head(weight, 0.5 * weights[:, -1] - weight @ mean)
