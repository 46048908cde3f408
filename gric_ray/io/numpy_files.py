"""Reads a .npy or .npz file through the interface of a Parquet file, so that the Parquet readers handle both.

Pickled objects are never loaded.
"""

import io
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import pyarrow as pa

SUFFIXES = (".npy", ".npz")
_GROUP_BYTES, _GROUP_ROWS = 256 << 20, 4096
_MAX_BANDS, _MAX_READ_BYTES = 16, 1 << 30
_DATA_NAME = re.compile(r"(?i)(?<![a-z])(images?|imgs?|x|data|embeddings?|features?)(?![a-z])")
_TARGET_NAME = re.compile(r"(?i)(?<![a-z])(labels?|y|targets?|masks?)(?![a-z])")

Shape = tuple[int, ...]


def header_of(file: IO[bytes]) -> tuple[Shape, bool, np.dtype]:
    """Read a .npy header: the array's shape, whether it is in Fortran order, and its dtype."""
    read = (
        np.lib.format.read_array_header_1_0
        if np.lib.format.read_magic(file) == (1, 0)
        else np.lib.format.read_array_header_2_0
    )
    return read(file)


def is_one_image(shape: Shape, dtype: np.dtype) -> bool:
    """Guess whether an array is a single image, rather than a stack of images or a matrix of embeddings.

    A 2-D float array counts as embeddings unless it is square. In a 3-D array, a short first or last axis is the bands.
    """
    if len(shape) == 2:
        return min(shape) >= 8 and (dtype.kind != "f" or shape[0] == shape[1])
    return len(shape) == 3 and (shape[2] <= 4 or shape[2] <= _MAX_BANDS < min(shape[:2]) or shape[0] in (1, 3))


def bands_last(values: np.ndarray) -> np.ndarray:
    """Arrange an image array as (height, width, bands)."""
    if values.ndim not in (2, 3) or not values.size:
        raise ValueError(f"an array of the shape {values.shape} is no image")
    return (
        np.moveaxis(values, 0, 2)
        if values.ndim == 3 and values.shape[0] < values.shape[2] > 4
        else np.atleast_3d(values)
    )


