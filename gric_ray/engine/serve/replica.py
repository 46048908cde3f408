"""Defines the replica that holds the model, and scores the images of concurrent requests in batches."""

import asyncio
import contextlib
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

from ray import serve

from gric_ray.data.decoding.thumbnails import SAVED_SIDE, thumbnail
from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.detection.detector import Detector
from gric_ray.engine.serve.loopback import keep_replica_on_loopback
from gric_ray.engine.serve.messages import Answer, Prepared, SharedDetector
from gric_ray.errors import BadImageError, GricRayError
from gric_ray.models.embedding import MachineFaultError, Outcome, decode_in_memory
from gric_ray.models.encoder import Encoder, Runtime
from gric_ray.models.pipeline import Pipeline, encoder_for
from gric_ray.models.side_by_side import start_for_requests
from gric_ray.settings import Settings

_KEPT_DETECTORS = 2  # the latest, and the one before it, whose requests may still be on their way


@dataclass(frozen=True)
class ReplicaConfig:
    """What a replica starts with. `recorded` is the encoder of the first detector, so that its model loads at once."""

    recorded: EncoderSpec | None
    settings: Settings
    threads: int
    batch_size: int
    makes_thumbnails: bool


class _Image(NamedTuple):
    pipeline: Pipeline
    file: bytes
    pixels: Outcome


class EncoderReplica:
    """Scores each image with the detector that comes with it, so that a new detector needs no restart."""

    def __init__(self, config: ReplicaConfig) -> None:
        keep_replica_on_loopback()
        self._config = config
        self._load_model = functools.lru_cache(1)(start_for_requests)
        self._pipelines: dict[str, tuple[Pipeline, list[str]]] = {}  # by detector, each with its notes
        self._loading, self._decoding = asyncio.Lock(), asyncio.Semaphore(config.threads)
        self._thumbnail_threads = ThreadPoolExecutor(config.threads)
        self._fault: str | None = None
        self._runtime_of(encoder_for(config.recorded, config.settings, config.threads))
        # With no wait, a lone image starts at once, and a batch is whatever arrived during the one before.
        self._score_in_a_batch = serve.batch(max_batch_size=config.batch_size, batch_wait_timeout_s=0)(
            self._score_batch
        )

    async def prepare(self, detector: SharedDetector) -> Prepared:
        """Load a detector, and raise an error if it cannot be served."""
        pipeline, notes = await self._pipeline_of(detector)
        return Prepared(pipeline.spec, pipeline.schema, notes)

    async def score(self, detector: SharedDetector, data: bytes) -> Answer:
        """Score one image file."""
        pipeline, _ = await self._pipeline_of(detector)
        # A client that hangs up cancels this call, and a decoder that hangs must be noticed even then.
        pixels = await asyncio.shield(self._decode(pipeline, data))
        answer: Answer = await self._score_in_a_batch(_Image(pipeline, data, pixels))
        return answer

    async def check_health(self) -> None:
        """Ray Serve calls this, and replaces a replica for which it keeps raising an error."""
        if self._fault:
            raise GricRayError(self._fault)

    async def _decode(self, pipeline: Pipeline, data: bytes) -> Outcome:
        decoder = pipeline.decoder
        async with self._decoding:
            try:
                return await asyncio.wait_for(asyncio.to_thread(decode_in_memory, decoder, data), decoder.timeout)
            except TimeoutError:  # only the end of the process stops that thread
                self._fault = f"the image hangs its decoder: more than --decode-timeout {decoder.timeout:g} s"
                return BadImageError(self._fault)

    async def _score_batch(self, batch: list[_Image]) -> list[Answer]:
        try:
            answers = await asyncio.to_thread(_answers, batch)
        except MachineFaultError as error:
            self._fault = str(error)
            raise
        # The whole batch waits for these, since the sequential test needs an order that the flags do not change.
        return await asyncio.gather(*map(self._with_thumbnail, batch, answers))

    async def _with_thumbnail(self, image: _Image, answer: Answer) -> Answer:
        if self._config.makes_thumbnails and answer.row["is_ood"]:
            with contextlib.suppress(BadImageError, MemoryError):  # the answer stands without its picture
                shrink = functools.partial(thumbnail, image.file, SAVED_SIDE, image.pipeline.spec.levels)
                return answer._replace(thumbnail=await asyncio.wrap_future(self._thumbnail_threads.submit(shrink)))
        return answer

    async def _pipeline_of(self, detector: SharedDetector) -> tuple[Pipeline, list[str]]:
        if found := self._pipelines.get(detector.key):
            return found
        async with self._loading:
            if detector.key not in self._pipelines:
                loaded = await asyncio.to_thread(self._load, await detector.reference)
                self._pipelines = dict([*self._pipelines.items(), (detector.key, loaded)][-_KEPT_DETECTORS:])
            return self._pipelines[detector.key]

    def _load(self, detector: Detector) -> tuple[Pipeline, list[str]]:
        config, notes = self._config, list[str]()
        encoder = encoder_for(detector.encoder, config.settings, config.threads, notes.append)
        return Pipeline(detector, encoder, config.settings, self._runtime_of), notes

    def _runtime_of(self, encoder: Encoder) -> Runtime:
        """Load a model, unless it is the one that is loaded. How images are decoded makes no difference to it."""
        return self._load_model(replace(encoder, spec=replace(encoder.spec, levels=None, decoding=None)))


def _answers(batch: Sequence[_Image]) -> list[Answer]:
    """Score a batch in order. Just after a new fit, its images may belong to two detectors."""
    answers: dict[int, Answer] = {}
    for pipeline in dict.fromkeys(image.pipeline for image in batch):
        places = [place for place, image in enumerate(batch) if image.pipeline is pipeline]
        scores, embeddings = pipeline.score([batch[place].pixels for place in places])
        answers |= zip(places, map(Answer, scores.to_pylist(), embeddings), strict=True)
    return [answers[place] for place in range(len(batch))]
