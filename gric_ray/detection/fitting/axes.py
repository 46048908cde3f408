"""Principal axes (the eigendecomposition of a covariance), and the whitening transform built from them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array

_ZERO_EIGENVALUE = 1e-13  # relative to the largest eigenvalue; smaller ones are rounding error


@dataclass(frozen=True)
class Axes:
    """The eigenvalues and eigenvectors of a covariance matrix."""

    values: Array  # (d,), largest first
    vectors: Array  # (d, r); the d − r axes that are left out have eigenvalue 0

    @classmethod
    def of_matrix(cls, matrix: Array) -> Self:
        """Decompose a symmetric (d, d) matrix."""
        values, vectors = np.linalg.eigh(matrix)
        return cls(np.maximum(values[::-1], 0), vectors[:, ::-1])

    @classmethod
    def of_rows(cls, rows: Array) -> Self:
        """Decompose rowsᵀ·rows. With fewer rows than dimensions, this uses the smaller Gram matrix."""
        count, d = rows.shape
        if count >= d:
            return cls.of_matrix(rows.T @ rows)
        gram = cls.of_matrix(rows @ rows.T)
        values = gram.values[gram.values > _ZERO_EIGENVALUE * gram.values.max(initial=0)]
        return cls(np.pad(values, (0, d - len(values))), rows.T @ (gram.vectors[:, : len(values)] / np.sqrt(values)))

    @classmethod
    def isotropic(cls, d: int) -> Self:
        """Return the axes of the identity covariance, a fallback for data that does not vary."""
        return cls(np.ones(d), np.eye(d))

    def after(self, count: int) -> Array:
        """Return a (d, d − count) basis of the orthogonal complement of the first `count` axes."""
        d, known = self.vectors.shape
        return (self.vectors if known == d else np.linalg.qr(self.vectors, "complete")[0])[:, count:]

    def oas_shrinkage(self, count: int) -> float:
        """Estimate how far to shrink a covariance of `count` rows towards a multiple of the identity.

        This is oracle approximating shrinkage (Chen et al., 2010).
        """
        d = len(self.values)
        mean_square, mean = (self.values**2).sum() / d**2, self.values.mean()
        spread = (count + 1) * (mean_square - mean**2 / d)
        return min((mean_square + mean**2) / spread, 1.0) if spread > 0 else 1.0

    def whitening(self, shrinkage: float, max_axes: int | None = None) -> "Whitening":
        """Build the whitening transform of the shrunk covariance, from at most `max_axes` leading axes."""
        vectors, floor = self.vectors[:, :max_axes], shrinkage * self.values.mean()
        variances = (1 - shrinkage) * self.values[: vectors.shape[1]] + floor
        return Whitening(np.ascontiguousarray(vectors), 1 - np.sqrt(floor / variances), float(floor**-0.5))


@dataclass(frozen=True)
class Whitening:
    """Multiplies rows by Σ^(−1/2), without storing a (d, d) matrix.

    The matrix is `scale` times the identity, reduced by a share `damping` along each of `vectors`.
    """

    vectors: Array  # (d, r)
    damping: Array  # (r,)
    scale: float

    def __call__(self, rows: Array) -> Array:
        return self.scale * (rows - (rows @ self.vectors * self.damping) @ self.vectors.T)

    def matrix(self) -> Array:
        """Return the transform as a dense (d, d) matrix."""
        matrix = (self.vectors * (-self.scale * self.damping)) @ self.vectors.T
        matrix[np.diag_indices_from(matrix)] += self.scale
        return matrix
