"""Compares one shard's listing with its stored rows."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.embeddings.columns import FINGERPRINT
from gric_ray.data.rows import Array
from gric_ray.data.sources.base import UNREADABLE, to_items
from gric_ray.io import tables
from gric_ray.results.checkpoints.store import ShardFiles, StoredFile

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


class RowMatcher:
    """Each image gets the first row that is offered for it. A claim gives each row its image's position in `items`."""

    def __init__(self, items: pa.Table, attempt: int, keep: frozenset[str] | None) -> None:
        self.items, self.wanted = items, wanted_among(items, keep)
        self.done = np.zeros(len(items), dtype=bool)
        self._attempt, self._unreadable = attempt, unreadable_among(items)

    @classmethod
    def of(cls, items: pa.Table, shard_files: ShardFiles, attempt: int, keep: frozenset[str] | None) -> "RowMatcher":
        """Of a holding that has been settled, where every row stands."""
        matcher = cls(items, attempt, keep)
        for part in shard_files.embeddings:
            matcher.embeddings(part)
        for part in shard_files.errors:
            matcher.errors(part, keep_transient=True)
        return matcher

    @property
    def pending(self) -> Array:
        return self.wanted & ~self.done

    def embeddings(self, part: StoredFile) -> tuple[Array, bool]:
        """Also whether the part may stay as it is."""
        rows = tables.read_own(*part, [FINGERPRINT, "id"] if self._unreadable.any() else [FINGERPRINT])
        if rows is None:
            return np.zeros(0, np.int64), False
        fingerprints = rows[FINGERPRINT].fill_null(0).to_numpy()
        exact = _positions(fingerprints, self.items[FINGERPRINT])
        if self._unreadable.any():
            named = _positions(rows["id"], self.items["id"])
            exact = np.where((named >= 0) & self._unreadable[named], named, exact)
        positions = self._take(exact if (exact >= 0).all() else self._or_unlabelled(exact, fingerprints))
        return positions, bool((exact >= 0).all() and (positions >= 0).all())

    def errors(self, part: StoredFile, *, keep_transient: bool) -> tuple[Array, pa.Table | None]:
        """An image that is not wanted this time keeps its embedding, but not its error row."""
        rows = tables.read_own(*part)
        if rows is None or not len(self.items):
            return np.zeros(0, np.int64), None
        found = np.full(len(rows), STALE)
        for mark in (self._attempt, ~self._attempt)[: 1 + keep_transient]:
            fingerprints = rows[FINGERPRINT].fill_null(0).to_numpy() ^ mark
            found = np.maximum(
                found, self._or_unlabelled(_positions(fingerprints, self.items[FINGERPRINT]), fingerprints)
            )
        return self._take(np.where(self.wanted[found], found, STALE)), rows

    def _or_unlabelled(self, positions: Array, fingerprints: Array) -> Array:
        """A tar's images are stored before its labels are known."""
        return np.where(positions >= 0, positions, _positions(fingerprints, self._unlabelled_fingerprints))

    @cached_property
    def _unlabelled_fingerprints(self) -> pa.Array:
        return pa.array([item._replace(label=None).fingerprint for item in to_items(self.items)], pa.int64())

    def _take(self, positions: Array) -> Array:
        is_first = np.zeros(len(positions), dtype=bool)
        is_first[np.unique(positions, return_index=True)[1]] = True
        known = positions >= 0
        is_first[known] &= ~self.done[positions[known]]
        self.done[positions[known]] = True
        return np.where(known & ~is_first, DOUBLE, positions)


def _positions(values: Array | pa.ChunkedArray, among: pa.Array | pa.ChunkedArray) -> Array:
    return np.asarray(pc.index_in(values, among).fill_null(STALE), dtype=np.int64)
