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

from gric_ray import files
from gric_ray.files import tables
from gric_ray.files.sorting import in_order
from gric_ray.files.spread import Spread
from gric_ray.fitting.rows import UNLABELLED, Array, draw
from gric_ray.sources.listings import Listings
from gric_ray.storage.claims import Claims, unreadable_among
from gric_ray.storage.settling import Tally
from gric_ray.storage.store import Holding, SetStore, StoredFile

_WANT = -1  # in place of a part's number, so that an image sorts before the rows that are offered for it


@dataclass(frozen=True)
class Rehomed:
    """The shards that gained rows, and by label the embeddings that were set aside."""

    shards: set[str]
    set_aside: Counter[str]


def rehome(
    store: SetStore, listings: Listings, lacking: dict[str, Tally], homeless: Iterable[Holding], spread: Spread
) -> Rehomed:
    """`lacking` are the shards, by key, that have images with no row."""
    parts = [part for holding in homeless for part in (*holding.embeddings, *holding.errors)]
    leaving = len(parts)
    if lacking:
        parts += itertools.starmap(StoredFile, tables.parts(store.aside).items())
    keys = list(lacking)
    moves: Iterable[tuple[int, Array, Array]] = ()
    if parts and lacking:
        by_id = any(tally.unreadable for tally in lacking.values())
        wants = spread(partial(_wants, store, listings), enumerate((key, t.holding) for key, t in lacking.items()))
        offers = spread(partial(_offers, store, by_id), enumerate(parts))
        both = in_order(itertools.chain(wants, offers), [("key", "ascending"), ("part", "ascending")])
        moves = _by_part(in_order(_matches(both), [("part", "ascending")]))

    def work() -> Iterator[tuple[StoredFile, dict[str, Array]]]:
        untouched = set(range(leaving))
        for number, rows, shards in moves:
            untouched.discard(number)
            yield parts[number], {keys[shard]: rows[shards == shard] for shard in np.unique(shards)}
        yield from ((parts[number], {}) for number in untouched)

    total = Rehomed(set(), Counter())
    for moved in spread(partial(_move, store), work()):
        total.shards.update(moved.shards)
        total.set_aside.update(moved.set_aside)
    return total


def _keyed(keys: Array, part: int, values: Array) -> pa.Table:
    return pa.table({"key": keys, "part": np.full(len(keys), part, np.int32), "value": values.astype(np.int32)})


def _id_keys(ids: pa.ChunkedArray) -> Array:
    return draw(ids.to_pylist()).view(np.int64)


def _wants(store: SetStore, listings: Listings, shard: tuple[int, tuple[str, Holding]]) -> pa.Table:
    number, (key, holding) = shard
    items = listings.load(key).items
    items = items.filter(~Claims.of(items, holding, store.attempt, None).done)
    keys, unreadable = items["stamp"].to_numpy().copy(), unreadable_among(items)
    keys[unreadable] = _id_keys(items["id"].filter(unreadable))
    return _keyed(keys, _WANT, np.full(len(keys), number))


def _offers(store: SetStore, by_id: bool, numbered: tuple[int, StoredFile]) -> pa.Table:
    """Only an embedding that was in use stands in for an unreadable file: one set aside may be of an older picture."""
    number, part = numbered
    by_id = by_id and _is_in(store.embeddings, part)
    rows = tables.read_own(*part, ["stamp", "id"] if by_id else ["stamp"])
    if rows is None:
        return _keyed(np.zeros(0, np.int64), number, np.zeros(0))
    stamps = rows["stamp"].fill_null(0).to_numpy() ^ (store.attempt if _is_in(store.errors, part) else 0)
    keys = [stamps, _id_keys(rows["id"])] if by_id else [stamps]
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


def _move(store: SetStore, move: tuple[StoredFile, dict[str, Array]]) -> Rehomed:
    part, targets = move
    done = Rehomed(set(targets), Counter())
    try:
        rows = tables.read_own(*part)
    except FileNotFoundError:  # an earlier try got to its end
        return done
    write: Callable[[str, pa.Table], StoredFile] = store.write_embeddings
    if rows is not None and _is_in(store.errors, part):
        stamps = rows["stamp"].fill_null(0).to_numpy() ^ store.attempt
        rows, write = rows.drop_columns("stamp").append_column("stamp", pa.array(stamps)), store.write_errors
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
