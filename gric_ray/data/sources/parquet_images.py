"""Reads images from Parquet files: a binary column, or Hugging Face's {bytes, path} struct."""

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gric_ray.data.embeddings.columns import hub_features, id_strings, label_column, label_strings
from gric_ray.data.exclusion import is_excluded
from gric_ray.data.sources.base import UNREADABLE, Container, Index, Item, Skipped, UniqueNames, printable, to_table
from gric_ray.data.sources.file_ranges import TARGET_SHARD_FILES
from gric_ray.data.sources.walk import File
from gric_ray.errors import BadImageError, first_line
from gric_ray.io import numpy_files, tables

_USUAL_NAMES = ("image", "img", "jpg", "jpeg", "png", "webp", "bytes", "data")


def image_column(schema: pa.Schema) -> str | None:
    """Find the column of images: the one with a usual name, else the only one that holds bytes."""
    binary = pa.schema(field for field in schema if _holds_bytes(field.type))
    return tables.column_named(binary, *_USUAL_NAMES) or (binary.names[0] if len(binary) == 1 else None)


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def class_names(schema: pa.Schema, column: str | None) -> dict[str, str]:
    """Read the class names that Hugging Face's `datasets` stores for integer labels."""
    try:
        return {str(n): name for n, name in enumerate(hub_features(schema)[label_column(schema, column)]["names"])}
    except (TypeError, KeyError, ValueError):
        return {}


class ParquetImages(Container):
    """The source for Parquet files of images.

    An image's id comes from the `id` column. Without one, it is the file's name followed by the image's path or row
    number.
    """

    name = "parquet"
    suffixes: ClassVar[tuple[str, ...]] = (".parquet",)
    ids_may_repeat = True

    def indexes(self, file: File) -> Iterator[Index]:
        """List the file's ids, paths and labels, without reading any image."""
        try:
            with tables.open_parquet(file.url, file.size) as parquet:
                yield from self._indexes(file, parquet)
        except tables.DAMAGE_ERRORS as error:
            item = Item.of(file, file.name, None, 0, 0, f"damaged Parquet file: {first_line(error)}")
            yield Index(to_table([item]), incomplete=[item.id])

    def _indexes(self, file: File, parquet: pq.ParquetFile) -> Iterator[Index]:
        schema = parquet.schema_arrow
        image = image_column(schema)
        if image is None:
            yield Index(to_table([Item.of(file, file.name, None, 0, 0, f"no image column: it has {schema.names}")]))
            return
        unique, numbers, items = UniqueNames(), itertools.count(), list[Item]()
        excluded = 0

        def index(*, continues: bool) -> Index:
            incomplete = [printable(file.name)] if any(item.problem for item in items) else []
            names = class_names(schema, file.label_column)
            return Index(to_table(items), excluded, incomplete, names, continues, Skipped(excluded))

        for group in range(parquet.num_row_groups):
            if len(items) >= TARGET_SHARD_FILES:
                yield index(continues=True)
                items, excluded = [], 0
            for row, number in zip(_describe_rows(parquet, group, image, file.label_column), numbers, strict=False):
                fallback = unique(f"{file.name}/{row.path}") if row.path else f"{file.name}/{number}"
                if any(is_excluded(name, file.exclude) for name in (row.id, fallback) if name):
                    excluded += 1
                else:
                    items.append(Item.of(file, row.id or fallback, row.label, number, 0, row.problem))
        yield index(continues=False)

    def is_read_directly(self, item: Item) -> bool:
        return False

    def read(self, items: Sequence[Item]) -> Iterator[bytes | BadImageError]:
        for (url, size), group in itertools.groupby(items, lambda item: (item.url, item.file_size)):
            rows, done = [item.position for item in group], 0
            try:
                with tables.open_parquet(os.fsdecode(url), size) as parquet:
                    for data in _read_rows(parquet, rows):
                        yield data
                        done += 1
            except tables.DAMAGE_ERRORS as error:
                yield from [BadImageError(f"{UNREADABLE}: {first_line(error)}")] * (len(rows) - done)


class Arrays(ParquetImages):
    """The source for NumPy files of images, which are read through the Parquet interface."""

    name = "arrays"
    suffixes = numpy_files.SUFFIXES


class _Row(NamedTuple):
    id: str | None = None
    path: str | None = None
    label: str | None = None
    problem: str | None = None


def _describe_rows(parquet: pq.ParquetFile, group: int, image: str, labels: str | None) -> list[_Row]:
    """Read the ids, paths and labels of one row group. If they are damaged, only this row group is lost."""
    schema, count = parquet.schema_arrow, parquet.metadata.row_group(group).num_rows
    kind = schema.field(image).type
    nested = pa.types.is_struct(kind) and kind.get_field_index("path") >= 0
    path = f"{image}.path" if nested else tables.column_named(schema, "path", "file_name", "filename")

    def column(name: str | None) -> pa.ChunkedArray:
        return tables.read_group(parquet, group, [name]).flatten().column(0) if name else pa.nulls(count)

    try:
        ids, paths = id_strings(column(tables.column_named(schema, "id"))), id_strings(column(path))
        return list(map(_Row, ids, paths, label_strings(column(label_column(schema, labels))).to_pylist()))
    except tables.DAMAGE_ERRORS as error:
        return [_Row(problem=f"damaged Parquet file: {first_line(error)}")] * count


def _read_rows(parquet: pq.ParquetFile, rows: list[int]) -> Iterator[bytes | BadImageError]:
    """Read the images at the ascending row numbers `rows`. Damage loses only the rest of its row group."""
    starts = np.cumsum([0, *(parquet.metadata.row_group(g).num_rows for g in range(parquet.num_row_groups))])
    image = image_column(parquet.schema_arrow)
    for group, inside in itertools.groupby(rows, lambda row: int(np.searchsorted(starts, row, side="right")) - 1):
        wanted, first = list(inside)[::-1], int(starts[group])
        try:
            for batch in parquet.iter_batches(64, [group], [image], use_threads=False):
                while wanted and wanted[-1] < first + len(batch):
                    value = batch.column(0)[wanted.pop() - first].as_py()
                    data = value["bytes"] if isinstance(value, dict) else value
                    yield BadImageError("the row holds no image bytes") if data is None else data
                first += len(batch)
                if not wanted:
                    break
            reason = tables.TRUNCATED_REASON
        except tables.DAMAGE_ERRORS as error:
            reason = first_line(error)
        yield from [BadImageError(f"damaged Parquet file: {reason}")] * len(wanted)
