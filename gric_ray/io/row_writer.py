"""Writes rows for people and their scripts: Parquet, CSV, or one path a line."""

import csv
import io
import itertools
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gric_ray.errors import InputError
from gric_ray.io import files
from gric_ray.io.sorting import RUN_BYTES, coalesce_tables

_ROWS_AT_ONCE = 4096
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_list(pieces: Iterable[pa.Table], to: str | os.PathLike[str]) -> int:
    """Write rows in the format that the name `to` asks for, and return their number. The first piece may be empty."""
    url, rows, pieces = files.normalise_path(to), 0, iter(pieces)
    first = next(pieces)
    with files.writing(url) as file, ExitStack() as stack:
        write: Callable[[pa.Table], object] = partial(write_lines, file)
        if url.lower().endswith(".parquet"):
            write = stack.enter_context(pq.ParquetWriter(file, first.schema, write_page_checksum=True)).write_table
        elif url.lower().endswith(".csv"):
            file.write("".encode("utf-8-sig") + _csv([first.column_names]))
            write = partial(_write_csv, file)
        for table in coalesce_tables(itertools.chain([first], pieces), RUN_BYTES):
            write(table)
            rows += len(table)
    return rows


def write_lines(file: BinaryIO, table: pa.Table) -> None:
    """Write each row's path on a line."""
    # A script that deletes what is listed would take the two halves of such a name for two files.
    if len(broken := table["path"].filter(pc.match_substring_regex(table["path"], "[\n\r]"))):
        raise InputError(f"{broken[0].as_py()!r} has a line break in its name; export to a .csv or .parquet file")
    for batch in table.to_batches(_ROWS_AT_ONCE):
        file.write(b"".join(files.name_on_disk(path) + b"\n" for path in batch["path"].to_pylist()))


def unguarded(cell: str) -> str:
    """Remove the apostrophe that our CSV files put before text that looks like a formula."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS) else cell


def _write_csv(file: BinaryIO, table: pa.Table) -> None:
    for batch in table.to_batches(_ROWS_AT_ONCE):
        columns = batch.to_pydict()
        if "path" in columns:
            columns["path"] = [files.name_on_disk(path).decode(errors="surrogateescape") for path in columns["path"]]
        file.write(_csv(zip(*columns.values(), strict=True)))


def _csv(rows: Iterable[Iterable[Any]]) -> bytes:
    """Encode rows as CSV. Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def guarded(cell: Any) -> Any:
        cell = " ".join(map(str, cell)) if isinstance(cell, list) else cell
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell

    text = io.StringIO()
    csv.writer(text).writerows(map(guarded, row) for row in rows)
    return text.getvalue().encode(errors="surrogateescape")
