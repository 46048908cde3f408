"""Stores images' patch features, which a box audit reads several times after it has encoded each image once.

They take a byte a value, and are kept apart from the embeddings, whose rows only point to them.
"""

import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from gric_ray.data.rows import Array
from gric_ray.errors import StorageError
from gric_ray.io import tables

PATCHES_COLUMN = "patches"  # the packed features on their way to the store; then a pointer, "file name#row"

_HEADER = struct.Struct("<I")  # the number of patches


def pack(tokens: Array) -> bytes:
    """Quantise (patches, d) features. Their lengths are dropped, since only their directions are used."""
    peaks = np.maximum(np.abs(tokens).max(axis=1, keepdims=True), 1e-12)
    return _HEADER.pack(len(tokens)) + np.rint(tokens * (127 / peaks)).astype(np.int8).tobytes()


def unpack(packed: bytes) -> Array:
    """Return (patches, d) features of unit length."""
    tokens = np.frombuffer(packed, np.int8, offset=_HEADER.size).reshape(*_HEADER.unpack_from(packed), -1)
    values = tokens.astype(np.float32)
    return np.asarray(values / np.maximum(np.sqrt(np.vecdot(values, values)), 1)[:, None])


def write_patches(folder: str, key: Iterable[object], packed: pa.Array | pa.ChunkedArray) -> list[str]:
    """Write some images' features into a file that is named by `key`, and return a pointer to each."""
    url = tables.part_url(folder, key)
    tables.write_table(url, pa.table({PATCHES_COLUMN: packed}), row_group_size=1)
    return pointers_into(url, len(packed))


def pointers_into(url: str, count: int) -> list[str]:
    return [f"{url.rpartition('/')[2]}#{row}" for row in range(count)]


def file_of(pointer: str) -> str:
    return pointer.partition("#")[0]


def read_patches(folder: str, pointers: Sequence[str], sizes: Sequence[int]) -> Iterator[Array]:
    """Yield the features that each pointer leads to. `sizes` are those of their files."""
    for (name, size), same in itertools.groupby(zip(pointers, sizes, strict=True), lambda p: (file_of(p[0]), p[1])):
        try:
            with tables.open_parquet(f"{folder}/{name}", size) as file:
                for pointer, _ in same:
                    yield unpack(
                        tables.read_group(file, int(pointer.partition("#")[2]), [PATCHES_COLUMN])[0][0].as_py()
                    )
        except tables.DAMAGE_ERRORS as error:
            if getattr(error, "errno", None):
                raise
            raise StorageError(f"{folder}/{name} is damaged; delete it, and the same command makes it again") from error
