"""The p-values of a set as counts, which merge, and the q-values that follow from them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from gric_ray.data.rows import Array


@dataclass(frozen=True)
class PValueCounts:
    """There are no more distinct p-values than calibration images, however large the set."""

    p_values: Array  # ascending
    counts: Array

    @classmethod
    def of(cls, p_values: Array) -> Self:
        return cls(*np.unique(p_values, return_counts=True))

    def merge(self, other: "PValueCounts") -> "PValueCounts":
        p_values, places = np.unique(np.concatenate([self.p_values, other.p_values]), return_inverse=True)
        return PValueCounts(p_values, np.bincount(places, np.concatenate([self.counts, other.counts])).astype(np.int64))

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    def up_to(self, p: float) -> int:
        return int(self.counts[self.p_values <= p].sum())

    def q_values(self, p_values: Array) -> Array:
        """Benjamini and Hochberg's: the least false-discovery rate at which each of these images is flagged."""
        ratios = self.p_values * self.total / np.cumsum(self.counts)
        return np.minimum.accumulate(ratios[::-1])[::-1][np.searchsorted(self.p_values, p_values)]


@dataclass(frozen=True)
class Rule:
    """What is flagged. A false-discovery rate, where there is one, takes the place of the false-alarm rate."""

    false_alarm_rate: float
    false_discovery_rate: float | None = None

    def applied(self, scores: pa.Table, tally: PValueCounts) -> pa.Table:
        """Some scores of the set of this `tally`, with `q_value` and `is_ood` derived from `p_value`."""
        p = scores["p_value"].to_numpy()
        columns = dict(zip(scores.column_names, scores.columns, strict=True))
        return pa.table(columns | {"is_ood": p <= self.cut(tally), "q_value": tally.q_values(p)})

    def cut(self, tally: PValueCounts) -> float:
        """The p-value up to which a set's images are flagged."""
        if self.false_discovery_rate is None:
            return self.false_alarm_rate
        return float(tally.p_values[tally.q_values(tally.p_values) <= self.false_discovery_rate].max(initial=0))