@dataclass(frozen=True)
class _Array:
    """One array in a NumPy file, whose rows are read on demand."""

    name: str
    shape: Shape
    is_fortran: bool
    dtype: np.dtype
    open: Callable[[], IO[bytes]]
    offset: int

    def rows(self, first: int, count: int) -> np.ndarray:
        """Read `count` rows from row `first`. An array in Fortran order has to be read whole for that."""
        if self.dtype.hasobject:
            raise pa.ArrowInvalid(f"{self.name} holds Python objects, which are not loaded")
        shape = self.shape if self.is_fortran else (count, *self.shape[1:])
        if (size := math.prod(shape) * self.dtype.itemsize) > _MAX_READ_BYTES:
            raise pa.ArrowInvalid(f"{self.name} would take {size:,} bytes at once; save it in C order, or in pieces")
        try:
            file = self.open()
            file.seek(self.offset + (0 if self.is_fortran else first * size // count))
            values = np.frombuffer(file.read(size), self.dtype).reshape(shape, order="F" if self.is_fortran else "C")
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise pa.ArrowInvalid(f"{self.name} is cut short or damaged") from error
        return values[first : first + count] if self.is_fortran else values


class ArrayFile:
    """A NumPy file with the parts of `pq.ParquetFile`'s interface that gric-ray uses.

    Its columns are `image` (each value the bytes of a .npy file) or `embedding`; a .npz may add `label` and `id`. A
    .npz may hold several data arrays, such as train_images and test_images. Each takes the labels with the matching
    name.
    """

    def __init__(self, file: IO[bytes]) -> None:
        try:
            arrays = list(_arrays(file))
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
            raise pa.ArrowInvalid(f"not a NumPy file: {error}") from error
        data = [
            a
            for a in arrays
            if len(a.shape) in (2, 3, 4) and a.shape[-1] > 1 - (len(a.shape) > 2) and not _TARGET_NAME.search(a.name)
        ]
        data = [a for a in data if _DATA_NAME.search(a.name)] or data[:1]
        data = [
            a
            for a in data
            if len(a.shape) == len(data[0].shape) and (len(a.shape) > 2 or a.shape[1] == data[0].shape[1])
        ]
        self._groups: list[tuple[dict[str, _Array], int, int]] = []
        fields: dict[str, pa.DataType] = {}
        for array in data:
            is_single_image = is_one_image(array.shape, array.dtype) and not re.search(
                "(?i)embedding|feature", array.name
            )
            columns = {"image" if is_single_image or len(array.shape) > 2 else "embedding": array}
            if is_single_image:
                columns["image"] = replace(array, shape=(1, *array.shape))
            else:
                columns |= _labels_and_ids(array, arrays, len(data) == 1)
            count, row_bytes = next(iter(columns.values())).shape[0], math.prod(array.shape[1:]) * array.dtype.itemsize
            step = max(min(_GROUP_ROWS, _GROUP_BYTES // max(row_bytes, 1)), 1)
            self._groups += [(columns, first, min(step, count - first)) for first in range(0, min(count, 10**9), step)]
            types = {"image": pa.large_binary(), "embedding": pa.list_(pa.float32(), array.shape[-1])}
            fields |= {name: types.get(name, pa.string()) for name in columns}
        self.schema_arrow, self.num_row_groups = pa.schema(fields), len(self._groups)
        self.metadata = SimpleNamespace(
            num_rows=sum(count for *_, count in self._groups),
            row_group=lambda group: SimpleNamespace(num_rows=self._groups[group][2]),
        )

    def read_row_group(self, group: int, columns: Sequence[str], **_: Any) -> pa.Table:
        arrays, first, count = self._groups[group]
        cells = {
            name: _column(name, arrays[name].rows(first, count)) if name in arrays else pa.nulls(count, pa.string())
            for name in columns
        }
        return pa.table(cells)

    def iter_batches(
        self, size: int, groups: Sequence[int], columns: Sequence[str], **_: Any
    ) -> Iterator[pa.RecordBatch]:
        return (batch for group in groups for batch in self.read_row_group(group, columns).to_batches(size))

    def read(self, columns: Sequence[str], **_: Any) -> pa.Table:
        return pa.concat_tables(self.read_row_group(group, columns) for group in range(self.num_row_groups))


def _arrays(file: IO[bytes]) -> Iterator[_Array]:
    openers: dict[str, Callable[[], IO[bytes]]] = {"the array": lambda: file}
    if file.read(2) == b"PK":
        archive = zipfile.ZipFile(file)
        packed = (i for i in archive.infolist() if i.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED))
        openers = {info.filename.removesuffix(".npy"): partial(archive.open, info) for info in packed}
    file.seek(0)
    for name, opener in openers.items():
        yield _Array(name, *header_of(stream := opener()), opener, stream.tell())


def _labels_and_ids(data: _Array, arrays: Sequence[_Array], is_only_data: bool) -> dict[str, _Array]:
    """Find the label and id arrays that belong to a data array, by their names and lengths."""
    same_length = {a.name.lower(): a for a in arrays if a.shape in ((data.shape[0],), (data.shape[0], 1))}
    found = {}
    for column, words in {
        "label": ("labels", "label", "y", "targets", "target"),
        "id": ("ids", "id", "paths", "names"),
    }.items():
        names = [_DATA_NAME.sub(word, data.name.lower()) for word in words] + [
            *words,
            *["arr_1"] * (column == "label"),
        ] * is_only_data
        if name := next((name for name in names if name in same_length), None):
            found[column] = same_length[name]
    return found


def _column(name: str, values: np.ndarray) -> pa.Array:
    """Convert rows of an array to the Arrow column called `name`."""
    if name == "embedding":
        with np.errstate(over="ignore"):
            return pa.FixedSizeListArray.from_arrays(values.astype(np.float32).ravel(), values.shape[1])
    if name != "image":
        return pa.array(values.ravel().tolist(), from_pandas=True).cast(pa.string())
    files = [io.BytesIO() for _ in values]
    for file, image in zip(files, values, strict=True):
        np.save(file, image, allow_pickle=False)
    return pa.array([file.getvalue() for file in files], pa.large_binary())
