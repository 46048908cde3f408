"""Embeddings as the mathematics sees them: batches that can be reduced, wherever they are kept."""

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
    """A set of embeddings too large to hold, which can only be summarised batch by batch."""

    def reduce(self, summarise: Callable[["Batch"], T], merge: Callable[[T, T], T], *, features: bool = True) -> T:
        """Merge the summaries of all batches. With `features=False` a batch may come without its vectors."""


@dataclass(frozen=True)
class Batch:
    """Rows in memory: `ids` and `labels` are (n,) arrays of str objects, `features` is (n, d).

    `columns` are whatever else was asked of the rows' files. The mathematics passes them along unread.
    """

    ids: Array
    labels: Array
    features: Array
    columns: pa.Table | None = None

    @classmethod
    def of(cls, features: Array, labels: Iterable[object] | None = None, ids: Iterable[object] | None = None) -> Self:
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
        columns = None if self.columns is None else self.columns.take(np.arange(len(self))[rows])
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
    return np.array([id_.rpartition("/")[0] for id_ in rows.ids], dtype=object)


def _strings(values: Iterable[object]) -> Array:
    return np.array([UNLABELLED if value is None else str(value) for value in values], dtype=object)


def unit(vectors: Array) -> Array:
    """Rows scaled to length one, as float64. A zero row stays zero."""
    scaled = np.array(vectors, dtype=np.float64)
    scaled /= lengths(scaled)[:, None]
    return scaled


def lengths(vectors: Array) -> Array:
    """Of each row, and safe to divide by."""
    return np.maximum(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)), 1e-300)


def on_sphere(h: Array) -> Array:
    """`unit(h)`, or `h` itself where that would change only rounding, so that its products can be shared."""
    return h if h.dtype == np.float64 and np.all(np.abs(lengths(h) - 1) < 1e-14) else unit(h)


def classes_of(labels: Array) -> tuple[Array, Array]:
    """The distinct labels in order, and each row's place among them. np.unique would sort every row's text."""
    places = {label: place for place, label in enumerate(sorted(set(labels)))}
    return np.array(list(places), dtype=str), np.fromiter(map(places.__getitem__, labels), np.int64, len(labels))


def hash_ids(ids: Iterable[str]) -> Array:
    """A lottery number (uint64) for each id, which no split or order of the work can change."""
    return np.frombuffer(b"".join([hashlib.blake2b(id_.encode(), digest_size=8).digest() for id_ in ids]), np.uint64)


def hash_vectors(vectors: Array, seed: int = 0) -> Array:
    """A lottery number (uint64) for each vector, which its exact copies share."""
    words: Array = np.ascontiguousarray(vectors, np.float32).view(np.uint32)
    factors: Array = np.random.default_rng(seed % 2**64).integers(2**64, size=(words.shape[1],), dtype=np.uint64)
    factors |= 1
    numbers = np.asarray(np.einsum("ij,j->i", words, factors, dtype=np.uint64))
    return (numbers ^ (numbers >> np.uint64(32))) * factors[0]
