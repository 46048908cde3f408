"""Scores images for being outliers (strays) or mislabelled, with a cross-validated ensemble.

Each image is scored by a model that was fitted without its fold. Outliers of one kind make each other look normal, so
the fit is repeated without the highest-scoring tenth of the previous round.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import softmax

from gric_ray.auditing.labels import LabelModel
from gric_ray.auditing.rare_classes import allowances, are_of_rare_class
from gric_ray.data.rows import UNLABELLED, Array, Batch, Grouping, classes_of, hash_vectors, l2_normalise
from gric_ray.detection.fitting.feedback import Feedback, FeedbackShift
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.priors import Priors
from gric_ray.detection.methods.base import Method
from gric_ray.detection.methods.class_cosine import ClassCosine
from gric_ray.detection.methods.fused import has_classes
from gric_ray.detection.methods.knn import Knn
from gric_ray.detection.methods.local_cosine import LocalCosine
from gric_ray.detection.methods.mahalanobis import MahalanobisLog
from gric_ray.detection.methods.negative_words import NegativeWords
from gric_ray.detection.methods.with_feedback import fit_feedback_shift
from gric_ray.settings import Settings

FOLDS, ROUNDS, TRIMMED_SHARE = 5, 3, 0.1
STRAY_THRESHOLD = 1.75
MIN_ROWS = 10
# The weights of the stray score's parts: local_cosine, log mahalanobis, a knn with many neighbours, negative_words,
# class_cosine, and how badly the image fits its own label.
_WEIGHTS = np.array([1, 0.35, 0.5, 1, 1, 1])
# The first round adds a knn whose k is this share of the sample, more than a small tight cluster can supply.
_WIDE_KNN_SHARE, _WIDE_KNN_ROWS = 0.06, 1000
_MAX_LABEL_MISFIT = 3  # a wrong label alone must not make an image a stray
_BATCH_ROWS, _MAX_LABEL_FEATURES = 512, 2_000_000


@dataclass(frozen=True)
class AuditScores:
    """The outlier score and the wrong-label score of each image.

    Where a label cannot be checked, `label_scores` is NaN and `suggested` is None.
    """

    stray_scores: Array
    label_scores: Array
    suggested: Array
    label_share: Array  # how much of the stray score comes from the misfit to the label
    is_confident: Array  # whether the suggested label is more probable than the average given label is


@dataclass(frozen=True)
class _FoldModel:
    """The detectors fitted without one fold. `known` maps each label to its row in `classes`, or to −1."""

    methods: tuple[Method | None, ...]
    classes: ClassCosine | None
    known: Array

    @classmethod
    def fit(
        cls, fit_inputs: FitInputs, words: Method | None, labels: tuple[str, ...], by_class: bool, is_first: bool
    ) -> Self:
        statistics, bank = fit_inputs.statistics, fit_inputs.sample.features[:_WIDE_KNN_ROWS]
        rows = {label: row for row, label in enumerate(statistics.labels) if statistics.class_counts[row] > 1}
        return cls(
            (
                LocalCosine.fit(fit_inputs),
                MahalanobisLog.fit(fit_inputs),
                Knn(bank, math.ceil(_WIDE_KNN_SHARE * len(bank))) if is_first else None,
                words,
            ),
            ClassCosine.fit(fit_inputs) if by_class else None,
            np.array([rows.get(label, -1) if by_class else -1 for label in labels], dtype=np.int64),
        )

    def cosines(self, h: Array) -> Array:
        """Return the cosines to each label's class centre, with 0 for a label that has none."""
        return (
            self.classes.cosines(h)[:, self.known] * (self.known >= 0)
            if self.classes
            else np.zeros((len(h), len(self.known)))
        )


