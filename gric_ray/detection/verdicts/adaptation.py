"""Implements `--adapt`, which learns from a set what its strays look like, and raises the scores of such images.

Each image gets a suspicion from its score. That is its regression target if it is in the set, and minus its target if
it is a calibration image. Where the two are alike they cancel, so the prediction is high only where the set has
suspects that the trusted images lack. The new scores give better targets for the next round.

Every image is scored by a model that was learned without its fold, whichever side it is from. So normal images and
calibration images stay exchangeable, and the p-values valid, as in Marandon et al. (2024).
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import expit

from gric_ray.data.rows import Array, Batch, Rows, hash_vectors, l2_normalise
from gric_ray.detection.fitting.calibration import one_score_per_unit, p_values
from gric_ray.detection.fitting.folds import FOLDS, folds_apart
from gric_ray.detection.fitting.kernel_ridge import FoldSums, KernelRidge, ScoreScale, kernel
from gric_ray.detection.fitting.sampling import Sampler
from gric_ray.detection.verdicts.false_discovery import PValueCounts
from gric_ray.detection.verdicts.reference import Reference
from gric_ray.detection.verdicts.whole_set import is_abnormal

ROUNDS, PENALTY = 4, 1.0
STRENGTH, MAX_INCREASE = 15.0, 4.0  # standard deviations for a prediction of 1, and at most
MIN_RESEMBLANCE = 0.075
SAMPLE_ROWS, LANDMARKS = 1500, 1000  # of each side for the exact regression, and for the one on all rows
MAX_SET_WEIGHT = 2  # the set counts for at most so many times the calibration images

_TAIL, _SHARE_RANGE = 0.2, (0.05, 0.9)
_BATCH_ROWS = 1024

Scorer = Callable[[Array], Array]  # from embeddings to their plain scores


@dataclass(frozen=True)
class Adaptation:
    """Adjusts the scores of one set. Call it with embeddings and their plain scores."""

    reference: Reference
    centre: Array
    points: Array  # (points, d): the first calibration images, and then a sample of the set
    weights: Array  # (points, FOLDS): the models, each learned without one fold
    sample_folds: dict[int, int]  # by the hash of the embedding

    @classmethod
    def to(cls, reference: Reference, rows: Rows, scorer: Scorer) -> Self | None:
        """Learn from a set. Returns None if its strays are too few, or of too many kinds, to learn from."""
        sampler = Sampler.fit(rows, lambda _: SAMPLE_ROWS, 0)
        if not sampler.seen:
            return None
        sample = sampler.split(rows, None)[0].features
        scores = scorer(sample)
        adaptation, training = cls.to_sample(reference, sample, scores)
        if not adaptation._has_a_kind_of_stray(sample, scores):
            return None
        if sampler.keeps_all and len(reference.scores) <= SAMPLE_ROWS:
            return adaptation
        return adaptation._extended(training, rows, sampler.seen, scorer)

    @classmethod
    def to_sample(cls, reference: Reference, sample: Array, scores: Array) -> tuple[Self, "_Training"]:
        """Learn from distinct images of a set by the exact regression, whether or not they have strays."""
        trusted = slice(SAMPLE_ROWS)
        unit = _without_nuisance(reference, np.concatenate([reference.embeddings[trusted], sample]))
        centre, in_set = unit.mean(axis=0), np.arange(len(unit)) >= len(unit) - len(sample)
        points, own_folds = l2_normalise(unit - centre), folds_apart(sample, scores)
        folds = np.concatenate([_folds_of(reference)[trusted], own_folds])
        levels = ScoreScale.of(reference.scores).standardised(np.concatenate([reference.scores[trusted], scores]))
        set_weight, trusted_sign = _balance(len(sample), len(unit) - len(sample))
        ridge = KernelRidge.on(points, np.where(in_set, PENALTY / set_weight, PENALTY))
        suspicion, weights = np.zeros((2, len(points), FOLDS))
        midpoints, spreads = np.full(FOLDS, np.inf), np.ones(FOLDS)
        for fold in range(FOLDS):
            kept = folds != fold
            if len(np.unique(in_set[kept])) < 2:
                continue
            model, signs, adapted = ridge.without(~kept), np.where(in_set[kept], 1, trusted_sign), levels[kept]
            for _ in range(ROUNDS):
                midpoints[fold], spreads[fold] = _suspicion_curve(adapted[~in_set[kept]], adapted[in_set[kept]])
                suspicion[kept, fold] = expit((adapted - midpoints[fold]) / spreads[fold])
                adapted = levels[kept] + STRENGTH * model.leave_one_out(signs * suspicion[kept, fold])
            weights[kept, fold] = model.weights(signs * suspicion[kept, fold])
        sample_folds = dict(zip(hash_vectors(sample).tolist(), own_folds.tolist(), strict=True))
        training = _Training(in_set, folds, suspicion, midpoints, spreads)
        return cls(reference, centre, points, weights, sample_folds), training

    def __call__(self, embeddings: Array, scores: Array) -> Array:
        return self._raised(embeddings, scores, self._folds(embeddings))

    @functools.cached_property
    def calibration(self) -> Array:
        """The adjusted calibration scores, sorted."""
        reference = self.reference
        return one_score_per_unit(
            self._raised(reference.embeddings, reference.scores, _folds_of(reference)), reference.units
        )

    def _points_of(self, embeddings: Array) -> Array:
        return l2_normalise(_without_nuisance(self.reference, embeddings) - self.centre)

    def _folds(self, embeddings: Array) -> Array:
        hashes = hash_vectors(embeddings).tolist()
        return np.array([self.sample_folds.get(number, (number >> 20) % FOLDS) for number in hashes], np.int64)

    def _predictions(self, points: Array) -> Array:
        """Return what each of the FOLDS models predicts for each point."""
        starts = range(0, max(len(points), 1), _BATCH_ROWS)
        return np.concatenate([kernel(points[at : at + _BATCH_ROWS], self.points) @ self.weights for at in starts])

    def _raised(self, embeddings: Array, scores: Array, folds: Array) -> Array:
        predictions = self._predictions(self._points_of(embeddings))[np.arange(len(folds)), folds]
        # The limit keeps a cluster of mild suspects from overtaking a lone, clear stray.
        return ScoreScale.of(self.reference.scores).raised(scores, np.clip(STRENGTH * predictions, 0, MAX_INCREASE))

    def _has_a_kind_of_stray(self, sample: Array, scores: Array) -> bool:
        """Tell whether the adapted scores show strays, and those resemble one another.

        Many small clusters are no kind. A new photo session of the trusted classes gives those, and is normal.
        """
        adapted = self(sample, scores)
        if not is_abnormal(PValueCounts.of(p_values(adapted, self.calibration)), len(self.calibration)):
            return False
        count = round(_stray_share(self.calibration, adapted) * len(sample))
        suspects = self._points_of(sample[np.argsort(-adapted)[:count]])
        return count > 1 and bool((suspects @ suspects.T)[np.triu_indices(count, 1)].mean() >= MIN_RESEMBLANCE)

    def _extended(self, training: "_Training", rows: Rows, count: int, scorer: Scorer) -> Self:
        """Learn one more round from all `count` rows of the set and all calibration images, in one pass."""
        reference, scale = self.reference, ScoreScale.of(self.reference.scores)
        chosen = training.landmarks()
        landmarks, (set_weight, trusted_sign) = self.points[chosen], _balance(count, len(reference.scores))

        def sums(points: Array, suspicion: Array, folds: Array, *, in_set: bool) -> FoldSums:
            sign, weight = (1, set_weight) if in_set else (trusted_sign, 1)
            return FoldSums.of(kernel(points, landmarks), sign * suspicion, folds, weight)

        def sums_of_unseen(embeddings: Array, scores: Array, folds: Array, *, in_set: bool) -> FoldSums:
            points = self._points_of(embeddings)
            adapted = scale.standardised(scores)[:, None] + STRENGTH * self._predictions(points)
            return sums(points, expit((adapted - training.midpoints) / training.spreads), folds, in_set=in_set)

        def of_batch(batch: Batch) -> FoldSums:
            new = batch.features[~np.isin(hash_vectors(batch.features), np.fromiter(self.sample_folds, np.uint64))]
            return sums_of_unseen(new, scorer(new), self._folds(new), in_set=True)

        total, rest = rows.reduce(of_batch, FoldSums.merge), slice(SAMPLE_ROWS, None)
        total = total.merge(
            sums_of_unseen(reference.embeddings[rest], reference.scores[rest], _folds_of(reference)[rest], in_set=False)
        )
        for in_set in (False, True):
            side = training.in_set == in_set
            total = total.merge(sums(self.points[side], training.suspicion[side], training.folds[side], in_set=in_set))
        # Landmarks lose some detail, so the exact models keep the share of the rows that they saw.
        seen = len(self.points) / (count + len(reference.scores))
        weights = seen * self.weights
        weights[chosen] += (1 - seen) * total.weights(landmarks, PENALTY)
        return replace(self, weights=weights)


@dataclass(frozen=True)
class _Training:
    """What the last round of the exact regression used, for each of its points and each fold's model."""

    in_set: Array
    folds: Array
    suspicion: Array  # (points, FOLDS)
    midpoints: Array  # (FOLDS,): the standardised score that has a suspicion of 0.5
    spreads: Array  # (FOLDS,)

    def landmarks(self) -> Array:
        """Choose points at random, preferring suspects, since the regression needs most detail among those."""
        lottery = np.random.default_rng(0).exponential(size=len(self.folds)) / (self.suspicion.mean(axis=1) + 0.1)
        return np.argsort(lottery)[:LANDMARKS]


