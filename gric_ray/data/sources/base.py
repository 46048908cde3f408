"""Defines the interface of an image source, and the listing that it makes: a table with one row per image."""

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
from gric_ray.data.sources.side_files import SideFile
from gric_ray.data.sources.walk import File
from gric_ray.errors import BadImageError, StorageError
from gric_ray.io import files

UNREADABLE = "cannot read"
BOX = "\0box "  # in an item's version, separates the file's version from the box to crop
METADATA_COLUMN = "cells"  # an optional column of a listing: each image's other metadata, as JSON
MASKS_COLUMN = "masks"  # an optional column of an archive's listing: each image's masks, as a list of `ITEM`

_BATCH_ROWS = 16_384


class Item(NamedTuple):
    """One listed image: `size` bytes at `position` of the file at `url`, or row `position` of a Parquet file.

    `problem` says why the image cannot be used, if that is known from the listing alone.
    """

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
        """The box to crop, if any. It is stored in `version`, so that the crop is encoded again if the box moves."""
        _, found, fractions = self.version.partition(BOX)
        return cast(Box, tuple(map(float, fractions.split(",")))) if found else None

    @property
    def fingerprint(self) -> int:
        """A hash that changes with the file or its label, but not when the whole source is moved."""
        identity = repr((self.id, self.label, self.file_size, self.version)).encode()
        return int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest(), signed=True)


_TYPES = (pa.string(), pa.string(), pa.binary(), pa.int64(), pa.string(), pa.int64(), pa.int64(), pa.string())
ITEM = pa.struct(list(zip(Item._fields, _TYPES, strict=True)))
LISTING = pa.schema([*ITEM, (FINGERPRINT, pa.int64())])


def printable(name: str) -> str:
    """Make a file name valid UTF-8, by writing its undecodable bytes as escapes."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def to_table(items: Iterable[Item]) -> pa.Table:
    """Convert items to a listing table, in slices, since items take several times more memory as Python objects."""
    rows = ((*item[:-1], item.problem and printable(item.problem), item.fingerprint) for item in items)
    pieces = []
    while batch := list(itertools.islice(rows, _BATCH_ROWS)):
        pieces.append(pa.record_batch([list(column) for column in zip(*batch, strict=True)], LISTING))
    return pa.Table.from_batches(pieces, LISTING)


def to_items(table: pa.Table) -> list[Item]:
    return [Item(*row) for row in zip(*(table[name].to_pylist() for name in Item._fields), strict=True)]


class UniqueNames:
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
class Skipped:
    """Counts what a source holds that is left out on purpose: whatever --exclude matches, and masks."""

    excluded: int = 0
    excluded_containers: int = 0  # whole files, whose images were not counted
    masks: int = 0
    first_mask: str | None = None
    mask_rules: frozenset[SideFile] = frozenset()  # where the masks of loose files lie

    def __add__(self, other: "Skipped") -> "Skipped":
        return Skipped(
            self.excluded + other.excluded,
            self.excluded_containers + other.excluded_containers,
            self.masks + other.masks,
            self.first_mask or other.first_mask,
            self.mask_rules | other.mask_rules,
        )


@dataclass(frozen=True)
class LabelCounts:
    """Counts of the images per label in some shards, and of the files that were ignored.

    `incomplete` names the files that could not be read in full. `names` are the class names that the files give their
    labels. `skipped` describes some of the ignored members of containers.
    """

    labels: Counter[str] = field(default_factory=Counter)
    ignored: int = 0
    incomplete: tuple[str, ...] = ()
    names: dict[str, str] = field(default_factory=dict)
    skipped: Skipped = field(default_factory=Skipped)

    @property
    def images(self) -> int:
        return self.labels.total()

    def __add__(self, other: "LabelCounts") -> "LabelCounts":
        incomplete = self.incomplete + tuple(name for name in other.incomplete if name not in self.incomplete[-1:])
        names, skipped = self.names | other.names, self.skipped + other.skipped
        return LabelCounts(self.labels + other.labels, self.ignored + other.ignored, incomplete, names, skipped)


@dataclass(frozen=True)
class Index:
    """The listing of one shard. `continues` means that the next shard comes from the same file."""

    items: pa.Table
    ignored: int = 0
    incomplete: Sequence[str] = ()
    names: dict[str, str] = field(default_factory=dict)
    continues: bool = False
    skipped: Skipped = field(default_factory=Skipped)

    @property
    def label_counts(self) -> LabelCounts:
        counts = pc.value_counts(self.items["label"].fill_null(UNLABELLED)).to_pylist()
        labels = Counter({row["values"]: row["counts"] for row in counts})
        return LabelCounts(labels, self.ignored, tuple(self.incomplete), self.names, self.skipped)


@dataclass(frozen=True, slots=True)
class Shard:
    """The unit of work: a range of loose files, a tar, or some row groups. Its `key` changes with its contents.

    `unlisted` is the shard's file, if no index has been saved for it yet.
    """

    key: str
    unlisted: File | None = None


Contents = bytes | BadImageError


class Source(ABC):
    """A format in which images are stored. To add one, subclass this and add it to `kinds.SOURCES`."""

    name: ClassVar[str]

    @abstractmethod
    def read(self, items: Sequence[Item]) -> Iterator[Contents]:
        """Yield the bytes of each item in order, or the error that says why it cannot be read."""

    def is_read_directly(self, item: Item) -> bool:
        """Tell whether an image can be read without reading through the images before it."""
        return True


class Container(Source):
    """A source whose files each hold many images. A file's indexes are reused until the file changes."""

    suffixes: ClassVar[tuple[str, ...]]
    ids_may_repeat: ClassVar[bool] = False  # from one file to another

    @abstractmethod
    def indexes(self, file: File) -> Iterator[Index]:
        """List the file's images, as one index for each of its shards."""

    def is_reusable(self, index: Index) -> bool:
        """Tell whether a saved index may be reused. An incomplete one may not, as its cause may have been transient."""
        return not index.incomplete


class Sequential(Container):
    """A container without a table of contents, such as a tar. Each file is one shard, listed while it is read."""

    @abstractmethod
    def scan(self, file: File, wants: Callable[[Item], bool]) -> Generator[tuple[Item, Contents], None, Index]:
        """Read the file once, yield the images that `wants` accepts, and return its index.

        The yielded items have no labels yet. Some wanted images may be left for `read`.
        """

    def indexes(self, file: File) -> Iterator[Index]:
        try:
            next(self.scan(file, lambda _: False))
        except StopIteration as end:
            yield end.value


def read_bytes(url: bytes, position: int, size: int) -> Contents:
    """Read a byte range. A failure that concerns only this image is returned as an error, not raised."""
    try:
        return files.read_range(os.fsdecode(url), position, size)
    except OSError as error:
        return BadImageError(unreadable(error))
    except StorageError as error:
        if not files.is_web(os.fsdecode(url)):  # on the web, a dead server may concern only this image
            raise
        return BadImageError(f"{UNREADABLE}: {error}")


def unreadable(error: OSError) -> str:
    """Word an OS error as the reason for an error row."""
    return f"{UNREADABLE}: {error.strerror or type(error).__name__}"


def is_transient(reason: str | None) -> bool:
    """Tell whether an error row's reason is a missing or locked file, which the next run should try again."""
    return reason is not None and reason.startswith(UNREADABLE)
