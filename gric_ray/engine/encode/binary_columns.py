"""Moves large values into and out of Arrow's binary columns with as few copies as possible.

A GPU takes more than a gigabyte of pixels a second, all through one process. Arrow's own conversions copy each value
that is read, and copy a column again each time that it outgrows its buffer.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from gric_ray.data.rows import Array


def binary_column(values: Sequence[Array]) -> pa.Array:
    """Copy uint8 arrays into a `large_binary` column, one to a row."""
    offsets = np.cumsum([0, *(value.size for value in values)], dtype=np.int64)
    data = pa.allocate_buffer(offsets[-1])
    if values:
        np.concatenate([value.reshape(-1) for value in values], out=np.frombuffer(data, np.uint8))
    return pa.Array.from_buffers(pa.large_binary(), len(values), [None, pa.py_buffer(offsets), data])


def views_of(column: pa.Array | pa.ChunkedArray) -> Iterator[pa.Buffer]:
    """Yield the values of a `large_binary` column that has no nulls, as views of the column's own memory."""
    for piece in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
        if len(piece):
            _, offsets, data = piece.buffers()
            bounds = np.frombuffer(offsets, np.int64, len(piece) + 1, 8 * piece.offset).tolist()
            for start, stop in itertools.pairwise(bounds):
                yield data.slice(start, stop - start) if stop > start else pa.py_buffer(b"")
