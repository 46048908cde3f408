"""Compares one shard's listing with its stored rows."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.files import tables
from gric_ray.fitting.rows import Array
from gric_ray.sources.base import UNREADABLE, to_items
from gric_ray.storage.store import Holding, StoredFile

STALE, DOUBLE = -1, -2


def wanted_among(items: pa.Table, keep: frozenset[str] | None) -> Array:
    """A damaged shard stays whatever the classes, since nobody knows which it held."""
    if keep is None:
        return np.ones(len(items), dtype=bool)
    unknown = pc.and_(pc.is_null(items["label"]), pc.is_valid(items["problem"]))
    return np.asarray(pc.or_(pc.is_in(items["label"], pa.array(list(keep), pa.string())), unknown))


def unreadable_among(items: pa.Table) -> Array:
    """Files whose size and time could not be had. Nothing says they changed, so their stored embeddings serve."""
    return np.asarray(pc.starts_with(items["problem"], UNREADABLE).fill_null(False))


class Claims:
    """Each image gets the first row that is offered for it. A claim gives each row its image's position in `items`."""

    def __init__(self, items: pa.Table, attempt: int, keep: frozenset[str] | None) -> None:
        self.items, self.wanted = items, wanted_among(items, keep)
        self.done = np.zeros(len(items), dtype=bool)
        self._attempt, self._unreadable = attempt, unreadable_among(items)

    @classmethod
    def of(cls, items: pa.Table, holding: Holding, attempt: int, keep: frozenset[str] | None) -> "Claims":
        """Of a holding that has been settled, where every row stands."""
        claims = cls(items, attempt, keep)
        for part in holding.embeddings:
            claims.embeddings(part)
        for part in holding.errors:
            claims.errors(part, passing_too=True)
        return claims

    @property
    def pending(self) -> Array:
        return self.wanted & ~self.done

    def embeddings(self, part: StoredFile) -> tuple[Array, bool]:
        """Also whether the part may stay as it is."""
        rows = tables.read_own(*part, ["stamp", "id"] if self._unreadable.any() else ["stamp"])
        if rows is None:
            return np.zeros(0, np.int64), False
        stamps = rows["stamp"].fill_null(0).to_numpy()
        exact = _positions(stamps, self.items["stamp"])
        if self._unreadable.any():
            named = _positions(rows["id"], self.items["id"])
            exact = np.where((named >= 0) & self._unreadable[named], named, exact)
        positions = self._take(exact if (exact >= 0).all() else self._or_unlabelled(exact, stamps))
        return positions, bool((exact >= 0).all() and (positions >= 0).all())

    def errors(self, part: StoredFile, *, passing_too: bool) -> tuple[Array, pa.Table | None]:
        """An image that is not wanted this time keeps its embedding, but not its error row."""
        rows = tables.read_own(*part)
        if rows is None or not len(self.items):
            return np.zeros(0, np.int64), None
        found = np.full(len(rows), STALE)
        for mark in (self._attempt, ~self._attempt)[: 1 + passing_too]:
            stamps = rows["stamp"].fill_null(0).to_numpy() ^ mark
            found = np.maximum(found, self._or_unlabelled(_positions(stamps, self.items["stamp"]), stamps))
        return self._take(np.where(self.wanted[found], found, STALE)), rows

    def _or_unlabelled(self, positions: Array, stamps: Array) -> Array:
        """A tar's images are stored before its labels are known."""
        return np.where(positions >= 0, positions, _positions(stamps, self._unlabelled_stamps))

    @cached_property
    def _unlabelled_stamps(self) -> pa.Array:
        return pa.array([item._replace(label=None).stamp for item in to_items(self.items)], pa.int64())

    def _take(self, positions: Array) -> Array:
        is_first = np.zeros(len(positions), dtype=bool)
        is_first[np.unique(positions, return_index=True)[1]] = True
        known = positions >= 0
        is_first[known] &= ~self.done[positions[known]]
        self.done[positions[known]] = True
        return np.where(known & ~is_first, DOUBLE, positions)


def _positions(values: Array | pa.ChunkedArray, among: pa.Array | pa.ChunkedArray) -> Array:
    return np.asarray(pc.index_in(values, among).fill_null(STALE), dtype=np.int64)
