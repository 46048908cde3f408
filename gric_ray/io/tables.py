"""Reads and writes Parquet files, and the folders of part files (part-*.parquet) that a job produces."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from gric_ray.io import files, numpy_files

# What pyarrow raises on a damaged or truncated file. StorageError and MemoryError are left out on purpose:
# they say nothing about the file.
DAMAGE_ERRORS = (
    pa.ArrowInvalid,
    pa.ArrowNotImplementedError,
    pa.ArrowTypeError,
    pa.ArrowKeyError,
    pa.ArrowIndexError,
    pa.ArrowCapacityError,
    OSError,
    UnicodeDecodeError,
)
TRUNCATED_REASON = "it has fewer rows than it says"

PART = re.compile(r"part-(?:(?P<shard>[0-9a-f]{20})-)?[0-9a-f]{20}\.parquet")


def write_table(url: str, table: pa.Table, row_group_size: int | None = None) -> int:
    """Write a table as Parquet, atomically and with page checksums. Returns the file's size."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, row_group_size, use_dictionary=["label", "predicted_label"], write_page_checksum=True)
    data = sink.getvalue().to_pybytes()
    files.write(url, data)
    return len(data)


def read_table(url: str, columns: list[str] | None = None) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(files.read(url))).read(columns, use_threads=False)


def read_unless_damaged(url: str, size: int, columns: list[str] | None = None) -> pa.Table | None:
    """Read a Parquet file that gric-ray wrote, or return None if it is damaged. A storage failure raises."""
    try:
        with open_parquet(url, size) as file:
            table = file.read(columns, use_threads=False)
            return table if len(table) == file.metadata.num_rows else None
    except DAMAGE_ERRORS as error:
        if isinstance(error, PermissionError | FileNotFoundError) or getattr(error, "errno", None):
            raise
        return None


def read_parts(folder: str, columns: list[str] | None = None) -> Iterator[pa.Table]:
    """Read each part file in `folder`, in the order of their names."""
    return files.map_requests(folder, lambda url: read_table(url, columns), parts(folder))


@contextmanager
def open_parquet(url: str, size: int) -> Iterator[pq.ParquetFile]:
    """Open a Parquet file, or a NumPy file behind the same interface, without reading its rows."""
    with files.open_file(url, size) as file:
        if files.without_query(url).lower().endswith(numpy_files.SUFFIXES):
            yield numpy_files.ArrayFile(file)
        else:
            yield pq.ParquetFile(file, page_checksum_verification=True, buffer_size=1 << 22, pre_buffer=False)


def read_group(file: pq.ParquetFile, group: int, columns: Iterable[str | None]) -> pa.Table:
    """Read one row group, skipping any of `columns` that is None.

    The row count is checked, because a damaged page can make pyarrow stop early without an error.
    """
    table = file.read_row_group(group, list(filter(None, columns)), use_threads=False)
    if table.num_columns and len(table) != file.metadata.row_group(group).num_rows:
        raise pa.ArrowInvalid(TRUNCATED_REASON)
    return table


def read_batches(
    file: pq.ParquetFile, group: int, columns: Iterable[str | None], size: int
) -> Iterator[pa.RecordBatch]:
    """Do the same in batches of `size` rows, since a row group can have a million. With no columns, they are empty."""
    names, rows = list(filter(None, columns)), file.metadata.row_group(group).num_rows
    batches = iter(file.iter_batches(size, [group], names, use_threads=False))
    for start in range(0, rows, size):
        batch = next(batches, None) if names else pa.record_batch({})
        if batch is None or (names and len(batch) != min(size, rows - start)):
            raise pa.ArrowInvalid(TRUNCATED_REASON)
        yield batch


def digest_of(contents: Iterable[object]) -> str:
    """Hash the `repr` of some values to 20 hexadecimal digits. Stored file names depend on it."""
    return hashlib.blake2b(repr(list(contents)).encode(), digest_size=10).hexdigest()


def part_url(folder: str, contents: Iterable[object], shard: str | None = None) -> str:
    """Name a part file by a hash of its contents, so that a task which runs twice writes the same file."""
    return f"{folder}/part-{f'{shard}-' if shard else ''}{digest_of(contents)}.parquet"


def shard_of(url: str) -> str | None:
    """Return the shard key in a part file's name, if it has one."""
    match = PART.fullmatch(url.rpartition("/")[2])
    return match["shard"] if match else None


def parts(folder: str) -> dict[str, int]:
    """List the URL and size of each part file in `folder`. Other files there are the user's, and are left out."""
    return {f"{folder}/{name}": size for name, size in sorted(files.sizes(folder).items()) if PART.fullmatch(name)}


def remove_leftovers(folder: str) -> None:
    """Delete the temporary files that a killed writer left behind."""
    for name in filter(files.TEMPORARY.fullmatch, files.sizes(folder)):
        files.remove(f"{folder}/{name}")


def remove_parts(folder: str) -> None:
    """Delete the part files and temporary files in `folder`, and nothing else."""
    remove_leftovers(folder)
    list(files.map_requests(folder, files.remove, parts(folder)))


def to_bytes(table: pa.Table) -> pa.Buffer:
    """Serialise a table as an Arrow IPC stream."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def from_bytes(buffer: pa.Buffer) -> pa.Table:
    return pa.ipc.open_stream(buffer).read_all()


def column_named(schema: pa.Schema, *names: str) -> str | None:
    """Find the first of `names` that the schema has, ignoring case, and return it as the schema spells it."""
    spelled = {name.strip().lower(): name for name in reversed(schema.names)}
    return next((spelled[name] for name in (name.strip().lower() for name in names) if name in spelled), None)
