"""Count, mean, scatter and class means in float64, mergeable in any order."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from gric_ray.fitting.rows import Array

# Below this share of a coordinate's mean square, its variance is rounding error.
_CONSTANT = 1e-24


@dataclass(frozen=True)
class Statistics:
    count: int
    mean: Array  # (d,)
    scatter: Array  # (d, d): the sum of (h - mean)(h - mean)ᵀ
    labels: Array  # (c,), sorted
    class_counts: Array  # (c,)
    class_means: Array  # (c, d)

    @classmethod
    def of(cls, features: Array, labels: Array) -> Self:
        count = len(features)
        mean = features.sum(axis=0, dtype=np.float64) / max(count, 1)
        centred = features - mean
        names, index, counts = np.unique(labels.astype(str), return_inverse=True, return_counts=True)
        membership = csr_array((1 / counts[index], (index, np.arange(count))), shape=(len(names), count))
        return cls(count, mean, centred.T @ centred, names, counts, membership @ centred + mean)

    def merge(self, other: "Statistics") -> "Statistics":
        """The pairwise update of Chan, Golub and LeVeque, which never subtracts large sums of squares."""
        if not self.count or not other.count:
            return self if self.count else other
        count = self.count + other.count
        shift = other.mean - self.mean
        scatter = np.outer(shift, shift * (self.count * other.count / count))
        scatter += self.scatter
        scatter += other.scatter

        labels = np.union1d(self.labels, other.labels)
        mine, theirs = np.searchsorted(labels, self.labels), np.searchsorted(labels, other.labels)
        counts, means = np.zeros(len(labels), dtype=np.int64), np.zeros((len(labels), len(shift)))
        counts[mine], means[mine] = self.class_counts, self.class_means
        counts[theirs] += other.class_counts
        weights = other.class_counts / np.maximum(counts[theirs], 1)
        means[theirs] += (other.class_means - means[theirs]) * weights[:, None]
        mean, left = self.mean + shift * (other.count / count), counts > 0
        return Statistics(count, mean, scatter, labels[left], counts[left], means[left])

    def without(self, part: "Statistics") -> "Statistics":
        """The statistics of these rows less some of them: the same update, with negative weight."""
        return self.merge(replace(part, count=-part.count, scatter=-part.scatter, class_counts=-part.class_counts))

    @property
    def covariance(self) -> Array:
        """Divided by n."""
        return self.scatter / self.count

    @property
    def correlation(self) -> Array:
        """A constant coordinate gets a row and a column of zeros."""
        variance = np.diag(self.covariance)
        varies = variance > _CONSTANT * self.mean**2
        scale = np.divide(1, np.sqrt(variance), out=np.zeros_like(variance), where=varies)
        return self.covariance * np.outer(scale, scale)

    @property
    def within_class_covariance(self) -> Array:
        """Pooled over the classes, divided by n."""
        offsets = (self.class_means - self.mean) * np.sqrt(self.class_counts)[:, None]
        return (self.scatter - offsets.T @ offsets) / self.count

    @cached_property
    def whitening(self) -> Array:
        """A with A·Aᵀ = Σ⁻¹, where Σ is the within-class covariance after OAS shrinkage (Chen et al., 2010)."""
        d = len(self.mean)
        noise = 1e-12 * np.trace(self.covariance) + 1e-14 * (self.mean @ self.mean)
        # With one image a class nothing varies within classes, and with one image nothing varies at all.
        covariance = next(
            (c for c in (self.within_class_covariance, self.covariance) if np.trace(c) > noise), np.eye(d)
        )
        mean_square, mean_variance = np.mean(covariance**2), np.trace(covariance) / d
        spread = (self.count + 1) * (mean_square - mean_variance**2 / d)
        shrinkage = min((mean_square + mean_variance**2) / spread, 1.0) if spread > 0 else 1.0
        values, vectors = principal_axes(covariance)
        return vectors / np.sqrt((1 - shrinkage) * values + shrinkage * mean_variance)

    @cached_property
    def whitened_class_means(self) -> Array:
        """A lone class lies at the mean exactly; its rounding error must not pass for a direction."""
        return (self.class_means - self.mean) @ self.whitening * (len(self.labels) > 1)


def principal_axes(matrix: Array) -> tuple[Array, Array]:
    """Eigenvalues of a covariance-like matrix, largest first, and their eigenvectors as columns."""
    values, vectors = np.linalg.eigh(matrix)
    return np.maximum(values[::-1], 0), vectors[:, ::-1]
