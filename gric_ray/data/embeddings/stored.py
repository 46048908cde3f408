"""Reads embeddings from Parquet files, ours or a user's, a batch at a time."""

import functools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gric_ray.data.embeddings.columns import (
    FINGERPRINT,
    FORMAT_KEY,
    id_strings,
    label_column,
    label_strings,
    vectors_of,
)
from gric_ray.data.exclusion import is_excluded
from gric_ray.data.rows import BATCH_ROWS, UNLABELLED, Array, Batch, T
from gric_ray.errors import first_line
from gric_ray.io import tables

DIGEST_COLUMN = "digest"  # a hash of the bytes that a row was made from

_PARTITION_ROWS = 16_384
FEW_ROWS = 1024  # read at a time where memory matters more than speed

Failure = tuple[str, str]  # id, reason


@dataclass(frozen=True)
class Part:
    """Some row groups of one file. Without an id column, a row's id is `name/row number`."""

    url: str
    size: int
    name: str
    groups: tuple[tuple[int, int, int], ...]  # (row group, first row, rows)
    findings: str | None = None  # an audit's file; only the rows that it found clean are then read

    @property
    def rows(self) -> int:
        return sum(rows for *_, rows in self.groups)


@dataclass(frozen=True)
class EmbeddingFiles:
    """A set's embeddings, and which of their rows to read. Unusable rows come out as failures, never in a batch."""

    parts: Sequence[Part]
    dimensions: int
    keep: frozenset[str] | None = None  # the labels to read
    ignore_labels: bool = False
    only_ids: frozenset[str] | None = None
    only_fingerprints: Array | None = field(default=None, compare=False)  # sorted; selects one version of the files
    label_column: str | None = None
    columns: tuple[str, ...] = ()  # other columns to read; null where a file lacks one
    edits: Mapping[str, str | None] = field(default_factory=dict)  # by id: a new label, "" to keep, None to leave out
    exclude: tuple[str, ...] = ()  # the patterns of ids to leave out
    batch_rows: int = BATCH_ROWS

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def is_filtered(self) -> bool:
        """Whether only the images that an audit found clean are read."""
        return any(part.findings for part in self.parts)

    def reduce(self, summarise: Callable[[Batch], T], merge: Callable[[T, T], T], *, features: bool = True) -> T:
        """Summarise each batch, and merge the summaries."""
        batches = (batch for batch, _ in self.read(features=features))
        first = next(batches, Batch.of(self._no_vectors(0, features=True)))
        return functools.reduce(merge, map(summarise, batches), summarise(first))

    def read(self, *, features: bool = True) -> Iterator[tuple[Batch, list[Failure]]]:
        """Yield batches of usable rows, each with the failures among them.

        Small parts are joined, because a batch's fixed costs (a d×d scatter matrix) would outweigh them.
        """
        waiting: list[Batch] = []
        failures: list[Failure] = []
        for part in self.parts:
            for batch, failed in self._read_part(part, features):
                waiting.append(batch)
                failures += failed
                if sum(map(len, waiting)) >= self.batch_rows // 2:
                    yield (batch if len(waiting) == 1 else Batch.concatenate(waiting)), failures
                    waiting, failures = [], []
        if waiting:
            yield Batch.concatenate(waiting), failures

    def _read_part(self, part: Part, features: bool) -> Iterator[tuple[Batch, list[Failure]]]:
        """Read one part. The rows whose ids are damaged fail by their numbers."""
        clean = _clean_ids(part.findings) if part.findings else None
        for group, first, rows in part.groups:
            left = range(first, first + rows)
            try:
                with tables.open_parquet(part.url, part.size) as file:
                    if self._lacks_wanted_ids(file, group):
                        continue
                    names = self._names(file, group, part.name, left, clean)
                    for found in self._with_vectors(file, group, names, features):
                        yield found
                        left = left[self.batch_rows :]
            except tables.DAMAGE_ERRORS as error:
                yield self._lost([f"{part.name}/{row}" for row in left if clean is None], error, features)

    def _with_vectors(
        self, file: pq.ParquetFile, group: int, names: Iterator[tuple[Batch, Array]], features: bool
    ) -> Iterator[tuple[Batch, list[Failure]]]:
        """Add vectors to each batch of `names`. They are read no further than wanted, and damaged ones fail by id."""
        column, damage = tables.column_named(file.schema_arrow, "embedding"), None
        stored = enumerate(tables.read_batches(file, group, [column], self.batch_rows))
        for number, (named, wanted) in enumerate(names):
            if not (features and wanted.any()):
                yield named[wanted].with_features(self._no_vectors(wanted.sum(), features)), []
                continue
            if damage is None:
                try:
                    table = next(table for at, table in stored if at == number)
                    yield _usable(named, wanted, *vectors_of(table.column(0), self.dimensions))
                    continue
                except tables.DAMAGE_ERRORS as error:
                    damage = error
            yield self._lost(named.ids[wanted], damage, features)

    def _lost(self, ids: Iterable[str], error: Exception, features: bool) -> tuple[Batch, list[Failure]]:
        reason = f"damaged Parquet file: {first_line(error)}"
        return Batch.of(self._no_vectors(0, features)), [(id_, reason) for id_ in ids]

    def _lacks_wanted_ids(self, file: pq.ParquetFile, group: int) -> bool:
        """Tell that a row group has none of `only_ids` without making Python strings, which is many times slower."""
        column = tables.column_named(file.schema_arrow, "id")
        if self.only_ids is None or column is None or file.schema_arrow.field(column).type != pa.string():
            return False
        wanted = pa.array(["", *self.only_ids], pa.string())
        batches = tables.read_batches(file, group, [column], _PARTITION_ROWS)
        return not any(pc.any(pc.is_in(batch.column(0).fill_null(""), wanted)).as_py() for batch in batches)

    def _edited(self, named: Batch, wanted: Array) -> Array:
        """Apply the `edits`: change the labels in place, and return which rows are wanted."""
        for row in np.flatnonzero(among(named.ids, self.edits)) if self.edits else ():
            edit = self.edits[named.ids[row]]
            wanted[row] = edit is not None
            named.labels[row] = edit if edit and not self.ignore_labels else named.labels[row]
        return wanted

    def _no_vectors(self, rows: int, features: bool) -> Array:
        return np.zeros((rows, self.dimensions * features), np.float32)

    def _names(
        self, file: pq.ParquetFile, group: int, name: str, numbers: range, clean: frozenset[str] | None
    ) -> Iterator[tuple[Batch, Array]]:
        """Yield a row group's batches without their vectors, each with a mask of the wanted rows."""
        schema = file.schema_arrow
        id_ = tables.column_named(schema, "id")
        label = None if self.ignore_labels else label_column(schema, self.label_column)
        others = {name: tables.column_named(schema, name) for name in self.columns}
        is_ours = FORMAT_KEY in (schema.metadata or {})  # then nan is a class folder's name
        needed = {id_, label, *others.values(), None if self.only_fingerprints is None else FINGERPRINT}
        for table in tables.read_batches(file, group, needed, self.batch_rows):
            here, numbers = numbers[: self.batch_rows], numbers[self.batch_rows :]
            given = id_strings(table[id_]) if id_ else [None] * len(here)
            ids = np.array([value or f"{name}/{row}" for row, value in zip(here, given, strict=True)], dtype=object)
            labels = table[label] if label else pa.nulls(len(ids), pa.string())
            labels = labels if is_ours and pa.types.is_string(labels.type) else label_strings(labels)
            columns = {name: table[own] if own else pa.nulls(len(ids)) for name, own in others.items()}
            named = Batch(
                ids,
                np.array(labels.fill_null(UNLABELLED), dtype=object),
                self._no_vectors(len(ids), features=False),
                pa.table(columns) if columns else None,
            )
            wanted = self._edited(named, among(ids, clean)) & among(named.labels, self.keep) & among(ids, self.only_ids)
            if self.exclude:
                wanted &= np.array([not is_excluded(one, self.exclude) for one in ids], dtype=bool)
            if self.only_fingerprints is not None:
                wanted &= _in_sorted(table[FINGERPRINT].to_numpy(), self.only_fingerprints)
            yield named, wanted


