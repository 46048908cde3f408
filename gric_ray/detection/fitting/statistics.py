"""Count, mean, scatter and class means in float64, mergeable in any order."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, cast

import numpy as np
from scipy.sparse import csr_array

from gric_ray.data.rows import Array, classes_of
from gric_ray.detection.fitting.axes import Axes

# Below this share of a coordinate's mean square, its variance is rounding error.
_CONSTANT = 1e-24


@dataclass(frozen=True)
class Statistics:
    """Fewer rows than dimensions are kept as their `deviations` from the mean, and have no `summed` scatter."""

    count: int
    mean: Array  # (d,)
    summed: Array | None
    labels: Array  # (c,), sorted
    class_counts: Array  # (c,)
    class_means: Array  # (c, d)
    deviations: tuple[Array, Array] | None = None  # (count, d), and each row's class

    @classmethod
    def of(cls, features: Array, labels: Array) -> Self:
        count = len(features)
        mean = features.sum(axis=0, dtype=np.float64) / max(count, 1)
        centred = features - mean
        names, index = classes_of(labels)
        counts = np.bincount(index, minlength=len(names))
        membership = csr_array((1 / counts[index], (index, np.arange(count))), shape=(len(names), count))
        summed, deviations = (None, (centred, index)) if count < len(mean) else (centred.T @ centred, None)
        return cls(count, mean, summed, names, counts, membership @ centred + mean, deviations)

    @cached_property
    def scatter(self) -> Array:
        """(d, d): the sum of (h − mean)(h − mean)ᵀ."""
        return self.deviations[0].T @ self.deviations[0] if self.deviations else cast(Array, self.summed)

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
        return self.merge(
            replace(part, count=-part.count, summed=-part.scatter, deviations=None, class_counts=-part.class_counts)
        )

    @property
    def covariance(self) -> Array:
        """Divided by n."""
        return self.scatter / self.count

    @property
    def variances(self) -> Array:
        return (self.deviations[0] ** 2).mean(axis=0) if self.deviations else np.diag(self.scatter) / self.count

    @property
    def _standardising(self) -> Array:
        variances = self.variances
        varies = variances > _CONSTANT * self.mean**2
        return np.divide(1, np.sqrt(variances), out=np.zeros_like(variances), where=varies)

    @property
    def correlation(self) -> Array:
        """A constant coordinate gets a row and a column of zeros."""
        return self.covariance * np.outer(self._standardising, self._standardising)

    @property
    def correlation_axes(self) -> Axes:
        if self.deviations:
            return Axes.of_rows(self.deviations[0] * (self._standardising / np.sqrt(self.count)))
        return Axes.of_matrix(self.correlation)

    def axes_about(self, origin: Array) -> Axes:
        """Of the mean of (h − origin)(h − origin)ᵀ."""
        offset = self.mean - origin
        if self.deviations:
            return Axes.of_rows((self.deviations[0] + offset) / np.sqrt(self.count))
        return Axes.of_matrix(self.covariance + np.outer(offset, offset))

    @cached_property
    def within_class_axes(self) -> Axes:
        """Of the covariance pooled over the classes, divided by n."""
        offsets = self.class_means - self.mean
        if self.deviations:
            axes = Axes.of_rows((self.deviations[0] - offsets[self.deviations[1]]) / np.sqrt(self.count))
        else:
            axes = Axes.of_matrix((self.scatter - offsets.T @ (offsets * self.class_counts[:, None])) / self.count)
        # With one image a class nothing varies within classes, and with one image nothing varies at all.
        noise = 1e-12 * self.variances.sum() + 1e-14 * (self.mean @ self.mean)
        axes = axes if axes.values.sum() > noise else self.axes_about(self.mean)
        return axes if axes.values.sum() > noise else Axes.isotropic(len(self.mean))

    @cached_property
    def whitening(self) -> Array:
        """A with A·Aᵀ = Σ⁻¹, where Σ is the within-class covariance after OAS shrinkage."""
        axes = self.within_class_axes
        return axes.whitening(axes.oas_shrinkage(self.count)).matrix()

    @property
    def class_offsets(self) -> Array:
        """A lone class lies at the mean exactly; its rounding error must not pass for a direction."""
        return (self.class_means - self.mean) * (len(self.labels) > 1)

    @cached_property
    def whitened_class_means(self) -> Array:
        return self.class_offsets @ self.whitening
