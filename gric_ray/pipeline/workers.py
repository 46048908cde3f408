"""What runs on the workers while a set is encoded: reading and decoding, then the model and the checkpoint."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from gric_ray.decoding.decoder import Decoder
from gric_ray.encoders.plan import Plan, Runtime
from gric_ray.errors import BadImageError
from gric_ray.fitting.rows import Array
from gric_ray.pipeline.ledger import Attempt
from gric_ray.sources import SOURCES
from gric_ray.sources.base import UnreadableError, to_items
from gric_ray.storage import tables
from gric_ray.storage.checkpoint import Checkpoint, cause
from gric_ray.storage.embeddings import unusable

SAVE_EVERY_SECONDS = 20
CRASH = "the image crashes the process that handles it"

Outcome = Array | BadImageError


@dataclass(frozen=True)
class Work:
    """What every task of one pass shares. `targets` gives each set's kind of source and its checkpoint."""

    targets: dict[str, tuple[str, Checkpoint]]
    decoder: Decoder
    plan: Plan
    ledger: str  # the actor's name


class Clock:
    def __init__(self, seconds: Iterable[tuple[str, float]] = ()) -> None:
        self.seconds = defaultdict(float, seconds)

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[stage] += time.perf_counter() - start


@dataclass(frozen=True)
class Chunk:
    """Some rows of a set's listing. It travels as one row of a Ray Dataset, so Ray never splits or joins it."""

    set_name: str
    number: int
    items: pa.Table

    def to_row(self, clock: Clock | None = None) -> pa.Table:
        data = tables.to_bytes(self.items)
        offsets = pa.py_buffer(np.array([0, data.size], np.int64))
        items = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, data])
        seconds = _map(clock.seconds if clock else {})
        return pa.table({"set": [self.set_name], "number": [self.number], "items": items, "seconds": seconds})

    @classmethod
    def from_row(cls, row: pa.Table) -> "Chunk":
        return cls(row["set"][0].as_py(), row["number"][0].as_py(), tables.from_bytes(row["items"][0].as_buffer()))


def _map(values: dict[str, Any]) -> pa.Array:
    return pa.array([list(values.items())], pa.map_(pa.string(), pa.float64()))


def _decode(items: pa.Table, kind: str, decoder: Decoder, attempt: Attempt, clock: Clock) -> Iterator[Outcome]:
    listed, stamps = to_items(items), items["stamp"].to_pylist()
    refusals = [
        BadImageError(CRASH) if stamp in attempt.killers else item.failure or decoder.refusal(item.size)
        for item, stamp in zip(listed, stamps, strict=True)
    ]
    contents = SOURCES[kind].read([item for item, refusal in zip(listed, refusals, strict=True) if not refusal])

    def next_image(stamp: int) -> Outcome:
        with attempt.holding(stamp):
            with clock("reading"):
                data = next(contents)
            try:
                with clock("decoding"):
                    return data if isinstance(data, BadImageError) else decoder(data)
            except BadImageError as error:
                return error

    return (refusal or next_image(stamp) for refusal, stamp in zip(refusals, stamps, strict=True))


def decode_chunk(row: pa.Table, work: Work) -> pa.Table:
    """The task that feeds GPU actors: the chunk again, with uint8 pixels or a reason beside each image."""
    chunk, clock = Chunk.from_row(row), Clock()
    attempt = Attempt(work.ledger, f"decode {chunk.number}")
    outcomes = list(_decode(chunk.items, work.targets[chunk.set_name][0], work.decoder, attempt, clock))
    columns = {
        "pixels": pa.array(
            [None if isinstance(o, Exception) else o.reshape(-1).data for o in outcomes], pa.large_binary()
        ),
        "reason": pa.array([str(o) if isinstance(o, Exception) else None for o in outcomes], pa.string()),
        "is_jpeg": [isinstance(o, np.ndarray) and o.ndim == 1 for o in outcomes],
        "is_unreadable": [isinstance(o, UnreadableError) for o in outcomes],
    }
    items = pa.table({name: chunk.items[name] for name in ("id", "label", "stamp")} | columns)
    return Chunk(chunk.set_name, chunk.number, items).to_row(clock)


