"""Fits ridge regressions out of fold, from sums that any number of tasks can compute apart and then add up."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.linalg

from gric_ray.data.rows import Array

FOLDS = 5

Penalty = Callable[[float, float], float]  # maps the rows' total weight and their total variance to the L2 penalty


@dataclass(frozen=True)
class Linear:
    weight: Array
    bias: Array

    def __call__(self, x: Array) -> Array:
        return np.asarray(x @ self.weight + self.bias)


@dataclass
class FoldSums:
    """XᵀWX and XᵀWY, side by side, for each fold. X starts with a column of ones."""

    dtype: type = np.float64  # float32 halves the memory, and is enough for a few large additions
    sums: Array | None = None  # one block for all folds, since many arrays of this size would fragment the heap

    @property
    def width(self) -> int:
        return 0 if self.sums is None else self.sums.shape[1] - 1

    @property
    def covers_every_fold(self) -> bool:
        """Whether each fold has rows outside it, so that `fit` can be called."""
        return self.sums is not None and bool((self.sums[:, 0, 0] > 0).sum() > 1)

    def add(self, fold: int, x: Array, y: Array, weights: Array | None = None) -> None:
        """Add (n, d) inputs and their (n, k) targets to a fold."""
        roots = np.sqrt(np.ones(len(x)) if weights is None else weights).astype(np.float32)[:, None]
        used, side = roots[:, 0] > 0, 1 + x.shape[1]
        inputs = np.hstack([roots[used], x[used] * roots[used]], dtype=np.float32)
        if self.sums is None:
            self.sums = np.zeros((FOLDS, side, side + y.shape[1]), self.dtype)
        self.sums[fold, :, :side] += inputs.T @ inputs
        self.sums[fold, :, side:] += inputs.T @ (y[used] * roots[used]).astype(np.float32)

    def merge(self, other: "FoldSums") -> "FoldSums":
        if other.sums is not None:
            self.sums = other.sums.copy() if self.sums is None else np.add(self.sums, other.sums, out=self.sums)
        return self

    def moments_without(self, fold: int) -> tuple[float, Array, Array]:
        """Return the other folds' total weight, the mean of [X, Y], and the covariance of X with [X, Y]."""
        assert self.sums is not None
        sums = self.sums.sum(axis=0, dtype=np.float64, where=(np.arange(FOLDS) != fold)[:, None, None])
        weight, means = sums[0, 0], sums[0, 1:] / sums[0, 0]
        return weight, means, sums[1:, 1:] / weight - np.outer(means[: self.width], means)

    def fit(self, penalty: Penalty) -> list[Linear]:
        """Fit, for each fold, a regression that has seen none of its rows."""
        fitted = []
        for weight, means, covariance in map(self.moments_without, range(FOLDS)):
            width = len(covariance)
            ridge = max(penalty(weight, np.trace(covariance[:, :width])) / weight, 1e-6)
            slopes = scipy.linalg.solve(
                covariance[:, :width] + ridge * np.eye(width), covariance[:, width:], assume_a="sym"
            )
            fitted.append(
                Linear(slopes.astype(np.float32), (means[width:] - means[:width] @ slopes).astype(np.float32))
            )
        return fitted
