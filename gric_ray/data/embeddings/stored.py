"""Reads embeddings from Parquet files, ours or a user's, a batch at a time."""

import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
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
from gric_ray.data.rows import BATCH_ROWS, UNLABELLED, Array, Batch, T
from gric_ray.errors import first_line
from gric_ray.io import tables

DIGEST_COLUMN = "digest"  # a hash of the bytes that a row was made from

_PARTITION_ROWS = 16_384
FEW_ROWS = 512  # read at a time where memory matters more than speed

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
        """Read one part. Ids come first, so that unwanted row groups are skipped and damaged vectors fail by id."""
        clean = _clean_ids(part.findings) if part.findings else None
        for group, first, rows in part.groups:
            named, wanted, done = None, np.full(rows, clean is None), 0
            try:
                with tables.open_parquet(part.url, part.size) as file:
                    if self._lacks_wanted_ids(file, group):
                        continue
                    named = self._names(file, group, part.name, range(first, first + rows))
                    wanted = self._edited(named, among(named.ids, clean))
                    wanted &= among(named.labels, self.keep) & among(named.ids, self.only_ids)
                    if self.only_fingerprints is not None:
                        stored = tables.read_group(file, group, [FINGERPRINT])[FINGERPRINT].to_numpy()
                        wanted &= _in_sorted(stored, self.only_fingerprints)
                    if not (features and wanted.any()):
                        yield named[wanted].with_features(self._no_vectors(wanted.sum(), features)), []
                        continue
                    column = tables.column_named(file.schema_arrow, "embedding")
                    for table in file.iter_batches(self.batch_rows, [group], [column], use_threads=False):
                        here = slice(done, done + len(table))
                        if wanted[here].any():
                            yield _usable(named[here], wanted[here], *vectors_of(table.column(0), self.dimensions))
                        if not wanted[(done := here.stop) :].any():
                            break
                problem = tables.TRUNCATED_REASON
            except tables.DAMAGE_ERRORS as error:
                problem = first_line(error)
            lost = done + np.flatnonzero(wanted[done:])
            if len(lost):
                ids = [f"{part.name}/{first + row}" for row in lost] if named is None else named.ids[lost]
                nothing = Batch.of(self._no_vectors(0, features))
                yield nothing, [(id_, f"damaged Parquet file: {problem}") for id_ in ids]

    def _lacks_wanted_ids(self, file: pq.ParquetFile, group: int) -> bool:
        """Tell that a row group has none of `only_ids` without making Python strings, which is many times slower."""
        column = tables.column_named(file.schema_arrow, "id")
        if self.only_ids is None or column is None or file.schema_arrow.field(column).type != pa.string():
            return False
        ids = tables.read_group(file, group, [column])[column].fill_null("")
        return not pc.any(pc.is_in(ids, pa.array(["", *self.only_ids], pa.string()))).as_py()

    def _edited(self, named: Batch, wanted: Array) -> Array:
        """Apply the `edits`: change the labels in place, and return which rows are wanted."""
        for row in np.flatnonzero(among(named.ids, self.edits)) if self.edits else ():
            edit = self.edits[named.ids[row]]
            wanted[row] = edit is not None
            named.labels[row] = edit if edit and not self.ignore_labels else named.labels[row]
        return wanted

    def _no_vectors(self, rows: int, features: bool) -> Array:
        return np.zeros((rows, self.dimensions * features), np.float32)

    def _names(self, file: pq.ParquetFile, group: int, name: str, numbers: range) -> Batch:
        id_ = tables.column_named(file.schema_arrow, "id")
        label = None if self.ignore_labels else label_column(file.schema_arrow, self.label_column)
        others = {name: tables.column_named(file.schema_arrow, name) for name in self.columns}
        table = tables.read_group(file, group, {id_, label, *others.values()})
        columns = {name: table[own] if own else pa.nulls(len(numbers)) for name, own in others.items()}
        given = id_strings(table[id_]) if id_ else [None] * len(numbers)
        ids = np.array([value or f"{name}/{row}" for row, value in zip(numbers, given, strict=True)], dtype=object)
        labels = np.full(len(ids), UNLABELLED, dtype=object)
        if label:
            is_ours = FORMAT_KEY in (file.schema_arrow.metadata or {})  # then nan is a class folder's name
            labels = (
                (table[label] if is_ours and pa.types.is_string(table[label].type) else label_strings(table[label]))
                .fill_null(UNLABELLED)
                .to_numpy()
            )
        return Batch(ids, labels, self._no_vectors(len(ids), features=False), pa.table(columns) if columns else None)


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
