"""Copies a Parquet file with only some of its rows. Every column and the schema's metadata stay as they are."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from gric_ray.data.embeddings.columns import label_column
from gric_ray.data.sources.base import Item
from gric_ray.data.sources.parquet_images import class_names
from gric_ray.data.sources.walk import File
from gric_ray.io import tables
from gric_ray.results.export.same.source import SetSource, new_label, refuse_label
from gric_ray.results.export.samples import Sample, Tally

_BATCH_ROWS = 256


def require_known_labels(source: SetSource) -> None:
    """Refuse a new label that a file's label column cannot hold."""
    schemas: dict[bytes, pa.Schema] = {}
    for item, label in source.relabelled:
        if item.url not in schemas:
            with tables.open_parquet(os.fsdecode(item.url), item.file_size) as file:
                schemas[item.url] = file.schema_arrow
        _cell(source, schemas[item.url], item, label)


def copy_rows(source: SetSource, file: File, samples: Sequence[Sample], outputs: Mapping[str, IO[bytes]]) -> Tally:
    """Write each part's rows of a file to its output."""
    by_row, start, tally = {sample.item.position: sample for sample in samples}, 0, Tally()
    with tables.open_parquet(file.url, file.size) as parquet, contextlib.ExitStack() as stack:
        schema = parquet.schema_arrow
        writers = {part: stack.enter_context(pq.ParquetWriter(output, schema)) for part, output in outputs.items()}
        for group in range(parquet.num_row_groups):
            rows = range(start, start := start + parquet.metadata.row_group(group).num_rows)
            if by_row.keys().isdisjoint(rows):  # it may be a damaged one
                continue
            for batch in parquet.iter_batches(_BATCH_ROWS, [group], use_threads=False):
                here, rows = rows[: len(batch)], rows[len(batch) :]
                for part, writer in writers.items():
                    if kept := [by_row[row] for row in here if row in by_row and by_row[row].part == part]:
                        chosen = batch.take([sample.item.position - here[0] for sample in kept])
                        writer.write_batch(_relabelled(source, schema, chosen, kept))
                        tally.copied += len(kept)
    return tally


def _relabelled(source: SetSource, schema: pa.Schema, rows: pa.RecordBatch, kept: Sequence[Sample]) -> pa.RecordBatch:
    cells = {at: _cell(source, schema, one.item, label) for at, one in enumerate(kept) if (label := new_label(one))}
    if not cells:
        return rows
    field = schema.field(label_column(schema, source.label_column))
    values = [cells.get(at, value) for at, value in enumerate(rows[field.name].to_pylist())]
    return rows.set_column(schema.get_field_index(field.name), field, pa.array(values, field.type))


def _cell(source: SetSource, schema: pa.Schema, item: Item, label: str) -> object:
    """Return a new label as the file's label column stores it."""
    column, names = label_column(schema, source.label_column), class_names(schema, source.label_column)
    if column is None:
        refuse_label(item, label, "its file has no label column")
    number = label if label in names else next((n for n, name in names.items() if name == label), None)
    if names and number is None:
        refuse_label(item, label, f"the column {column} has no such class")
    kind = schema.field(column).type
    try:
        return pa.scalar(number or label).cast(getattr(kind, "value_type", kind)).as_py()
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        refuse_label(item, label, f"the column {column} holds {kind}")
