"""--decisions: another detector's score, raised near removed images and lowered near kept ones."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.features import Features
from gric_ray.detection.fitting.feedback import Feedback, FeedbackShift
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.methods.base import Method, SharingMethod
from gric_ray.detection.methods.class_cosine import MOST_AXES, SHRINKAGE
from gric_ray.detection.methods.fused import PROBE_ROWS


@dataclass(frozen=True)
class WithFeedback(SharingMethod):
    """Scores that are positive by nature have a long tail, and are moved by a factor."""

    STORED_AS = "Taught"

    inner: Method
    feedback: Feedback = field(metadata={"stored_as": "lessons"})
    kept_excess: Array
    shift: FeedbackShift = field(metadata={"stored_as": "pull"})
    deviation: float
    is_positive: bool

    @classmethod
    def around(cls, inner: Method, fit_inputs: FitInputs, feedback: Feedback) -> Self:
        scores = np.zeros(0)
        for rest, held in fit_inputs.folds():
            if len(scores) < PROBE_ROWS:
                probe = fit_inputs.transform(fit_inputs.split.pool.features[held[:PROBE_ROWS]])
                scores = np.append(scores, inner.refit(rest).score(probe))
        is_positive, kept = bool(scores.min() > 0), inner.score(fit_inputs.transform(feedback.kept))
        levels = [np.log(np.maximum(s, 1e-300)) if is_positive else s for s in (scores, kept)]
        deviation = max(float(levels[0].std()), 1e-12)
        excess = (levels[1] - levels[0].mean()) / deviation
        return cls(inner, feedback, excess, fit_feedback_shift(fit_inputs, feedback, excess), deviation, is_positive)

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        raise TypeError("lessons need a detector to teach: use Taught.around")

    def refit(self, fit_inputs: FitInputs) -> Self:
        return replace(
            self,
            inner=self.inner.refit(fit_inputs),
            shift=fit_feedback_shift(fit_inputs, self.feedback, self.kept_excess),
        )

    def score_shared(self, features: Features) -> Array:
        scores, step = self.inner.score_shared(features), self.deviation * self.shift(features.h)
        return scores * np.exp(step) if self.is_positive else scores + step


def fit_feedback_shift(fit_inputs: FitInputs, feedback: Feedback, kept_excess: Array) -> FeedbackShift:
    sphere = fit_inputs.normalised
    whitening = sphere.statistics.within_class_axes.whitening(SHRINKAGE, MOST_AXES)
    return FeedbackShift.fit(feedback, kept_excess, sphere.sample.features, sphere.statistics.mean, whitening)
