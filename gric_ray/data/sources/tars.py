"""Reads WebDataset shards, and any other tar of images."""

import gzip
import itertools
import os
import tarfile
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, cast

from gric_ray.data.sources.base import (
    Contents,
    Index,
    Item,
    Sequential,
    is_transient,
    read_bytes,
    unreadable,
)
from gric_ray.data.sources.tar_scan import TarScan
from gric_ray.data.sources.walk import File
from gric_ray.errors import BadImageError, first_line
from gric_ray.io import files

TAR_ERRORS = (tarfile.TarError, EOFError, zlib.error, OSError)
_RUN_BYTES = 8 << 20


class Tars(Sequential):
    """The source for tars. An image's label is in its sample's `.cls` or `.json`, anywhere in the tar.

    In a tar without such labels, it is the image's class folder.
    """

    name = "tar"
    suffixes = (".tar", ".tar.gz", ".tgz")

    def scan(self, file: File, wants: Callable[[Item], bool]) -> Generator[tuple[Item, Contents], None, Index]:
        scan = TarScan(file)
        try:
            with open_tar(file.url, file.size) as stream:
                for item, data in scan.run(stream, wants):
                    yield item, _check_length(data, item)
            problem = scan.damage and f"incomplete tar: {scan.damage}"
        except TAR_ERRORS as error:
            problem = _reason(error)
        return scan.index(problem)

    def is_reusable(self, index: Index) -> bool:
        """Reuse a saved index unless a transient error cut it short. A damaged tar would only fail again."""
        return not (index.incomplete and is_transient(index.items["problem"][-1].as_py()))

    def is_read_directly(self, item: Item) -> bool:
        return not is_compressed(os.fsdecode(item.url))

    def read(self, items: Sequence[Item]) -> Iterator[Contents]:
        for (url, size), group in itertools.groupby(items, lambda item: (item.url, item.file_size)):
            members = list(group)
            if is_compressed(os.fsdecode(url)):
                yield from _read_compressed(os.fsdecode(url), size, members)
                continue
            for pieces in files.threaded_map(_read_run, _coalesce(members), lambda run: sum(item.size for item in run)):
                yield from pieces


def _reason(error: Exception) -> str:
    is_damage = not isinstance(error, OSError) or isinstance(error, gzip.BadGzipFile)
    return f"incomplete tar: {first_line(error)}" if is_damage else unreadable(cast(OSError, error))


def is_compressed(url: str) -> bool:
    return files.without_query(url).lower().endswith("gz")


@contextmanager
def open_tar(url: str, size: int) -> Iterator[IO[bytes]]:
    """Open a tar as a stream of its uncompressed bytes."""
    with files.open_file(url, size, read_ahead=_RUN_BYTES) as stream:
        yield cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if is_compressed(url) else stream


def _coalesce(items: Sequence[Item]) -> list[list[Item]]:
    """Group members that lie close together, so that each group is fetched in one request."""
    runs: list[list[Item]] = []
    for item in items:
        if runs and runs[-1][-1].position < item.position <= runs[-1][0].position + _RUN_BYTES - item.size:
            runs[-1].append(item)
        else:
            runs.append([item])
    return runs


def _read_run(run: list[Item]) -> list[Contents]:
    start, stop = run[0].position, min(run[-1].position + run[-1].size, run[0].file_size)
    data = read_bytes(run[0].url, start, max(stop - start, 0))
    if isinstance(data, BadImageError):
        return [data] * len(run)
    return [_check_length(data[item.position - start : item.position - start + item.size], item) for item in run]


def _read_compressed(url: str, size: int, items: list[Item]) -> Iterator[Contents]:
    done = 0
    try:
        with open_tar(url, size) as stream:
            for item in items:
                stream.seek(item.position)
                yield _check_length(stream.read(item.size), item)
                done += 1
    except TAR_ERRORS as error:
        yield from [BadImageError(_reason(error))] * (len(items) - done)


def _check_length(data: bytes, item: Item) -> Contents:
    """Return an image's bytes, or an error if the tar ended before all of them were read."""
    return data if len(data) == item.size else BadImageError("incomplete tar: it ends inside this image")
