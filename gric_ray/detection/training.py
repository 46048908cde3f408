"""Fits and calibrates a detector on trusted embeddings, whether they are in memory or distributed."""

import operator
from dataclasses import dataclass, replace

import numpy as np

from gric_ray.data.rows import UNLABELLED, Array, Batch, Grouping, Rows, hash_vectors, l2_normalise
from gric_ray.detection.detector import Detector, Labeller
from gric_ray.detection.fitting.calibration import one_score_per_unit
from gric_ray.detection.fitting.feedback import Feedback
from gric_ray.detection.fitting.folds import SAMPLE_ROWS
from gric_ray.detection.fitting.held_out import ClassScores, HeldOut
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.priors import Head, Priors
from gric_ray.detection.methods import choose, fit_method, needs_pixels
from gric_ray.detection.methods.class_cosine import MAX_AXES, SHRINKAGE
from gric_ray.detection.methods.with_feedback import WithFeedback
from gric_ray.detection.verdicts.adaptation import Reference
from gric_ray.errors import InputError
from gric_ray.settings import Settings

DEFAULT_FALSE_ALARM_RATE = 0.05

_Scores = dict[str, Array]  # by method name; an array may cover only the first rows


@dataclass(frozen=True)
class Fit:
    """The result of fitting: the detector, the images it was calibrated on, and notes for the user.

    `trusted_sample` describes the trusted images that were held in memory. Methods that work from pixels are not yet
    calibrated: the job scores `held_out` with them, and calls `calibrated`.
    """

    detector: Detector
    held_out: HeldOut
    trusted_sample: HeldOut
    notes: list[str]


def fit_detector(
    rows: Rows,
    priors: Priors,
    settings: Settings,
    calibration: Rows | None = None,
    grouping: Grouping | None = None,
    feedback: Feedback | None = None,
    reviewed: frozenset[str] = frozenset(),
) -> Fit:
    """Fit the detectors named in `settings` on the trusted `rows`, and calibrate them.

    Without a `calibration` set, each trusted image is scored by a fit on the other folds. `reviewed` holds the ids of
    rows that a user has reviewed. They are not a random sample, so they take no part in calibration.
    """
    fit_inputs = FitInputs.gather(rows, priors, settings, calibrates=calibration is None, grouping=grouping)
    names, notes = choose(settings.detectors, fit_inputs.met_needs)
    methods = {name: fit_method(name, fit_inputs) for name in names}
    if feedback:
        methods[names[0]] = WithFeedback.around(methods[names[0]], fit_inputs, feedback)
    detector = Detector(
        methods=methods,
        calibration={},
        false_alarm_rate=settings.false_alarm_rate or DEFAULT_FALSE_ALARM_RATE,
        mask=fit_inputs.mask,
        unit_length=priors.unit_length,
        fit_count=fit_inputs.statistics.count,
        labeller=_fit_labeller(fit_inputs),
    )
    split = fit_inputs.split
    trusted = HeldOut(split.pool.ids, split.pool.labels, split.folds, split.units)
    if split.copies:
        notes.append(
            "1 trusted image is a copy of another, and the two count once."
            if split.copies == 1
            else f"{split.copies:,} trusted images are copies of others, and count once."
        )
    if calibration is None:
        held_out, scores, vectors = trusted, _out_of_fold_scores(detector, fit_inputs), split.pool.features
        if reviewed:
            unreviewed = np.array([id_ not in reviewed for id_ in trusted.ids])
            if not unreviewed.any():
                raise InputError(
                    "every trusted image was reviewed, which leaves none to calibrate on; give --calibration"
                )
            held_out, vectors = HeldOut(*(column[unreviewed] for column in vars(trusted).values())), vectors[unreviewed]
            scores = {name: values[unreviewed[: len(values)]] for name, values in scores.items()}
    else:
        held_out, scores, vectors, repeats = _score_calibration_set(detector, calibration, split.pool)
        if repeats == 1:
            notes.append("1 calibration image is a copy of another or of a trusted one, and is left out.")
        elif repeats:
            notes.append(f"{repeats:,} calibration images are copies of others or of trusted ones, and are left out.")
    if (verdict := scores.get(detector.verdict)) is not None:
        normalised, first = fit_inputs.normalised.statistics, slice(Reference.MOST_ROWS)
        space = normalised.mean, normalised.within_class_axes.whitening(SHRINKAGE, MAX_AXES)
        embeddings = l2_normalise(vectors[first]).astype(np.float16)
        reference = Reference(*space, embeddings, verdict[first], held_out.folds[first], held_out.units[first])
        detector = replace(detector, reference=reference)
    return Fit(calibrated(detector, held_out, scores), held_out, trusted, notes)


