"""Implements `--adapt`, which learns from a set what its strays look like, and raises the scores of such images.

Each image gets a suspicion from its score. Its regression target is +suspicion if it is in the set, and −suspicion if
it is a calibration image. Where the two sides are alike they cancel, so the prediction is high only where the set has
suspects that the calibration images lack. The new scores give better targets for the next round.

Every image is scored by a model that was learned without its fold, whichever side it is from. So normal images and
calibration images are treated alike, which keeps the p-values valid, as in Marandon et al. (2024).
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gric_ray.data.rows import Array, Batch, Rows, hash_vectors, l2_normalise
from gric_ray.detection.fitting.calibration import one_score_per_unit
from gric_ray.detection.fitting.folds import FOLDS, folds_by_score
from gric_ray.detection.fitting.kernel_ridge import FoldSums, KernelRidge, ScoreScale, kernel
from gric_ray.detection.fitting.sampling import Sampler
from gric_ray.detection.verdicts.reference import Reference
from gric_ray.detection.verdicts.suspicion import (
    SuspicionCurve,
    confidence_in,
    has_learned_a_shift,
    neighbours_among,
    suspects_form_a_cluster,
)

VERSION = 2  # raise it with any change to the scores, so that a result folder keeps its earlier ones in history/

ROUNDS, PENALTY = 8, 1.0
STRENGTH = 25.0  # a prediction of 1 raises a score by so many standard deviations
MAX_INCREASE = 8.0  # in standard deviations
SAMPLE_ROWS = 1500  # the exact regression takes at most so many images of the set, and as many calibration images
LANDMARKS = 1000  # for the approximate regression on all rows
MAX_SET_RATIO = 2  # the penalty grows once the set is this many times as large as the calibration set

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
    confidence: float = 1.0  # scales the increase

    @classmethod
    def to(cls, reference: Reference, rows: Rows, scorer: Scorer) -> Self | None:
        """Learn from a set. Returns None if its strays are too few or of too many kinds, or it has merely shifted."""
        sampler = Sampler.fit(rows, lambda _: SAMPLE_ROWS, 0)
        if not sampler.seen:
            return None
        vectors = sampler.split(rows, None)[0].features
        scores = scorer(vectors)
        folds, is_distinct = folds_by_score(vectors, scores)
        sample = _Sample.of(reference, vectors[is_distinct], scores[is_distinct], folds[is_distinct])
        if not suspects_form_a_cluster(sample.ridge, sample.points, sample.z_scores, sample.side_weights):
            return None
        models = [sample.model_without(fold) for fold in range(FOLDS)]
        weights = np.column_stack([model.weights for model in models])
        sample_folds = dict(zip(hash_vectors(vectors).tolist(), folds.tolist(), strict=True))
        adaptation = cls(reference, sample.centre, sample.points, weights, sample_folds)
        adapted = adaptation.calibration, adaptation(vectors, scores)[is_distinct]
        confidence = confidence_in(*adapted)
        if not confidence or has_learned_a_shift((reference.scores, scores[is_distinct]), adapted):
            return None
        if not sampler.keeps_all or len(reference.scores) > SAMPLE_ROWS:
            adaptation = adaptation._refitted_on_all_rows(sample, models, rows, scorer)
        return replace(adaptation, confidence=confidence)

    def __call__(self, embeddings: Array, scores: Array) -> Array:
        return self._raised(embeddings, scores, self._folds(embeddings))

    @functools.cached_property
    def calibration(self) -> Array:
        """The adjusted calibration scores, sorted."""
        reference = self.reference
        raised = self._raised(reference.embeddings, reference.scores, _folds_of(reference))
        return one_score_per_unit(raised, reference.units)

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
        increase = self.confidence * np.clip(STRENGTH * predictions, 0, MAX_INCREASE)
        return ScoreScale.of(self.reference.scores).raised(scores, increase)

    def _refitted_on_all_rows(self, sample: "_Sample", models: list["_FoldModel"], rows: Rows, scorer: Scorer) -> Self:
        """Learn one more round from all rows of the set and all calibration images, in one pass."""
        reference, scale = self.reference, ScoreScale.of(self.reference.scores)
        suspicion, curves = np.column_stack([model.suspicion for model in models]), [model.curve for model in models]
        # The regression needs most detail among the suspects, so those are more often chosen as landmarks.
        lottery = np.random.default_rng(0).exponential(size=len(suspicion)) / (suspicion.mean(axis=1) + 0.1)
        chosen = np.argsort(lottery)[:LANDMARKS]
        landmarks = self.points[chosen]

        def sums(points: Array, suspicion: Array, folds: Array, side_weight: float) -> FoldSums:
            return FoldSums.of(kernel(points, landmarks), side_weight * suspicion, folds)

        def sums_of_unseen(embeddings: Array, scores: Array, folds: Array, side_weight: float) -> FoldSums:
            points = self._points_of(embeddings)
            z_scores = scale.standardised(scores) + STRENGTH * self._predictions(points).T
            suspicion = np.column_stack([curve(own) for curve, own in zip(curves, z_scores, strict=True)])
            return sums(points, suspicion, folds, side_weight)

        def of_batch(batch: Batch) -> FoldSums:
            new = batch.features[~np.isin(hash_vectors(batch.features), np.fromiter(self.sample_folds, np.uint64))]
            return sums_of_unseen(new, scorer(new), self._folds(new), 1)

        total = rows.reduce(of_batch, FoldSums.merge)
        count = total.count + int(sample.in_set.sum())
        trusted_weight = -count / len(reference.scores)
        for side, side_weight in ((sample.in_set, 1), (~sample.in_set, trusted_weight)):
            total = total.merge(sums(self.points[side], suspicion[side], sample.folds[side], side_weight))
        rest, folds = slice(SAMPLE_ROWS, None), _folds_of(reference)
        total = total.merge(
            sums_of_unseen(reference.embeddings[rest], reference.scores[rest], folds[rest], trusted_weight)
        )
        # Landmarks lose some detail, so the two are blended, with the exact models weighted by their share of the rows.
        seen = len(self.points) / (count + len(reference.scores))
        weights = seen * self.weights
        weights[chosen] += (1 - seen) * total.weights(landmarks, _penalty(count, len(reference.scores)))
        return replace(self, weights=weights)


@dataclass(frozen=True)
class _FoldModel:
    """The regression without one fold, and what its last round used. Both arrays are 0 for that fold's points."""

    weights: Array
    suspicion: Array
    curve: SuspicionCurve


