"""What a source of images is, and the listing that it produces."""

import hashlib
import itertools
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, cast

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.decoding.decode import Box
from gric_ray.data.embeddings.columns import FINGERPRINT
from gric_ray.data.rows import UNLABELLED
from gric_ray.data.sources.walk import File
from gric_ray.errors import BadImageError, StorageError
from gric_ray.io import files

UNREADABLE = "cannot read"
BOX = "\0box "
CELLS = "cells"  # a listing may have this column too: what else the source says of each image, as JSON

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
    def box(self) -> Box | None:
        """Of a crop. It is part of the version, so that a box that moves is encoded again."""
        _, found, shares = self.version.partition(BOX)
        return cast(Box, tuple(map(float, shares.split(",")))) if found else None

    @property
    def fingerprint(self) -> int:
        """Changes with the file or the label, but not when the whole source is moved."""
        identity = repr((self.id, self.label, self.file_size, self.version)).encode()
        return int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest(), signed=True)


_TYPES = (pa.string(), pa.string(), pa.binary(), pa.int64(), pa.string(), pa.int64(), pa.int64(), pa.string())
LISTING = pa.schema([*zip(Item._fields, _TYPES, strict=True), (FINGERPRINT, pa.int64())])


def printable(name: str) -> str:
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def to_table(items: Iterable[Item]) -> pa.Table:
    """A slice at a time, since an item takes several times more memory as Python objects."""
    rows = ((*item[:-1], item.problem and printable(item.problem), item.fingerprint) for item in items)
    pieces = []
    while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        pieces.append(pa.record_batch([list(column) for column in zip(*some, strict=True)], LISTING))
    return pa.Table.from_batches(pieces, LISTING)


def to_items(table: pa.Table) -> list[Item]:
    return [Item(*row) for row in zip(*(table[name].to_pylist() for name in Item._fields), strict=True)]


class Numbering:
    """Makes names unique: a repeat gets #2, #3 and so on."""

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()

    def __call__(self, name: str) -> str:
        unique = name
        while self._seen[unique]:
            self._seen[name] += 1
            unique = f"{name}#{self._seen[name]}"
        self._seen[unique] += 1
        return unique


@dataclass(frozen=True)
class LabelCounts:
    """What some shards hold, in numbers. `names` are class names that the files give their labels."""

    labels: Counter[str] = field(default_factory=Counter)
    ignored: int = 0
    incomplete: tuple[str, ...] = ()
    names: dict[str, str] = field(default_factory=dict)

    @property
    def images(self) -> int:
        return self.labels.total()

    def __add__(self, other: "LabelCounts") -> "LabelCounts":
        incomplete = self.incomplete + tuple(name for name in other.incomplete if name not in self.incomplete[-1:])
        return LabelCounts(
            self.labels + other.labels, self.ignored + other.ignored, incomplete, self.names | other.names
        )


@dataclass(frozen=True)
class Index:
    """One shard's listing. `continues` if the next shard is of the same file."""

    items: pa.Table
    ignored: int = 0
    incomplete: Sequence[str] = ()
    names: dict[str, str] = field(default_factory=dict)
    continues: bool = False

    @property
    def label_counts(self) -> LabelCounts:
        counts = pc.value_counts(self.items["label"].fill_null(UNLABELLED)).to_pylist()
        labels = Counter({row["values"]: row["counts"] for row in counts})
        return LabelCounts(labels, self.ignored, tuple(self.incomplete), self.names)


@dataclass(frozen=True, slots=True)
class Shard:
    """The unit of work: a stretch of loose files, a tar, or some row groups. Its `key` changes with what it holds.

    `unlisted` is the file of a shard that has no saved index yet.
    """

    key: str
    unlisted: File | None = None


Contents = bytes | BadImageError


class Source(ABC):
    """A way of packing images. A new one is a subclass and a line in `sources.kinds.SOURCES`."""

    name: ClassVar[str]

    @abstractmethod
    def read(self, items: Sequence[Item]) -> Iterator[Contents]:
        """The bytes of each item in order, or why they cannot be had."""


class Container(Source):
    """Files that each hold many images. A file's indexes are kept until it changes."""

    suffixes: ClassVar[tuple[str, ...]]
    ids_may_repeat: ClassVar[bool] = False  # from one file to another

    @abstractmethod
    def indexes(self, file: File) -> Iterator[Index]:
        """One for each shard of the file."""

    def stands(self, index: Index) -> bool:
        """Whether a saved index may be used again. What kept its file from being read whole may have passed."""
        return not index.incomplete


class Sequential(Container):
    """A container with no table of contents. It is one shard, and is listed as it is read."""

    @abstractmethod
    def scan(self, file: File, wants: Callable[[Item], bool]) -> Generator[tuple[Item, Contents], None, Index]:
        """Yields the images that are wanted, as yet without labels. It may leave some for `read`."""

    def indexes(self, file: File) -> Iterator[Index]:
        try:
            next(self.scan(file, lambda _: False))
        except StopIteration as end:
            yield end.value


def read_bytes(url: bytes, position: int, size: int) -> Contents:
    try:
        return files.read_range(os.fsdecode(url), position, size)
    except OSError as error:
        return BadImageError(unreadable(error))
    except StorageError as error:
        if not files.is_web(os.fsdecode(url)):  # there each image may have a server of its own
            raise
        return BadImageError(f"{UNREADABLE}: {error}")


def unreadable(error: OSError) -> str:
    return f"{UNREADABLE}: {error.strerror or type(error).__name__}"


def is_transient(reason: str | None) -> bool:
    """The file is gone or locked. That may change, so the next run tries again."""
    return reason is not None and reason.startswith(UNREADABLE)
