"""Parquet files, and folders of the parts that the job writes."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from gric_ray.io import files, numpy_files

# What pyarrow raises on a file that is not whole. Storage failures are StorageError, and pass through,
# as does a want of memory.
DAMAGE = (
    pa.ArrowInvalid,
    pa.ArrowNotImplementedError,
    pa.ArrowTypeError,
    pa.ArrowKeyError,
    pa.ArrowIndexError,
    pa.ArrowCapacityError,
    OSError,
    UnicodeDecodeError,
)
SHORT = "it has fewer rows than it says"

PART = re.compile(r"part-(?:(?P<shard>[0-9a-f]{20})-)?[0-9a-f]{20}\.parquet")


def write_table(url: str, table: pa.Table) -> int:
    """Returns the file's size."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, use_dictionary=["label", "predicted_label"], write_page_checksum=True)
    data = sink.getvalue().to_pybytes()
    files.write(url, data)
    return len(data)


def read_table(url: str, columns: list[str] | None = None) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(files.read(url))).read(columns, use_threads=False)


def read_own(url: str, size: int, columns: list[str] | None = None) -> pa.Table | None:
    """A file that gric-ray wrote, or None if it is damaged. One that cannot be read just now is an error."""
    try:
        with open_parquet(url, size) as file:
            table = file.read(columns, use_threads=False)
            return table if len(table) == file.metadata.num_rows else None
    except DAMAGE as error:
        if isinstance(error, PermissionError | FileNotFoundError) or getattr(error, "errno", None):
            raise
        return None


def read_parts(folder: str, columns: list[str] | None = None) -> Iterator[pa.Table]:
    return files.map_at(folder, lambda url: read_table(url, columns), parts(folder))


@contextmanager
def open_parquet(url: str, size: int) -> Iterator[pq.ParquetFile]:
    with files.open_file(url, size) as file:
        if files.plain(url).lower().endswith(numpy_files.SUFFIXES):
            yield numpy_files.ArrayFile(file)
        else:
            yield pq.ParquetFile(file, page_checksum_verification=True, buffer_size=1 << 22, pre_buffer=False)


def read_group(file: pq.ParquetFile, group: int, columns: Iterable[str | None]) -> pa.Table:
    """Those of `columns` that are not None, of one row group. A damaged page can make pyarrow stop short silently."""
    table = file.read_row_group(group, list(filter(None, columns)), use_threads=False)
    if table.num_columns and len(table) != file.metadata.row_group(group).num_rows:
        raise pa.ArrowInvalid(SHORT)
    return table


def digest_of(contents: Iterable[object]) -> str:
    return hashlib.blake2b(repr(list(contents)).encode(), digest_size=10).hexdigest()


def part_url(folder: str, contents: Iterable[object], shard: str | None = None) -> str:
    """Named after what it holds, so that a task which runs twice writes one file."""
    return f"{folder}/part-{f'{shard}-' if shard else ''}{digest_of(contents)}.parquet"


def shard_of(url: str) -> str | None:
    match = PART.fullmatch(url.rpartition("/")[2])
    return match["shard"] if match else None


def parts(folder: str) -> dict[str, int]:
    """The URL and size of each part. Other files in the folder are not ours, and are left alone."""
    return {f"{folder}/{name}": size for name, size in sorted(files.sizes(folder).items()) if PART.fullmatch(name)}


def remove_leftovers(folder: str) -> None:
    """Delete what a killed writer left behind."""
    for name in filter(files.TEMPORARY.fullmatch, files.sizes(folder)):
        files.remove(f"{folder}/{name}")


def remove_parts(folder: str) -> None:
    remove_leftovers(folder)
    list(files.map_at(folder, files.remove, parts(folder)))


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
    return next((spelled[name] for name in (name.strip().lower() for name in names) if name in spelled), None)
