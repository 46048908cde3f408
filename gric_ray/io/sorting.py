"""Sorts more rows than fit in memory, through the temporary folder of this machine."""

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
    """The rows of `tables`, which share a schema, as sorted tables that are never empty.

    It holds a few times `run_bytes`, and the largest of `tables`.
    """
    runs = (run.sort_by(list(keys)) for run in gathered(tables, run_bytes))
    start = list(itertools.islice(runs, 2))
    if len(start) < 2:
        yield from start
        return
    with tempfile.TemporaryDirectory(prefix="gric-ray-") as folder:
        paths, step = (f"{folder}/{number}" for number in itertools.count()), run_bytes // _FAN_IN
        spilled = [_spill([start.pop()], next(paths), step) for _ in range(2)]
        spilled += [_spill([run], next(paths), step) for run in runs]
        while len(spilled) > _FAN_IN:
            spilled = [*spilled[_FAN_IN:], _spill(_merged(spilled[:_FAN_IN], keys), next(paths), step)]
        yield from _merged(spilled, keys)


def gathered(tables: Iterable[pa.Table], least_bytes: int) -> Iterator[pa.Table]:
    waiting, size = [], 0
    for table in filter(len, tables):
        waiting.append(table)
        if (size := size + table.nbytes) >= least_bytes:
            yield pa.concat_tables(waiting).combine_chunks()
            waiting, size = [], 0
    if waiting:
        yield pa.concat_tables(waiting).combine_chunks()


def _spill(tables: Iterable[pa.Table], path: str, batch_bytes: int) -> str:
    with contextlib.ExitStack() as stack:
        writer = None
        for table in tables:
            writer = writer or stack.enter_context(pa.ipc.new_stream(path, table.schema))
            writer.write_table(table, max(1, len(table) * batch_bytes // max(table.nbytes, 1)))
    return path


def _batches(path: str) -> Iterator[pa.Table]:
    with pa.OSFile(path) as file:
        yield from (pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(file))
    os.remove(path)


def _merged(paths: Sequence[str], keys: Keys) -> Iterator[pa.Table]:
    """Of the rows in hand, those are final that sort before every run's last: what a run still holds comes later."""
    runs = [(next(reader), reader) for reader in map(_batches, paths)]
    enough = max(len(held) for held, _ in runs) // 2 + 1
    while runs:
        rows, ends = pa.concat_tables(held for held, _ in runs), np.cumsum([len(held) for held, _ in runs])
        order = pc.sort_indices(rows, list(keys)).to_numpy().astype(np.int64)
        final = order[: np.isin(order, ends - 1).argmax() + 1]
        yield rows.take(final)
        taken = np.bincount(np.searchsorted(ends, final, side="right"), minlength=len(runs))
        going_on = []
        for (held, reader), count in zip(runs, taken, strict=True):
            rest = held.slice(count)
            if len(rest) < enough:
                rest = pa.concat_tables([rest, *itertools.islice(reader, 1)])
            if len(rest):
                going_on.append((rest, reader))
        runs = going_on
