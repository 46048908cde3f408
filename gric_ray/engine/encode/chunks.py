"""Decodes and embeds chunks, which are the rows that flow through Ray Data: a few seconds' work from one shard."""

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
from gric_ray.data.decoding.image_stats import STATS_COLUMN, content_digest
from gric_ray.data.decoding.levels import NoWindowError
from gric_ray.data.embeddings.columns import FINGERPRINT, embedding_array
from gric_ray.data.embeddings.patches import PATCHES_COLUMN
from gric_ray.data.embeddings.stored import DIGEST_COLUMN
from gric_ray.data.sources.base import UNREADABLE, Contents, Item, to_items
from gric_ray.data.sources.loose_files import LooseFiles
from gric_ray.engine.encode.actor import (
    EncodingActor,
    as_pixel_columns,
    from_pixel_columns,
)
from gric_ray.engine.encode.attempts import Attempt
from gric_ray.engine.encode.binary_columns import views_of
from gric_ray.engine.encode.watchdog import Watchdog
from gric_ray.engine.timer import StageTimer
from gric_ray.errors import BadImageError
from gric_ray.io import tables
from gric_ray.models.box_runtime import BoxRuntime
from gric_ray.models.embedding import MachineFaultError, Outcome, as_columns, with_retries
from gric_ray.models.encoder import Runtime


@dataclass(frozen=True)
class Chunk:
    """Some images of one shard. It travels as one row of a Dataset, so Ray never splits it, and a retry is the same.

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
        for facts, items in zip(rows["facts"].to_pylist(), views_of(rows["items"]), strict=True):
            yield cls(**json.loads(facts) | {"items": tables.from_bytes(items)})


@dataclass(frozen=True)
class _Measured:
    """What decoding learns of each image besides its pixels, by fingerprint. Only an audit measures `image_stats`."""

    digests: dict[int, int] = field(default_factory=dict)
    image_stats: dict[int, bytes] = field(default_factory=dict)

    def columns(self, fingerprints: list[int]) -> dict[str, pa.Array]:
        kinds = ((DIGEST_COLUMN, self.digests, pa.uint64()), (STATS_COLUMN, self.image_stats, pa.binary()))
        return {name: pa.array(map(values.get, fingerprints), type_) for name, values, type_ in kinds if values}


def decode_chunk(row: pa.Table, decoder: Decoder, tracker: Any) -> pa.Table:
    """Decode a chunk for a GPU actor. Returns it with uint8 pixels, or a problem, beside each image."""
    (chunk,) = Chunk.from_rows(row)
    timer, attempt = StageTimer(chunk.seconds.items()), Attempt(tracker, f"decode {chunk.name}")
    if attempt.is_stopped:
        return _skipped(chunk, attempt)
    measured = _Measured()
    try:
        outcomes = list(_decoded(chunk.items, decoder, attempt, timer, measured))
    except NoWindowError as error:
        attempt.stop(error)
        return _skipped(chunk, attempt)
    except MachineFaultError as fault:
        attempt.restart(fault)
    columns = as_pixel_columns(outcomes)
    attempt.end()
    return replace(chunk, items=_with_ids(chunk, columns, measured), seconds=dict(timer.seconds)).to_row()


def encode_chunk(tracker: Any, row: pa.Table, actor: EncodingActor) -> pa.Table:
    """Embed a chunk on an actor, decoding it first if no task has. Returns it with each image's embedding or error."""
    (chunk,) = Chunk.from_rows(row)
    items, timer, attempt = chunk.items, StageTimer(chunk.seconds.items()), Attempt(tracker, f"encode {chunk.name}")
    if attempt.is_stopped or not len(items):
        return _skipped(chunk, attempt)
    measured = _Measured()
    if "pixels" in items.column_names:
        images = from_pixel_columns(items, actor.decoder)
        if attempt.is_retry:  # a JPEG that was left for the device may have been the cause
            images = map(actor.decode_on_cpu, images)
    else:
        images = _decoded(items, actor.decoder, attempt, timer, measured)
    try:
        needs_model = items["problem"].null_count > 0
        if needs_model and not actor.is_ready:
            actor.ready(timer)
            tracker.ready.remote(ray.get_runtime_context().get_actor_id())
        started = time.time()
        outcomes = actor.embed(images, timer) if needs_model else list(images)
    except NoWindowError as error:
        attempt.stop(error)
        return _skipped(chunk, attempt)
    except MachineFaultError as fault:
        attempt.restart(fault)
    outcomes, patches = _without_patches(outcomes, actor.ready(timer) if needs_model else None)
    vectors, reasons = as_columns(outcomes, next((len(o) for o in outcomes if isinstance(o, np.ndarray)), 1))
    attempt.end()
    done = _with_ids(chunk, {"embedding": embedding_array(vectors), "reason": reasons} | patches, measured)
    return replace(chunk, items=done, seconds=dict(timer.seconds), span=(started, time.time())).to_row()


def _without_patches(outcomes: list[Outcome], runtime: Runtime | None) -> tuple[list[Outcome], dict[str, pa.Array]]:
    """Move the patch features of a box audit out of the vectors, into a column of their own."""
    if not isinstance(runtime, BoxRuntime):
        return outcomes, {}
    split = [runtime.split(one) if isinstance(one, np.ndarray) else (one, None) for one in outcomes]
    return [one for one, _ in split], {PATCHES_COLUMN: pa.array([packed for _, packed in split], pa.large_binary())}


def _skipped(chunk: Chunk, attempt: Attempt) -> pa.Table:
    attempt.end()
    return replace(chunk, items=pa.table({})).to_row()


def _with_ids(chunk: Chunk, columns: dict[str, Any], measured: _Measured) -> pa.Table:
    items = chunk.items
    columns = columns | measured.columns(items[FINGERPRINT].to_pylist())
    kept = (name for name in ("id", "label", FINGERPRINT, DIGEST_COLUMN, STATS_COLUMN) if name in items.column_names)
    return pa.table({name: items[name] for name in kept} | columns)


def _decoded(
    items: pa.Table, decoder: Decoder, attempt: Attempt, timer: StageTimer, measured: _Measured
) -> Iterator[Outcome]:
    """Yield each image's pixels or its error, under the time limit, and fill in `measured`."""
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
        if b"://" not in item.url:  # a request to a store has its own timeout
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
                measured.digests[fingerprint] = content_digest(data)
                if not decoder.measures:
                    return with_retries(partial(decoder, data), what)
                pixels, measured.image_stats[fingerprint] = with_retries(partial(decoder.with_stats, data), what)
                return pixels
        except BadImageError as error:
            return error

    with Watchdog(decoder.timeout) as watchdog:
        for item, fingerprint, refusal in zip(listed, fingerprints, refusals, strict=True):
            if refusal:
                yield refusal
                continue
            # Only a crash while decoding is blamed on the image: the model sees pixels of one shape.
            attempt.set_current_image(fingerprint)
            outcome = decoded(item, fingerprint, watchdog)
            watchdog.end_step()
            attempt.set_current_image(None)
            yield outcome
