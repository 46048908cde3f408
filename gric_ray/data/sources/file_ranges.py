"""Cuts the files of a source into stretches, each small enough for one task to list."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from gric_ray.data.sources.patterns import Branch, Resolved, resolve
from gric_ray.data.sources.walk import File, describe, file_info, file_of, local_names, remote_files
from gric_ray.io import files

T = TypeVar("T")

FEWEST_FILES, USUAL_FILES, MOST_FILES = 1024, 4096, 8192


class FileRange(Protocol):
    def open(self) -> tuple[list[File], Sequence["FileRange"]]:
        """Its files, and stretches for whatever part of it is left to others."""


def is_cut(name: str, count: int) -> bool:
    """Whether a stretch of `count` files ends at this one. The name decides, so a new file moves no other cut."""
    return count >= MOST_FILES or (count >= FEWEST_FILES and _lot(name) % USUAL_FILES == 0)


def _lot(name: str) -> int:
    return int.from_bytes(hashlib.blake2s(os.fsencode(name), digest_size=4).digest())


def cut(entries: Iterable[T], name: Callable[[T], str]) -> Iterator[list[T]]:
    some: list[T] = []
    for entry in entries:
        some.append(entry)
        if is_cut(name(entry), len(some)):
            yield some
            some = []
    if some:
        yield some


@dataclass(frozen=True)
class Described:
    files: list[File]

    def open(self) -> tuple[list[File], Sequence[FileRange]]:
        return self.files, ()


@dataclass(frozen=True)
class Names:
    """Local files. Reading a folder's names is quick; asking for each file's size and time is what gets shared out."""

    root: str
    names: list[str]

    def open(self) -> tuple[list[File], Sequence[FileRange]]:
        return [describe(f"{self.root}/{name}", name) for name in self.names], ()


@dataclass(frozen=True)
class KeyRange:
    """The S3 objects of a branch with names above `after`, up to and including `last`."""

    branch: Branch
    after: str | None = None
    last: str | None = None

    def open(self) -> tuple[list[File], Sequence[FileRange]]:
        found: list[File] = []
        for file in self._objects():
            found.append(file)
            if is_cut(file.name, len(found)):
                rest = self._rest(found[0].name, file.name)
                break
        else:
            rest = []
        return [file for file in found if not file.name.endswith("/") and self.branch.takes(file.name)], rest

    def _rest(self, first: str, reached: str) -> list["KeyRange"]:
        """S3 cannot say where its keys lie. After 0123 come the ranges up to 013, 02 and 1, as on an odometer."""
        shared = next((at for at, (a, b) in enumerate(zip(first, reached, strict=False)) if a != b), len(first))
        places = range(len(self.branch.prefix), min(shared + 1, len(reached)))
        steps = {reached[:at] + chr(ord(reached[at]) + 1) for at in places if reached[at].isascii()}
        bounds = sorted(step for step in steps if step[-1].isalnum() and (self.last is None or step < self.last))
        return [KeyRange(self.branch, *ends) for ends in zip([reached, *bounds], [*bounds, self.last], strict=True)]

    def _objects(self) -> Iterator[File]:
        root, prefix = self.branch.root, self.branch.prefix
        url = f"{root}/{prefix}"
        bucket, _, start = url.partition("://")[2].partition("/")
        query = {"Bucket": bucket, "Prefix": start}
        place = {} if self.after is None else {"StartAfter": start + self.after[len(prefix) :]}

        def ask(fs: Any, _: str) -> dict[str, Any]:
            return dict(fs.call_s3("list_objects_v2", **query, **place, **fs.req_kw))

        while True:
            page = files.request(url, ask)
            for entry in page.get("Contents", []):
                name = prefix + entry["Key"][len(start) :]
                if self.last is not None and name > self.last:
                    return
                yield file_of(f"{root}/{name}", name, entry | {"size": entry["Size"]})
            if not page["IsTruncated"]:
                return
            place = {"ContinuationToken": page["NextContinuationToken"]}


def file_ranges(source: Resolved) -> Iterator[FileRange]:
    yield from map(Described, cut(source.files, lambda file: file.name))
    for branch in source.branches:
        root, folder = branch.root, branch.prefix[: branch.prefix.rfind("/") + 1]
        url = f"{root}/{folder}"
        if url.startswith(("s3://", "s3a://")):
            yield KeyRange(branch)
        elif (file_info(url) or {}).get("type") != "directory":
            continue
        elif files.is_local(url):
            for names in cut(filter(branch.takes, local_names(root, folder, branch.enters)), str):
                yield Names(root, names)
        else:
            found = (file for file in remote_files(root, folder, branch.enters) if branch.takes(file.name))
            yield from map(Described, cut(found, lambda file: file.name))


def every_file(source: str) -> list[File]:
    """For a source that is known to be small."""
    found, waiting = list[File](), list(file_ranges(resolve(source)))
    while waiting:
        some, rest = waiting.pop().open()
        found += some
        waiting += rest
    return sorted(found)
