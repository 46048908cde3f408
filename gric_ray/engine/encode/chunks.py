"""A few seconds' work from one shard, and what happens to it between the Datasource and the Datasink."""

import itertools
import json
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.decoding.image_stats import STATS_COLUMN
from gric_ray.data.decoding.levels import NoWindowError
from gric_ray.data.embeddings.columns import FINGERPRINT, embedding_array
from gric_ray.data.sources.base import UNREADABLE, Contents, Item, to_items
from gric_ray.data.sources.loose_files import LooseFiles
from gric_ray.engine.encode.actor import (
    EncodingActor,
    MachineFaultError,
    Outcome,
    as_columns,
    as_pixel_columns,
    from_pixel_columns,
    with_retries,
)
from gric_ray.engine.encode.attempts import Attempt
from gric_ray.engine.encode.watchdog import Watchdog
from gric_ray.engine.timer import StageTimer
from gric_ray.errors import BadImageError
from gric_ray.io import tables


@dataclass(frozen=True)
class Chunk:
    """It travels as one row of a Ray Dataset, so Ray never splits or joins it, and a retry is the same work.

    `items` are rows of a listing. Those of a container come with their `data`; loose files are read where they are
    decoded, which spares their bytes a trip. Later stages put `pixels`, and then an `embedding`, in place of the data.
    """

    set_name: str
    shard: str
    number: int
    items: pa.Table
    seconds: dict[str, float] = field(default_factory=dict)
    span: tuple[float, float] = (0.0, 0.0)

    @property
    def name(self) -> str:
        return f"{self.set_name} {self.shard} {self.number}"

    def to_row(self) -> pa.Table:
        data = tables.to_bytes(self.items)
        offsets = pa.py_buffer(np.array([0, data.size], np.int64))
        items = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, data])
        return pa.table({"facts": [json.dumps(asdict(replace(self, items=None)))], "items": items})

    @classmethod
    def from_rows(cls, rows: pa.Table) -> Iterator["Chunk"]:
        for facts, items in zip(rows["facts"].to_pylist(), rows["items"], strict=True):
            yield cls(**json.loads(facts) | {"items": tables.from_bytes(items.as_buffer())})


def decode_chunk(row: pa.Table, decoder: Decoder, tracker: Any) -> pa.Table:
    """The task that feeds GPU actors: the chunk again, with uint8 pixels or a problem beside each image."""
    (chunk,) = Chunk.from_rows(row)
    timer, attempt = StageTimer(chunk.seconds.items()), Attempt(tracker, f"decode {chunk.name}")
    if attempt.is_stopped:
        return _nothing(chunk, attempt)
    image_stats: dict[int, bytes] = {}
    try:
        outcomes = list(_decoded(chunk.items, decoder, attempt, timer, image_stats))
    except NoWindowError as met:
        attempt.stop(met)
        return _nothing(chunk, attempt)
    except MachineFaultError as fault:
        attempt.restart(fault)
    columns = as_pixel_columns(outcomes)
    attempt.end()
    return replace(chunk, items=_named(chunk, columns, image_stats), seconds=dict(timer.seconds)).to_row()


