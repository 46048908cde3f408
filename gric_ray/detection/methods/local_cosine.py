"""A variant of `class_cosine` for trusted sets without labels."""

from typing import Self

import numpy as np

from gric_ray.data.rows import l2_normalise
from gric_ray.detection.fitting.axes import Axes
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.methods.class_cosine import MAX_AXES, SHRINKAGE, ClassCosine

NEIGHBOURS = 10
MAX_CENTRES = 2000


class LocalCosine(ClassCosine):
    """Scores like `class_cosine`, treating each sampled image and its ten nearest neighbours as a class."""

    name = "local_cosine"
    needs = frozenset()

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        mean = fit_inputs.statistics.mean
        centred = fit_inputs.sample.features - mean
        # A neighbourhood that took in most of a small set would lie at the mean, and have no direction.
        size, directions = min(NEIGHBOURS, len(centred) // 8) + 1, l2_normalise(centred).astype(np.float32)
        nearest = np.concatenate(
            [
                np.argpartition(some @ directions.T, -size, axis=1)[:, -size:].copy()
                for some in np.array_split(directions[:MAX_CENTRES], 8)
            ]
        )
        centres = np.array([centred[rows].mean(axis=0) for rows in np.sort(nearest, axis=1)])
        axes = Axes.of_rows((centred[:MAX_CENTRES] - centres) / np.sqrt(len(centres)))
        whitening = (axes if axes.values.any() else Axes.isotropic(len(mean))).whitening(SHRINKAGE, MAX_AXES)
        return cls(mean, whitening, l2_normalise(whitening(centres)))
