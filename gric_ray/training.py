"""From trusted embeddings to a calibrated detector, wherever the embeddings are kept."""

import operator
from dataclasses import dataclass, replace

import numpy as np

from gric_ray.detector import Detector, Labeller
from gric_ray.detectors import choose, fit_method
from gric_ray.errors import InputError
from gric_ray.fitting.evidence import Evidence
from gric_ray.fitting.knowledge import Head, Knowledge
from gric_ray.fitting.rows import UNLABELLED, Array, Rows
from gric_ray.settings import Settings

DEFAULT_FALSE_ALARM_RATE = 0.05


@dataclass(frozen=True)
class Fit:
    detector: Detector
    calibration_ids: Array
    notes: list[str]


def fit_detector(rows: Rows, knowledge: Knowledge, settings: Settings, calibration: Rows | None = None) -> Fit:
    """Without `calibration`, a slice of `rows` is kept out of the fit for it."""
    evidence, held_out = Evidence.gather(rows, knowledge, settings, hold_out=calibration is None)
    names, notes = choose(settings.detectors, evidence.met_needs)
    detector = Detector(
        methods={name: fit_method(name, evidence) for name in names},
        calibration={},
        false_alarm_rate=settings.false_alarm_rate or DEFAULT_FALSE_ALARM_RATE,
        mask=evidence.mask,
        unit_length=knowledge.unit_length,
        fit_count=evidence.statistics.count,
        labeller=_labeller(evidence),
    )
    scored = (held_out if calibration is None else calibration).reduce(
        lambda batch: [(batch.ids, detector.method_scores(batch.features))], operator.add
    )
    ids = np.concatenate([ids for ids, _ in scored])
    if not len(ids):
        raise InputError("no usable image is left to calibrate on")
    sorted_scores = {name: np.sort(np.concatenate([scores[name] for _, scores in scored])) for name in scored[0][1]}
    return Fit(replace(detector, calibration=sorted_scores), ids, notes)


def _labeller(evidence: Evidence) -> Labeller | None:
    """Informative prompts (the paper's GRIC-IP), else a head that knows the labels, else the nearest class mean."""
    knowledge, statistics = evidence.knowledge, evidence.statistics
    labelled = statistics.labels != UNLABELLED
    if knowledge.informative is not None:
        return Labeller(knowledge.labels, Head(knowledge.informative, np.zeros(len(knowledge.labels))))
    if knowledge.head is not None and set(statistics.labels[labelled]) <= set(knowledge.labels):
        return Labeller(knowledge.labels, knowledge.head)
    if not labelled.any():
        return None
    centres = statistics.whitened_class_means[labelled]
    weight = centres @ statistics.whitening.T
    bias = -weight @ statistics.mean - (centres**2).sum(axis=1) / 2
    return Labeller(tuple(statistics.labels[labelled].tolist()), Head(weight, bias))
