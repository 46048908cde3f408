"""A job: list, encode, fit, score, and conclude. Every command is some of these stages."""

import logging
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
import ray

from gric_ray.detector import Detector
from gric_ray.detectors import choose, method_of, needs_pixels
from gric_ray.encoders.checkpoints import is_folder
from gric_ray.encoders.description import Description
from gric_ray.encoders.knowledge import gather_knowledge
from gric_ray.encoders.spec import EncoderSpec
from gric_ray.errors import InputError
from gric_ray.fitting.calibration import shortfall
from gric_ray.fitting.fit import fit_detector
from gric_ray.fitting.knowledge import Knowledge
from gric_ray.pipeline import cluster, model
from gric_ray.pipeline.conclude import conclude
from gric_ray.pipeline.encode import Encoding, encode_sets
from gric_ray.pipeline.pixel_pass import score_pixels
from gric_ray.pipeline.reduce import RETRIES, Distributed
from gric_ray.pipeline.score import PixelScores, look_up, score_sets
from gric_ray.pipeline.session import session
from gric_ray.pipeline.sets import ImageSet, open_set
from gric_ray.pipeline.workers import Clock
from gric_ray.settings import DEFAULT_MODEL, DEFAULT_MODEL_DIMENSIONS, NONE, Settings
from gric_ray.sources import discover, stored_embeddings
from gric_ray.storage import files, tables
from gric_ray.storage.checkpoint import cause, write_failures
from gric_ray.storage.detector_files import digest
from gric_ray.storage.output import CALIBRATION, ID, ID_TEST, Output
from gric_ray.vocabulary.classes import Vocabulary

log = logging.getLogger(__name__)