@dataclass(frozen=True)
class _Sample:
    """The points of the exact regression: the first calibration images, and then distinct images of the set."""

    centre: Array
    points: Array
    z_scores: Array  # the plain scores, standardised
    folds: Array
    side_weights: Array  # 1 for the set, and for calibration images the negative factor that makes the two sides cancel
    ridge: KernelRidge

    @classmethod
    def of(cls, reference: Reference, embeddings: Array, scores: Array, folds: Array) -> Self:
        first = slice(SAMPLE_ROWS)
        unit = _without_nuisance(reference, np.concatenate([reference.embeddings[first], embeddings]))
        centre, trusted_count = unit.mean(axis=0), len(unit) - len(embeddings)
        points, in_set = l2_normalise(unit - centre), np.arange(len(unit)) >= trusted_count
        return cls(
            centre=centre,
            points=points,
            z_scores=ScoreScale.of(reference.scores).standardised(np.concatenate([reference.scores[first], scores])),
            folds=np.concatenate([_folds_of(reference)[first], folds]),
            side_weights=np.where(in_set, 1, -len(embeddings) / trusted_count),
            ridge=KernelRidge.on(points, _penalty(len(embeddings), trusted_count)),
        )

    @property
    def in_set(self) -> Array:
        return self.side_weights > 0

    def model_without(self, fold: int) -> _FoldModel:
        """Run the rounds on the other folds. Each predicts a point's new score without it and its neighbours."""
        kept, curve = self.folds != fold, SuspicionCurve()
        weights, suspicion = np.zeros((2, len(kept)))
        in_set, side_weights, z_scores = self.in_set[kept], self.side_weights[kept], self.z_scores[kept]
        if in_set.any() and not in_set.all():
            ridge, neighbours, adapted = self.ridge.without(~kept), neighbours_among(self.points[kept]), z_scores
            for _ in range(ROUNDS):
                curve = SuspicionCurve.of(adapted[~in_set], adapted[in_set])
                suspicion[kept] = curve(adapted)
                adapted = z_scores + STRENGTH * ridge.leave_neighbours_out(side_weights * suspicion[kept], neighbours)
            weights[kept] = ridge.weights(side_weights * suspicion[kept])
        return _FoldModel(weights, suspicion, curve)


def _without_nuisance(reference: Reference, embeddings: Array) -> Array:
    unit = l2_normalise(embeddings)
    return reference.nuisance.removed_from(unit) if reference.nuisance else unit


def _folds_of(reference: Reference) -> Array:
    return np.where(reference.folds < 0, reference.units % FOLDS, reference.folds)


def _penalty(set_count: int, trusted_count: int) -> float:
    """Return the ridge penalty. It grows with a much larger set, since the calibration images then limit the detail."""
    return PENALTY * max(set_count / (MAX_SET_RATIO * trusted_count), 1)
