"""What a source of images is, and the listing that it produces."""

import hashlib
import itertools
import os
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, TypeVar

import pyarrow as pa

from gric_ray.errors import BadImageError
from gric_ray.sources.walk import File
from gric_ray.storage import files

T = TypeVar("T")
R = TypeVar("R")

READ_AHEAD_BYTES = 128 << 20

_ROWS_AT_ONCE = 16_384


class Item(NamedTuple):
    """One image: `size` bytes at `position` of the file at `url`, or row `position` of a Parquet file."""

    id: str
    label: str | None
    url: bytes  # a file name need not be valid UTF-8
    file_size: int
    version: str
    position: int
    size: int
    problem: str | None = None

    @classmethod
    def of(
        cls, file: File, id_: str, label: str | None, position: int, size: int, problem: str | None = None
    ) -> "Item":
        url = os.fsencode(file.url)
        return cls(printable(id_), label and printable(label), url, file.size, file.version, position, size, problem)

    @property
    def failure(self) -> BadImageError | None:
        return BadImageError(self.problem) if self.problem else None

    @property
    def stamp(self) -> int:
        """Changes with the file or the label, but not when the whole source is moved."""
        identity = repr((self.id, self.label, self.file_size, self.version)).encode()
        return int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest(), signed=True)


_TYPES = (pa.string(), pa.string(), pa.binary(), pa.int64(), pa.string(), pa.int64(), pa.int64(), pa.string())
LISTING = pa.schema([*zip(Item._fields, _TYPES, strict=True), ("stamp", pa.int64())])


def printable(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def to_table(items: Iterable[Item]) -> pa.Table:
    """A slice at a time, since an item takes several times more memory as Python objects."""
    rows = ((*item[:-1], item.problem and printable(item.problem), item.stamp) for item in items)
    pieces = []
    while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        pieces.append(pa.record_batch([list(column) for column in zip(*some, strict=True)], LISTING))
    return pa.Table.from_batches(pieces, LISTING)


def to_items(table: pa.Table) -> list[Item]:
    return [Item(*row) for row in zip(*(table[name].to_pylist() for name in Item._fields), strict=True)]


def numbered(names: Iterable[str]) -> Iterator[str]:
    """Names made unique: a repeat gets #2, #3 and so on."""
    seen: Counter[str] = Counter()
    for name in names:
        unique = name
        while seen[unique]:
            seen[name] += 1
            unique = f"{name}#{seen[name]}"
        seen[unique] += 1
        yield unique


@dataclass
class Index:
    """What a source found in some files. `names` are class names that the files give their labels."""

    items: pa.Table
    ignored: int = 0
    incomplete: list[str] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)


class UnreadableError(BadImageError):
    """The file is gone or locked. That may change, so the next run tries again."""


class Source(ABC):
    """A way of packing images. A new one is a subclass and a line in `sources.SOURCES`."""

    name: ClassVar[str]

    @abstractmethod
    def read(self, items: Sequence[Item]) -> Iterator[bytes | BadImageError]:
        """The bytes of each item in order, or why they cannot be had."""


class Shards(Source):
    """Files that each hold many images. A worker indexes each one, and the index is kept until the file changes."""

    suffixes: ClassVar[tuple[str, ...]]

    @abstractmethod
    def index(self, file: File) -> Index: ...


def read_bytes(url: bytes, position: int, size: int) -> bytes | BadImageError:
    try:
        return files.read_range(os.fsdecode(url), position, size)
    except OSError as error:
        return UnreadableError(f"cannot read: {error.strerror or type(error).__name__}")


def read_ahead(read: Callable[[T], R], work: Iterable[T], size: Callable[[T], int] = lambda _: 0) -> Iterator[R]:
    """`map(read, work)` with many requests in flight, so that a store's latency is paid once."""
    waiting: deque[tuple[Future[R], int]] = deque()
    with ThreadPoolExecutor(files.CONNECTIONS) as pool:
        for piece in work:
            waiting.append((pool.submit(read, piece), size(piece)))
            while len(waiting) > files.CONNECTIONS or sum(n for _, n in waiting) > READ_AHEAD_BYTES:
                yield waiting.popleft()[0].result()
        for future, _ in waiting:
            yield future.result()