@dataclass(frozen=True)
class FoldEnsemble:
    """One model per fold, fitted on a sample of the collection, that scores images for an audit.

    `folds` maps the sample's ids to their folds. Rows outside the sample are scored by the first fold's model.
    """

    fold_models: tuple[_FoldModel, ...]
    folds: dict[int, int]
    labels: tuple[str, ...]
    prompts: Array | None
    label_model: LabelModel
    part_scales: tuple[Array, Array] = (np.array(0), np.array(1))  # the median and spread of each part
    total_scale: tuple[Array, Array] = (np.array(0), np.array(1))  # and of their combination
    shifts: tuple[FeedbackShift, ...] = ()  # one for each fold model
    allowances: dict[int, float] = field(default_factory=dict)  # by id, what a rare class takes off the stray score
    confident_from: float = 1  # the mean probability of the sample's given labels

    @classmethod
    def fit(
        cls,
        sample: Batch,
        priors: Priors,
        settings: Settings,
        grouping: Grouping | None = None,
        feedback: Feedback | None = None,
    ) -> Self | None:
        """Fit on a sample of the collection. Returns None if it is too small to tell what a typical image is."""
        if len(sample) < MIN_ROWS:
            return None
        priors = replace(priors, unit_length=True)
        full_inputs = FitInputs.gather(sample, priors, replace(settings, k=0), calibrates=False, grouping=grouping)
        pool, folds = full_inputs.split.pool, full_inputs.split.folds % FOLDS
        if len(pool) < MIN_ROWS:
            return None
        folds = folds if len(np.unique(folds)) > 1 else np.arange(len(pool)) % FOLDS
        labels, by_class = tuple(sorted(set(pool.labels) - {UNLABELLED})), has_classes(full_inputs)
        prompts = None
        if priors.informative is not None and labels and set(labels) <= set(priors.labels):
            rows = {label: row for row, label in enumerate(priors.labels)}
            prompts = priors.informative[[rows[label] for label in labels]]
        fold_of = dict(zip(pool.ids.tolist(), folds.tolist(), strict=True))
        ensemble, kept = cls((), fold_of, labels, prompts, LabelModel(np.zeros(2), 0.05)), np.ones(len(pool), bool)
        typical = kept
        for number in range(ROUNDS):
            split = replace(full_inputs.split, pool=pool[kept], folds=folds[kept])
            fit_inputs = replace(full_inputs, split=split, full_statistics=split.statistics_of(full_inputs.transform))
            words = NegativeWords.fit(fit_inputs) if NegativeWords.needs <= fit_inputs.met_needs else None
            views = [fit_inputs.without(fold) if (split.folds != fold).any() else fit_inputs for fold in range(FOLDS)]
            ensemble = replace(
                ensemble,
                fold_models=tuple(_FoldModel.fit(view, words, labels, by_class, number == 0) for view in views),
            )
            ensemble = replace(ensemble, label_model=ensemble._fit_label_model(pool[typical]))
            parts, label_scores, *_ = ensemble._raw_scores(pool)
            ensemble = replace(ensemble, part_scales=_median_and_spread(parts))
            ensemble = replace(ensemble, total_scale=_median_and_spread(ensemble._combine(parts)[~(label_scores > 0)]))
            scores = ensemble._combine(parts)
            typical = scores <= np.quantile(scores, 1 - TRIMMED_SHARE)
            kept = (typical & ~(label_scores > 0)) | _better_half(scores, pool.labels)
        if len(checked := label_scores[np.isfinite(label_scores)]):
            given = ensemble.label_model.probability_of_given(checked, len(labels))
            ensemble = replace(ensemble, confident_from=float(given.mean()))
        if (is_rare := are_of_rare_class(sample.labels)).any():
            rare_scores = ensemble.judge(sample[is_rare]).stray_scores
            ensemble = replace(ensemble, allowances=allowances(sample, is_rare, rare_scores))
        if feedback:
            known = dict(zip(hash_vectors(pool.features).tolist(), pool.ids.tolist(), strict=True))
            ids = np.array([known.get(number, -1) for number in hash_vectors(feedback.kept).tolist()])
            excess = ensemble.judge(replace(Batch.of(feedback.kept), ids=ids)).stray_scores
            ensemble = replace(ensemble, shifts=tuple(fit_feedback_shift(view, feedback, excess) for view in views))
        return ensemble

    def judge(self, rows: Batch) -> AuditScores:
        """Score rows. A duplicate must carry its group's id, so that it is scored by the model that left it out."""
        parts, label_scores, best, confidence = self._raw_scores(rows)
        suggested = np.array([*self.labels, None], dtype=object)[best]
        scores = (self._combine(parts) - self.total_scale[0]) / self.total_scale[1]
        scores -= [self.allowances.get(id_, 0) for id_ in rows.ids.tolist()]
        for fold, some in self._batches_by_fold(rows) if self.shifts else ():
            scores[some] += self.shifts[fold](rows.features[some])
        without_misfit = np.column_stack([parts[:, :-1], np.full(len(parts), np.nan)])
        return AuditScores(
            scores,
            label_scores,
            suggested,
            (self._combine(parts) - self._combine(without_misfit)) / self.total_scale[1],
            confidence >= self.confident_from,
        )

    def _combine(self, parts: Array) -> Array:
        """Standardise the parts of the stray score, and return the log of their weighted softplus sum."""
        z = np.nan_to_num((parts - self.part_scales[0]) / self.part_scales[1])
        z[:, -1] = np.minimum(z[:, -1], _MAX_LABEL_MISFIT)
        return np.asarray(np.log(np.logaddexp(0, z) @ (_WEIGHTS * np.isfinite(self.part_scales[0]))))

    def _batches_by_fold(self, rows: Batch) -> list[tuple[int, Array]]:
        """Split the rows into batches that each belong to one fold, as (fold, row indices)."""
        folds = np.array([self.folds.get(id_, 0) for id_ in rows.ids.tolist()])
        places = (np.flatnonzero(folds == fold) for fold in range(FOLDS))
        return [
            (fold, some[at : at + _BATCH_ROWS])
            for fold, some in enumerate(places)
            for at in range(0, len(some), _BATCH_ROWS)
        ]

    def _label_features(self, fold_model: _FoldModel, h: Array, labels: Array) -> tuple[Array, Array]:
        """Compute the label model's inputs: the cosines to each label's class centre and to its prompt.

        Returns them as (images, labels, 2), and the index of each image's label, or −1 if this model does not know it.
        """
        cosines = fold_model.cosines(h)
        places = {
            label: at for at, label in enumerate(self.labels) if fold_model.known[at] >= 0 or not fold_model.classes
        }
        to_prompts = np.zeros_like(cosines) if self.prompts is None else h @ self.prompts.T
        return np.stack([cosines, to_prompts], axis=2), np.array([places.get(label, -1) for label in labels], np.int64)

    def _fit_label_model(self, rows: Batch) -> LabelModel:
        rows = rows[: min(4000, _MAX_LABEL_FEATURES // max(len(self.labels), 1))]
        batches = [
            self._label_features(self.fold_models[f], l2_normalise(rows.features[some]), rows.labels[some])
            for f, some in self._batches_by_fold(rows)
        ]
        label_features, given = map(np.concatenate, zip(*batches, strict=True))
        return LabelModel.fit(label_features[given >= 0], given[given >= 0])

    def _raw_scores(self, rows: Batch) -> tuple[Array, Array, Array, Array]:
        """Return the stray score's parts, the label scores, the best labels, and those labels' probabilities.

        A part that does not apply is NaN.
        """
        parts, scores = np.full((len(rows), len(_WEIGHTS)), np.nan), np.full(len(rows), np.nan)
        best, confidence = np.full(len(rows), -1), np.zeros(len(rows))
        for fold, some in self._batches_by_fold(rows):
            fold_model, h = self.fold_models[fold], l2_normalise(rows.features[some])
            for column, method in enumerate(fold_model.methods):
                parts[some, column] = method.score(h) if method else np.nan
            if len(self.labels) < 2 or (fold_model.classes is None and self.prompts is None):
                continue
            label_features, given = self._label_features(fold_model, h, rows.labels[some])
            logits = label_features @ self.label_model.weights
            if fold_model.classes:
                parts[some, -2] = -label_features[:, :, 0].max(axis=1)
            parts[some, -1] = np.where(given < 0, np.nan, -logits[np.arange(len(h)), given])
            scores[some], best[some] = self.label_model.log_odds(logits, given), logits.argmax(axis=1)
            confidence[some] = softmax(logits, axis=1).max(axis=1)
        return parts, np.where(rows.labels == UNLABELLED, np.nan, scores), best, confidence


def _median_and_spread(values: Array) -> tuple[Array, Array]:
    """Return each column's median, and a robust standard deviation of its upper half.

    The median of a column of NaN is NaN.
    """
    known = np.ma.masked_invalid(values)
    median = np.ma.median(known, axis=0)
    spread = 1.4826 * np.ma.median(np.ma.masked_less(known - median, 0), axis=0)
    return np.ma.filled(median, np.nan), np.maximum(np.ma.filled(spread, 1), 1e-9)


def _better_half(scores: Array, labels: Array) -> Array:
    """Select the lower-scoring half of each class, so that no class is trimmed away for being unusual."""
    classes = classes_of(labels)[1]
    order, sizes = np.lexsort((scores, classes)), np.bincount(classes)
    ranks = np.argsort(order) - (np.cumsum(sizes) - sizes)[classes]
    return np.asarray(ranks < sizes[classes] // 2)
