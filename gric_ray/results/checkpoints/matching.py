"""Matches a shard's stored rows to its listed images, to find what is done, pending or out of date."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.embeddings.columns import FINGERPRINT
from gric_ray.data.rows import Array
from gric_ray.data.sources.base import UNREADABLE, to_items
from gric_ray.io import tables
from gric_ray.results.checkpoints.store import ShardFiles, StoredFile

STALE, DUPLICATE = -1, -2


def wanted_mask(items: pa.Table, keep: frozenset[str] | None) -> Array:
    """Return a mask of the listed images whose label is in `keep`, or of all images if that is None.

    The row for a damaged shard is always wanted, since its classes are unknown.
    """
    if keep is None:
        return np.ones(len(items), dtype=bool)
    unknown = pc.and_(pc.is_null(items["label"]), pc.is_valid(items["problem"]))
    return np.asarray(pc.or_(pc.is_in(items["label"], pa.array(list(keep), pa.string())), unknown))


def unreadable_mask(items: pa.Table) -> Array:
    """Return a mask of the listed files whose size and time could not be read.

    Nothing shows that they have changed, so their stored embeddings remain valid.
    """
    return np.asarray(pc.starts_with(items["problem"], UNREADABLE).fill_null(False))


class RowMatcher:
    """Matches stored rows to the images in `items` by fingerprint. Each image takes the first row that matches.

    A row's position is the index of its image in `items`, `STALE` if it has none, or `DUPLICATE` if that already has a
    row.
    """

    def __init__(self, items: pa.Table, decoder_signature: int, keep: frozenset[str] | None) -> None:
        self.items, self.wanted = items, wanted_mask(items, keep)
        self.done = np.zeros(len(items), dtype=bool)
        self._decoder_signature, self._unreadable = decoder_signature, unreadable_mask(items)

    @classmethod
    def of(
        cls, items: pa.Table, shard_files: ShardFiles, decoder_signature: int, keep: frozenset[str] | None
    ) -> "RowMatcher":
        """Match all the stored files of a shard that has been compacted, so that every row in them counts."""
        matcher = cls(items, decoder_signature, keep)
        for part in shard_files.embeddings:
            matcher.embeddings(part)
        for part in shard_files.errors:
            matcher.errors(part, keep_transient=True)
        return matcher

    @property
    def pending(self) -> Array:
        """A mask of the wanted images that have no row yet."""
        return self.wanted & ~self.done

    def embeddings(self, part: StoredFile) -> tuple[Array, bool]:
        """Match a file of embeddings. Returns each row's position, and whether the file needs no rewrite."""
        rows = tables.read_unless_damaged(*part, [FINGERPRINT, "id"] if self._unreadable.any() else [FINGERPRINT])
        if rows is None:
            return np.zeros(0, np.int64), False
        fingerprints = rows[FINGERPRINT].fill_null(0).to_numpy()
        exact = _positions(fingerprints, self.items[FINGERPRINT])
        if self._unreadable.any():
            by_id = _positions(rows["id"], self.items["id"])
            exact = np.where((by_id >= 0) & self._unreadable[by_id], by_id, exact)
        positions = self._mark_done(exact if (exact >= 0).all() else self._match_unlabelled(exact, fingerprints))
        return positions, bool((exact >= 0).all() and (positions >= 0).all())

    def errors(self, part: StoredFile, *, keep_transient: bool) -> tuple[Array, pa.Table | None]:
        """Match a file of error rows. Returns each row's position, and the rows (None if the file is unusable).

        Transient errors match only with `keep_transient`. The error row of an image that is not wanted this time is
        stale, although its embedding would be kept.
        """
        rows = tables.read_unless_damaged(*part)
        if rows is None or not len(self.items):
            return np.zeros(0, np.int64), None
        found = np.full(len(rows), STALE)
        for salt in (self._decoder_signature, ~self._decoder_signature)[: 1 + keep_transient]:
            fingerprints = rows[FINGERPRINT].fill_null(0).to_numpy() ^ salt
            found = np.maximum(
                found, self._match_unlabelled(_positions(fingerprints, self.items[FINGERPRINT]), fingerprints)
            )
        return self._mark_done(np.where(self.wanted[found], found, STALE)), rows

    def _match_unlabelled(self, positions: Array, fingerprints: Array) -> Array:
        """Match the remaining rows without labels, as a tar's images are stored before their labels are known."""
        return np.where(positions >= 0, positions, _positions(fingerprints, self._unlabelled_fingerprints))

    @cached_property
    def _unlabelled_fingerprints(self) -> pa.Array:
        return pa.array([item._replace(label=None).fingerprint for item in to_items(self.items)], pa.int64())

    def _mark_done(self, positions: Array) -> Array:
        """Mark the matched images as done, and set the position of any further row for them to `DUPLICATE`."""
        is_first = np.zeros(len(positions), dtype=bool)
        is_first[np.unique(positions, return_index=True)[1]] = True
        known = positions >= 0
        is_first[known] &= ~self.done[positions[known]]
        self.done[positions[known]] = True
        return np.where(known & ~is_first, DUPLICATE, positions)


def _positions(values: Array | pa.ChunkedArray, among: pa.Array | pa.ChunkedArray) -> Array:
    return np.asarray(pc.index_in(values, among).fill_null(STALE), dtype=np.int64)
