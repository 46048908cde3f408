"""Splits the files of a source into ranges, each small enough for one task to list."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from gric_ray.data.sources.patterns import Branch, Resolved, resolve
from gric_ray.data.sources.walk import File, file_info, local_names, remote_files, s3_files, sorted_files, stat_file
from gric_ray.errors import StorageError
from gric_ray.io import files
from gric_ray.io.remote import is_s3

T = TypeVar("T")

MIN_SHARD_FILES, TARGET_SHARD_FILES, MAX_SHARD_FILES = 1024, 4096, 8192
_DIRECTORY_BUCKET_SUFFIXES = ("--x-s3", "--xa-s3")  # S3 Express buckets, and their access points


class FileRange(Protocol):
    """A run of consecutive files in a source, which can be sent to a worker to be listed."""

    def open(self) -> tuple[list[File], Sequence["FileRange"]]:
        """List the range's files. Also returns new ranges for any part of it that is left to other tasks."""


def is_boundary(name: str, count: int) -> bool:
    """Tell whether a range that has `count` files should end at the file `name`.

    A hash of the name decides (content-defined chunking), so adding a file moves no other boundary.
    """
    return count >= MAX_SHARD_FILES or (count >= MIN_SHARD_FILES and _name_hash(name) % TARGET_SHARD_FILES == 0)


def _name_hash(name: str) -> int:
    return int.from_bytes(hashlib.blake2s(os.fsencode(name), digest_size=4).digest())


def split_into_ranges(entries: Iterable[T], name: Callable[[T], str]) -> Iterator[list[T]]:
    """Split sorted entries into ranges, at the boundaries that `is_boundary` chooses."""
    group: list[T] = []
    for entry in entries:
        group.append(entry)
        if is_boundary(name(entry), len(group)):
            yield group
            group = []
    if group:
        yield group


@dataclass(frozen=True)
class ListedFiles:
    """A range of files whose sizes and versions are already known."""

    files: list[File]

    def open(self) -> tuple[list[File], Sequence[FileRange]]:
        return self.files, ()


@dataclass(frozen=True)
class LocalNames:
    """A range of local files known only by name. Listing names is quick; the `stat` of each file is what workers do."""

    root: str
    names: list[str]

    def open(self) -> tuple[list[File], Sequence[FileRange]]:
        return [stat_file(f"{self.root}/{name}", name) for name in self.names], ()


@dataclass(frozen=True)
class KeyRange:
    """A range of S3 objects in a branch: those with names above `after`, up to and including `last`."""

    branch: Branch
    after: str | None = None
    last: str | None = None

    def open(self) -> tuple[list[File], Sequence[FileRange]]:
        found: list[File] = []
        for file in self._objects():
            found.append(file)
            if is_boundary(file.name, len(found)):
                rest = self._split_rest(found[0].name, file.name)
                break
        else:
            rest = []
        return [file for file in found if not file.name.endswith("/") and self.branch.matches(file.name)], rest

    def _split_rest(self, first: str, reached: str) -> list["KeyRange"]:
        """Split the keys after `reached` into ranges that can be listed in parallel.

        S3 cannot say how its keys are distributed, so the bounds are guessed: after 0123 come the ranges up to 013, 02
        and 1.
        """
        shared = next((at for at, (a, b) in enumerate(zip(first, reached, strict=False)) if a != b), len(first))
        places = range(len(self.branch.prefix), min(shared + 1, len(reached)))
        steps = {reached[:at] + chr(ord(reached[at]) + 1) for at in places if reached[at].isascii()}
        bounds = sorted(step for step in steps if step[-1].isalnum() and (self.last is None or step < self.last))
        return [KeyRange(self.branch, *ends) for ends in zip([reached, *bounds], [*bounds, self.last], strict=True)]

    def _objects(self) -> Iterator[File]:
        previous = self.after
        for file in s3_files(self.branch.root, self.branch.prefix, after=self.after):
            if previous is not None and not file.name.endswith("/"):
                if file.name <= previous:  # ranges would then miss or repeat files
                    raise StorageError(
                        f"cannot list {self.branch.root}: the store does not list its keys in order; "
                        "name the images in a file list instead"
                    )
                previous = file.name
            if self.last is not None and file.name > self.last:
                return
            yield file


def _directory_bucket_files(branch: Branch, folder: str) -> Iterator[File]:
    """List a branch of an S3 Express bucket, in no particular order.

    Such a bucket cannot start a listing after a given key, and takes only whole folders as prefixes.
    """
    if folder == branch.prefix:
        yield from s3_files(branch.root, folder)
        return
    for entry in s3_files(branch.root, folder, Delimiter="/"):
        if entry.name.startswith(branch.prefix):
            yield from s3_files(branch.root, entry.name) if entry.name.endswith("/") else [entry]


def file_ranges(source: Resolved) -> Iterator[FileRange]:
    """Split a resolved source into its first ranges. Opening those may give more."""
    yield from map(ListedFiles, split_into_ranges(source.files, lambda file: file.name))
    for branch in source.branches:
        root, folder = branch.root, branch.prefix[: branch.prefix.rfind("/") + 1]
        url = f"{root}/{folder}"
        if is_s3(url) and url.split("/")[2].endswith(_DIRECTORY_BUCKET_SUFFIXES):
            listed = _directory_bucket_files(branch, folder)
            wanted = (file for file in listed if not file.name.endswith("/") and branch.matches(file.name))
            yield from map(ListedFiles, split_into_ranges(sorted_files(root, wanted), lambda file: file.name))
        elif is_s3(url):
            yield KeyRange(branch)
        elif (file_info(url) or {}).get("type") != "directory":
            continue
        elif files.is_local(url):
            for names in split_into_ranges(filter(branch.matches, local_names(root, folder, branch.may_contain)), str):
                yield LocalNames(root, names)
        else:
            found = (file for file in remote_files(root, folder, branch.may_contain) if branch.matches(file.name))
            yield from map(ListedFiles, split_into_ranges(found, lambda file: file.name))


def every_file(source: str) -> list[File]:
    """List all the files of a small source in this process, sorted."""
    found, waiting = list[File](), list(file_ranges(resolve(source)))
    while waiting:
        group, rest = waiting.pop().open()
        found += group
        waiting += rest
    return sorted(found)
