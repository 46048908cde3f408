"""Parquet files, and folders of the parts that the job writes."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from gric_ray.storage import files

# What pyarrow raises on a file that is not whole. Storage failures are StorageError, and pass through.
DAMAGE = (pa.ArrowException, OSError, UnicodeDecodeError)
SHORT = "it has fewer rows than it says"

_PART = re.compile(r"part-[0-9a-f]{20}\.parquet")


def write_table(url: str, table: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, use_dictionary=["label", "predicted_label"], write_page_checksum=True)
    files.write(url, sink.getvalue().to_pybytes())


def read_table(url: str, columns: list[str] | None = None) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(files.read(url))).read(columns)


@contextmanager
def open_parquet(url: str, size: int) -> Iterator[pq.ParquetFile]:
    with files.open_file(url, size) as file:
        yield pq.ParquetFile(file, page_checksum_verification=True, buffer_size=1 << 22, pre_buffer=False)


def read_group(file: pq.ParquetFile, group: int, columns: Iterable[str | None]) -> pa.Table:
    """Those of `columns` that are not None, of one row group. A damaged page can make pyarrow stop short silently."""
    table = file.read_row_group(group, list(filter(None, columns)), use_threads=False)
    if table.num_columns and len(table) != file.metadata.row_group(group).num_rows:
        raise pa.ArrowInvalid(SHORT)
    return table


def part_url(folder: str, contents: Iterable[object]) -> str:
    """Named after what it holds, so that a task which runs twice writes one file."""
    return f"{folder}/part-{hashlib.blake2b(repr(list(contents)).encode(), digest_size=10).hexdigest()}.parquet"


def parts(folder: str) -> dict[str, int]:
    """The URL and size of each part. Other files in the folder are not ours, and are left alone."""
    return {f"{folder}/{name}": size for name, size in sorted(files.sizes(folder).items()) if _PART.fullmatch(name)}


def remove_leftovers(folder: str) -> None:
    """Delete what a killed writer left behind."""
    for name in filter(files.TEMPORARY.fullmatch, files.sizes(folder)):
        files.remove(f"{folder}/{name}")


def remove_parts(folder: str) -> None:
    remove_leftovers(folder)
    for url in parts(folder):
        files.remove(url)


def to_bytes(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def from_bytes(buffer: pa.Buffer) -> pa.Table:
    return pa.ipc.open_stream(buffer).read_all()


def column_named(schema: pa.Schema, *names: str) -> str | None:
    """The first of `names` that the schema has, in any letter case."""
    spelled = {name.strip().lower(): name for name in reversed(schema.names)}
    return next((spelled[name] for name in names if name in spelled), None)
