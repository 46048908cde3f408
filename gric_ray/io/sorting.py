"""Sorts more rows than fit in memory, with an external merge sort in this machine's temporary folder.

DuckDB is not used: at its smallest workable memory limit it needs about 70 MB more, which an export cannot spare, and
it adds over 0.1 s and 40 MB to a first sort however small.
"""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Keys = Sequence[tuple[str, str]]  # a column, and "ascending" or "descending"

RUN_BYTES = 2 << 20
_FAN_IN = 16


def external_sort(tables: Iterable[pa.Table], keys: Keys, *, run_bytes: int = RUN_BYTES) -> Iterator[pa.Table]:
    """Sort the rows of `tables`, which share a schema, and yield them as non-empty tables.

    Memory use is a few times `run_bytes`, plus the largest input table. Input that fits in one run never touches the
    disk.
    """
    runs = (run.sort_by(list(keys)) for run in coalesce_tables(tables, run_bytes))
    start = list(itertools.islice(runs, 2))
    if len(start) < 2:
        yield from start
        return
    with tempfile.TemporaryDirectory(prefix="gric-ray-") as folder:
        paths, step = (f"{folder}/{number}" for number in itertools.count()), run_bytes // _FAN_IN
        spilled = [_spill([start.pop()], next(paths), step) for _ in range(2)]
        spilled += [_spill([run], next(paths), step) for run in runs]
        while len(spilled) > _FAN_IN:
            spilled = [*spilled[_FAN_IN:], _spill(_merge_runs(spilled[:_FAN_IN], keys), next(paths), step)]
        yield from _merge_runs(spilled, keys)


def coalesce_tables(tables: Iterable[pa.Table], least_bytes: int) -> Iterator[pa.Table]:
    """Concatenate consecutive tables into tables of at least `least_bytes`. The last may be smaller."""
    waiting, size = [], 0
    for table in filter(len, tables):
        waiting.append(table)
        if (size := size + table.nbytes) >= least_bytes:
            yield pa.concat_tables(waiting).combine_chunks()
            waiting, size = [], 0
    if waiting:
        yield pa.concat_tables(waiting).combine_chunks()


def _spill(tables: Iterable[pa.Table], path: str, batch_bytes: int) -> str:
    """Write a sorted run to an Arrow file, in batches of about `batch_bytes`."""
    with contextlib.ExitStack() as stack:
        writer = None
        for table in tables:
            writer = writer or stack.enter_context(pa.ipc.new_stream(path, table.schema))
            writer.write_table(table, max(1, len(table) * batch_bytes // max(table.nbytes, 1)))
    return path


def _read_run(path: str) -> Iterator[pa.Table]:
    """Read a spilled run back batch by batch, then delete its file."""
    with pa.OSFile(path) as file:
        yield from (pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(file))
    os.remove(path)


def _merge_runs(paths: Sequence[str], keys: Keys) -> Iterator[pa.Table]:
    """Merge sorted runs, with about one batch of each in memory.

    Each round yields the buffered rows up to the earliest last row of any buffer, since every unread row sorts after
    that.
    """
    runs = [(next(reader), reader) for reader in map(_read_run, paths)]
    refill_below = max(len(buffer) for buffer, _ in runs) // 2 + 1
    while runs:
        rows, ends = pa.concat_tables(buffer for buffer, _ in runs), np.cumsum([len(buffer) for buffer, _ in runs])
        order = pc.sort_indices(rows, list(keys)).to_numpy().astype(np.int64)
        final = order[: np.isin(order, ends - 1).argmax() + 1]
        yield rows.take(final)
        taken = np.bincount(np.searchsorted(ends, final, side="right"), minlength=len(runs))
        unfinished = []
        for (buffer, reader), count in zip(runs, taken, strict=True):
            rest = buffer.slice(count)
            if len(rest) < refill_below:
                rest = pa.concat_tables([rest, *itertools.islice(reader, 1)])
            if len(rest):
                unfinished.append((rest, reader))
        runs = unfinished
