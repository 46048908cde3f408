"""Moves stored rows to the shards that now hold their images, and sets aside the embeddings that none does.

A new or deleted file gives its shard another key, and the parts of format 1 have no shard at all. Rows and images are
matched by sorting both on disk, so only the shards that changed cost anything, and none of it is held in memory.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from gric_ray.data.embeddings.columns import FINGERPRINT
from gric_ray.data.rows import UNLABELLED, Array, hash_ids
from gric_ray.data.sources.listings import Listings
from gric_ray.io import files, tables
from gric_ray.io.parallel import ParallelMap
from gric_ray.io.sorting import external_sort
from gric_ray.results.checkpoints.compaction import ShardStatus
from gric_ray.results.checkpoints.matching import RowMatcher, unreadable_among
from gric_ray.results.checkpoints.store import SetStore, ShardFiles, StoredFile

_WANT = -1  # in place of a part's number, so that an image sorts before the rows that are offered for it


@dataclass(frozen=True)
class Resharded:
    """The shards that gained rows, and by label the embeddings that were set aside."""

    shards: set[str]
    set_aside: Counter[str]


def reshard(
    store: SetStore,
    listings: Listings,
    lacking: dict[str, ShardStatus],
    orphaned: Iterable[ShardFiles],
    parallel_map: ParallelMap,
) -> Resharded:
    """`lacking` are the shards, by key, that have images with no row."""
    parts = [part for shard_files in orphaned for part in (*shard_files.embeddings, *shard_files.errors)]
    leaving = len(parts)
    if lacking:
        parts += itertools.starmap(StoredFile, tables.parts(store.aside).items())
    keys = list(lacking)
    moves: Iterable[tuple[int, Array, Array]] = ()
    if parts and lacking:
        by_id = any(status.unreadable for status in lacking.values())
        wants = parallel_map(
            partial(_wants, store, listings), enumerate((key, t.shard_files) for key, t in lacking.items())
        )
        offers = parallel_map(partial(_offers, store, by_id), enumerate(parts))
        both = external_sort(itertools.chain(wants, offers), [("key", "ascending"), ("part", "ascending")])
        moves = _by_part(external_sort(_matches(both), [("part", "ascending")]))

    def work() -> Iterator[tuple[StoredFile, dict[str, Array]]]:
        untouched = set(range(leaving))
        for number, rows, shards in moves:
            untouched.discard(number)
            yield parts[number], {keys[shard]: rows[shards == shard] for shard in np.unique(shards)}
        yield from ((parts[number], {}) for number in untouched)

    total = Resharded(set(), Counter())
    for moved in parallel_map(partial(_move, store), work()):
        total.shards.update(moved.shards)
        total.set_aside.update(moved.set_aside)
    return total


def _keyed(keys: Array, part: int, values: Array) -> pa.Table:
    return pa.table({"key": keys, "part": np.full(len(keys), part, np.int32), "value": values.astype(np.int32)})


def _id_keys(ids: pa.ChunkedArray) -> Array:
    return hash_ids(ids.to_pylist()).view(np.int64)


def _wants(store: SetStore, listings: Listings, shard: tuple[int, tuple[str, ShardFiles]]) -> pa.Table:
    number, (key, shard_files) = shard
    items = listings.load(key).items
    items = items.filter(~RowMatcher.of(items, shard_files, store.attempt, None).done)
    keys, unreadable = items[FINGERPRINT].to_numpy().copy(), unreadable_among(items)
    keys[unreadable] = _id_keys(items["id"].filter(unreadable))
    return _keyed(keys, _WANT, np.full(len(keys), number))


def _offers(store: SetStore, by_id: bool, numbered: tuple[int, StoredFile]) -> pa.Table:
    """Only an embedding that was in use stands in for an unreadable file: one set aside may be of an older picture."""
    number, part = numbered
    by_id = by_id and _is_in(store.embeddings, part)
    rows = tables.read_own(*part, [FINGERPRINT, "id"] if by_id else [FINGERPRINT])
    if rows is None:
        return _keyed(np.zeros(0, np.int64), number, np.zeros(0))
    fingerprints = rows[FINGERPRINT].fill_null(0).to_numpy() ^ (store.attempt if _is_in(store.errors, part) else 0)
    keys = [fingerprints, _id_keys(rows["id"])] if by_id else [fingerprints]
    return _keyed(np.concatenate(keys), number, np.tile(np.arange(len(rows)), len(keys)))


def _matches(ordered: Iterable[pa.Table]) -> Iterator[pa.Table]:
    carried: Sequence[pa.Table] = ()
    for some in ordered:
        table = pa.concat_tables([*carried, some])
        key, part, value = (column.to_numpy() for column in table.columns)
        want = np.maximum.accumulate(np.where(part == _WANT, np.arange(len(key)), -1))
        matched = (part != _WANT) & (want >= 0) & (key[want] == key)
        carried = [table.slice(want[-1], 1)] if want[-1] >= 0 else []
        yield pa.table({"part": part[matched], "row": value[matched], "shard": value[want[matched]]})


def _by_part(ordered: Iterable[pa.Table]) -> Iterator[tuple[int, Array, Array]]:
    def runs(table: pa.Table) -> Iterator[tuple[int, pa.Table]]:
        numbers, starts, counts = np.unique(table["part"], return_index=True, return_counts=True)
        return zip(numbers.tolist(), map(table.slice, starts, counts), strict=True)

    for number, same in itertools.groupby(itertools.chain.from_iterable(map(runs, ordered)), lambda run: run[0]):
        table = pa.concat_tables(piece for _, piece in same)
        yield number, table["row"].to_numpy(), table["shard"].to_numpy()


def _move(store: SetStore, move: tuple[StoredFile, dict[str, Array]]) -> Resharded:
    part, targets = move
    done = Resharded(set(targets), Counter())
    try:
        rows = tables.read_own(*part)
    except FileNotFoundError:  # an earlier try got to its end
        return done
    write: Callable[[str, pa.Table], StoredFile] = store.write_embeddings
    if rows is not None and _is_in(store.errors, part):
        fingerprints = rows[FINGERPRINT].fill_null(0).to_numpy() ^ store.attempt
        rows, write = (
            rows.drop_columns(FINGERPRINT).append_column(FINGERPRINT, pa.array(fingerprints)),
            store.write_errors,
        )
    if rows is not None:
        left = np.ones(len(rows), dtype=bool)
        for key, chosen in targets.items():
            write(key, rows.take(np.unique(chosen)))
            left[chosen] = False
        if left.any() and not _is_in(store.errors, part):
            store.write_embeddings(tables.shard_of(part.url), rows.filter(left), aside=True)
            if _is_in(store.embeddings, part):
                done.set_aside.update(rows["label"].filter(left).fill_null(UNLABELLED).to_pylist())
    files.remove(part.url)
    return done


def _is_in(folder: str, part: StoredFile) -> bool:
    return part.url.startswith(f"{folder}/")
