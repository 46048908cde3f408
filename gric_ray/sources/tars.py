"""WebDataset shards, and any other tar of images."""

import gzip
import itertools
import os
import posixpath
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, cast

from gric_ray.decoding.formats import SIGNATURE_BYTES, has_image_signature, is_image_by_name
from gric_ray.errors import BadImageError, first_line
from gric_ray.sources.base import Index, Item, Shards, UnreadableError, numbered, read_ahead, read_bytes, to_table
from gric_ray.sources.loose_files import top_folder
from gric_ray.sources.walk import File, is_litter
from gric_ray.storage import files

_DAMAGE = (tarfile.TarError, EOFError, zlib.error, OSError)
_RUN_BYTES = 8 << 20
_LONGEST_LABEL = 1024


class Tars(Shards):
    """A member's label is in the `.cls` of the same stem, wherever that is. With no `.cls`, it is the top folder."""

    name = "tar"
    suffixes = (".tar", ".tar.gz", ".tgz")

    def index(self, file: File) -> Index:
        scan = _Scan()
        try:
            with _open(file.url, file.size) as stream:
                damage = scan.run(stream)
        except _DAMAGE as error:
            damage = first_line(error)

        items = []
        for unique, (name, entry) in zip(numbered(name for name, _ in scan.images), scan.images, strict=True):
            member = scan.contents(name, entry)
            place = (member.offset_data, member.size, None) if member else (0, 0, "the link leads out of its shard")
            items.append(Item.of(file, f"{file.name}/{unique}", scan.label(name), *place))
        if damage:
            items.append(Item.of(file, file.name, None, 0, 0, f"incomplete tar: {damage}"))
        return Index(to_table(items), scan.ignored, [items[-1].id] if damage else [])

    def read(self, items: Sequence[Item]) -> Iterator[bytes | BadImageError]:
        for (url, size), group in itertools.groupby(items, lambda item: (item.url, item.file_size)):
            members = list(group)
            if _is_compressed(os.fsdecode(url)):
                yield from _read_compressed(os.fsdecode(url), size, members)
                continue
            for pieces in read_ahead(_read_run, _runs(members), lambda run: sum(item.size for item in run)):
                yield from pieces


class _Scan:
    """What one walk over a tar's headers has found so far."""

    def __init__(self) -> None:
        self.images: list[tuple[str, tarfile.TarInfo]] = []
        self.ignored = 0
        self._labels: dict[str, str] = {}
        self._files: dict[str, tarfile.TarInfo] = {}

    def run(self, stream: IO[bytes]) -> str | None:
        """Returns what is wrong with the tar. tarfile itself stops silently at a cut or at a bad header."""
        # ignore_zeros reads on past the end marker of concatenated tars, and past a damaged header.
        with tarfile.open(fileobj=stream, mode="r:", ignore_zeros=True) as tar:
            damage, end = None, 0
            for member in tar:
                following = tar.offset
                if member.offset > end and not _only_zeros(stream, end, member.offset):
                    damage = f"a damaged header at byte {end}"
                self._add(stream, member)
                end = following
            stream.seek(end)
            if len(stream.read(tarfile.BLOCKSIZE)) < tarfile.BLOCKSIZE or not _only_zeros(stream, end, None):
                return f"it ends without its end marker, after {len(self.images)} images"
            return damage

    def label(self, name: str) -> str | None:
        folder, _, base = name.rpartition("/")
        pieces = base.split(".")
        stems = (posixpath.join(folder, ".".join(pieces[:n])) for n in range(len(pieces), 0, -1))
        label = next((self._labels[stem] for stem in stems if stem in self._labels), None)
        return (label if label not in ("", "-1") else None) if self._labels else top_folder(name)

    def contents(self, name: str, member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        """The member that holds the bytes: itself, or the one it links to."""
        if member.isreg():
            return member
        start = posixpath.dirname(name) if member.issym() else ""
        return self._files.get(posixpath.normpath(posixpath.join(start, member.linkname)).lstrip("/"))

    def _add(self, stream: IO[bytes], member: tarfile.TarInfo) -> None:
        name = posixpath.normpath(member.name).lstrip("/")
        if member.isdir():
            return
        target = self.contents(name, member)
        if target is not None:
            self._files[name] = target

        def head(size: int) -> bytes:
            if target is None:
                return b""
            stream.seek(target.offset_data)
            return stream.read(min(size, target.size))

        if is_litter(name):
            self.ignored += 1
        elif name.lower().endswith(".cls"):
            if target is not None and len(label := head(_LONGEST_LABEL)) == target.size:
                self._labels[name[:-4]] = label.decode("utf-8-sig", errors="replace").strip()
        elif (named := is_image_by_name(name)) or (named is None and has_image_signature(head(SIGNATURE_BYTES))):
            self.images.append((name, member))
        else:
            self.ignored += 1


def _only_zeros(stream: IO[bytes], start: int, stop: int | None) -> bool:
    stream.seek(start)
    while block := stream.read(1 << 16 if stop is None else min(1 << 16, stop - stream.tell())):
        if block.strip(b"\0"):
            return False
    return True


def _is_compressed(url: str) -> bool:
    return url.lower().endswith("gz")


@contextmanager
def _open(url: str, size: int) -> Iterator[IO[bytes]]:
    with files.open_file(url, size, read_ahead=_RUN_BYTES) as stream:
        yield cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if _is_compressed(url) else stream


def _runs(items: Sequence[Item]) -> list[list[Item]]:
    """Members that lie close together, to be fetched in one request."""
    runs: list[list[Item]] = []
    for item in items:
        if runs and runs[-1][-1].position < item.position <= runs[-1][0].position + _RUN_BYTES - item.size:
            runs[-1].append(item)
        else:
            runs.append([item])
    return runs


def _read_run(run: list[Item]) -> list[bytes | BadImageError]:
    start, stop = run[0].position, min(run[-1].position + run[-1].size, run[0].file_size)
    data = read_bytes(run[0].url, start, max(stop - start, 0))
    if isinstance(data, BadImageError):
        return [data] * len(run)
    return [_whole(data[item.position - start : item.position - start + item.size], item) for item in run]


def _read_compressed(url: str, size: int, items: list[Item]) -> Iterator[bytes | BadImageError]:
    done = 0
    try:
        with _open(url, size) as stream:
            for item in items:
                stream.seek(item.position)
                yield _whole(stream.read(item.size), item)
                done += 1
    except _DAMAGE as error:
        gone = isinstance(error, FileNotFoundError | PermissionError)
        failure = UnreadableError(f"cannot read: {error}") if gone else BadImageError(f"incomplete tar: {error}")
        yield from [failure] * (len(items) - done)


def _whole(data: bytes, item: Item) -> bytes | BadImageError:
    return data if len(data) == item.size else BadImageError("incomplete tar: it ends inside this image")
