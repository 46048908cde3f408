"""Decides which images of a set are flagged, at a false-alarm rate or a false-discovery rate."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from gric_ray.data.rows import Array


@dataclass(frozen=True)
class PValueCounts:
    """A histogram of a set's p-values, which can be merged across partitions.

    It stays small for any set, because the number of calibration images bounds the number of distinct p-values.
    """

    p_values: Array  # ascending
    counts: Array

    @classmethod
    def of(cls, p_values: Array) -> Self:
        return cls(*np.unique(p_values, return_counts=True))

    def merge(self, other: "PValueCounts") -> "PValueCounts":
        p_values, index = np.unique(np.concatenate([self.p_values, other.p_values]), return_inverse=True)
        return PValueCounts(p_values, np.bincount(index, np.concatenate([self.counts, other.counts])).astype(np.int64))

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    def up_to(self, p: float) -> int:
        """Count the images with a p-value of at most `p`."""
        return int(self.counts[self.p_values <= p].sum())

    def q_values(self, p_values: Array) -> Array:
        """Compute Benjamini-Hochberg q-values: the lowest false-discovery rate at which each image is flagged."""
        ratios = self.p_values * self.total / np.cumsum(self.counts)
        return np.minimum.accumulate(ratios[::-1])[::-1][np.searchsorted(self.p_values, p_values)]


@dataclass(frozen=True)
class Rule:
    """The rule for flagging images. A false-discovery rate, if given, replaces the false-alarm rate."""

    false_alarm_rate: float
    false_discovery_rate: float | None = None

    def applied(self, scores: pa.Table, p_counts: PValueCounts) -> pa.Table:
        """Set `is_ood` and `q_value` from `p_value` in a table of scores. `p_counts` covers the whole set."""
        p = scores["p_value"].to_numpy()
        columns = dict(zip(scores.column_names, scores.columns, strict=True))
        return pa.table(columns | {"is_ood": p <= self.cut(p_counts), "q_value": p_counts.q_values(p)})

    def cut(self, p_counts: PValueCounts) -> float:
        """Return the p-value at or below which a set's images are flagged."""
        if self.false_discovery_rate is None:
            return self.false_alarm_rate
        return float(
            p_counts.p_values[p_counts.q_values(p_counts.p_values) <= self.false_discovery_rate].max(initial=0)
        )