def calibrated(detector: Detector, held_out: HeldOut, scores: _Scores) -> Detector:
    """Return the detector with the held-out images' `scores` added as calibration for those methods."""
    calibration = {name: one_score_per_unit(values, held_out.units[: len(values)]) for name, values in scores.items()}
    if detector.verdict in scores:
        detector = replace(detector, class_scores=ClassScores.of(held_out.labels, scores[detector.verdict]))
    return replace(detector, calibration=detector.calibration | calibration)


def _out_of_fold_scores(detector: Detector, fit_inputs: FitInputs) -> _Scores:
    """Score the trusted images by cross-validation.

    The method that gives the verdict scores the whole pool. The others score only its first rows.
    """
    pool = fit_inputs.split.pool.features
    sizes = {name: len(pool) if name == detector.verdict else min(len(pool), SAMPLE_ROWS) for name in detector.methods}
    scores = {name: np.zeros(size) for name, size in sizes.items() if not needs_pixels(name)}
    for fold_inputs, fold_rows in fit_inputs.folds():
        for name, values in scores.items():
            refitted = replace(detector, methods={name: detector.methods[name].refit(fold_inputs)})
            rows = fold_rows[fold_rows < len(values)]
            values[rows] = refitted.method_scores(pool[rows])[name]
    return scores


def _score_calibration_set(detector: Detector, calibration: Rows, pool: Batch) -> tuple[HeldOut, _Scores, Array, int]:
    """Score a separate calibration set, leaving out exact copies.

    Returns the images that were used, their scores, the embeddings of the first ones (for `--adapt`), and the number of
    copies left out.
    """

    def of_batch(batch: Batch) -> list[tuple[Array, Array, Array, _Scores]]:
        return [(hash_vectors(batch.features), batch.ids, batch.labels, detector.method_scores(batch.features))]

    *columns, scored = zip(*calibration.reduce(of_batch, operator.add), strict=True)
    hashes, ids, labels = map(np.concatenate, columns)
    if not len(ids):
        raise InputError("no usable image is left to calibrate on")
    distinct, rows = np.unique(hashes, return_index=True)
    if (is_new := ~np.isin(distinct, hash_vectors(pool.features))).any():
        rows = rows[is_new]
    first = hashes[rows[: Reference.MOST_ROWS]]
    vectors = Batch.concatenate(
        calibration.reduce(lambda batch: [batch[np.isin(hash_vectors(batch.features), first)]], operator.add)
    ).features
    return (
        HeldOut(ids[rows], labels[rows], np.full(len(rows), -1), np.arange(len(rows))),
        {name: np.concatenate([scores[name] for scores in scored])[rows] for name in scored[0]},
        vectors[np.unique(hash_vectors(vectors), return_index=True)[1]],
        len(ids) - len(rows),
    )


def _fit_labeller(fit_inputs: FitInputs) -> Labeller | None:
    """Choose the classifier behind `predicted_label`.

    In order of preference: the informative prompts (the paper's GRIC-IP), a head that knows all the trusted labels, and
    the nearest class mean.
    """
    priors, statistics = fit_inputs.priors, fit_inputs.statistics
    labelled = statistics.labels != UNLABELLED
    if priors.informative is not None:
        return Labeller(priors.labels, Head(priors.informative, np.zeros(len(priors.labels))))
    if priors.head is not None and set(statistics.labels[labelled]) <= set(priors.labels):
        return Labeller(priors.labels, priors.head)
    if not labelled.any():
        return None
    centres = statistics.whitened_class_means[labelled]
    weight = centres @ statistics.whitening.T
    bias = -weight @ statistics.mean - (centres**2).sum(axis=1) / 2
    return Labeller(tuple(statistics.labels[labelled].tolist()), Head(weight, bias))
