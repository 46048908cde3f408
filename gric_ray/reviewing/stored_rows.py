"""Keeps what the page shows of each image in a temporary file, to fetch any page without scanning the whole result."""

import json
import os
import tempfile
from collections.abc import Sequence

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.reviewing.queries import Row


class StoredRows:
    """Holds a row of JSON for each image numbered from 0 to `count` − 1. They may be added in any order."""

    def __init__(self, count: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115, closed with this object
        self._starts, self._sizes = np.zeros(count, np.int64), np.zeros(count, np.int32)

    def __del__(self) -> None:
        self._file.raw.close()

    def add(self, images: Array, rows: Sequence[bytes]) -> None:
        self._sizes[images] = sizes = np.array(list(map(len, rows)), np.int32)
        self._starts[images] = self._file.tell() + np.cumsum(sizes, dtype=np.int64) - sizes
        self._file.writelines(rows)
        self._file.flush()

    def rows(self, images: Array) -> list[Row]:
        return [json.loads(os.pread(self._file.fileno(), self._sizes[one], self._starts[one])) for one in images]
