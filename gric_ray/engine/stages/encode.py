"""Runs the encoding stage, after which each wanted image of each set has exactly one embedding or error row."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

from gric_ray.data.decoding.levels import NoWindowError
from gric_ray.data.embeddings.stored import EmbeddingFiles
from gric_ray.data.sources.base import LabelCounts, Shard
from gric_ray.data.sources.discovery import DiscoveredSet
from gric_ray.engine.cluster.tasks import parallel_map_for
from gric_ray.engine.encode.config import EncodingConfig
from gric_ray.engine.encode.targets import EmbeddedSet, EncodeTarget, ShardTask, check_failures
from gric_ray.errors import GricRayError, InputError
from gric_ray.io import tables
from gric_ray.io.parallel import ParallelMap
from gric_ray.results.checkpoints.compaction import Compacted, ShardStatus, compact
from gric_ray.results.checkpoints.resharding import reshard
from gric_ray.results.checkpoints.store import ShardFiles, read_rows
from gric_ray.results.lease import Lease

_MAX_PASSES = 4  # a second is rare: it makes up for a reader whose retry found other files
_GUESSED_IMAGE_BYTES = 20_000


def encode_sets(
    sets: Sequence[tuple[EncodeTarget, DiscoveredSet]], encoding: EncodingConfig, lease: Lease
) -> tuple[dict[str, EmbeddedSet], dict[str, Any]]:
    """Encode the images that have no row yet. Also returns timings, which are empty if there was nothing to do."""
    max_failed_share = encoding.settings.max_failed_share
    progresses = [_SetProgress(target, found, retry_failed=encoding.settings.retry_failed) for target, found in sets]
    before, first = [progress.done for progress in progresses], None
    for number in itertools.count():
        max_failures = {progress.target.name: progress.max_failures(max_failed_share) for progress in progresses}
        waiting = [(progress, shard) for progress in progresses for shard in progress.waiting()]
        if not waiting:
            break
        if number == _MAX_PASSES:
            raise GricRayError(
                f"some images of the set {waiting[0][0].target.name} get no row; are its files changing?"
            )
        counts = [progress.estimate_pending(shard) for progress, shard in waiting]
        lefts = itertools.accumulate(counts[:-1], lambda left, count: left - count, initial=sum(counts))
        work = [
            ShardTask(progress.target, shard, progress.statuses[shard.key].shard_files, left)
            for (progress, shard), left in zip(waiting, lefts, strict=True)
        ]
        listed_images = sum(count for count, (_, shard) in zip(counts, waiting, strict=True) if not shard.unlisted)
        from gric_ray.engine.encode.plan import run_pass  # Ray Data takes seconds to import, and much does without it

        finished = run_pass(work, listed_images, encoding, max_failures, lease)
        if finished.totals.no_window:
            raise NoWindowError(*finished.totals.no_window)
        first = first or finished
        for progress in progresses:
            progress.count_again()
    results = {
        progress.target.name: progress.result(progress.done - done)
        for progress, done in zip(progresses, before, strict=True)
    }
    return results, first.summary(sum(result.encoded for result in results.values())) if first else {}


class _SetProgress:
    """Tracks, on the driver, how many images of each shard of one set are done."""

    def __init__(self, target: EncodeTarget, found: DiscoveredSet, *, retry_failed: bool) -> None:
        self.target, self._url = target, found.url
        self.statuses: dict[str, ShardStatus] = {}
        self._shards = {shard.key: shard for shard in found.shards}
        self._failures: dict[str, Counter[str]] = {}
        self._label_counts, self._set_aside, self._counted = LabelCounts(), Counter[str](), set[str]()

        store = target.store
        store.remove_leftovers()
        if retry_failed:
            tables.remove_parts(store.errors)
        files_by_shard = store.files_by_shard()
        stored = sum(part.size for shard_files in files_by_shard.values() for part in shard_files.embeddings)
        guess = (
            found.label_counts.images + sum(s.unlisted.size for s in found.shards if s.unlisted) // _GUESSED_IMAGE_BYTES
        )
        self._parallel_map: ParallelMap = parallel_map_for(max(guess, stored // (4 * store.encoder.dimensions)))
        self._compact(self._shards, files_by_shard, keep_transient=False)
        lacking = {key: status for key, status in self.statuses.items() if status.missing}
        orphaned = [shard_files for key, shard_files in files_by_shard.items() if key not in self._shards]
        resharded = reshard(store, target.listings, lacking, orphaned, self._parallel_map)
        self._set_aside += resharded.set_aside
        if resharded.shards:
            self._compact(resharded.shards, store.files_by_shard(), keep_transient=False)

    @property
    def done(self) -> int:
        return sum(status.done for status in self.statuses.values())

    @property
    def _wanted(self) -> int:
        return sum(status.wanted for status in self.statuses.values())

    def waiting(self) -> list[Shard]:
        return [shard for key, shard in self._shards.items() if shard.unlisted or self.statuses[key].pending]

    def estimate_pending(self, shard: Shard) -> int:
        return shard.unlisted.size // _GUESSED_IMAGE_BYTES + 1 if shard.unlisted else self.statuses[shard.key].pending

    def max_failures(self, max_failed_share: float) -> float:
        """Return how many more images may fail, and raise an error if too many have."""
        if any(shard.unlisted for shard in self._shards.values()):
            return math.inf
        failures = sum(self._failures.values(), Counter[str]())
        check_failures(self.target.name, failures, self._wanted, max_failed_share)
        return max_failed_share * self._wanted - failures.total()

    def count_again(self) -> None:
        """Update the counts of the shards that a pass has worked on."""
        if waiting := self.waiting():
            self.target.store.remove_leftovers()
            self.target.listings.keep_only(self._shards.values())
            listed = self.target.listings.keys()
            self._shards |= {shard.key: Shard(shard.key) for shard in waiting if shard.key in listed}
            self._compact([shard.key for shard in waiting], self.target.store.files_by_shard(), keep_transient=True)

    def result(self, encoded: int) -> EmbeddedSet:
        if not self._label_counts.images:
            raise InputError(f"no images in {self._url}")
        parts = [part for status in self.statuses.values() for part in status.parts]
        embeddings = EmbeddingFiles(parts, self.target.store.encoder.dimensions, self.target.keep)
        failures = sum(self._failures.values(), Counter[str]())
        return EmbeddedSet(embeddings, self._label_counts, self._wanted, failures, encoded, self._set_aside)

    def _compact(
        self, keys: Collection[str], files_by_shard: dict[str | None, ShardFiles], *, keep_transient: bool
    ) -> None:
        work: Iterable[tuple[Shard, ShardFiles]] = (
            (self._shards[key], files_by_shard.get(key, ShardFiles())) for key in keys
        )
        for key, compacted in zip(
            keys, self._parallel_map(partial(_compact, self.target, keep_transient), work), strict=True
        ):
            self.statuses[key] = compacted.status
            self._set_aside += compacted.set_aside
            self._failures.pop(key, None)
            if compacted.failures:
                self._failures[key] = compacted.failures
            if key not in self._counted and not self._shards[key].unlisted:
                self._counted.add(key)
                self._label_counts += compacted.label_counts


def _compact(target: EncodeTarget, keep_transient: bool, work: tuple[Shard, ShardFiles]) -> Compacted:
    shard, shard_files = work
    try:
        if shard.unlisted:
            stored = len({id_ for rows in read_rows(shard_files.embeddings, ["id"]) for id_ in rows["id"].to_pylist()})
            return Compacted(ShardStatus(shard_files, wanted=stored, done=stored))
        index = target.listings.load(shard.key)
        return compact(target.store, shard.key, index, shard_files, target.keep, keep_transient=keep_transient)
    except FileNotFoundError:  # a try that died had already joined some parts
        if (current := target.store.files_by_shard().get(shard.key, ShardFiles())) == shard_files:
            raise
        return _compact(target, keep_transient, (shard, current))
