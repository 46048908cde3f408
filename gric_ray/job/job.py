"""A job: list, encode, fit, score, and conclude. Every command is some of these stages."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from gric_ray.detector import Detector
from gric_ray.detectors import method_of, needs_pixels
from gric_ray.errors import InputError
from gric_ray.fitting.calibration import shortfall
from gric_ray.job import provenance, sets
from gric_ray.job.auditing import Auditing
from gric_ray.job.fitting import Keeps, check_labels, notes_on_classes, notes_on_labels, prepare_fit
from gric_ray.job.replacing import adopt_detector
from gric_ray.job.stages import Opened
from gric_ray.job.teaching import Teaching
from gric_ray.pipeline import pixels
from gric_ray.pipeline.patches import with_patch_banks
from gric_ray.pipeline.reduce import Distributed
from gric_ray.pipeline.score import score_sets
from gric_ray.pipeline.targets import EmbeddedSet, check_failures
from gric_ray.pipeline.tasks import call_for
from gric_ray.sources.columns import Columns
from gric_ray.sources.groups import grouping_of
from gric_ray.storage.output import CALIBRATION, ID, TRUSTED, UNJUDGED
from gric_ray.storage.twins import stored_twin
from gric_ray.training import calibrated
from gric_ray.vocabulary.classes import Vocabulary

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
                censuses = {name: found.census for name, found in opened.found.items() if name in TRUSTED}
                keeps = check_labels(censuses, vocabulary, settings)
                spec, dimensions = self._spec(opened, trusted, trusted.census, keeps[ID], vocabulary)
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
                briefing = prepare(trusted.census) if trusted.is_listed else None
                self._note(*vocabulary.notes)
            opened, done = self._encode(opened, keeps)
            with self._clock("model"):  # only now are the labels of every tar known
                censuses = {name: result.census for name, result in done.items() if name in TRUSTED}
                check_labels(censuses, vocabulary, settings)
                briefing = briefing or prepare(censuses[ID])
                if opened.encoding and not trusted.embeddings:
                    briefing = replace(briefing, spec=(spec := opened.encoding.spec))
                self._note(*notes_on_labels(censuses, keeps, settings), *vocabulary.notes)
            with self._clock("fitting"):
                log.info("Fitting on %s images", f"{done[ID].usable:,}")
                teaching = self._teaching(decisions, opened, done, spec)
                rows, calibration = Distributed(teaching.edited(ID, done[ID].embeddings)), None
                if CALIBRATION in done:
                    unreviewed = dict.fromkeys(teaching.edits.get(CALIBRATION, {}))
                    calibration = Distributed(
                        Teaching({CALIBRATION: unreviewed}).edited(CALIBRATION, done[CALIBRATION].embeddings)
                    )
                fitting = partial(briefing.fit, rows, settings, calibration=calibration, grouping=grouping)
                fitting = partial(fitting, lessons=teaching.lessons, reviewed=frozenset(teaching.edits.get(ID, {})))
                fit = call_for(sum(some.embeddings.rows for some in (rows, calibration) if some), fitting)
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
            detector = stored_twin(detector, self._output.detector) or detector  # so that its other scores stay
            self._score(opened, done, detector, given, columns, fitted_with=asdict(settings))

    def score(self, detector: Detector, *, origin: str | None) -> None:
        """`origin` is the folder of the job that fitted the detector, where the report finds trusted images."""
        detector = replace(detector, false_alarm_rate=self._settings.false_alarm_rate or detector.false_alarm_rate)
        self._journal.facts["detector_from"] = origin
        if self._settings.adapt:
            detector.require_adaptable()
        with self._opened(detector) as opened:
            self._note(*provenance.check_sets(opened.found, opened.encoding, detector.encoder, detector.dimensions))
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

    def _score_pixels(self, opened: Opened, keeps: Keeps, detector: Detector) -> dict[str, pixels.PixelScores]:
        if opened.encoding is None or not any(map(needs_pixels, detector.methods)):
            return {}
        with self._clock("scoring pixels"):
            targets = self._targets(opened, keeps, opened.encoding)
            return pixels.score_pixels(targets, detector, opened.encoding, self._output, opened.lease)

    def _score(
        self,
        opened: Opened,
        done: Mapping[str, EmbeddedSet],
        detector: Detector,
        given: Mapping[str, pixels.PixelScores],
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
