"""A detector as a contributor would write it. `test_adding_a_detector.py` puts this file in a copy of the package."""

from dataclasses import dataclass

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.priors import Need
from gric_ray.detection.methods.base import Method, PatchMethod


@dataclass(frozen=True)
class Centre:
    mean: Array


@dataclass(frozen=True)
class Distance(Method):
    name = "a_distance"
    optional_needs = frozenset({Need.LEXICON})
    can_be_masked = False

    centres: tuple[Centre, ...]
    words: int

    @classmethod
    def fit(cls, fit_inputs):
        words = len(fit_inputs.lexicon) if Need.LEXICON in fit_inputs.met_needs else 0
        return cls((Centre(fit_inputs.statistics.mean),), words)

    def score(self, h):
        return np.linalg.norm(h - self.centres[0].mean, axis=1)


@dataclass(frozen=True)
class PatchCount(PatchMethod):
    name = "patch_count"
    worst = 0.0

    @classmethod
    def fit(cls, fit_inputs):
        return cls()

    @classmethod
    def of(cls, patches, folds):
        return cls()

    def measure(self, patches):
        return np.array([patches[..., 0].size])

    @staticmethod
    def out_of_fold(outputs, folds):
        return outputs[:, 0]
