"""A job: list, encode, fit, score, and conclude. Every command is some of these stages."""

import logging
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from gric_ray.detector import Detector
from gric_ray.detectors import method_of, needs_pixels
from gric_ray.errors import InputError
from gric_ray.fitting.calibration import shortfall
from gric_ray.pipeline import cluster
from gric_ray.pipeline.conclude import conclude
from gric_ray.pipeline.encode import Encoding, encode_sets
from gric_ray.pipeline.fit import Fitting
from gric_ray.pipeline.pixel_pass import score_pixels
from gric_ray.pipeline.provenance import Provenance
from gric_ray.pipeline.score import PixelScores, look_up, score_sets
from gric_ray.pipeline.session import session
from gric_ray.pipeline.sets import ImageSet, open_set
from gric_ray.pipeline.workers import Clock
from gric_ray.settings import Settings
from gric_ray.sources import discover, stored_embeddings
from gric_ray.storage import files, tables
from gric_ray.storage.checkpoint import cause, write_failures
from gric_ray.storage.detector_files import digest, stored_twin
from gric_ray.storage.output import CALIBRATION, ID, Output
from gric_ray.vocabulary.classes import Vocabulary

log = logging.getLogger(__name__)


class Job:
    """Call one of `run`, `score` and `embed`, once."""

    def __init__(self, sources: Mapping[str, str], output: Output, settings: Settings) -> None:
        self.output, self.settings = output, settings
        self.detector: Detector | None = None
        self.encoding: Encoding | None = None
        self.sets: dict[str, ImageSet] = {}
        self.notes: list[str] = []
        self.facts: dict[str, Any] = {}  # for run.json
        self.clock, self.started_at = Clock(), time.time()
        self._sources = _checked(sources)

    def run(self) -> None:
        vocabulary = Vocabulary(self.settings)
        for name in set(self.settings.detectors) - {"all"}:
            method_of(name)
        with self._opened() as provenance:
            with self.clock("model"):
                fitting = Fitting(self.sets, vocabulary, provenance, self.settings, self.note)
            self._encode()
            with self.clock("fitting"):
                fit = fitting.run()
            for message in fit.notes:
                self.note(message)
            pixel_scores = self._score_pixels(fit.detector)
            held_out = pixel_scores.get(CALIBRATION if CALIBRATION in self.sets else ID, {})
            from_pixels = {name: np.sort(look_up(table, fit.calibration_ids)) for name, table in held_out.items()}
            detector = replace(fit.detector, calibration=fit.detector.calibration | from_pixels)
            detector = stored_twin(detector, self.output.detector) or detector  # so that its other scores stay
            self._score(detector, pixel_scores, fitted_with=asdict(self.settings))

    def score(self, detector: Detector, *, origin: str | None) -> None:
        """`origin` is the folder of the job that fitted the detector, where the report finds trusted images."""
        rate = self.settings.false_alarm_rate or detector.false_alarm_rate
        detector = self.detector = replace(detector, false_alarm_rate=rate)
        self.facts["detector_from"] = origin
        state = self.output.state()
        if state.get("fitted_with") and state["detector"] != digest(detector):
            raise InputError(f"{self.output.root} holds another detector, or another rate; choose another --out")
        with self._opened() as provenance:
            provenance.check_sets(detector.encoder, detector.dimensions)
            if needs_pixels(detector.verdict) and len(self._images) < len(self.sets):
                raise InputError(f"{detector.verdict} gives this detector's verdict and needs images, not embeddings")
            self._encode()
            self._score(detector, self._score_pixels(detector), fitted_with=state.get("fitted_with"))

    def embed(self) -> None:
        with self._opened():
            if stored := self.sets.keys() - {image_set.name for image_set in self._images}:
                raise InputError(f"the set {min(stored)} is embeddings already")
            self._encode()
            conclude(self, {name: image_set.record() for name, image_set in self.sets.items()})

    def note(self, message: str | None) -> None:
        if message and message not in self.notes:
            self.notes.append(message)
            log.warning(message)

    @property
    def _images(self) -> list[ImageSet]:
        return [image_set for image_set in self.sets.values() if image_set.listing is not None]

    @contextmanager
    def _opened(self) -> Iterator[Provenance]:
        """Finds the sets, starts Ray and lists them. Whatever can be refused without Ray is refused first."""
        settings, output = self.settings, self.output
        with self.clock("listing"):
            found = {
                n: discover(url, list_root=settings.list_root, output=output.root) for n, url in self._sources.items()
            }
        with self.clock("model"):
            provenance = Provenance(found, self.detector, output, settings, self.note)
        output.remember()
        with ExitStack() as stack:
            with self.clock("starting Ray"):
                stack.enter_context(session(settings.address))
                paths = [path for source in found.values() for path in source.some_paths]
                cluster.require_shared([*paths, output.state_file, *provenance.local_folders])
                self.encoding = provenance.encoding
            with self.clock("listing"):
                for name, source in found.items():
                    folder = output.folder("listing", name)
                    self.sets[name] = open_set(name, source, folder, ignore_labels=settings.ignore_labels)
                    for message in source.notes:
                        self.note(message)
                    if damaged := self.sets[name].incomplete:
                        self.note(
                            f"The set {name} has {len(damaged)} incomplete or damaged shards, such as {damaged[0]}."
                        )
            yield provenance

    def _encode(self) -> None:
        """From here on the folder changes: it is unfinished until run.json is back."""
        self.output.begin(self.sets)
        for image_set in self.sets.values():
            if stored := image_set.found.embeddings:
                tables.remove_parts(self.output.folder("errors", image_set.name))
                write_failures(self.output.folder("errors", image_set.name), stored.damaged, part=-1)
                image_set.failures.update(cause(reason) for _, reason in stored.damaged)
        if self.encoding is None:
            return
        self.output.remember(encoder=self.encoding.spec.to_json())
        targets = [(image_set, self.encoding.checkpoint(self.output, image_set.name)) for image_set in self._images]
        with self.clock("encoding"):
            self.facts["encoding"] = encode_sets(targets, self.encoding)
            for image_set, checkpoint in targets:
                stored_files = stored_embeddings(checkpoint.embeddings)
                image_set.embeddings = replace(
                    stored_files, keep=image_set.keep, ignore_labels=self.settings.ignore_labels
                )

    def _score_pixels(self, detector: Detector) -> dict[str, PixelScores]:
        if self.encoding is None or not any(map(needs_pixels, detector.methods)):
            return {}
        with self.clock("odin"):
            return score_pixels(self._images, detector, self.encoding, self.output)

    def _score(
        self, detector: Detector, pixel_scores: dict[str, PixelScores], *, fitted_with: dict[str, Any] | None
    ) -> None:
        self.detector = detector
        self.note(shortfall(len(detector.calibration[detector.verdict]), detector.false_alarm_rate))
        with self.clock("scoring"):
            if dropped := self.output.adopt_detector(digest(detector), fitted_with=fitted_with):
                self.note(
                    f"Scores of an earlier detector are removed, and their embeddings kept: {', '.join(dropped)}."
                )
            detector.save(self.output.detector)
            counts = score_sets(list(self.sets.values()), detector, self.output, pixel_scores)
        records = {}
        for name, image_set in self.sets.items():
            count = counts[name]
            if count["scored"] != image_set.usable:
                raise InputError(f"the files of the set {name} changed while the job ran; run it again")
            image_set.check_failures(self.settings.max_failed_share)
            accuracy = count["correct"] / count["labelled"] if count["labelled"] else None
            records[name] = image_set.record() | {
                "scored": count["scored"],
                "flagged": count["flagged"],
                "accuracy": accuracy,
            }
        conclude(self, records)


def _checked(sources: Mapping[str, str]) -> dict[str, str]:
    """A set's name becomes a folder's, on file systems that may ignore case."""
    if not sources:
        raise InputError("name at least one set, as NAME=SRC")
    for name in sources:
        if not re.fullmatch(r"\w[\w.+ -]{0,99}", name):
            raise InputError(f"a set's name is letters, digits, spaces and _ . + -, not {name!r}")
    if len({name.lower() for name in sources}) < len(sources):
        raise InputError(f"two sets have the same name but for case: {', '.join(sources)}")
    return {name: files.locate(source) for name, source in sources.items()}