def _unpack(items: pa.Table, shape: tuple[int, int], attempt: Attempt) -> Iterator[Outcome]:
    rows = items.select(["stamp", "reason", "is_jpeg", "is_unreadable"]).to_pylist()
    for row, pixels in zip(rows, items["pixels"], strict=True):
        if reason := CRASH if row["stamp"] in attempt.killers else row["reason"]:
            yield (UnreadableError if row["is_unreadable"] else BadImageError)(reason)
        else:
            yield np.frombuffer(pixels.as_buffer(), np.uint8).reshape(-1 if row["is_jpeg"] else (*shape, 3))


class Encoder:
    """The actor. It holds the model, saves as it goes, and returns only counts and timings."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._runtime: Runtime | None = None
        # A GPU actor runs several chunks at once, so that one is written while the next is in the model.
        self._model_lock = threading.Lock()

    def __call__(self, row: pa.Table) -> pa.Table:
        chunk, clock = Chunk.from_row(row), Clock(row["seconds"][0].as_py())
        kind, checkpoint = self._work.targets[chunk.set_name]
        attempt = Attempt(self._work.ledger, f"encode {chunk.number}")
        start, stamps = attempt.saved, chunk.items["stamp"].to_pylist()
        if "pixels" in chunk.items.column_names:
            images = _unpack(chunk.items[start:], self._work.decoder.preprocessing.crop, attempt)
        else:
            images = _decode(chunk.items[start:], kind, self._work.decoder, attempt, clock)
        # Loaded here, because an error in __init__ would reach the driver only as a dead actor.
        batch_size = self._start(clock).batch_size if chunk.items.num_rows > self._problems(chunk) else 1
        started, saved_at = time.time(), time.monotonic()

        unsaved: list[Outcome] = []
        failures: Counter[str] = Counter()
        step = 1 if attempt.is_retry else batch_size
        for first in range(start, len(stamps), step):
            batch = [next(images) for _ in stamps[first : first + step]]
            with self._model_lock, attempt.holding(stamps[first]), clock("model"):
                unsaved += self._embed(batch)
            seen = first + len(batch)
            if due := seen == len(stamps) or time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
                with clock("writing"):
                    _save(checkpoint, chunk.items[attempt.saved : seen], unsaved)
                failures.update(cause(str(outcome)) for outcome in unsaved if isinstance(outcome, Exception))
                unsaved, saved_at = [], time.monotonic()
            attempt.advance(seen, saved=due)
        report = {"set": [chunk.set_name], "started": [started], "finished": [time.time()]}
        return pa.table(report | {"failures": _map(failures), "seconds": _map(clock.seconds)})

    @staticmethod
    def _problems(chunk: Chunk) -> int:
        """Images known to fail. A chunk of nothing else does not need the model."""
        reasons = chunk.items["reason" if "reason" in chunk.items.column_names else "problem"]
        return len(reasons) - reasons.null_count

    def _start(self, clock: Clock) -> Runtime:
        with self._model_lock:
            if self._runtime is None:
                with clock("loading"):
                    self._runtime = self._work.plan.start()
                    self._work.decoder.warm_up()
            return self._runtime

    def _embed(self, batch: Sequence[Outcome]) -> list[Outcome]:
        images = [image for image in batch if isinstance(image, np.ndarray)]
        if not images or self._runtime is None:
            return list(batch)
        try:
            vectors = self._runtime(images)
        except BadImageError as error:  # a JPEG that the GPU could not decode
            return [error] if len(batch) == 1 else [self._embed([image])[0] for image in batch]
        results = (
            BadImageError(why) if why else vector for vector, why in zip(vectors, unusable(vectors), strict=True)
        )
        return [next(results) if isinstance(image, np.ndarray) else image for image in batch]


def _save(checkpoint: Checkpoint, items: pa.Table, outcomes: Sequence[Outcome]) -> None:
    failed = np.array([isinstance(outcome, Exception) for outcome in outcomes])
    if vectors := [outcome for outcome in outcomes if isinstance(outcome, np.ndarray)]:
        checkpoint.write_embeddings(items.select(["id", "label", "stamp"]).filter(~failed), np.stack(vectors))
    if errors := [outcome for outcome in outcomes if isinstance(outcome, Exception)]:
        final = [not isinstance(error, UnreadableError) for error in errors]
        checkpoint.write_errors(items.select(["id", "stamp"]).filter(failed), list(map(str, errors)), final=final)
