"""Defines the Ray actor that holds the model and embeds images, both for jobs and for a user's own Dataset."""

import itertools
import logging
import signal
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data

from gric_ray.data.decoding.decoder import Decoder
from gric_ray.engine.cluster.resources import Pool
from gric_ray.engine.encode.batcher import Batcher
from gric_ray.engine.encode.binary_columns import binary_column, views_of
from gric_ray.engine.timer import StageTimer
from gric_ray.errors import BadImageError
from gric_ray.models.embedding import Outcome, embed_batch, reasons_of, replace_images, with_retries
from gric_ray.models.encoder import Runtime

log = logging.getLogger(__name__)

Feed = Callable[[pa.Table, "EncodingActor"], pa.Table]

_EXIT_SECONDS = 10
_GPU_CONCURRENCY = 8


def actor_options(pool: Pool, cpus: float, *, queues: bool = True) -> dict[str, Any]:
    """Build the `map_batches` options for a pool of encoding actors.

    With `queues`, each actor has its next table queued, since Ray Data hands out work only ten times a second. A pool
    that may grow always queues, because Ray Data scales it up only then.
    """
    concurrency = _GPU_CONCURRENCY if pool.gpus else 1
    threads: dict[str, Any] = {"max_concurrent_calls_per_actor": concurrency, "enable_true_multi_threading": True}
    compute = ray.data.ActorPoolStrategy(
        min_size=pool.min_actors,
        max_size=pool.max_actors,
        max_tasks_in_flight_per_actor=concurrency * (2 if queues or pool.min_actors < pool.max_actors else 1),
        **threads if pool.gpus else {},
    )
    return {"compute": compute, "num_cpus": cpus, "num_gpus": pool.gpus or None, "batch_format": "pyarrow"}


class EncodingActor:
    """A Ray Data actor that loads the model once and embeds the images in each table.

    `feed` takes the images out of a table, calls `embed` and builds the output table. A GPU actor works on several
    tables at once, and gathers batches of `gpu_batch` images from all of them.
    """

    def __init__(
        self, start: Callable[[], Runtime], decoder: Decoder, feed: Feed, gpu_batch: int | None = None
    ) -> None:
        self.decoder = decoder
        self._start, self._feed, self._gpu_batch = start, feed, gpu_batch
        # Started on first use, because an error in __init__ would reach the driver only as a dead actor.
        self._runtime: Runtime | None = None
        self._batcher: Batcher[Outcome, Outcome] | None = None
        self._lock = threading.Lock()
        if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
            # Ray Data drops this object as its actor ends. Now and then Ray then hangs in its own teardown, and the
            # process would outlive the job with the model's memory. The alarm ends it.
            weakref.finalize(self, signal.alarm, _EXIT_SECONDS)

    def __call__(self, table: pa.Table) -> pa.Table:
        return self._feed(table, self)

    @property
    def is_ready(self) -> bool:
        return self._runtime is not None

    def ready(self, timer: StageTimer) -> Runtime:
        """Return the model's runtime, loading it on the first call."""
        with self._lock:
            if self._runtime is None:
                with timer("loading"):
                    self._runtime = with_retries(self._start, "loading the model")
                    if self._gpu_batch:
                        run, most = partial(self._embed, self._runtime), self._runtime.batch_size
                        self._batcher = Batcher(run, min(self._gpu_batch, most), most, _GPU_CONCURRENCY)
                    else:
                        self.decoder.warm_up()
            return self._runtime

    def embed(self, images: Iterable[Outcome], timer: StageTimer) -> list[Outcome]:
        """Return an embedding for each image, or the error that says why it has none."""
        runtime, waiting, outcomes = self.ready(timer), iter(images), list[Outcome]()
        if self._batcher:
            outcomes = list(waiting)
            vectors, seconds = self._batcher([image for image in outcomes if isinstance(image, np.ndarray)])
            timer.seconds["model"] += seconds
            return replace_images(outcomes, vectors)
        while batch := list(itertools.islice(waiting, runtime.batch_size)):
            with timer("model"):
                outcomes += self._embed(runtime, batch)
        return outcomes

    def _embed(self, runtime: Runtime, batch: Sequence[Outcome]) -> list[Outcome]:
        try:
            return embed_batch(runtime, batch)
        except BadImageError:  # the device's JPEG decoder cannot tell its own faults from the file's
            log.warning("The GPU failed to decode some JPEGs, so their batches were decoded on the CPU (--gpu-decode).")
            return embed_batch(runtime, [self.decode_on_cpu(image) for image in batch])

    def decode_on_cpu(self, image: Outcome) -> Outcome:
        """Decode on the CPU a JPEG that was left for the GPU. Anything else is returned as it is."""
        if isinstance(image, BadImageError) or image.ndim > 1:
            return image
        try:
            return with_retries(lambda: self.decoder.on_cpu(image.tobytes()), "decoding")
        except BadImageError as error:
            return error


def as_pixel_columns(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Pack decoded images, undecoded JPEGs and errors into Arrow columns, to send to a GPU actor."""
    return {
        "problem": reasons_of(outcomes),
        "pixels": binary_column([np.empty(0, np.uint8) if isinstance(o, Exception) else o for o in outcomes]),
        "is_jpeg": pa.array([isinstance(o, np.ndarray) and o.ndim == 1 for o in outcomes], pa.bool_()),
    }


def from_pixel_columns(columns: Mapping[str, Any], decoder: Decoder) -> Iterator[Outcome]:
    """Unpack the columns that `as_pixel_columns` made. The images are views of their memory."""
    shape = (*decoder.preprocessing.crop, 3)
    problems, are_jpegs = columns["problem"].to_pylist(), columns["is_jpeg"].to_pylist()
    for problem, is_jpeg, pixels in zip(problems, are_jpegs, views_of(columns["pixels"]), strict=True):
        if problem:
            yield BadImageError(problem)
        else:
            yield np.frombuffer(pixels, np.uint8).reshape(-1 if is_jpeg else shape)
