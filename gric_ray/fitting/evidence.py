"""Everything a detector may fit from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gric_ray.fitting.knowledge import Head, Knowledge, Need
from gric_ray.fitting.mask import Mask
from gric_ray.fitting.rows import UNLABELLED, Array, Batch, Rows, T, unit
from gric_ray.fitting.split import Split, summarise
from gric_ray.fitting.statistics import Statistics
from gric_ray.settings import Settings

Transform = Callable[[Array], Array]


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """`statistics` and `sample` describe the fit rows after `transform`, which turns embeddings into features."""

    statistics: Statistics
    sample: Batch
    mask: Mask
    knowledge: Knowledge
    settings: Settings
    rows: Rows
    split: Split
    transform: Transform

    @classmethod
    def gather(
        cls, rows: Rows, knowledge: Knowledge, settings: Settings, *, hold_out: bool
    ) -> tuple["Evidence", Batch]:
        """The evidence, and the calibration slice that was kept out of it."""
        split = Split.plan(rows, seed=settings.seed, hold_out=hold_out)
        # Not the bound method, which would send every prompt and word along to each task.
        transform = Knowledge(unit_length=knowledge.unit_length).prepare
        statistics, sample, held_out = summarise(rows, split, transform)
        evidence = cls(
            statistics=statistics,
            sample=sample.with_features(transform(sample.features)),
            mask=Mask.fit(statistics, k=settings.k, threshold=settings.k_threshold),
            knowledge=knowledge,
            settings=settings,
            rows=rows,
            split=split,
            transform=transform,
        )
        return evidence, held_out

    @property
    def met_needs(self) -> set[Need]:
        return self.knowledge.met_needs(int(np.sum(self.statistics.labels != UNLABELLED)))

    @property
    def head(self) -> Head:
        return _given(self.knowledge.head)

    @property
    def plain(self) -> Array:
        return _given(self.knowledge.plain)

    @property
    def informative(self) -> Array:
        return _given(self.knowledge.informative)

    @property
    def lexicon(self) -> Array:
        return _given(self.knowledge.lexicon)

    @cached_property
    def masked(self) -> "Evidence":
        mask, renormalise = self.mask, self.knowledge.unit_length
        return self._after(lambda h: mask.apply(h, renormalise=renormalise))

    @cached_property
    def normalised(self) -> "Evidence":
        return self if self.knowledge.unit_length else self._after(unit)

    def _after(self, step: Transform) -> "Evidence":
        """Normalising is not linear, so the new statistics take another pass over the rows."""
        before = self.transform

        def transform(embeddings: Array) -> Array:
            return step(before(embeddings))

        statistics, *_ = summarise(self.rows, self.split, transform)
        sample = self.sample.with_features(step(self.sample.features))
        return replace(self, statistics=statistics, sample=sample, transform=transform)

    def folds(self, count: int, *, most_rows: int) -> Iterator[tuple["Evidence", Array]]:
        """For cross-fitting: the evidence as it would be without a fold of the sample, and that fold's features."""
        position = np.arange(len(self.sample))
        for fold in range(count):
            held = (position % count == fold) & (position < most_rows)
            if 0 < held.sum() < len(self.sample):
                probe = self.sample[held]
                statistics = self.statistics.without(Statistics.of(probe.features, probe.labels))
                yield replace(self, statistics=statistics, sample=self.sample[~held]), probe.features


def _given(value: T | None) -> T:
    if value is None:
        raise RuntimeError("a detector used something that it does not list in `needs`")
    return value