class Job:
    """Call one of `run`, `score` and `embed`, once. Each returns the contents of run.json."""

    def __init__(self, sources: Mapping[str, str], output: Output, settings: Settings) -> None:
        self.output, self.settings = output, settings
        self.detector: Detector | None = None
        self.sets: dict[str, ImageSet] = {}
        self.notes: list[str] = []
        self.clock, self.started_at = Clock(), time.time()
        self.facts: dict[str, Any] = {}
        self.encoding: Encoding | None = None
        self._sources = _checked(sources)

    def run(self) -> dict[str, Any]:
        vocabulary = Vocabulary(self.settings)
        for name in set(self.settings.detectors) - {"all"}:
            method_of(name)
        with self._opened():
            blank, knowledge = self._prepare_fit(vocabulary)
            self._encode()
            pixel_scores = self._fit(blank, knowledge)
            return self._score(pixel_scores, fitted_with=asdict(self.settings))

    def score(self, detector: Detector, *, origin: str | None) -> dict[str, Any]:
        """`origin` is the folder of the job that fitted the detector, where the report finds trusted images."""
        rate = self.settings.false_alarm_rate or detector.false_alarm_rate
        detector = self.detector = replace(detector, false_alarm_rate=rate)
        self.facts["detector_from"] = origin
        with self._opened():
            if self.state.get("fitted_with") and self.state["detector"] != digest(detector):
                raise InputError(f"{self.output.root} holds another detector, or another rate; choose another --out")
            self._check_sets(detector.encoder, detector.dimensions)
            if needs_pixels(detector.verdict) and len(self._images) < len(self.sets):
                raise InputError(f"{detector.verdict} gives this detector's verdict and needs images, not embeddings")
            self._encode()
            return self._score(self._score_pixels(detector), fitted_with=self.state.get("fitted_with"))

    def embed(self) -> dict[str, Any]:
        with self._opened():
            if stored := self.sets.keys() - {image_set.name for image_set in self._images}:
                raise InputError(f"the set {min(stored)} is embeddings already")
            self._encode()
            return conclude(self, {name: image_set.record() for name, image_set in self.sets.items()})

    def note(self, message: str | None) -> None:
        if message and message not in self.notes:
            self.notes.append(message)
            log.warning(message)

    @cached_property
    def state(self) -> dict[str, Any]:
        """What the output folder held when the job began."""
        return self.output.state()

    @property
    def _images(self) -> list[ImageSet]:
        return [image_set for image_set in self.sets.values() if image_set.listing is not None]

    @contextmanager
    def _opened(self) -> Iterator[None]:
        """Whatever can be refused without Ray is refused first."""
        settings, clock = self.settings, self.clock
        with clock("listing"):
            self._found = {
                name: discover(url, list_root=settings.list_root, output=self.output.root)
                for name, url in self._sources.items()
            }
        stored = self.state.get("encoder") and EncoderSpec.from_json(self.state["encoder"])
        has_images = any(found.embeddings is None for found in self._found.values())
        if has_images and self.detector and self.detector.encoder is None and settings.model is None:
            raise InputError("the detector was fitted on embeddings of an unknown model; name it with --model")
        with clock("model"):
            spec = self._description.spec if has_images or settings.model not in (None, NONE) else None
        if has_images and spec and stored:
            model.check_same_folder(self.output.root, stored, spec, settings.precision)
        self.output.remember()

        starting = time.perf_counter()
        with session(settings.address):
            clock.seconds["starting Ray"] = time.perf_counter() - starting
            paths = [path for found in self._found.values() for path in found.some_paths]
            cluster.require_shared(
                [*paths, self.output.state_file, *([spec.model] if spec and is_folder(spec.model) else [])]
            )
            with clock("listing"):
                self._list()
            if has_images:
                earlier = stored or self._recorded
                precision = earlier.precision if earlier else None
                self.encoding = model.choose_encoding(self._description, settings, precision, binding=bool(stored))
            yield

    def _list(self) -> None:
        for name, found in self._found.items():
            folder = self.output.folder("listing", name)
            image_set = self.sets[name] = open_set(name, found, folder, ignore_labels=self.settings.ignore_labels)
            for message in found.notes:
                self.note(message)
            if damaged := image_set.incomplete:
                self.note(f"The set {name} has {len(damaged)} incomplete or damaged shards, such as {damaged[0]}.")

    @property
    def _recorded(self) -> EncoderSpec | None:
        """The model that the detector, or else a set of stored embeddings, says it comes from."""
        said = [found.embeddings.encoder for found in self._found.values() if found.embeddings]
        return next(filter(None, [self.detector and self.detector.encoder, *said]), None)

    @cached_property
    def _description(self) -> Description:
        return model.describe_model(self.settings, self._recorded)

    def _prepare_fit(self, vocabulary: Vocabulary) -> tuple[dict[str, Any], Knowledge]:
        """Labels, prompts and detectors are settled before the first image is encoded."""
        trusted = self.sets[ID]
        for name in self.sets.keys() & {ID, ID_TEST, CALIBRATION}:
            self.sets[name].keep_only(vocabulary.kept(name, self.sets[name].labels))
            vocabulary.check(name, self.sets[name].labels)
        prompts = vocabulary.prompts(trusted.labels, trusted.class_names)
        spec, lexicon = self._trusted_encoder(has_names=bool(prompts)), None
        dimensions = spec.dimensions if spec else trusted.dimensions
        self._check_sets(spec, dimensions)

        knowledge = Knowledge()
        if spec and (prompts or self.encoding or not spec.has_text):
            with self.clock("model"):
                encode = model.text_encoder(self._description.spec, self.settings)
                knowledge, lexicon = gather_knowledge(
                    self._description, prompts, vocabulary.lexicon, trusted.labels, self.settings, encode
                )
        knowledge = replace(knowledge, has_pixels=len(self._images) == len(self.sets))
        choose(self.settings.detectors, knowledge.met_needs(len(trusted.labels)))
        if self.settings.k is not None and self.settings.k >= dimensions:
            raise InputError(f"--k must be below the {dimensions} dimensions of the embeddings")
        if ID_TEST in self.sets and trusted.labels and (new := self.sets[ID_TEST].labels - trusted.labels):
            self.note(f"The set id_test has {len(new)} labels that the set id lacks, such as {min(new)!r}.")
        for message in vocabulary.notes:
            self.note(message)
        return {
            "encoder": spec,
            "prompts": prompts if knowledge.plain is not None else (),
            "lexicon": lexicon,
        }, knowledge

    def _trusted_encoder(self, *, has_names: bool) -> EncoderSpec | None:
        trusted = self.sets[ID]
        if trusted.found.embeddings is None:
            return self.encoding and self.encoding.spec
        if self.settings.model == NONE:
            return None
        if recorded := trusted.found.embeddings.encoder or self._recorded:
            return recorded
        if self.settings.model is None and self.encoding is None:
            if not has_names:
                return None
            if trusted.dimensions != DEFAULT_MODEL_DIMENSIONS:
                self.note("The embeddings name no model, so class names are not used; --model says which it was.")
                return None
        if self.settings.model is None:
            self.note(f"The embeddings name no model, and are taken to be {DEFAULT_MODEL}'s; if not, pass --model.")
        return self.encoding.spec if self.encoding else self._description.spec

    def _check_sets(self, spec: EncoderSpec | None, dimensions: int) -> None:
        for name, image_set in self.sets.items():
            stored = image_set.found.embeddings
            theirs = stored.encoder if stored else self.encoding and self.encoding.spec
            if spec and theirs:
                self.note(model.check_alike(spec, theirs, f"The set {name}"))
            if (size := theirs.dimensions if theirs else image_set.dimensions) != dimensions:
                wanted = f"{spec.model} gives" if spec else "the detector takes"
                raise InputError(f"the set {name} has embeddings of {size} dimensions, and {wanted} {dimensions}")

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

    def _fit(self, extras: dict[str, Any], knowledge: Knowledge) -> dict[str, PixelScores]:
        rows = {name: Distributed(s.embeddings) for name, s in self.sets.items() if s.embeddings}
        log.info("Fitting on %s images", f"{self.sets[ID].listed - self.sets[ID].failures.total():,}")
        with self.clock("fitting"):
            # On a worker, which takes in the merged statistics and the bounded sample in the driver's stead.
            task = ray.remote(fit_detector).options(max_retries=RETRIES)
            fit = ray.get(task.remote(rows[ID], knowledge, self.settings, rows.get(CALIBRATION)))
        for message in fit.notes:
            self.note(message)
        detector = replace(fit.detector, **extras)
        pixel_scores = self._score_pixels(detector)
        held_out = pixel_scores.get(CALIBRATION if CALIBRATION in self.sets else ID, {})
        from_pixels = {name: np.sort(look_up(table, fit.calibration_ids)) for name, table in held_out.items()}
        self.detector = replace(detector, calibration=detector.calibration | from_pixels)
        return pixel_scores

    def _score_pixels(self, detector: Detector) -> dict[str, PixelScores]:
        if self.encoding is None or not any(map(needs_pixels, detector.methods)):
            return {}
        with self.clock("odin"):
            return score_pixels(self._images, detector, self.encoding, self.output)

    def _score(self, pixel_scores: dict[str, PixelScores], *, fitted_with: dict[str, Any] | None) -> dict[str, Any]:
        detector = self.detector
        assert detector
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
            if count["scored"] + image_set.failures.total() != image_set.listed:
                raise InputError(f"the files of the set {name} changed while the job ran; run it again")
            image_set.check_failures(self.settings.max_failed_share)
            accuracy = count["correct"] / count["labelled"] if count["labelled"] else None
            records[name] = image_set.record() | {
                "scored": count["scored"],
                "flagged": count["flagged"],
                "accuracy": accuracy,
            }
        return conclude(self, records)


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