def encode_chunk(tracker: Any, row: pa.Table, actor: EncodingActor) -> pa.Table:
    """The `Feed` of whole jobs."""
    (chunk,) = Chunk.from_rows(row)
    items, timer, attempt = chunk.items, StageTimer(chunk.seconds.items()), Attempt(tracker, f"encode {chunk.name}")
    if attempt.is_stopped or not len(items):
        return _nothing(chunk, attempt)
    image_stats: dict[int, bytes] = {}
    if "pixels" in items.column_names:
        images = from_pixel_columns(items, actor.decoder)
        if attempt.is_retry:  # a JPEG that was left for the device may have been the cause
            images = map(actor.decode_on_cpu, images)
    else:
        images = _decoded(items, actor.decoder, attempt, timer, image_stats)
    try:
        needs_model = items["problem"].null_count > 0
        if needs_model:
            actor.ready(timer)
            tracker.ready.remote(ray.get_runtime_context().get_actor_id())
        started = time.time()
        outcomes = actor.embed(images, timer) if needs_model else list(images)
    except NoWindowError as met:
        attempt.stop(met)
        return _nothing(chunk, attempt)
    except MachineFaultError as fault:
        attempt.restart(fault)
    vectors, reasons = as_columns(outcomes, next((len(o) for o in outcomes if isinstance(o, np.ndarray)), 1))
    attempt.end()
    done = _named(chunk, {"embedding": embedding_array(vectors), "reason": reasons}, image_stats)
    return replace(chunk, items=done, seconds=dict(timer.seconds), span=(started, time.time())).to_row()


def _nothing(chunk: Chunk, attempt: Attempt) -> pa.Table:
    attempt.end()
    return replace(chunk, items=pa.table({})).to_row()


def _named(chunk: Chunk, columns: dict[str, Any], image_stats: dict[int, bytes]) -> pa.Table:
    items = chunk.items
    if image_stats:
        columns = columns | {STATS_COLUMN: pa.array(map(image_stats.get, items[FINGERPRINT].to_pylist()), pa.binary())}
    kept = (name for name in ("id", "label", FINGERPRINT, STATS_COLUMN) if name in items.column_names)
    return pa.table({name: items[name] for name in kept} | columns)


def _decoded(
    items: pa.Table, decoder: Decoder, attempt: Attempt, timer: StageTimer, image_stats: dict[int, bytes]
) -> Iterator[Outcome]:
    """Where the decoder measures, it fills `image_stats`, by stamp."""
    listed, fingerprints = to_items(items), items[FINGERPRINT].to_pylist()
    refusals = [
        BadImageError(attempt.given_up[fingerprint])
        if fingerprint in attempt.given_up
        else i.failure or decoder.refusal(i.size)
        for i, fingerprint in zip(listed, fingerprints, strict=True)
    ]
    accepted = [refusal is None for refusal in refusals]
    contents: Iterator[Contents]
    if "data" in items.column_names:
        contents = (data.as_py() for data in itertools.compress(items["data"], accepted))
    else:
        contents = LooseFiles().read(list(itertools.compress(listed, accepted)))
    limit = f"more than --decode-timeout {decoder.timeout:g} s"

    def decoded(item: Item, fingerprint: int, watchdog: Watchdog) -> Outcome:
        if b"://" not in item.url:  # a request to a store has a patience of its own
            watchdog.start_step(partial(attempt.abandon, fingerprint, f"{UNREADABLE}: no answer for {limit}"))
        with timer("reading"):
            try:
                data = next(contents)
            except MemoryError as error:
                raise MachineFaultError(f"reading {item.id} keeps failing (MemoryError); lower --max-bytes") from error
        if isinstance(data, BadImageError):
            return data
        watchdog.start_step(partial(attempt.abandon, fingerprint, f"the image hangs its decoder: {limit}"))
        try:
            with timer("decoding"):
                what = f"decoding {item.id}, which a lower --max-pixels would skip,"
                if not decoder.measures:
                    return with_retries(partial(decoder, data), what)
                pixels, image_stats[fingerprint] = with_retries(partial(decoder.with_stats, data), what)
                return pixels
        except BadImageError as error:
            return error

    with Watchdog(decoder.timeout) as watchdog:
        for item, fingerprint, refusal in zip(listed, fingerprints, refusals, strict=True):
            if refusal:
                yield refusal
                continue
            # Held for the decoder alone: the model sees pixels of one shape, so its faults are no image's.
            attempt.set_current_image(fingerprint)
            outcome = decoded(item, fingerprint, watchdog)
            watchdog.end_step()
            attempt.set_current_image(None)
            yield outcome
