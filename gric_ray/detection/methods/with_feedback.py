"""Implements `--decisions`, which corrects a detector's scores with a user's review decisions."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.features import Features
from gric_ray.detection.fitting.feedback import Feedback, FeedbackShift
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.kernel_ridge import ScoreScale
from gric_ray.detection.methods.base import Method, SharingMethod
from gric_ray.detection.methods.class_cosine import MAX_AXES, SHRINKAGE
from gric_ray.detection.methods.fused import PROBE_ROWS


@dataclass(frozen=True)
class WithFeedback(SharingMethod):
    """Raises an inner detector's scores near removed images, and lowers them near kept ones."""

    STORED_AS = "Taught"

    inner: Method
    feedback: Feedback = field(metadata={"stored_as": "lessons"})
    kept_excess: Array
    shift: FeedbackShift = field(metadata={"stored_as": "pull"})
    deviation: float
    is_positive: bool

    @classmethod
    def around(cls, inner: Method, fit_inputs: FitInputs, feedback: Feedback) -> Self:
        """Wrap a fitted detector, measuring the scale of its scores on held-out trusted images."""
        scores = np.zeros(0)
        for fold_inputs, fold_rows in fit_inputs.folds():
            if len(scores) < PROBE_ROWS:
                probe = fit_inputs.transform(fit_inputs.split.pool.features[fold_rows[:PROBE_ROWS]])
                scores = np.append(scores, inner.refit(fold_inputs).score(probe))
        scale = ScoreScale.of(scores)
        excess = scale.standardised(inner.score(fit_inputs.transform(feedback.kept)))
        shift = fit_feedback_shift(fit_inputs, feedback, excess)
        return cls(inner, feedback, excess, shift, scale.deviation, scale.is_positive)

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        raise TypeError("feedback needs a detector to adjust: use WithFeedback.around")

    def refit(self, fit_inputs: FitInputs) -> Self:
        return replace(
            self,
            inner=self.inner.refit(fit_inputs),
            shift=fit_feedback_shift(fit_inputs, self.feedback, self.kept_excess),
        )

    def score_shared(self, features: Features) -> Array:
        scale = ScoreScale(self.is_positive, self.deviation)
        return scale.raised(self.inner.score_shared(features), self.shift(features.h))


def fit_feedback_shift(fit_inputs: FitInputs, feedback: Feedback, kept_excess: Array) -> FeedbackShift:
    """Fit the score correction, in the partly whitened space that `class_cosine` uses."""
    normalised_inputs = fit_inputs.normalised
    whitening = normalised_inputs.statistics.within_class_axes.whitening(SHRINKAGE, MAX_AXES)
    return FeedbackShift.fit(
        feedback, kept_excess, normalised_inputs.sample.features, normalised_inputs.statistics.mean, whitening
    )
