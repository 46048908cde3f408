"""One pass over the trusted set: statistics of the fit rows, a bounded sample of them, and the calibration slice."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.errors import InputError
from gric_ray.fitting.rows import Array, Batch, Rows, draw
from gric_ray.fitting.statistics import Statistics

CALIBRATION_SHARE = 0.2
FEWEST_CALIBRATION_ROWS = 20  # enough to flag at 5%
MOST_CALIBRATION_ROWS = 10_000
SAMPLE_ROWS = 10_000


@dataclass(frozen=True)
class Split:
    """Rows that drew a number below `first_fit` calibrate; those from there to `last_sampled` are the sample."""

    seed: int
    first_fit: np.uint64
    last_sampled: np.uint64

    @classmethod
    def plan(cls, rows: Rows, *, seed: int, hold_out: bool) -> Self:
        most = MOST_CALIBRATION_ROWS + SAMPLE_ROWS

        def least(a: tuple[int, Array], b: tuple[int, Array]) -> tuple[int, Array]:
            return a[0] + b[0], np.sort(np.concatenate([a[1], b[1]]))[:most]

        n, drawn = rows.reduce(lambda batch: (len(batch), draw(batch.ids, seed)), least, features=False)
        numbers = np.sort(drawn)
        if n < 1 + hold_out:
            raise InputError(f"fitting needs at least {1 + hold_out} usable trusted images, and n_samples={n}")
        wanted = max(round(CALIBRATION_SHARE * n), min(FEWEST_CALIBRATION_ROWS, n // 2))
        held = min(wanted, MOST_CALIBRATION_ROWS) if hold_out else 0
        return cls(seed, numbers[held], numbers[min(held + SAMPLE_ROWS, n) - 1])


@dataclass(frozen=True)
class Summary:
    statistics: Statistics
    sampled: list[Batch]
    held_out: list[Batch]

    def merge(self, other: "Summary") -> "Summary":
        statistics = self.statistics.merge(other.statistics)
        return Summary(statistics, _filled(self.sampled + other.sampled), _filled(self.held_out + other.held_out))


def _filled(batches: list[Batch]) -> list[Batch]:
    """Most batches of a large set add no row. One stays in any case, for its shape."""
    return [batch for batch in batches if len(batch)] or batches[:1]


def summarise(rows: Rows, split: Split, transform: Callable[[Array], Array]) -> tuple[Statistics, Batch, Batch]:
    """The statistics of the transformed fit rows; the sample and the calibration slice as stored, in drawn order."""

    def of_batch(batch: Batch) -> Summary:
        numbers = draw(batch.ids, split.seed)
        fits = numbers >= split.first_fit
        statistics = Statistics.of(transform(batch.features[fits]), batch.labels[fits])
        return Summary(statistics, [batch[fits & (numbers <= split.last_sampled)]], [batch[~fits]])

    def in_drawn_order(batches: list[Batch]) -> Batch:
        joined = Batch.concatenate(batches)
        return joined[np.argsort(draw(joined.ids, split.seed), kind="stable")]

    summary = rows.reduce(of_batch, Summary.merge)
    if not summary.statistics.count:
        raise InputError("no usable trusted image is left to fit on")
    return summary.statistics, in_drawn_order(summary.sampled), in_drawn_order(summary.held_out)
