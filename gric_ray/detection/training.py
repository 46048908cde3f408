"""Fits and calibrates a detector on trusted embeddings, whether they are in memory or distributed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gric_ray.data.rows import UNLABELLED, Array, Batch, Grouping, Rows, l2_normalise
from gric_ray.detection.calibration_set import CalibrationSet
from gric_ray.detection.detector import Detector, Labeller
from gric_ray.detection.fitting.calibration import one_score_per_unit
from gric_ray.detection.fitting.feedback import Feedback
from gric_ray.detection.fitting.folds import SAMPLE_ROWS
from gric_ray.detection.fitting.held_out import ClassScores, HeldOut
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.nuisance import MIN_COPIES, AlteredCopies, choose_originals
from gric_ray.detection.fitting.priors import Head, Priors
from gric_ray.detection.fitting.text_match import TextMatch
from gric_ray.detection.methods import Method, choose, fit_method, needs_pixels
from gric_ray.detection.methods.camera_tolerant import CameraTolerant
from gric_ray.detection.methods.fused import Fused
from gric_ray.detection.methods.with_feedback import WithFeedback
from gric_ray.detection.verdicts.reference import Reference
from gric_ray.errors import InputError
from gric_ray.settings import Settings

DEFAULT_FALSE_ALARM_RATE = 0.05

_NO_COPIES = (
    "The trusted images or their model are no longer at hand, so the fit cannot learn to tolerate re-saving: "
    "a resized or re-saved image may be flagged."
)

_Scores = dict[str, Array]  # by method name; an array may cover only the first rows
CopyMaker = Callable[[Batch], AlteredCopies]  # embeds an altered copy of each of these images that it can read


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
    sample_ids: Array  # a small random sample of the trusted images, the same under any file names
    altered_copies: AlteredCopies | None


def fit_detector(
    rows: Rows,
    priors: Priors,
    settings: Settings,
    calibration: Rows | None = None,
    grouping: Grouping | None = None,
    feedback: Feedback | None = None,
    reviewed: frozenset[str] = frozenset(),
    calibration_grouping: Grouping | None = None,
    make_copies: CopyMaker | None = None,
) -> Fit:
    """Fit the detectors named in `settings` on the trusted `rows`, and calibrate them.

    Without a `calibration` set, each trusted image is scored by a fit on the other folds. `reviewed` holds the ids of
    rows that a user has reviewed. They are not a random sample, so they take no part in calibration. With
    `make_copies`, `fused` learns to tolerate the alterations of those copies.
    """
    fit_inputs = FitInputs.gather(rows, priors, settings, calibrates=calibration is None, grouping=grouping)
    names, notes = choose(settings.detectors, fit_inputs.met_needs)
    sample = choose_originals(fit_inputs.split.pool, settings.seed)
    if make_copies and Fused.name in names and len(sample) >= MIN_COPIES:
        copies = make_copies(sample)
        if len(copies.originals) >= MIN_COPIES:
            fit_inputs = replace(fit_inputs, altered_copies=copies)
        else:
            notes.append(_NO_COPIES)
    is_tolerant = fit_inputs.altered_copies is not None
    methods = {name: _fit_method(name, fit_inputs) for name in names}
    if Fused.name in names:
        notes += TextMatch.of((fit_inputs.without_nuisance if is_tolerant else fit_inputs).normalised).notes()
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
        seen_groups = frozenset(grouping(split.pool)) - {UNLABELLED} if grouping else frozenset[str]()
        held = CalibrationSet.score(calibration, detector.method_scores, split.pool, calibration_grouping, seen_groups)
        held_out, scores, vectors = held.images, held.scores, held.first_embeddings
        notes += held.notes
    if (verdict := scores.get(detector.verdict)) is not None:
        first = slice(Reference.MOST_ROWS)
        reference = Reference(
            mean=fit_inputs.normalised.statistics.mean,
            embeddings=l2_normalise(vectors[first]).astype(np.float16),
            scores=verdict[first],
            folds=held_out.folds[first],
            units=held_out.units[first],
            nuisance=fit_inputs.nuisance if is_tolerant and detector.verdict == Fused.name else None,
        )
        detector = replace(detector, reference=reference)
    return Fit(calibrated(detector, held_out, scores), held_out, trusted, notes, sample.ids, fit_inputs.altered_copies)


def calibrated(detector: Detector, held_out: HeldOut, scores: _Scores) -> Detector:
    """Return the detector with the held-out images' `scores` added as calibration for those methods."""
    calibration = {name: one_score_per_unit(values, held_out.units[: len(values)]) for name, values in scores.items()}
    if detector.verdict in scores:
        detector = replace(detector, class_scores=ClassScores.of(held_out.labels, scores[detector.verdict]))
    return replace(detector, calibration=detector.calibration | calibration)


def _fit_method(name: str, fit_inputs: FitInputs) -> Method:
    """Fit one method. Only `fused` uses the altered copies, so the published methods stay as they were published."""
    if name == Fused.name and fit_inputs.altered_copies:
        return CameraTolerant.around(Fused, fit_inputs)
    return fit_method(name, fit_inputs)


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
