"""Reads shards on workers: lists each one, skips the images that are already stored, and cuts the rest into chunks."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import ray
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata

from gric_ray.data.sources.base import LISTING, Container, Contents, Item, Sequential, to_items, to_table
from gric_ray.data.sources.kinds import CONTAINERS
from gric_ray.engine.encode.attempts import Attempt
from gric_ray.engine.encode.chunks import Chunk
from gric_ray.engine.encode.targets import ShardTask
from gric_ray.results.checkpoints.matching import RowMatcher
from gric_ray.results.checkpoints.store import read_rows

CHUNK_DATA_BYTES = 16 << 20

_MAX_READ_TASKS = 4096  # the driver keeps each one until the pass ends


@dataclass(frozen=True)
class Chunking:
    """The schedule of chunk sizes. Chunks shrink as the work runs out, so that all actors finish together."""

    smallest: int
    largest: int
    actors: int

    def sizes(self, left: int) -> Iterator[int]:
        """Yield chunk sizes without end, starting from `left` images to do."""
        while True:
            size = min(max(left // (4 * self.actors), self.smallest), self.largest)
            yield size
            left -= size


class ShardSource(Datasource):
    """The Ray Data source of an encoding pass. Each row that it produces is one chunk of images.

    `bundle` is the least number of shards that one read task takes.
    """

    def __init__(
        self, work: Sequence[ShardTask], chunking: Chunking, max_bytes: int, tracker: Any, bundle: int
    ) -> None:
        super().__init__()
        step = max(bundle, -(-len(work) // _MAX_READ_TASKS))
        read = partial(_read, chunking, max_bytes, tracker)
        unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None)
        self.tasks = [ReadTask(partial(read, work[at : at + step]), unknown) for at in range(0, len(work), step)]

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ReadTask]:
        return self.tasks


def chunks_of(work: Sequence[ShardTask], chunking: Chunking, max_bytes: int) -> Iterator[pa.Table]:
    """Yield the pending images of some shards as chunks, each a table of one row."""
    for task in work:
        since = time.perf_counter()
        for number, items in enumerate(_pieces(task, chunking.sizes(task.images_left), max_bytes)):
            seconds = {"reading": time.perf_counter() - since}
            yield Chunk(task.target.name, task.shard.key, number, items, seconds).to_row()
            since = time.perf_counter()


def _read(chunking: Chunking, max_bytes: int, tracker: Any, work: Sequence[ShardTask]) -> Iterator[pa.Table]:
    attempt = Attempt(tracker, f"read {work[0].target.name} {work[0].shard.key}")
    for chunk in chunks_of(work if not attempt.is_stopped else (), chunking, max_bytes):
        yield chunk
        if ray.get(tracker.totals.remote()).is_stopped:
            break
    attempt.end()


def _pieces(task: ShardTask, sizes: Iterator[int], max_bytes: int) -> Iterator[pa.Table]:
    """Split a shard's pending images into tables. Only a container's carry their bytes; loose files are read later."""
    source = CONTAINERS.get(task.target.kind)
    if source is None:
        pending, start = _pending(task), 0
        while start < len(pending):
            yield (piece := pending.slice(start, next(sizes)))
            start += len(piece)
        return
    if isinstance(source, Sequential) and task.shard.unlisted:
        images = _read_unlisted(source, task, max_bytes)
    else:
        images = _read_listed(source, to_items(_pending(task)), max_bytes)
    for size in sizes:
        chunk_items, chunk_bytes = [], 0
        for item, data in itertools.islice(images, size):
            chunk_items.append((item, data) if isinstance(data, bytes) else (item._replace(problem=str(data)), b""))
            if (chunk_bytes := chunk_bytes + len(chunk_items[-1][1])) >= CHUNK_DATA_BYTES:
                break
        if not chunk_items:
            return
        yield to_table(item for item, _ in chunk_items).append_column(
            "data", pa.array([d for _, d in chunk_items], pa.large_binary())
        )


def _pending(task: ShardTask) -> pa.Table:
    """Return the rows of a shard's listing that are wanted and not yet stored."""
    target = task.target
    items = target.listings.load(task.shard.key).items.select(LISTING.names)
    return items.filter(RowMatcher.of(items, task.shard_files, target.store.decoder_signature, target.keep).pending)


def _read_listed(source: Container, items: list[Item], max_bytes: int) -> Iterator[tuple[Item, Contents]]:
    """Read the bytes of items. One that is bad or too large is passed on unread, to get its error row downstream."""
    readable = [not item.problem and item.size <= max_bytes for item in items]
    contents = source.read(list(itertools.compress(items, readable)))
    return ((item, next(contents) if read else b"") for item, read in zip(items, readable, strict=True))


def _read_unlisted(source: Sequential, task: ShardTask, max_bytes: int) -> Iterator[tuple[Item, Contents]]:
    """Read an unlisted tar's pending images and save its listing, both from a single pass over the file."""
    assert task.shard.unlisted
    seen = {id_ for rows in read_rows(task.shard_files.embeddings, ["id"]) for id_ in rows["id"].to_pylist()}
    scan = source.scan(task.shard.unlisted, lambda item: item.id not in seen and item.size <= max_bytes)
    try:
        while True:
            yield (image := next(scan))
            seen.add(image[0].id)
    except StopIteration as end:
        index = end.value
    task.target.listings.save(task.shard.key, index)
    yield from _read_listed(source, [item for item in to_items(index.items) if item.id not in seen], max_bytes)
