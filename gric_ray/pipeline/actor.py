"""The actor that holds the model, for whole jobs and for a user's own Dataset alike."""

import gc
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import ray.data

from gric_ray.decoding.decoder import Decoder
from gric_ray.embeddings.columns import unusable
from gric_ray.encoders.encoder import Runtime
from gric_ray.errors import BadImageError, GricRayError, first_line
from gric_ray.fitting.rows import Array
from gric_ray.pipeline.clock import Clock
from gric_ray.pipeline.cluster import Pool

T = TypeVar("T")

Outcome = Array | BadImageError
Feed = Callable[[pa.Table, "EncodingActor"], pa.Table]

_PAUSES = (0.0, 1.0)  # seconds before each further try


class MachineFaultError(GricRayError):
    """Memory or the device gave out, and went on doing so. No image is to blame."""


def persist(action: Callable[[], T], what: str, faults: type[Exception] = MemoryError) -> T:
    for pause in (*_PAUSES, None):
        try:
            return action()
        except GricRayError:
            raise
        except faults as error:
            reason = first_line(error)
        if pause is not None:
            gc.collect()  # outside the handler, whose traceback would keep what failed
            time.sleep(pause)
    raise MachineFaultError(f"{what} keeps failing ({reason})")


def actor_options(pool: Pool, cpus: float, **strategy: Any) -> dict[str, Any]:
    compute = ray.data.ActorPoolStrategy(min_size=pool.fewest, max_size=pool.most, **strategy)
    return {"compute": compute, "num_cpus": cpus, "num_gpus": pool.gpus or None, "batch_format": "pyarrow"}


class EncodingActor:
    """`feed` takes the images out of a table, has them embedded, and makes the table that goes on."""

    def __init__(self, start: Callable[[], Runtime], decoder: Decoder, feed: Feed) -> None:
        self.decoder = decoder
        self._start, self._feed = start, feed
        # Started on first use, because an error in __init__ would reach the driver only as a dead actor.
        self._runtime: Runtime | None = None
        # A GPU actor runs several chunks at once, so that one is unpacked while the next is in the model.
        self._lock = threading.Lock()

    def __call__(self, table: pa.Table) -> pa.Table:
        return self._feed(table, self)

    def ready(self, clock: Clock) -> Runtime:
        with self._lock:
            if self._runtime is None:
                with clock("loading"):
                    self._runtime = persist(self._start, "loading the model")
                    self.decoder.warm_up()
            return self._runtime

    def embed(self, images: Iterable[Outcome], clock: Clock) -> list[Outcome]:
        """A vector for each image, or why it has none. Images are taken a batch at a time."""
        runtime, waiting, outcomes = self.ready(clock), iter(images), list[Outcome]()
        while batch := list(itertools.islice(waiting, runtime.batch_size)):
            with self._lock, clock("model"):
                outcomes += self._embed(runtime, batch)
        return outcomes

    def _embed(self, runtime: Runtime, batch: Sequence[Outcome]) -> list[Outcome]:
        images = [image for image in batch if isinstance(image, np.ndarray)]
        if not images:
            return list(batch)
        try:
            # Each runtime has errors of its own for a device that fails.
            vectors = persist(lambda: runtime(images), "the model", Exception)
        except BadImageError:  # the device's JPEG decoder cannot tell its own faults from the file's
            return self._embed(runtime, [self.decoded_here(image) for image in batch])
        if not (np.isfinite(vectors).all() and vectors.any(axis=1).all()):  # once more, in case it was the device
            vectors = persist(lambda: runtime(images), "the model", Exception)
            results = (BadImageError(why) if why else v for v, why in zip(vectors, unusable(vectors), strict=True))
        else:
            results = (vector for vector in vectors)
        return [next(results) if isinstance(image, np.ndarray) else image for image in batch]

    def decoded_here(self, image: Outcome) -> Outcome:
        if isinstance(image, BadImageError) or image.ndim > 1:
            return image
        try:
            return persist(lambda: self.decoder.on_cpu(image.tobytes()), "decoding")
        except BadImageError as error:
            return error


def as_columns(outcomes: Sequence[Outcome], dimensions: int) -> tuple[Array, pa.Array]:
    """The vectors, with zeros for an image that failed, and the reasons."""
    vectors = np.zeros((len(outcomes), dimensions), np.float32)
    if good := [row for row, outcome in enumerate(outcomes) if isinstance(outcome, np.ndarray)]:
        vectors[good] = np.array([outcomes[row] for row in good])
    return vectors, pa.array([str(o) if isinstance(o, Exception) else None for o in outcomes], pa.string())
