"""Embeddings as the mathematics sees them: batches that can be reduced, wherever they are kept."""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
T = TypeVar("T")

UNLABELLED = ""
BATCH_ROWS = 4096

_SHARD_PREFIX = re.compile(r"^.*?\.(tar|tar\.gz|tgz|parquet)/", re.IGNORECASE)


class Rows(Protocol):
    """A set of embeddings too large to hold, which can only be summarised batch by batch."""

    def reduce(self, summarise: Callable[["Batch"], T], merge: Callable[[T, T], T], *, features: bool = True) -> T:
        """Merge the summaries of all batches. With `features=False` a batch may come without its vectors."""


@dataclass(frozen=True)
class Batch:
    """Rows in memory: `ids` and `labels` are (n,) arrays of str objects, `features` is (n, d)."""

    ids: Array
    labels: Array
    features: Array

    @classmethod
    def of(cls, features: Array, labels: Iterable[object] | None = None, ids: Iterable[object] | None = None) -> Self:
        return cls(
            _strings(range(len(features)) if ids is None else ids),
            _strings([None] * len(features) if labels is None else labels),
            features,
        )

    @classmethod
    def concatenate(cls, batches: Sequence["Batch"]) -> Self:
        return cls(*(np.concatenate([getattr(b, name) for b in batches]) for name in ("ids", "labels", "features")))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Array | slice) -> "Batch":
        return Batch(self.ids[rows], self.labels[rows], self.features[rows])

    def with_features(self, features: Array) -> "Batch":
        return Batch(self.ids, self.labels, features)

    def reduce(self, summarise: Callable[["Batch"], T], merge: Callable[[T, T], T], *, features: bool = True) -> T:
        result = summarise(self[:BATCH_ROWS])
        for start in range(BATCH_ROWS, len(self), BATCH_ROWS):
            result = merge(result, summarise(self[start : start + BATCH_ROWS]))
        return result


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


def draw(ids: Iterable[str], seed: int = 0) -> Array:
    """A lottery number (uint64) for each id, which no split or order of the work can change.

    The leading bytes ignore the shard an image is packed in, so that a folder and the same images in
    tars or Parquet get the same calibration slice. The trailing bytes break ties between shards.
    """
    salt = seed.to_bytes(8, "big", signed=True)

    def number(id_: str) -> bytes:
        whole = hashlib.blake2b(id_.encode(), digest_size=8, salt=salt).digest()
        member = _SHARD_PREFIX.sub("", id_, count=1)
        if member == id_:
            return whole
        return hashlib.blake2b(member.encode(), digest_size=8, salt=salt).digest()[:5] + whole[5:]

    return np.frombuffer(b"".join(map(number, ids)), dtype=">u8").astype(np.uint64)
