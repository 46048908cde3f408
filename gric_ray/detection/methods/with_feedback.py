"""Implements `--decisions`, which corrects a detector's scores with a user's review decisions."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.features import Features
from gric_ray.detection.fitting.feedback import Feedback, FeedbackShift
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.methods.base import Method, SharingMethod
from gric_ray.detection.methods.class_cosine import MAX_AXES, SHRINKAGE
from gric_ray.detection.methods.fused import PROBE_ROWS


@dataclass(frozen=True)
class WithFeedback(SharingMethod):
    """Raises an inner detector's scores near removed images, and lowers them near kept ones.

    If the trusted scores are all positive they have a long tail, so the shift multiplies them instead of adding.
    """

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
        is_positive, kept = bool(scores.min() > 0), inner.score(fit_inputs.transform(feedback.kept))
        levels = [np.log(np.maximum(s, 1e-300)) if is_positive else s for s in (scores, kept)]
        deviation = max(float(levels[0].std()), 1e-12)
        excess = (levels[1] - levels[0].mean()) / deviation
        return cls(inner, feedback, excess, fit_feedback_shift(fit_inputs, feedback, excess), deviation, is_positive)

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
        scores, step = self.inner.score_shared(features), self.deviation * self.shift(features.h)
        return scores * np.exp(step) if self.is_positive else scores + step


def fit_feedback_shift(fit_inputs: FitInputs, feedback: Feedback, kept_excess: Array) -> FeedbackShift:
    """Fit the score correction, in the partly whitened space that `class_cosine` uses."""
    normalised_inputs = fit_inputs.normalised
    whitening = normalised_inputs.statistics.within_class_axes.whitening(SHRINKAGE, MAX_AXES)
    return FeedbackShift.fit(
        feedback, kept_excess, normalised_inputs.sample.features, normalised_inputs.statistics.mean, whitening
    )