def divide(embeddings: EmbeddingFiles, rows_each: int) -> list[EmbeddingFiles]:
    """Split embeddings into runs of whole parts, of about `rows_each` rows."""
    partitions: dict[int, list[Part]] = {}
    rows = 0
    for part in embeddings.parts:
        partitions.setdefault(rows // rows_each, []).append(part)
        rows += part.rows
    return [replace(embeddings, parts=parts) for parts in partitions.values()] or [embeddings]


def partitions_of(embeddings: EmbeddingFiles) -> list[EmbeddingFiles]:
    """Split embeddings into the pieces that each get a file of scores or findings. The split is reproducible."""
    return divide(
        replace(embeddings, parts=sorted(embeddings.parts, key=lambda p: (p.name, p.groups))), _PARTITION_ROWS
    )


def _clean_ids(url: str) -> frozenset[str]:
    table = tables.read_table(url, ["id", "is_clean"])
    return frozenset(table["id"].filter(table["is_clean"]).to_pylist())


def _in_sorted(values: Array, ordered: Array) -> Array:
    return np.asarray(np.searchsorted(ordered, values) < np.searchsorted(ordered, values, side="right"))


def among(values: Array, allowed: Container[str] | None) -> Array:
    """Return a mask of the values that are `allowed`. None allows all."""
    return np.ones(len(values), bool) if allowed is None else np.array([v in allowed for v in values], dtype=bool)


def _usable(named: Batch, wanted: Array, vectors: Array, reasons: Array) -> tuple[Batch, list[Failure]]:
    failed = wanted & reasons.astype(bool)
    batch, good = named.with_features(vectors), wanted & ~failed
    return (batch if good.all() else batch[good]), list(zip(named.ids[failed], reasons[failed], strict=True))
