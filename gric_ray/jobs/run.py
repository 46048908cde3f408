"""A job: list, encode, fit, score, and conclude. Every command is some of these stages."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from gric_ray.data.sources.columns import Columns
from gric_ray.data.sources.groups import grouping_of
from gric_ray.data.vocabulary.classes import Vocabulary
from gric_ray.detection.detector import Detector
from gric_ray.detection.fitting.calibration import shortfall
from gric_ray.detection.methods import method_of, needs_pixels
from gric_ray.detection.training import calibrated
from gric_ray.engine.cluster.reduce import DistributedRows
from gric_ray.engine.cluster.tasks import run_here_or_on_worker
from gric_ray.engine.encode.targets import EmbeddedSet, check_failures
from gric_ray.engine.stages import pixel_scores
from gric_ray.engine.stages.patch_bank import with_patch_banks
from gric_ray.engine.stages.score import score_sets
from gric_ray.errors import InputError
from gric_ray.jobs import model_choice, sets
from gric_ray.jobs.audit import Auditing
from gric_ray.jobs.context import Opened
from gric_ray.jobs.feedback import Teaching
from gric_ray.jobs.fit_checks import Keeps, check_labels, notes_on_classes, notes_on_labels, prepare_fit
from gric_ray.jobs.replacing import adopt_detector
from gric_ray.results.folder import CALIBRATION, ID, TRUSTED, UNJUDGED
from gric_ray.results.same_fit import stored_equivalent

log = logging.getLogger(__name__)


class Job(Auditing):
    """Call one of `run`, `score`, `embed` and `audit`, once."""

    def run(self) -> None:
        settings, vocabulary = self._settings, Vocabulary(self._settings)
        for name in set(settings.detectors) - {"all"}:
            method_of(name)
        if settings.adapt and any(needs_pixels(name) for name in settings.detectors[:1] if name != "all"):
            raise InputError(f"--adapt works from embeddings, and {settings.detectors[0]} gives the verdict")
        if settings.decisions and any(needs_pixels(name) for name in settings.detectors[:1] if name != "all"):
            raise InputError(f"--decisions works from embeddings, and {settings.detectors[0]} gives the verdict")
        decisions = self._decisions()
        with self._opened(None, vocabulary, TRUSTED) as opened:
            trusted, columns = opened.found[ID], self._columns(opened)
            with self._clock("model"):
                counts_by_set = {name: found.label_counts for name, found in opened.found.items() if name in TRUSTED}
                keeps = check_labels(counts_by_set, vocabulary, settings)
                spec, dimensions = self._spec(opened, trusted, trusted.label_counts, keeps[ID], vocabulary)
                if settings.k is not None and settings.k >= dimensions:
                    raise InputError(f"--k must be below the {dimensions} dimensions of the embeddings")
                prepare = partial(
                    prepare_fit,
                    stored=trusted.stored,
                    keep=keeps[ID],
                    vocabulary=vocabulary,
                    spec=spec,
                    choice=opened.choice,
                    settings=settings,
                    has_pixels=opened.has_pixels,
                )
                grouping = grouping_of(trusted, columns[ID].home, settings.group_by)
                fit_setup = prepare(trusted.label_counts) if trusted.is_listed else None
                self._note(*vocabulary.notes)
            opened, done = self._encode(opened, keeps)
            with self._clock("model"):  # only now are the labels of every tar known
                counts_by_set = {name: result.label_counts for name, result in done.items() if name in TRUSTED}
                check_labels(counts_by_set, vocabulary, settings)
                fit_setup = fit_setup or prepare(counts_by_set[ID])
                if opened.encoding and not trusted.embeddings:
                    fit_setup = replace(fit_setup, spec=(spec := opened.encoding.spec))
                self._note(*notes_on_labels(counts_by_set, keeps, settings), *vocabulary.notes)
            with self._clock("fitting"):
                log.info("Fitting on %s images", f"{done[ID].usable:,}")
                teaching = self._teaching(decisions, opened, done, spec)
                rows, calibration = DistributedRows(teaching.edited(ID, done[ID].embeddings)), None
                if CALIBRATION in done:
                    unreviewed = dict.fromkeys(teaching.edits.get(CALIBRATION, {}))
                    calibration = DistributedRows(
                        Teaching({CALIBRATION: unreviewed}).edited(CALIBRATION, done[CALIBRATION].embeddings)
                    )
                fitting = partial(fit_setup.fit, rows, settings, calibration=calibration, grouping=grouping)
                fitting = partial(fitting, feedback=teaching.feedback, reviewed=frozenset(teaching.edits.get(ID, {})))
                fit = run_here_or_on_worker(sum(some.embeddings.rows for some in (rows, calibration) if some), fitting)
            self._note(*fit.notes)
            detector = fit.detector
            if opened.encoding and opened.has_pixels:
                with self._clock("fitting"):
                    target = self._targets(opened, keeps, opened.encoding)[0][0]
                    detector = with_patch_banks(detector, fit.trusted, target, opened.encoding)
            given = self._score_pixels(opened, keeps, detector)
            if held_out := given.get(CALIBRATION if CALIBRATION in done else ID):
                detector = calibrated(detector, fit.held_out, held_out.of_held_out(fit.held_out))
            self._note(*notes_on_classes(detector))
            detector = stored_equivalent(detector, self._output.detector) or detector  # so that its other scores stay
            self._score(opened, done, detector, given, columns, fitted_with=asdict(settings))

    def score(self, detector: Detector, *, origin: str | None) -> None:
        """`origin` is the folder of the job that fitted the detector, where the report finds trusted images."""
        detector = replace(detector, false_alarm_rate=self._settings.false_alarm_rate or detector.false_alarm_rate)
        self._journal.facts["detector_from"] = origin
        if self._settings.adapt:
            detector.require_adaptable()
        with self._opened(detector) as opened:
            self._note(*model_choice.check_sets(opened.found, opened.encoding, detector.encoder, detector.dimensions))
            if needs_pixels(detector.verdict) and not opened.has_pixels:
                raise InputError(f"{detector.verdict} gives this detector's verdict and needs images, not embeddings")
            columns, fitted_with = self._columns(opened), self._output.state().get("fitted_with")
            opened, done = self._encode(opened, {})
            self._score(
                opened, done, detector, self._score_pixels(opened, {}, detector), columns, fitted_with=fitted_with
            )

    def embed(self) -> None:
        with self._opened(None) as opened:
            if stored := [name for name, source in opened.found.items() if source.embeddings]:
                raise InputError(f"the set {min(stored)} is embeddings already")
            opened, done = self._encode(opened, {})
            self._conclude(opened, self._embedded(opened, done), has_scored=False)

    def _score_pixels(self, opened: Opened, keeps: Keeps, detector: Detector) -> dict[str, pixel_scores.PixelScores]:
        if opened.encoding is None or not any(map(needs_pixels, detector.methods)):
            return {}
        with self._clock("scoring pixels"):
            targets = self._targets(opened, keeps, opened.encoding)
            return pixel_scores.score_pixels(targets, detector, opened.encoding, self._output, opened.lease)

    def _score(
        self,
        opened: Opened,
        done: Mapping[str, EmbeddedSet],
        detector: Detector,
        given: Mapping[str, pixel_scores.PixelScores],
        columns: Mapping[str, Columns],
        *,
        fitted_with: dict[str, Any] | None,
    ) -> None:
        self._note(shortfall(len(detector.calibration[detector.verdict]), detector.false_alarm_rate))
        with self._clock("scoring"):
            opened.lease.require()
            earlier, date = self._output.state().get("sets", {}), self._settings.date
            dates = {name: earlier.get(name, {}).get("date") for name in done if name not in TRUSTED}
            others = [
                n for n, result in done.items() if result.set_aside or (date and dates.get(n) not in (None, date))
            ]
            self._note(*adopt_detector(self._output, detector, self._sources, others, fitted_with))
            embeddings, total = {n: r.embeddings for n, r in done.items()}, sum(r.usable for r in done.values())
            adapted = [name for name in done if self._settings.adapt and name not in UNJUDGED]
            counts = score_sets(embeddings, total, detector, self._output, given, adapted, columns)
        records = {}
        for name, result in done.items():
            failures = result.failures + counts[name].failures
            if counts[name].scored + failures.total() != result.listed:
                raise InputError(f"the files of the set {name} changed while the job ran; run it again")
            check_failures(name, failures, result.listed, self._settings.max_failed_share)
            records[name] = sets.record_of(opened.found[name], result, counts[name])
            records[name] |= {"false_alarm_rate": detector.false_alarm_rate, "adapted": name in adapted}
            records[name]["columns"] = columns[name].names
            is_same = name not in others and earlier.get(name, {}).get("source") == records[name]["source"]
            records[name]["date"] = None if name in TRUSTED else date or (dates[name] if is_same else None)
        self._conclude(opened, records, has_scored=True)
