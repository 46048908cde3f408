"""Embeddings in Parquet, ours or a user's, read a batch at a time."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.errors import first_line
from gric_ray.fitting.rows import BATCH_ROWS, UNLABELLED, Array, Batch, T
from gric_ray.storage import tables

ENCODER_KEY = b"gric_ray.encoder"
LABEL_COLUMNS = ("label", "labels", "cls", "class")

Failure = tuple[str, str]  # id, reason


def embedding_array(vectors: Array) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(pa.array(vectors.astype(np.float32, copy=False).ravel()), vectors.shape[1])


def label_strings(labels: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Labels as text, null where there is none: blank, NaN, or the −1 of Hugging Face and OpenOOD."""
    text = pc.utf8_trim_whitespace(labels.cast(pa.string()))
    return pc.if_else(pc.is_in(text, pa.array(["", "-1", "nan"])), None, text)


def vectors_of(column: pa.Array, dimensions: int) -> tuple[Array, Array]:
    """(n, dimensions) vectors from lists of any kind, and for each row the reason it is unusable, or None."""
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    whole = lengths == dimensions
    values = (column if whole.all() else column.filter(whole)).flatten().to_numpy(zero_copy_only=False)
    with np.errstate(over="ignore"):
        vectors = values.astype(np.float32, copy=False).reshape(-1, dimensions)
    if not whole.all():
        vectors, some = np.zeros((len(column), dimensions), np.float32), vectors
        vectors[whole] = some
    reasons = unusable(vectors)
    reasons[~whole] = [f"wrong embedding length: {n}, not {dimensions}" for n in lengths[~whole]]
    return vectors, reasons


def unusable(vectors: Array) -> Array:
    """For each row the reason it cannot be scored, or None."""
    reasons = np.full(len(vectors), None, dtype=object)
    reasons[~vectors.any(axis=1)] = "the embedding is all zeros"
    reasons[~np.isfinite(vectors).all(axis=1)] = "the embedding is not finite"
    return reasons


@dataclass(frozen=True)
class Part:
    """Some row groups of one file. Without an id column, a row's id is `name/row number`."""

    url: str
    size: int
    name: str
    groups: tuple[tuple[int, int, int], ...]  # (row group, first row, rows)

    @property
    def rows(self) -> int:
        return sum(rows for *_, rows in self.groups)


@dataclass(frozen=True)
class EmbeddingFiles:
    """A set's embeddings. Rows that cannot be used come out as failures, never inside a batch."""

    parts: Sequence[Part]
    dimensions: int
    keep: frozenset[str] | None = None
    ignore_labels: bool = False

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    def reduce(self, summarise: Callable[[Batch], T], merge: Callable[[T, T], T], *, features: bool = True) -> T:
        batches = (batch for batch, _ in self.read(features=features))
        first = next(batches, Batch.of(np.zeros((0, self.dimensions), np.float32)))
        return functools.reduce(merge, map(summarise, batches), summarise(first))

    def read(self, *, features: bool = True) -> Iterator[tuple[Batch, list[Failure]]]:
        """Small parts are joined, because a batch's fixed costs (a d×d scatter matrix) would outweigh them."""
        waiting: list[Batch] = []
        failures: list[Failure] = []
        for part in self.parts:
            for batch, failed in self._read_part(part, features):
                waiting.append(batch)
                failures += failed
                if sum(map(len, waiting)) >= BATCH_ROWS // 2:
                    yield (batch if len(waiting) == 1 else Batch.concatenate(waiting)), failures
                    waiting, failures = [], []
        if waiting:
            yield Batch.concatenate(waiting), failures

    def _read_part(self, part: Part, features: bool) -> Iterator[tuple[Batch, list[Failure]]]:
        for group, first, rows in part.groups:
            row = first
            try:
                with tables.open_parquet(part.url, part.size) as file:
                    named = functools.partial(tables.column_named, file.schema_arrow)
                    label = None if self.ignore_labels else named(*LABEL_COLUMNS)
                    vector = named("embedding") if features else None
                    columns = [name for name in (named("id"), label, vector) if name]
                    for table in file.iter_batches(BATCH_ROWS, [group], columns, use_threads=False):
                        yield self._batch(table, part.name, row)
                        row += len(table)
            except tables.DAMAGE as error:
                lost = [f"{part.name}/{number}" for number in range(row, first + rows)]
                nothing = Batch.of(np.zeros((0, self.dimensions * features), np.float32))
                yield nothing, [(id_, f"damaged Parquet file: {first_line(error)}") for id_ in lost]

    def _batch(self, table: pa.RecordBatch, name: str, first: int) -> tuple[Batch, list[Failure]]:
        id_, label, vector = (tables.column_named(table.schema, *n) for n in (["id"], LABEL_COLUMNS, ["embedding"]))
        given = table[id_].cast(pa.string()).to_pylist() if id_ else [None] * len(table)
        ids = np.array([value or f"{name}/{first + row}" for row, value in enumerate(given)], dtype=object)
        labels = np.full(len(table), UNLABELLED, dtype=object)
        if label:
            labels = label_strings(table[label]).fill_null(UNLABELLED).to_numpy(zero_copy_only=False)
        vectors, reasons = np.zeros((len(table), 0), np.float32), np.full(len(table), None)
        if vector:
            vectors, reasons = vectors_of(table[vector], self.dimensions)

        kept = np.array([self.keep is None or value in self.keep for value in labels], dtype=bool)
        failed = kept & reasons.astype(bool)
        batch, good = Batch(ids, labels, vectors), kept & ~failed
        return (batch if good.all() else batch[good]), list(zip(ids[failed], reasons[failed], strict=True))
