"""The inputs that a detector is fitted from."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gric_ray.data.rows import UNLABELLED, Array, Batch, Grouping, Rows, T, l2_normalise
from gric_ray.detection.fitting.folds import SAMPLE_ROWS, Split
from gric_ray.detection.fitting.mask import Mask
from gric_ray.detection.fitting.nuisance import AlteredCopies, Nuisance
from gric_ray.detection.fitting.priors import Head, Need, Priors
from gric_ray.detection.fitting.sampling import Transform
from gric_ray.detection.fitting.statistics import Statistics
from gric_ray.settings import Settings

WORD_COSINE_ROWS = 2000


@dataclass(frozen=True, kw_only=True, eq=False)
class FitInputs:
    """Everything that `Method.fit` can use: statistics and a sample of the trusted set, priors and settings.

    `statistics` and `sample` describe the rows after `transform`, which turns embeddings into features. For
    cross-validation, `without` gives inputs that leave one fold out of both, and keep the mask of their `parent`.
    """

    full_statistics: Statistics
    mask: Mask
    priors: Priors
    settings: Settings
    split: Split
    transform: Transform
    altered_copies: AlteredCopies | None = None
    parent: "FitInputs | None" = None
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
        """Read the trusted rows, split them into folds, and compute their statistics and GRIC's mask."""
        # `priors.prepare` itself would carry every prompt and word embedding along to each task.
        transform = Priors(unit_length=priors.unit_length).prepare
        split, statistics = Split.plan(rows, transform, seed=settings.seed, grouping=grouping, calibrates=calibrates)
        mask = Mask.fit(statistics, k=settings.k, threshold=settings.k_threshold)
        return cls(
            full_statistics=statistics, mask=mask, priors=priors, settings=settings, split=split, transform=transform
        )

    @cached_property
    def statistics(self) -> Statistics:
        """The mean, covariance and class means of the features."""
        held = self.split.folds == self.fold
        if self.parent is None:
            return self.full_statistics
        if self.full_statistics.deviations:
            return self.split.statistics_of(self.transform, ~held)
        return self.full_statistics.without(self.split.statistics_of(self.transform, held))

    @cached_property
    def sample(self) -> Batch:
        """Up to SAMPLE_ROWS rows of features. They are in random order, so the first rows are a fair sample too."""
        rows = self.split.pool[np.flatnonzero(self.split.folds != self.fold)[:SAMPLE_ROWS]]
        return rows.with_features(self.transform(rows.features))

    @property
    def met_needs(self) -> set[Need]:
        """The inputs that are available to detectors."""
        return self.priors.met_needs(int(np.sum(self.statistics.labels != UNLABELLED)))

    @property
    def head(self) -> Head:
        """The linear map from features to logits. Requires `Need.HEAD`."""
        return _required(self.priors.head)

    @property
    def plain(self) -> Array:
        """The (classes, d) embeddings of the plain prompts. Requires `Need.NAMES`."""
        return _required(self.priors.plain)

    @property
    def informative(self) -> Array:
        """The (classes, d) embeddings of the prompts that also name the superclass. Requires `Need.NAMES`."""
        return _required(self.priors.informative)

    @property
    def lexicon(self) -> Array:
        """The (words, d) embeddings of the lexicon. Requires `Need.LEXICON`."""
        return _required(self.priors.lexicon)

    @property
    def word_cosines(self) -> Array:
        """The (images, words) cosines of the sample's first WORD_COSINE_ROWS rows. All folds share one product."""
        cosines = (self.parent or self)._word_cosines
        return cosines[self.split.folds[: len(cosines)] != self.fold][:WORD_COSINE_ROWS]

    @cached_property
    def _word_cosines(self) -> Array:
        return self.sample.features[: WORD_COSINE_ROWS * 5 // 4] @ self.lexicon.T

    @cached_property
    def masked(self) -> "FitInputs":
        """The same inputs, with GRIC's mask applied to the features."""
        if self.parent:
            return self.parent.masked.without(self.fold)
        mask, renormalise = self.mask, self.priors.unit_length
        return self._followed_by(lambda h: mask.apply(h, renormalise=renormalise))

    @cached_property
    def nuisance(self) -> Nuisance:
        """The directions in which the altered copies differ from their originals. All folds share them."""
        if self.parent:
            return self.parent.nuisance
        return Nuisance.fit(_required(self.altered_copies), self.normalised.statistics.mean)

    @cached_property
    def without_nuisance(self) -> "FitInputs":
        """The same inputs, with the nuisance directions removed from the features."""
        if self.parent:
            return self.parent.without_nuisance.without(self.fold)
        return self._followed_by(self.nuisance.removed_from)

    @property
    def normalised(self) -> "FitInputs":
        """The same inputs, with the features scaled to unit length."""
        return self if self.priors.unit_length else self._normalised

    @cached_property
    def _normalised(self) -> "FitInputs":
        return self.parent.normalised.without(self.fold) if self.parent else self._followed_by(l2_normalise)

    def _followed_by(self, step: Transform) -> "FitInputs":
        """Add a step to the transform. The statistics are computed again, because normalising is not linear."""
        before = self.transform

        def transform(embeddings: Array) -> Array:
            return step(before(embeddings))

        return replace(self, full_statistics=self.split.statistics(transform), transform=transform)

    def without(self, fold: int) -> "FitInputs":
        """Return the same inputs with one fold left out."""
        return replace(self, parent=self, fold=fold)

    def folds(self) -> Iterator[tuple["FitInputs", Array]]:
        """Yield, for each fold, the inputs without it and the indices of its rows in the pool.

        If there is only one fold, nothing can be left out, and it is paired with the full inputs.
        """
        present = np.unique(self.split.folds).tolist()
        for fold in present:
            yield self.without(fold) if len(present) > 1 else self, np.flatnonzero(self.split.folds == fold)


def _required(value: T | None) -> T:
    if value is None:
        raise RuntimeError("a detector used something that it does not list in `needs`")
    return value
