"""Moves stored rows to the shards that hold their images, and sets aside the embeddings whose images are gone.

Adding or deleting a file changes its shard's key, and part files of format 1 have no shard at all. Rows and images are
matched by a sort-merge join on disk, so only the changed shards cost anything, and memory use is bounded.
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
from gric_ray.results.checkpoints.matching import RowMatcher, unreadable_mask
from gric_ray.results.checkpoints.store import SetStore, ShardFiles, StoredFile

_MISSING_IMAGE = -1  # an image's stand-in for a part number, so that it sorts before the stored rows with its key


@dataclass(frozen=True)
class Resharded:
    """The result of resharding: the shards that gained rows, and the embeddings set aside, counted by label."""

    shards: set[str]
    set_aside: Counter[str]


def reshard(
    store: SetStore,
    listings: Listings,
    lacking: dict[str, ShardStatus],
    orphaned: Iterable[ShardFiles],
    parallel_map: ParallelMap,
) -> Resharded:
    """Move rows from `orphaned` files, and from those set aside earlier, to the shards that need them.

    `lacking` holds, by key, the shards that have images without a row.
    """
    parts = [part for shard_files in orphaned for part in (*shard_files.embeddings, *shard_files.errors)]
    orphan_count = len(parts)
    if lacking:
        parts += itertools.starmap(StoredFile, tables.parts(store.aside).items())
    keys = list(lacking)
    moves: Iterable[tuple[int, Array, Array]] = ()
    if parts and lacking:
        by_id = any(status.unreadable for status in lacking.values())
        missing = parallel_map(
            partial(_missing_image_keys, store, listings),
            enumerate((key, status.shard_files) for key, status in lacking.items()),
        )
        stored = parallel_map(partial(_stored_row_keys, store, by_id), enumerate(parts))
        both = external_sort(itertools.chain(missing, stored), [("key", "ascending"), ("part", "ascending")])
        moves = _by_part(external_sort(_matches(both), [("part", "ascending")]))

    def work() -> Iterator[tuple[StoredFile, dict[str, Array]]]:
        untouched = set(range(orphan_count))
        for number, rows, shards in moves:
            untouched.discard(number)
            yield parts[number], {keys[shard]: rows[shards == shard] for shard in np.unique(shards)}
        yield from ((parts[number], {}) for number in untouched)

    total = Resharded(set(), Counter())
    for moved in parallel_map(partial(_move, store), work()):
        total.shards.update(moved.shards)
        total.set_aside.update(moved.set_aside)
    return total


def _join_rows(keys: Array, part: int, values: Array) -> pa.Table:
    """Build rows for the join. `value` is a shard's number for a missing image, and a row number for a stored row."""
    return pa.table({"key": keys, "part": np.full(len(keys), part, np.int32), "value": values.astype(np.int32)})


def _id_keys(ids: pa.ChunkedArray) -> Array:
    return hash_ids(ids.to_pylist()).view(np.int64)


def _missing_image_keys(store: SetStore, listings: Listings, shard: tuple[int, tuple[str, ShardFiles]]) -> pa.Table:
    """Return the join keys of a shard's images that have no row: fingerprints, or id hashes for unreadable files."""
    number, (key, shard_files) = shard
    items = listings.load(key).items
    items = items.filter(~RowMatcher.of(items, shard_files, store.decoder_signature, None).done)
    keys, unreadable = items[FINGERPRINT].to_numpy().copy(), unreadable_mask(items)
    keys[unreadable] = _id_keys(items["id"].filter(unreadable))
    return _join_rows(keys, _MISSING_IMAGE, np.full(len(keys), number))


def _stored_row_keys(store: SetStore, by_id: bool, numbered: tuple[int, StoredFile]) -> pa.Table:
    """Return the join keys of a stored file's rows: their fingerprints and, with `by_id`, their id hashes too.

    Only an embedding that was in use may match an unreadable file by id. One that was set aside may be of an older
    image.
    """
    number, part = numbered
    by_id = by_id and _is_in(store.embeddings, part)
    rows = tables.read_unless_damaged(*part, [FINGERPRINT, "id"] if by_id else [FINGERPRINT])
    if rows is None:
        return _join_rows(np.zeros(0, np.int64), number, np.zeros(0))
    fingerprints = rows[FINGERPRINT].fill_null(0).to_numpy() ^ (
        store.decoder_signature if _is_in(store.errors, part) else 0
    )
    keys = [fingerprints, _id_keys(rows["id"])] if by_id else [fingerprints]
    return _join_rows(np.concatenate(keys), number, np.tile(np.arange(len(rows)), len(keys)))


def _matches(ordered: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Join each stored row, in the sorted keys, to the missing image with the same key just before it."""
    carried: Sequence[pa.Table] = ()
    for piece_of_keys in ordered:
        table = pa.concat_tables([*carried, piece_of_keys])
        key, part, value = (column.to_numpy() for column in table.columns)
        last_image = np.maximum.accumulate(np.where(part == _MISSING_IMAGE, np.arange(len(key)), -1))
        matched = (part != _MISSING_IMAGE) & (last_image >= 0) & (key[last_image] == key)
        carried = [table.slice(last_image[-1], 1)] if last_image[-1] >= 0 else []
        yield pa.table({"part": part[matched], "row": value[matched], "shard": value[last_image[matched]]})


def _by_part(ordered: Iterable[pa.Table]) -> Iterator[tuple[int, Array, Array]]:
    """Group the sorted matches by file, yielding its number, its matched rows and the shard of each."""

    def runs(table: pa.Table) -> Iterator[tuple[int, pa.Table]]:
        numbers, starts, counts = np.unique(table["part"], return_index=True, return_counts=True)
        return zip(numbers.tolist(), map(table.slice, starts, counts), strict=True)

    for number, same in itertools.groupby(itertools.chain.from_iterable(map(runs, ordered)), lambda run: run[0]):
        table = pa.concat_tables(piece for _, piece in same)
        yield number, table["row"].to_numpy(), table["shard"].to_numpy()


def _move(store: SetStore, move: tuple[StoredFile, dict[str, Array]]) -> Resharded:
    """Copy a file's matched rows to their shards, set its other embeddings aside, and delete it."""
    part, targets = move
    done = Resharded(set(targets), Counter())
    try:
        rows = tables.read_unless_damaged(*part)
    except FileNotFoundError:  # an earlier attempt at this task finished the move
        return done
    write: Callable[[str, pa.Table], StoredFile] = store.write_embeddings
    if rows is not None and _is_in(store.errors, part):
        fingerprints = rows[FINGERPRINT].fill_null(0).to_numpy() ^ store.decoder_signature
        rows, write = (
            rows.drop_columns(FINGERPRINT).append_column(FINGERPRINT, pa.array(fingerprints)),
            store.write_errors,
        )
    if rows is not None:
        unmatched = np.ones(len(rows), dtype=bool)
        for key, chosen in targets.items():
            write(key, rows.take(np.unique(chosen)))
            unmatched[chosen] = False
        if unmatched.any() and not _is_in(store.errors, part):
            store.write_embeddings(tables.shard_of(part.url), rows.filter(unmatched), aside=True)
            if _is_in(store.embeddings, part):
                done.set_aside.update(rows["label"].filter(unmatched).fill_null(UNLABELLED).to_pylist())
    files.remove(part.url)
    return done


def _is_in(folder: str, part: StoredFile) -> bool:
    return part.url.startswith(f"{folder}/")