def _without_nuisance(reference: Reference, embeddings: Array) -> Array:
    unit = l2_normalise(embeddings)
    return reference.nuisance.removed_from(unit) if reference.nuisance else unit


def _folds_of(reference: Reference) -> Array:
    return np.where(reference.folds < 0, reference.units % FOLDS, reference.folds)


def _balance(set_count: int, trusted_count: int) -> tuple[float, float]:
    """Return the weight of an image of the set, and the factor on trusted targets that makes the two sides cancel."""
    weight = min(MAX_SET_WEIGHT * trusted_count / set_count, 1)
    return weight, -weight * set_count / trusted_count


def _stray_share(trusted_scores: Array, scores: Array) -> float:
    """Estimate a set's share of strays from how few of its scores are in the normal range (Storey's estimator)."""
    normal = np.mean(scores <= np.quantile(trusted_scores, 1 - _TAIL)) / (1 - _TAIL)
    return float(np.clip(1 - normal, *_SHARE_RANGE))


def _suspicion_curve(trusted_scores: Array, scores: Array) -> tuple[float, float]:
    """Return the midpoint and width of the sigmoid from score to suspicion. The estimated strays lie above it."""
    return float(np.quantile(scores, 1 - _stray_share(trusted_scores, scores))), max(float(trusted_scores.std()), 1e-9)
