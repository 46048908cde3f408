"""A job: list, encode, fit, score, and conclude. Every command is some of these stages."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from gric_ray.detector import Detector
from gric_ray.detectors import method_of, needs_pixels
from gric_ray.encoders.checkpoints import is_folder
from gric_ray.errors import InputError
from gric_ray.fitting.calibration import shortfall
from gric_ray.job import provenance, sets
from gric_ray.job.conclude import conclude
from gric_ray.job.fitting import Keeps, check_labels, notes_on_classes, notes_on_labels, prepare_fit
from gric_ray.job.journal import Journal
from gric_ray.job.replacing import adopt_detector
from gric_ray.pipeline import cluster, pixels
from gric_ray.pipeline.encode import encode_sets
from gric_ray.pipeline.encoding import Encoding
from gric_ray.pipeline.listing import discover_large
from gric_ray.pipeline.patches import with_patch_banks
from gric_ray.pipeline.reduce import Distributed
from gric_ray.pipeline.score import score_sets
from gric_ray.pipeline.session import session
from gric_ray.pipeline.targets import EmbeddedSet, Target, check_failures
from gric_ray.pipeline.tasks import call_for
from gric_ray.settings import Settings
from gric_ray.sources.discovery import Found, Origin, glance
from gric_ray.sources.groups import grouping_of
from gric_ray.storage.finished import root_of
from gric_ray.storage.history import holds_fit
from gric_ray.storage.lease import Lease, leased
from gric_ray.storage.output import CALIBRATION, ID, UNJUDGED, Output, scored
from gric_ray.storage.twins import stored_twin
from gric_ray.training import calibrated
from gric_ray.vocabulary.classes import Vocabulary

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Opened:
    found: Mapping[str, Found]
    choice: provenance.ModelChoice
    encoding: Encoding | None
    lease: Lease

    @property
    def has_pixels(self) -> bool:
        return not any(source.embeddings for source in self.found.values())


class Job:
    """Call one of `run`, `score` and `embed`, once."""

    def __init__(self, sources: Mapping[str, str], output: Output, settings: Settings) -> None:
        self._sources, self._output, self._settings = sets.checked_sources(sources), output, settings
        self._journal = Journal()
        self._clock, self._note = self._journal.clock, self._journal.note

    def run(self) -> None:
        settings, vocabulary = self._settings, Vocabulary(self._settings)
        for name in set(settings.detectors) - {"all"}:
            method_of(name)
        if settings.adapt and any(needs_pixels(name) for name in settings.detectors[:1] if name != "all"):
            raise InputError(f"--adapt works from embeddings, and {settings.detectors[0]} gives the verdict")
        with self._opened(None, vocabulary) as opened:
            trusted = opened.found[ID]
            with self._clock("model"):
                keeps = check_labels({name: f.census for name, f in opened.found.items()}, vocabulary, settings)
                labels = sets.labels_of(trusted.census, keeps[ID], ignore_labels=settings.ignore_labels)
                has_names = vocabulary.has_names(labels, trusted.census.names)
                spec, note = provenance.trusted_spec(
                    trusted, opened.choice, opened.encoding, settings, has_names=has_names
                )
                dimensions = trusted.embeddings.files.dimensions if trusted.embeddings else 0
                dimensions = spec.dimensions if spec else dimensions
                self._note(note, *provenance.check_sets(opened.found, opened.encoding, spec, dimensions))
                if settings.k is not None and settings.k >= dimensions:
                    raise InputError(f"--k must be below the {dimensions} dimensions of the embeddings")
                prepare = partial(
                    prepare_fit,
                    stored=trusted.embeddings.files if trusted.embeddings else None,
                    keep=keeps[ID],
                    vocabulary=vocabulary,
                    spec=spec,
                    choice=opened.choice,
                    settings=settings,
                    has_pixels=opened.has_pixels,
                )
                grouping = grouping_of(trusted, self._output.listings(ID), settings.group_by)
                briefing = prepare(trusted.census) if trusted.is_listed else None
                self._note(*vocabulary.notes)
            done = self._encode(opened, keeps)
            with self._clock("model"):  # only now are the labels of every tar known
                censuses = {name: result.census for name, result in done.items()}
                check_labels(censuses, vocabulary, settings)
                briefing = briefing or prepare(censuses[ID])
                self._note(*notes_on_labels(censuses, keeps, settings), *vocabulary.notes)
            with self._clock("fitting"):
                log.info("Fitting on %s images", f"{done[ID].usable:,}")
                rows = {name: Distributed(done[name].embeddings) for name in done.keys() & {ID, CALIBRATION}}
                count = sum(some.embeddings.rows for some in rows.values())
                fit = call_for(count, partial(briefing.fit, rows[ID], settings, rows.get(CALIBRATION), grouping))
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
            self._score(opened, done, detector, given, fitted_with=asdict(settings))

    def score(self, detector: Detector, *, origin: str | None) -> None:
        """`origin` is the folder of the job that fitted the detector, where the report finds trusted images."""
        detector = replace(detector, false_alarm_rate=self._settings.false_alarm_rate or detector.false_alarm_rate)
        self._journal.facts["detector_from"] = origin
        if self._settings.adapt:
            detector.require_adaptable()
        with self._opened(detector, None) as opened:
            self._note(*provenance.check_sets(opened.found, opened.encoding, detector.encoder, detector.dimensions))
            if needs_pixels(detector.verdict) and not opened.has_pixels:
                raise InputError(f"{detector.verdict} gives this detector's verdict and needs images, not embeddings")
            done, fitted_with = self._encode(opened, {}), self._output.state().get("fitted_with")
            self._score(opened, done, detector, self._score_pixels(opened, {}, detector), fitted_with=fitted_with)

    def embed(self) -> None:
        with self._opened(None, None) as opened:
            if stored := [name for name, source in opened.found.items() if source.embeddings]:
                raise InputError(f"the set {min(stored)} is embeddings already")
            done, earlier = self._encode(opened, {}), scored(self._output.state().get("sets", {}))
            records = {name: sets.record_of(opened.found[name], result) for name, result in done.items()}
            for name in records.keys() & earlier.keys():
                if done[name].encoded or done[name].set_aside:
                    self._note(f"The set {name} has changed since it was scored. Its scores are kept as they were.")
                records[name] = earlier[name] | {"encoded": done[name].encoded}
            self._conclude(opened, records, has_scored=False)

    @contextmanager
    def _opened(self, detector: Detector | None, vocabulary: Vocabulary | None) -> Iterator[_Opened]:
        """Takes the folder, starts Ray and lists the sets. Whatever can be refused without Ray is refused first."""
        settings, output = self._settings, self._output
        with self._clock("listing"):
            origins = {
                n: Origin.of(url, list_root=settings.list_root, output=output.root) for n, url in self._sources.items()
            }
            small = {name: seen for name, origin in origins.items() if (seen := glance(origin))}
        output.state()
        with ExitStack() as stack:
            lease = stack.enter_context(leased(output.root))
            if detector and output.state().get("fitted_with") and not holds_fit(output, detector):
                raise InputError(f"{output.root} holds another detector, fitted there; choose another --out")
            with self._clock("model"):
                choice = (
                    provenance.choose_model(small, detector, output, settings) if len(small) == len(origins) else None
                )
            with self._clock("starting Ray"):
                stack.enter_context(session(settings.address))
                cluster.require_shared(
                    [lease.url, *(o.root for n, o in origins.items() if n not in small and not o.is_list)]
                )
            self._mark_folder()
            with self._clock("listing"):
                found = {n: small.get(n) or discover_large(origin, output.listings(n)) for n, origin in origins.items()}
            with self._clock("model"):
                choice = choice or provenance.choose_model(found, detector, output, settings)
                model = [choice.model.spec.model] if choice.model and is_folder(choice.model.spec.model) else []
                cluster.require_shared([*(source.a_file for source in found.values() if source.a_file), *model])
                encoding = provenance.encoding_for(found, choice, settings)
            with self._clock("listing"):
                for name, source in found.items():
                    found[name] = sets.open_set(name, source, output, vocabulary, ignore_labels=settings.ignore_labels)
                    self._note(*found[name].notes)
            yield _Opened(found, choice, encoding, lease)

    def _mark_folder(self) -> None:
        """As format 2. The sets of format 1 learn their roots while their listings are still there."""
        earlier = self._output.state().get("sets", {})
        roots = {name: record | {"root": root_of(self._output, name, record)} for name, record in earlier.items()}
        self._output.remember(sets=roots)

    def _targets(self, opened: _Opened, keeps: Keeps, encoding: Encoding) -> list[tuple[Target, Found]]:
        store = partial(self._output.store, encoder=encoding.spec, attempt=encoding.decoder.signature)
        return [
            (Target(name, found.kind, self._output.listings(name), store(name), keeps.get(name)), found)
            for name, found in opened.found.items()
            if not found.embeddings
        ]

    def _encode(self, opened: _Opened, keeps: Keeps) -> dict[str, EmbeddedSet]:
        """From here on the folder changes: it is unfinished until run.json is back."""
        output, encoded = self._output, dict[str, EmbeddedSet]()
        opened.lease.require()
        output.begin()
        for name, found in opened.found.items():
            output.listings(name).keep_only(shard for shard in found.shards if not shard.unlisted)
        if opened.encoding:
            output.remember(encoder=opened.encoding.spec.to_json())
            with self._clock("encoding"):
                targets = self._targets(opened, keeps, opened.encoding)
                encoded, self._journal.facts["encoding"] = encode_sets(targets, opened.encoding, opened.lease)
        done = {}
        for name, found in opened.found.items():
            result = encoded.get(name) or sets.as_given(name, found, keeps.get(name), output)
            done[name] = replace(
                result, embeddings=replace(result.embeddings, ignore_labels=self._settings.ignore_labels)
            )
            self._note(*sets.notes_on(name, result))
        return done

    def _score_pixels(self, opened: _Opened, keeps: Keeps, detector: Detector) -> dict[str, pixels.PixelScores]:
        if opened.encoding is None or not any(map(needs_pixels, detector.methods)):
            return {}
        with self._clock("scoring pixels"):
            targets = self._targets(opened, keeps, opened.encoding)
            return pixels.score_pixels(targets, detector, opened.encoding, self._output, opened.lease)

    def _score(
        self,
        opened: _Opened,
        done: Mapping[str, EmbeddedSet],
        detector: Detector,
        given: Mapping[str, pixels.PixelScores],
        *,
        fitted_with: dict[str, Any] | None,
    ) -> None:
        self._note(shortfall(len(detector.calibration[detector.verdict]), detector.false_alarm_rate))
        with self._clock("scoring"):
            opened.lease.require()
            shrunk = [name for name, result in done.items() if result.set_aside]
            self._note(*adopt_detector(self._output, detector, self._sources, shrunk, fitted_with))
            embeddings, total = {n: r.embeddings for n, r in done.items()}, sum(r.usable for r in done.values())
            adapted = [name for name in done if self._settings.adapt and name not in UNJUDGED]
            counts = score_sets(embeddings, total, detector, self._output, given, adapted)
        records = {}
        for name, result in done.items():
            failures = result.failures + counts[name].failures
            if counts[name].scored + failures.total() != result.listed:
                raise InputError(f"the files of the set {name} changed while the job ran; run it again")
            check_failures(name, failures, result.listed, self._settings.max_failed_share)
            records[name] = sets.record_of(opened.found[name], result, counts[name])
            records[name] |= {"false_alarm_rate": detector.false_alarm_rate, "adapted": name in adapted}
        self._conclude(opened, records, has_scored=True)

    def _conclude(self, opened: _Opened, records: dict[str, dict[str, Any]], *, has_scored: bool) -> None:
        encoder = opened.encoding.spec if opened.encoding else None
        conclude(self._output, opened.lease, records, encoder, self._settings, self._journal, has_scored=has_scored)
