"""Summary statistics of features, in float64, that can be computed per batch and merged in any order."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, cast

import numpy as np
from scipy.sparse import csr_array

from gric_ray.data.rows import Array, classes_of
from gric_ray.detection.fitting.axes import Axes

# Below this share of a coordinate's mean square, its variance is rounding error.
_ZERO_VARIANCE = 1e-24


@dataclass(frozen=True)
class Statistics:
    """The count, mean, scatter matrix and class means of some rows.

    With fewer rows than dimensions, the rows' `deviations` from the mean are smaller than the (d, d) scatter matrix, so
    they are kept instead and `summed_scatter` is None.
    """

    count: int
    mean: Array  # (d,)
    summed_scatter: Array | None
    labels: Array  # (c,), sorted
    class_counts: Array  # (c,)
    class_means: Array  # (c, d)
    deviations: tuple[Array, Array] | None = None  # (count, d), and each row's class

    @classmethod
    def of(cls, features: Array, labels: Array) -> Self:
        """Compute the statistics of (n, d) features with these labels."""
        count = len(features)
        mean = features.sum(axis=0, dtype=np.float64) / max(count, 1)
        centred = features - mean
        names, index = classes_of(labels)
        counts = np.bincount(index, minlength=len(names))
        membership = csr_array((1 / counts[index], (index, np.arange(count))), shape=(len(names), count))
        summed_scatter, deviations = (None, (centred, index)) if count < len(mean) else (centred.T @ centred, None)
        return cls(count, mean, summed_scatter, names, counts, membership @ centred + mean, deviations)

    @cached_property
    def scatter(self) -> Array:
        """The (d, d) scatter matrix: the sum of (h − mean)(h − mean)ᵀ."""
        return self.deviations[0].T @ self.deviations[0] if self.deviations else cast(Array, self.summed_scatter)

    def merge(self, other: "Statistics") -> "Statistics":
        """Combine the statistics of two sets of rows.

        This is the pairwise update of Chan, Golub and LeVeque, which never subtracts large sums of squares.
        """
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
        mean, present = self.mean + shift * (other.count / count), counts > 0
        return Statistics(count, mean, scatter, labels[present], counts[present], means[present])

    def without(self, part: "Statistics") -> "Statistics":
        """Remove the contribution of a subset of the rows, by merging it with negative weight."""
        return self.merge(
            replace(
                part, count=-part.count, summed_scatter=-part.scatter, deviations=None, class_counts=-part.class_counts
            )
        )

    @property
    def covariance(self) -> Array:
        """The covariance matrix, normalised by n rather than n − 1."""
        return self.scatter / self.count

    @property
    def variances(self) -> Array:
        return (self.deviations[0] ** 2).mean(axis=0) if self.deviations else np.diag(self.scatter) / self.count

    @property
    def _inverse_deviations(self) -> Array:
        variances = self.variances
        varies = variances > _ZERO_VARIANCE * self.mean**2
        return np.divide(1, np.sqrt(variances), out=np.zeros_like(variances), where=varies)

    @property
    def correlation(self) -> Array:
        """The correlation matrix. A constant coordinate gets a row and a column of zeros."""
        return self.covariance * np.outer(self._inverse_deviations, self._inverse_deviations)

    @property
    def correlation_axes(self) -> Axes:
        """The principal axes of the correlation matrix."""
        if self.deviations:
            return Axes.of_rows(self.deviations[0] * (self._inverse_deviations / np.sqrt(self.count)))
        return Axes.of_matrix(self.correlation)

    def axes_about(self, origin: Array) -> Axes:
        """Return the principal axes of the second moment about `origin`, the mean of (h − origin)(h − origin)ᵀ."""
        offset = self.mean - origin
        if self.deviations:
            return Axes.of_rows((self.deviations[0] + offset) / np.sqrt(self.count))
        return Axes.of_matrix(self.covariance + np.outer(offset, offset))

    @cached_property
    def within_class_axes(self) -> Axes:
        """The principal axes of the pooled within-class covariance, normalised by n."""
        offsets = self.class_means - self.mean
        if self.deviations:
            axes = Axes.of_rows((self.deviations[0] - offsets[self.deviations[1]]) / np.sqrt(self.count))
        else:
            axes = Axes.of_matrix((self.scatter - offsets.T @ (offsets * self.class_counts[:, None])) / self.count)
        # With one image per class nothing varies within classes, and with one image nothing varies at all.
        noise = 1e-12 * self.variances.sum() + 1e-14 * (self.mean @ self.mean)
        axes = axes if axes.values.sum() > noise else self.axes_about(self.mean)
        return axes if axes.values.sum() > noise else Axes.isotropic(len(self.mean))

    @cached_property
    def whitening(self) -> Array:
        """The whitening matrix A, with A·Aᵀ = Σ⁻¹ for the within-class covariance Σ after OAS shrinkage."""
        axes = self.within_class_axes
        return axes.whitening(axes.oas_shrinkage(self.count)).matrix()

    @property
    def class_offsets(self) -> Array:
        """The class means minus the overall mean.

        With a single class they are exactly zero, so that rounding error is not mistaken for a direction.
        """
        return (self.class_means - self.mean) * (len(self.labels) > 1)

    @cached_property
    def whitened_class_means(self) -> Array:
        return self.class_offsets @ self.whitening
