"""Wraps the detectors as a scikit-learn outlier estimator for arrays. It starts no Ray and loads no model."""

import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, validate_data

from gric_ray.data.rows import Array, Batch, Grouping, l2_normalise
from gric_ray.detection.fitting.calibration import shortfall, threshold
from gric_ray.detection.fitting.priors import Priors, text_head
from gric_ray.detection.training import fit_detector
from gric_ray.errors import InputError
from gric_ray.settings import Settings

_FLOATS = [np.float64, np.float32]


class OutlierDetector(OutlierMixin, BaseEstimator):
    """Detects outliers among embeddings, as a scikit-learn estimator.

    It follows scikit-learn's sign convention: `score_samples` is lower for outliers, and `predict` gives them −1.

    Parameters
    ----------
    detector : any detector name that works from embeddings, such as "fused", "mahalanobis" or "knn+gm".
    false_alarm_rate : the share of inliers that may be predicted −1.
    normalize : scale embeddings to unit length first, as image-text models need.
    prompts, informative_prompts, negative_prompts : (classes or words, d) text embeddings, for the
        detectors that use text. `informative_prompts` defaults to `prompts`.
    logit_scale : what cosines to `prompts` are multiplied by to give logits.
    k : how many coordinates GRIC masks; by default chosen from the spectrum.
    random_state : the seed that assigns rows to folds.

    Attributes
    ----------
    detector_ : the fitted `gric_ray.Detector`, which can be saved.
    offset_ : `decision_function` is `score_samples` minus this.
    """

    def __init__(
        self,
        detector: str = "fused",
        *,
        false_alarm_rate: float = 0.05,
        normalize: bool = True,
        prompts: ArrayLike | None = None,
        informative_prompts: ArrayLike | None = None,
        negative_prompts: ArrayLike | None = None,
        logit_scale: float = 100.0,
        k: int | None = None,
        random_state: int = 0,
    ) -> None:
        self.detector = detector
        self.false_alarm_rate = false_alarm_rate
        self.normalize = normalize
        self.prompts = prompts
        self.informative_prompts = informative_prompts
        self.negative_prompts = negative_prompts
        self.logit_scale = logit_scale
        self.k = k
        self.random_state = random_state

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        *,
        calibration: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        calibration_groups: ArrayLike | None = None,
    ) -> Self:
        """Fit on inliers, with their class labels `y` if known.

        Without a `calibration` set, the threshold comes from cross-validation: each row is scored by a fit on other
        rows. Rows that share a value of `groups` stay in one fold, and count as one observation. So do rows that
        share a value of `calibration_groups`, and they are left out if `groups` has that value too.
        """
        features = validate_data(self, X, dtype=_FLOATS)
        labels = None if y is None else np.asarray(y).ravel()
        check_consistent_length(features, labels, groups)
        if calibration_groups is not None:
            check_consistent_length(calibration, calibration_groups)
        held_out = None if calibration is None else Batch.of(validate_data(self, calibration, reset=False))
        settings = Settings(
            detectors=(self.detector,), false_alarm_rate=self.false_alarm_rate, k=self.k, seed=self.random_state or 0
        )
        self.detector_ = fit_detector(
            Batch.of(features, labels),
            self._priors(),
            settings,
            held_out,
            _grouping(groups),
            calibration_grouping=_grouping(calibration_groups),
        ).detector
        scores = self.detector_.calibration[self.detector_.verdict]
        if message := shortfall(len(scores), self.false_alarm_rate):
            warnings.warn(message, stacklevel=2)
        self.offset_ = -threshold(scores, self.false_alarm_rate)
        return self

    def score_samples(self, X: ArrayLike) -> Array:
        """Return the negated outlier scores, so that lower is more outlying."""
        return -self._column(X, "ood_score")

    def decision_function(self, X: ArrayLike) -> Array:
        """Return the scores shifted by the threshold, so that outliers are negative."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: ArrayLike) -> Array:
        """Return +1 for inliers and −1 for outliers."""
        return np.where(self.decision_function(X) < 0, -1, 1)

    def fit_predict(self, X: ArrayLike, y: ArrayLike | None = None, **fit_params: Any) -> Array:
        """Fit on `X`, then predict the same rows."""
        # OutlierMixin's version drops y, which here holds the class labels.
        return self.fit(X, y, **fit_params).predict(X)

    def p_values(self, X: ArrayLike) -> Array:
        """Return conformal p-values, which are small for outliers and uniform for inliers."""
        return self._column(X, "p_value")

    def _column(self, X: ArrayLike, name: str) -> Array:
        check_is_fitted(self)
        return np.array(self.detector_.score(validate_data(self, X, dtype=_FLOATS, reset=False))[name])

    def _priors(self) -> Priors:
        if self.prompts is None:
            has_words = self.normalize and self.negative_prompts is not None
            return Priors(unit_length=self.normalize, lexicon=self._text(self.negative_prompts) if has_words else None)
        if not self.normalize:
            raise InputError("prompts are compared by cosine, so they need normalize=True")
        plain = self._text(self.prompts)
        informative = plain if self.informative_prompts is None else self._text(self.informative_prompts)
        check_consistent_length(plain, informative)
        return Priors(
            labels=tuple(map(str, range(len(plain)))),
            head=text_head(plain, self.logit_scale),
            plain=plain,
            informative=informative,
            lexicon=None if self.negative_prompts is None else self._text(self.negative_prompts),
        )

    def _text(self, embeddings: ArrayLike | None) -> Array:
        text = l2_normalise(check_array(embeddings))
        if text.shape[1] != self.n_features_in_:
            raise InputError(f"the prompts have {text.shape[1]} dimensions, and X has {self.n_features_in_}")
        return text


def _grouping(groups: ArrayLike | None) -> Grouping | None:
    """Look up the groups of rows whose ids are their row numbers."""
    if groups is None:
        return None
    values = np.asarray(groups).ravel()
    names = Batch.of(values, values).labels
    return lambda rows: names[rows.ids.astype(int)]
