"""Corrects outlier scores from examples, by kernel ridge regression on the embeddings.

Some images get a target, a regression spreads the targets to similar images, and its prediction moves their scores.
Only the source of the targets varies: a reviewer's decisions (`feedback.py`, and `verdicts/review_order.py` during the
review), altered copies of trusted images (`methods/camera_tolerant.py`), or the scores of the set itself
(`verdicts/adaptation.py`).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array

SHARPNESS = 3.0  # saved detectors hold weights for this value
_JITTER = 1e-6  # keeps the equations solvable when two landmarks are nearly equal


def kernel(a: Array, b: Array) -> Array:
    """Return the (len(a), len(b)) similarities exp(3 (cosine − 1)) of two arrays of unit-length rows."""
    similarities = a @ b.T
    similarities -= 1
    similarities *= SHARPNESS
    return np.asarray(np.exp(similarities, out=similarities))


def ridge_weights(points: Array, targets: Array, penalty: float) -> Array:
    """Solve the regression for one set of targets. `KernelRidge` is for several, and for leaving points out."""
    return np.linalg.solve(_penalised_kernel(points, penalty), targets)


def _penalised_kernel(points: Array, penalty: float) -> Array:
    matrix = kernel(points, points)
    matrix[np.diag_indices_from(matrix)] += penalty
    return matrix


@dataclass(frozen=True)
class ScoreScale:
    """Measures scores in standard deviations of the trusted images' scores, the unit of every correction.

    Scores that are all positive have a long tail, so their logarithm is used, and a correction multiplies them.
    """

    is_positive: bool
    deviation: float
    centre: float = 0.0

    @classmethod
    def of(cls, trusted_scores: Array) -> Self:
        is_positive = bool(trusted_scores.min() > 0)
        values = np.log(trusted_scores) if is_positive else trusted_scores
        return cls(is_positive, max(float(values.std()), 1e-12), float(values.mean()))

    def standardised(self, scores: Array) -> Array:
        return ((np.log(np.maximum(scores, 1e-300)) if self.is_positive else scores) - self.centre) / self.deviation

    def raised(self, scores: Array, deviations: Array) -> Array:
        """Raise scores by a number of standard deviations. A negative number lowers them."""
        step = self.deviation * deviations
        return scores * np.exp(step) if self.is_positive else scores + step


@dataclass(frozen=True)
class KernelRidge:
    """The exact regression on a few thousand points, which can then be solved cheaply for any targets.

    The prediction for new points is `kernel(new, points) @ weights(targets)`.
    """

    inverse: Array  # of the kernel matrix plus the penalty

    @classmethod
    def on(cls, points: Array, penalty: float) -> Self:
        return cls(np.linalg.inv(_penalised_kernel(points, penalty)))

    def weights(self, targets: Array) -> Array:
        return np.asarray(self.inverse @ targets)

    def leave_one_out(self, targets: Array) -> Array:
        """Predict each point's target from all the other points, in closed form."""
        return np.asarray(targets - self.weights(targets) / np.diag(self.inverse))

    def leave_neighbours_out(self, targets: Array, neighbours: Array) -> Array:
        """Predict each point's target without that point and without its row of the (points, k) `neighbours`."""
        blocks = np.column_stack([np.arange(len(targets)), neighbours])
        inverses = self.inverse[blocks[:, :, None], blocks[:, None, :]]
        return np.asarray(targets - np.linalg.solve(inverses, self.weights(targets)[blocks][:, :, None])[:, 0, 0])

    def without(self, left_out: Array) -> "KernelRidge":
        """Return the regression on the points outside a boolean mask, which is cheaper than preparing it anew."""
        rows = self.inverse[left_out]
        inverse = self.inverse[np.ix_(~left_out, ~left_out)]
        inverse -= rows[:, ~left_out].T @ np.linalg.solve(rows[:, left_out], rows[:, ~left_out])
        return KernelRidge(inverse)


@dataclass(frozen=True)
class FoldSums:
    """The same regression for any number of rows, as sums that can be merged, with one model for each fold left out.

    Each row is described by its similarities to a fixed set of landmarks (the Nyström method).
    """

    count: int
    products: Array  # (folds, landmarks, landmarks): XᵀX of each fold's rows
    moments: Array  # (landmarks, folds): Xᵀy of the rows outside each fold

    @classmethod
    def of(cls, similarities: Array, targets: Array, folds: Array) -> Self:
        """Sum some rows. `targets` is (rows, folds), with a column for each model."""
        in_fold = folds[:, None] == np.arange(targets.shape[1])
        products = np.empty((targets.shape[1], similarities.shape[1], similarities.shape[1]))
        for product, rows in zip(products, in_fold.T, strict=True):
            np.matmul(similarities[rows].T, similarities[rows], out=product)
        return cls(len(folds), products, similarities.T @ (targets * ~in_fold))

    def merge(self, other: "FoldSums") -> "FoldSums":
        return FoldSums(self.count + other.count, self.products + other.products, self.moments + other.moments)

    def weights(self, landmarks: Array, penalty: float) -> Array:
        """Solve for the (landmarks, folds) weights."""
        total = self.products.sum(axis=0) + penalty * kernel(landmarks, landmarks) + _JITTER * np.eye(len(landmarks))
        return np.column_stack(
            [np.linalg.solve(total - own, moment) for own, moment in zip(self.products, self.moments.T, strict=True)]
        )
