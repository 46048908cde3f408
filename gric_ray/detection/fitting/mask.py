"""GRIC's mask, which zeroes the embedding coordinates that carry most of the leading principal components."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array, l2_normalise
from gric_ray.detection.fitting.statistics import Statistics
from gric_ray.errors import InputError


@dataclass(frozen=True)
class Mask:
    """The k embedding coordinates that GRIC sets to zero.

    By default `k` is the first j with r_j − r_{j+1} < threshold, where r are the correlation matrix's eigenvalue
    shares. Coordinate i has importance Σ_{j≤k} λ_j v_ij², and the k most important are masked. Both rules are our
    interpretation: the GRIC appendix does not state them.
    """

    coordinates: Array  # (k,), ascending
    spectrum: Array  # (d,): the eigenvalue shares r

    @classmethod
    def fit(cls, statistics: Statistics, *, k: int | None = None, threshold: float = 1e-4) -> Self:
        """Choose the coordinates to mask, and also how many unless `k` is given."""
        axes = statistics.correlation_axes
        values, vectors = axes.values, axes.vectors
        shares = values / values.sum() if values.any() else values
        if k is None:
            flat = np.flatnonzero(-np.diff(shares) < threshold)
            # A spectrum that never flattens has few dimensions; masking them all would leave nothing to score.
            k = int(flat[0]) + 1 if len(flat) else len(shares) // 2
        if not 0 <= k < len(shares):
            raise InputError(f"k must be from 0 to {len(shares) - 1} for embeddings of {len(shares)} dimensions")
        # With k or fewer images every importance is 1. Rounding keeps noise, which depends on row order, from deciding.
        importance = np.round(vectors[:, :k] ** 2 @ values[: min(k, vectors.shape[1])], 10)
        return cls(np.sort(np.argsort(-importance, kind="stable")[:k]), shares)

    @property
    def k(self) -> int:
        return len(self.coordinates)

    def apply(self, features: Array, *, renormalise: bool) -> Array:
        """Return a float64 copy of the features with the masked coordinates zeroed."""
        masked = np.array(features, dtype=np.float64)
        masked[:, self.coordinates] = 0
        return l2_normalise(masked) if renormalise else masked
