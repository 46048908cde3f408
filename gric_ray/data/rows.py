"""Defines batches of embeddings and the map-reduce interface that detectors are fitted through, with vector helpers."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array = NDArray[Any]
T = TypeVar("T")

UNLABELLED = ""
BATCH_ROWS = 4096
FOLDER = "folder"  # the value of --group-by that groups images by their folder


class Rows(Protocol):
    """A set of embeddings that may not fit in memory, and is only accessed by a map-reduce over its batches."""

    def reduce(self, summarise: Callable[["Batch"], T], merge: Callable[[T, T], T], *, features: bool = True) -> T:
        """Summarise each batch and merge the summaries. With `features=False`, batches may lack their vectors."""


@dataclass(frozen=True)
class Batch:
    """A batch of embeddings in memory: `ids` and `labels` are (n,) arrays of str objects, `features` is (n, d).

    `columns` holds any other columns that were read from the rows' files. The detectors pass them along unread.
    """

    ids: Array
    labels: Array
    features: Array
    columns: pa.Table | None = None

    @classmethod
    def of(cls, features: Array, labels: Iterable[object] | None = None, ids: Iterable[object] | None = None) -> Self:
        """Make a batch from vectors. By default the rows are unlabelled, and their ids are their row numbers."""
        return cls(
            _strings(range(len(features)) if ids is None else ids),
            _strings([None] * len(features) if labels is None else labels),
            features,
        )

    @classmethod
    def concatenate(cls, batches: Sequence["Batch"]) -> Self:
        ids, labels, features = (
            np.concatenate([getattr(b, n) for b in batches]) for n in ("ids", "labels", "features")
        )
        tables = [batch.columns for batch in batches if batch.columns is not None]
        return cls(ids, labels, features, pa.concat_tables(tables, promote_options="permissive") if tables else None)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Array | slice) -> "Batch":
        columns = self.columns
        if columns is not None:
            every = np.arange(len(self))
            chosen = every[rows]
            if not np.array_equal(chosen, every):  # the columns may be large, so they are copied only if they must be
                columns = columns.take(chosen)
        return Batch(self.ids[rows], self.labels[rows], self.features[rows], columns)

    def with_features(self, features: Array) -> "Batch":
        return Batch(self.ids, self.labels, features, self.columns)

    def reduce(self, summarise: Callable[["Batch"], T], merge: Callable[[T, T], T], *, features: bool = True) -> T:
        result = summarise(self[:BATCH_ROWS])
        for start in range(BATCH_ROWS, len(self), BATCH_ROWS):
            result = merge(result, summarise(self[start : start + BATCH_ROWS]))
        return result


Grouping = Callable[[Batch], Array]  # the name of each row's group, or UNLABELLED for a row that is alone


def by_folder(rows: Batch) -> Array:
    """Group rows by the folder in their id."""
    return np.array([id_.rpartition("/")[0] for id_ in rows.ids], dtype=object)


def _strings(values: Iterable[object]) -> Array:
    return np.array([UNLABELLED if value is None else str(value) for value in values], dtype=object)


def l2_normalise(vectors: Array) -> Array:
    """L2-normalise each row, as float64. A zero row stays zero."""
    scaled = np.array(vectors, dtype=np.float64)
    scaled /= row_norms(scaled)[:, None]
    return scaled


def row_norms(vectors: Array) -> Array:
    """Compute each row's L2 norm, kept above zero so that it is safe to divide by."""
    return np.maximum(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)), 1e-300)


def ensure_normalised(h: Array) -> Array:
    """L2-normalise `h`, but return `h` itself if it is normalised already, so that products with it can be reused."""
    return h if h.dtype == np.float64 and np.all(np.abs(row_norms(h) - 1) < 1e-14) else l2_normalise(h)


def classes_of(labels: Array) -> tuple[Array, Array]:
    """Return the sorted distinct labels, and each row's index into them. np.unique would sort every row's string."""
    indices = {label: index for index, label in enumerate(sorted(set(labels)))}
    return np.array(list(indices), dtype=str), np.fromiter(map(indices.__getitem__, labels), np.int64, len(labels))


def hash_ids(ids: Iterable[str]) -> Array:
    """Hash each id to a uint64, for sampling that does not depend on how the work is split or ordered."""
    return np.frombuffer(b"".join([hashlib.blake2b(id_.encode(), digest_size=8).digest() for id_ in ids]), np.uint64)


def hash_vectors(vectors: Array, seed: int = 0) -> Array:
    """Hash each vector to a uint64. Exact duplicates get the same hash."""
    words: Array = np.ascontiguousarray(vectors, np.float32).view(np.uint32)
    factors: Array = np.random.default_rng(seed % 2**64).integers(2**64, size=(words.shape[1],), dtype=np.uint64)
    factors |= 1
    numbers = np.asarray(np.einsum("ij,j->i", words, factors, dtype=np.uint64))
    return (numbers ^ (numbers >> np.uint64(32))) * factors[0]
