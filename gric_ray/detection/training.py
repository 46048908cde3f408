"""From trusted embeddings to a calibrated detector, wherever the embeddings are kept."""

import operator
from dataclasses import dataclass, replace

import numpy as np

from gric_ray.data.rows import UNLABELLED, Array, Batch, Grouping, Rows, hash_vectors, unit
from gric_ray.detection.detector import Detector, Labeller
from gric_ray.detection.fitting.calibration import one_a_unit
from gric_ray.detection.fitting.feedback import Feedback
from gric_ray.detection.fitting.folds import SAMPLE_ROWS
from gric_ray.detection.fitting.held_out import ClassScores, HeldOut
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.priors import Head, Priors
from gric_ray.detection.methods import choose, fit_method, needs_pixels
from gric_ray.detection.methods.class_cosine import MOST_AXES, SHRINKAGE
from gric_ray.detection.methods.with_feedback import WithFeedback
from gric_ray.detection.verdicts.adaptation import Reference
from gric_ray.errors import InputError
from gric_ray.settings import Settings

DEFAULT_FALSE_ALARM_RATE = 0.05

_Scores = dict[str, Array]  # by method; some may be of the first rows only


@dataclass(frozen=True)
class Fit:
    """Methods that work from pixels are not yet calibrated. `trusted` are the rows of the pool."""

    detector: Detector
    held_out: HeldOut
    trusted: HeldOut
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
    """Without `calibration`, each trusted image is scored by a fit on the other folds.

    `reviewed` are ids among `rows`. They were not drawn at random, so they take no part in calibration.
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
        labeller=_labeller(fit_inputs),
    )
    split = fit_inputs.split
    trusted = HeldOut(split.pool.ids, split.pool.labels, split.folds, split.units)
    if split.copies:
        notes.append(f"{split.copies:,} trusted images are copies of others, and count once.")
    if calibration is None:
        held_out, scores, vectors = trusted, _out_of_fold(detector, fit_inputs), split.pool.features
        if reviewed:
            fair = np.array([id_ not in reviewed for id_ in trusted.ids])
            if not fair.any():
                raise InputError(
                    "every trusted image was reviewed, which leaves none to calibrate on; give --calibration"
                )
            held_out, vectors = HeldOut(*(column[fair] for column in vars(trusted).values())), vectors[fair]
            scores = {name: some[fair[: len(some)]] for name, some in scores.items()}
    else:
        held_out, scores, vectors, repeats = _separate(detector, calibration, split.pool)
        notes += [f"{repeats:,} calibration images are copies of others or of trusted ones, and are left out."] * bool(
            repeats
        )
    if (verdict := scores.get(detector.verdict)) is not None:
        sphere, first = fit_inputs.normalised.statistics, slice(Reference.MOST_ROWS)
        space = sphere.mean, sphere.within_class_axes.whitening(SHRINKAGE, MOST_AXES)
        embeddings = unit(vectors[first]).astype(np.float16)
        reference = Reference(*space, embeddings, verdict[first], held_out.folds[first], held_out.units[first])
        detector = replace(detector, reference=reference)
    return Fit(calibrated(detector, held_out, scores), held_out, trusted, notes)


def calibrated(detector: Detector, held_out: HeldOut, scores: _Scores) -> Detector:
    calibration = {name: one_a_unit(some, held_out.units[: len(some)]) for name, some in scores.items()}
    if detector.verdict in scores:
        detector = replace(detector, class_scores=ClassScores.of(held_out.labels, scores[detector.verdict]))
    return replace(detector, calibration=detector.calibration | calibration)


def _out_of_fold(detector: Detector, fit_inputs: FitInputs) -> _Scores:
    """The verdict's method scores the whole pool, and the others its first rows."""
    pool = fit_inputs.split.pool.features
    sizes = {name: len(pool) if name == detector.verdict else min(len(pool), SAMPLE_ROWS) for name in detector.methods}
    scores = {name: np.zeros(size) for name, size in sizes.items() if not needs_pixels(name)}
    for rest, held in fit_inputs.folds():
        for name, some in scores.items():
            refitted, rows = (
                replace(detector, methods={name: detector.methods[name].refit(rest)}),
                held[held < len(some)],
            )
            some[rows] = refitted.method_scores(pool[rows])[name]
    return scores


def _separate(detector: Detector, calibration: Rows, pool: Batch) -> tuple[HeldOut, _Scores, Array, int]:
    """Also returns the first rows' vectors, and how many rows were left out as exact copies."""

    def of_batch(batch: Batch) -> list[tuple[Array, Array, Array, _Scores]]:
        return [(hash_vectors(batch.features), batch.ids, batch.labels, detector.method_scores(batch.features))]

    *columns, scored = zip(*calibration.reduce(of_batch, operator.add), strict=True)
    numbers, ids, labels = map(np.concatenate, columns)
    if not len(ids):
        raise InputError("no usable image is left to calibrate on")
    distinct, rows = np.unique(numbers, return_index=True)
    if (is_new := ~np.isin(distinct, hash_vectors(pool.features))).any():
        rows = rows[is_new]
    first = numbers[rows[: Reference.MOST_ROWS]]
    vectors = Batch.concatenate(
        calibration.reduce(lambda batch: [batch[np.isin(hash_vectors(batch.features), first)]], operator.add)
    ).features
    return (
        HeldOut(ids[rows], labels[rows], np.full(len(rows), -1), np.arange(len(rows))),
        {name: np.concatenate([scores[name] for scores in scored])[rows] for name in scored[0]},
        vectors[np.unique(hash_vectors(vectors), return_index=True)[1]],
        len(ids) - len(rows),
    )


def _labeller(fit_inputs: FitInputs) -> Labeller | None:
    """Informative prompts (the paper's GRIC-IP), else a head that knows the labels, else the nearest class mean."""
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
