"""Principal axes, by the thin decomposition where there are fewer rows than dimensions, and whitening by them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array

_NULL = 1e-13  # of the largest eigenvalue; smaller ones are rounding error


@dataclass(frozen=True)
class Axes:
    values: Array  # (d,), largest first
    vectors: Array  # (d, r); the axes left out have the value 0

    @classmethod
    def of_matrix(cls, matrix: Array) -> Self:
        values, vectors = np.linalg.eigh(matrix)
        return cls(np.maximum(values[::-1], 0), vectors[:, ::-1])

    @classmethod
    def of_rows(cls, rows: Array) -> Self:
        """Of rowsᵀ·rows."""
        count, d = rows.shape
        if count >= d:
            return cls.of_matrix(rows.T @ rows)
        small = cls.of_matrix(rows @ rows.T)
        values = small.values[small.values > _NULL * small.values.max(initial=0)]
        return cls(np.pad(values, (0, d - len(values))), rows.T @ (small.vectors[:, : len(values)] / np.sqrt(values)))

    @classmethod
    def isotropic(cls, d: int) -> Self:
        return cls(np.ones(d), np.eye(d))

    def after(self, count: int) -> Array:
        """(d, d − count): a basis of what the first `count` axes leave."""
        d, known = self.vectors.shape
        return (self.vectors if known == d else np.linalg.qr(self.vectors, "complete")[0])[:, count:]

    def oas_shrinkage(self, count: int) -> float:
        """How far to pull a covariance of `count` rows towards a multiple of the identity (Chen et al., 2010)."""
        d = len(self.values)
        mean_square, mean = (self.values**2).sum() / d**2, self.values.mean()
        spread = (count + 1) * (mean_square - mean**2 / d)
        return min((mean_square + mean**2) / spread, 1.0) if spread > 0 else 1.0

    def whitening(self, shrinkage: float, most_axes: int | None = None) -> "Whitening":
        vectors, floor = self.vectors[:, :most_axes], shrinkage * self.values.mean()
        variances = (1 - shrinkage) * self.values[: vectors.shape[1]] + floor
        return Whitening(np.ascontiguousarray(vectors), 1 - np.sqrt(floor / variances), float(floor**-0.5))


@dataclass(frozen=True)
class Whitening:
    """Σ^(−1/2) as `scale` times the identity, less some `damping` along each of `vectors`."""

    vectors: Array  # (d, r)
    damping: Array  # (r,)
    scale: float

    def __call__(self, rows: Array) -> Array:
        return self.scale * (rows - (rows @ self.vectors * self.damping) @ self.vectors.T)

    def matrix(self) -> Array:
        matrix = (self.vectors * (-self.scale * self.damping)) @ self.vectors.T
        matrix[np.diag_indices_from(matrix)] += self.scale
        return matrix
