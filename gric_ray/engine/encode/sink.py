"""Stores each chunk's embeddings and error rows as part files of its shard."""

import itertools
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import ray
from ray.data import Datasink

from gric_ray.data.embeddings.columns import FINGERPRINT
from gric_ray.engine.encode.attempts import Totals
from gric_ray.engine.encode.chunks import Chunk
from gric_ray.results.checkpoints.store import SetStore
from gric_ray.results.lease import Lease


class ShardSink(Datasink[None]):
    """The Ray Data sink of an encoding pass. It stops the pass once a set has more failed images than `max_failures`.

    `bundle` is the number of chunks that one write task takes.
    """

    def __init__(
        self, stores: Mapping[str, SetStore], max_failures: Mapping[str, float], lease: Lease, tracker: Any, bundle: int
    ) -> None:
        self._stores, self._max_failures, self._lease, self._tracker = stores, max_failures, lease, tracker
        self._bundle = bundle

    @property
    def min_rows_per_write(self) -> int | None:
        return self._bundle if self._bundle > 1 else None

    def write(self, blocks: Iterable[pa.Table], ctx: Any) -> None:
        self._lease.require()
        chunks = [chunk for block in blocks if len(block) for chunk in Chunk.from_rows(block) if len(chunk.items)]
        stopped = False
        for (name, shard), same in itertools.groupby(sorted(chunks, key=_shard_of), _shard_of):
            shard_chunks, since = list(same), time.perf_counter()
            store = self._stores[name]
            good = [
                rows for chunk in shard_chunks if len(rows := chunk.items.filter(pc.is_null(chunk.items["reason"])))
            ]
            bad = pa.concat_tables(
                chunk.items.select(["id", FINGERPRINT, "reason"]).drop_null() for chunk in shard_chunks
            )
            if good:
                store.write_embeddings(shard, pa.concat_tables(map(store.with_patches_stored, good)))
            if len(bad):
                store.write_errors(shard, bad)
            seconds = sum(
                (Counter(chunk.seconds) for chunk in shard_chunks), Counter({"writing": time.perf_counter() - since})
            )
            starts, ends = zip(*(chunk.span for chunk in shard_chunks), strict=True)
            totals = Totals(sum(len(chunk.items) for chunk in shard_chunks), min(starts), max(ends), seconds)
            stopped |= ray.get(self._tracker.written.remote(name, totals, len(bad))) > self._max_failures[name]
        if stopped:
            ray.get(self._tracker.stop.remote())


def _shard_of(chunk: Chunk) -> tuple[str, str]:
    return chunk.set_name, chunk.shard
