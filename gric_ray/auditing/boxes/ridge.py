"""Fits ridge regressions out of fold, from sums that any number of tasks can compute apart and then add up."""

from collections.abc import Callable
from dataclasses import dataclass, field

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

    by_fold: dict[int, Array] = field(default_factory=dict)

    def add(self, fold: int, x: Array, y: Array, weights: Array | None = None) -> None:
        """Add (n, d) inputs and their (n, k) targets to a fold."""
        roots = np.sqrt(np.ones(len(x)) if weights is None else weights).astype(np.float32)[:, None]
        used = roots[:, 0] > 0
        inputs = np.hstack([roots[used], x[used] * roots[used]], dtype=np.float32)
        targets = (y[used] * roots[used]).astype(np.float32)
        self.merge(FoldSums({fold: np.hstack([inputs.T @ inputs, inputs.T @ targets], dtype=np.float64)}))

    def merge(self, other: "FoldSums") -> "FoldSums":
        for fold, sums in other.by_fold.items():
            self.by_fold[fold] = self.by_fold[fold] + sums if fold in self.by_fold else sums
        return self

    @property
    def covers_every_fold(self) -> bool:
        """Whether each fold has rows outside it, so that `fit` can be called."""
        return sum(sums[0, 0] > 0 for sums in self.by_fold.values()) > 1

    def moments_without(self, fold: int) -> tuple[float, Array, Array]:
        """Return the other folds' total weight, the mean of [X, Y], and the covariance of X with [X, Y]."""
        sums = sum(sums for other, sums in self.by_fold.items() if other != fold)
        assert isinstance(sums, np.ndarray)
        weight, means = sums[0, 0], sums[0, 1:] / sums[0, 0]
        return weight, means, sums[1:, 1:] / weight - np.outer(means[: len(sums) - 1], means)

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
