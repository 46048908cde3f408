"""Everything a detector may fit from."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gric_ray.data.rows import UNLABELLED, Array, Batch, Grouping, Rows, T, unit
from gric_ray.detection.fitting.folds import SAMPLE_ROWS, Split
from gric_ray.detection.fitting.mask import Mask
from gric_ray.detection.fitting.priors import Head, Need, Priors
from gric_ray.detection.fitting.sampling import Transform
from gric_ray.detection.fitting.statistics import Statistics
from gric_ray.settings import Settings

WORDED_ROWS = 2000


@dataclass(frozen=True, kw_only=True, eq=False)
class FitInputs:
    """`statistics` and `sample` describe the rows after `transform`, which turns embeddings into features.

    The evidence of a fold leaves that fold's rows out of both, and keeps the mask of the `whole`.
    """

    of_all: Statistics
    mask: Mask
    priors: Priors
    settings: Settings
    split: Split
    transform: Transform
    whole: "FitInputs | None" = None
    fold: int = -1

    @classmethod
    def gather(
        cls,
        rows: Rows,
        priors: Priors,
        settings: Settings,
        *,
        calibrates: bool,
        grouping: Grouping | None = None,
    ) -> "FitInputs":
        # Not the bound method, which would send every prompt and word along to each task.
        transform = Priors(unit_length=priors.unit_length).prepare
        split, statistics = Split.plan(rows, transform, seed=settings.seed, grouping=grouping, calibrates=calibrates)
        mask = Mask.fit(statistics, k=settings.k, threshold=settings.k_threshold)
        return cls(of_all=statistics, mask=mask, priors=priors, settings=settings, split=split, transform=transform)

    @cached_property
    def statistics(self) -> Statistics:
        held = self.split.folds == self.fold
        if self.whole is None:
            return self.of_all
        if self.of_all.deviations:
            return self.split.statistics_of(self.transform, ~held)
        return self.of_all.without(self.split.statistics_of(self.transform, held))

    @cached_property
    def sample(self) -> Batch:
        """In drawn order, so that its first rows are a fair sample too."""
        rows = self.split.pool[np.flatnonzero(self.split.folds != self.fold)[:SAMPLE_ROWS]]
        return rows.with_features(self.transform(rows.features))

    @property
    def met_needs(self) -> set[Need]:
        return self.priors.met_needs(int(np.sum(self.statistics.labels != UNLABELLED)))

    @property
    def head(self) -> Head:
        return _given(self.priors.head)

    @property
    def plain(self) -> Array:
        return _given(self.priors.plain)

    @property
    def informative(self) -> Array:
        return _given(self.priors.informative)

    @property
    def lexicon(self) -> Array:
        return _given(self.priors.lexicon)

    @property
    def word_cosines(self) -> Array:
        """(images, words) for the sample's first WORDED_ROWS. The folds share one product."""
        cosines = (self.whole or self)._word_cosines
        return cosines[self.split.folds[: len(cosines)] != self.fold][:WORDED_ROWS]

    @cached_property
    def _word_cosines(self) -> Array:
        return self.sample.features[: WORDED_ROWS * 5 // 4] @ self.lexicon.T

    @cached_property
    def masked(self) -> "FitInputs":
        if self.whole:
            return self.whole.masked.without(self.fold)
        mask, renormalise = self.mask, self.priors.unit_length
        return self._after(lambda h: mask.apply(h, renormalise=renormalise))

    @property
    def normalised(self) -> "FitInputs":
        return self if self.priors.unit_length else self._normalised

    @cached_property
    def _normalised(self) -> "FitInputs":
        return self.whole.normalised.without(self.fold) if self.whole else self._after(unit)

    def _after(self, step: Transform) -> "FitInputs":
        """Normalising is not linear, so the statistics are taken anew."""
        before = self.transform

        def transform(embeddings: Array) -> Array:
            return step(before(embeddings))

        return replace(self, of_all=self.split.statistics(transform), transform=transform)

    def without(self, fold: int) -> "FitInputs":
        return replace(self, whole=self, fold=fold)

    def folds(self) -> Iterator[tuple["FitInputs", Array]]:
        """The evidence without each fold, and that fold's rows of the pool. A lone fold has only itself to go by."""
        present = np.unique(self.split.folds).tolist()
        for fold in present:
            yield self.without(fold) if len(present) > 1 else self, np.flatnonzero(self.split.folds == fold)


def _given(value: T | None) -> T:
    if value is None:
        raise RuntimeError("a detector used something that it does not list in `needs`")
    return value
