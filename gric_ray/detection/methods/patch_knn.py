"""A patch-level nearest-neighbour detector, for small defects.

It follows PatchCore (Roth et al., CVPR 2022) and AnomalyDINO (Damm et al., WACV 2025).
"""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.coreset import coreset
from gric_ray.detection.fitting.folds import FOLDS
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.methods.base import PatchMethod

MAX_PATCHES = 16_000
WORST_SHARE = 0.01
MAP_SIDE = 16


@dataclass(frozen=True)
class PatchKnn(PatchMethod):
    """Scores by the mean cosine distance of an image's worst 1% of patches to their nearest trusted patches."""

    name = "patch_knn"
    width, worst = 1 + FOLDS + MAP_SIDE**2, 2.0

    bank: Array  # (patches, d) float16, of unit length, sorted by fold
    folds: Array  # (patches,)

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        return cls(np.zeros((0, 0), np.float16), np.zeros(0, np.int64))

    @classmethod
    def of(cls, patches: Array, folds: Array) -> Self:
        """Build the memory bank as a coreset of (images, patches, d) unit-length features, given each image's fold."""
        all_patches = patches.reshape(-1, patches.shape[2])
        chosen = coreset(all_patches, MAX_PATCHES)
        chosen = chosen[np.argsort(folds[chosen // patches.shape[1]], kind="stable")]
        return cls(all_patches[chosen].astype(np.float16), folds[chosen // patches.shape[1]])

    @cached_property
    def _bank(self) -> Array:
        return self.bank.astype(np.float32)

    def measure(self, patches: Array) -> Array:
        """Compute an image's score, its score without each fold's patches, and its heat map, as one vector.

        `patches` is (rows, columns, d).
        """
        grid, patches = patches.shape[:2], patches.reshape(-1, patches.shape[2])
        cosines, ends = patches @ self._bank.T, np.searchsorted(self.folds, np.arange(FOLDS + 1))
        best = np.array([cosines[:, a:b].max(axis=1, initial=-1) for a, b in itertools.pairwise(ends)])
        distances = 1 - np.array([best.max(axis=0), *(np.delete(best, fold, 0).max(axis=0) for fold in range(FOLDS))])
        worst = np.sort(distances, axis=1)[:, -math.ceil(WORST_SHARE * len(patches)) :]
        cells = [np.arange(MAP_SIDE) * side // MAP_SIDE for side in grid]
        heat = np.maximum.reduceat(np.maximum.reduceat(distances[0].reshape(grid), cells[0]), cells[1], axis=1)
        # An all-zero output would be taken for a failed image.
        return np.maximum(np.concatenate([worst.mean(axis=1), heat.ravel()]), 1e-9)

    @staticmethod
    def out_of_fold(outputs: Array, folds: Array) -> Array:
        return outputs[np.arange(len(folds)), 1 + folds]

    @staticmethod
    def heat_map(outputs: Array) -> Array:
        """Extract the (MAP_SIDE, MAP_SIDE) map of patch distances from the output of `measure`."""
        return outputs[1 + FOLDS :].reshape(MAP_SIDE, MAP_SIDE)
