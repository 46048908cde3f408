"""--decisions: another detector's score, raised near removed images and lowered near kept ones."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gric_ray.detectors.base import Method, SharingMethod
from gric_ray.detectors.class_cosine import MOST_AXES, SHRINKAGE
from gric_ray.detectors.fused import PROBE_ROWS
from gric_ray.fitting.evidence import Evidence
from gric_ray.fitting.features import Features
from gric_ray.fitting.lessons import Lessons, Pull
from gric_ray.fitting.rows import Array


@dataclass(frozen=True)
class Taught(SharingMethod):
    """Scores that are positive by nature have a long tail, and are moved by a factor."""

    inner: Method
    lessons: Lessons
    kept_excess: Array
    pull: Pull
    deviation: float
    is_positive: bool

    @classmethod
    def around(cls, inner: Method, evidence: Evidence, lessons: Lessons) -> Self:
        scores = np.zeros(0)
        for rest, held in evidence.folds():
            if len(scores) < PROBE_ROWS:
                probe = evidence.transform(evidence.split.pool.features[held[:PROBE_ROWS]])
                scores = np.append(scores, inner.refit(rest).score(probe))
        is_positive, kept = bool(scores.min() > 0), inner.score(evidence.transform(lessons.kept))
        levels = [np.log(np.maximum(s, 1e-300)) if is_positive else s for s in (scores, kept)]
        deviation = max(float(levels[0].std()), 1e-12)
        excess = (levels[1] - levels[0].mean()) / deviation
        return cls(inner, lessons, excess, pull_of(evidence, lessons, excess), deviation, is_positive)

    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        raise TypeError("lessons need a detector to teach: use Taught.around")

    def refit(self, evidence: Evidence) -> Self:
        return replace(self, inner=self.inner.refit(evidence), pull=pull_of(evidence, self.lessons, self.kept_excess))

    def score_shared(self, features: Features) -> Array:
        scores, step = self.inner.score_shared(features), self.deviation * self.pull(features.h)
        return scores * np.exp(step) if self.is_positive else scores + step


def pull_of(evidence: Evidence, lessons: Lessons, kept_excess: Array) -> Pull:
    sphere = evidence.normalised
    whitening = sphere.statistics.within_class_axes.whitening(SHRINKAGE, MOST_AXES)
    return Pull.fit(lessons, kept_excess, sphere.sample.features, sphere.statistics.mean, whitening)
