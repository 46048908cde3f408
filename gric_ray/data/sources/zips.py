"""Reads images from zip archives in place. Nothing is extracted, so a malicious member name can do no harm."""

import contextlib
import itertools
import os
import posixpath
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO

from gric_ray.data.decoding.formats import is_image_by_name
from gric_ray.data.sources.base import Container, Contents, Index, Item, Skipped, UniqueNames, to_table, unreadable
from gric_ray.data.sources.file_ranges import TARGET_SHARD_FILES
from gric_ray.data.sources.folders import class_folder
from gric_ray.data.sources.masks import ArchiveImages
from gric_ray.data.sources.walk import File, is_system_file
from gric_ray.errors import BadImageError, first_line
from gric_ray.io import files

_ZIP_ERRORS = (zipfile.BadZipFile, EOFError, zlib.error, struct.error, NotImplementedError, ValueError)
_READ_AHEAD = 1 << 20
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # a member's local header: signature, name length, extra field length


class Zips(Container):
    """The source for zip archives.

    An item's `version` holds its CRC, compression method and compressed size, so a reader needs no central directory.
    """

    name = "zip"
    suffixes = (".zip",)

    def indexes(self, file: File) -> Iterator[Index]:
        try:
            with files.open_file(file.url, file.size, read_ahead=_READ_AHEAD) as stream:
                members = sorted(
                    (m for m in zipfile.ZipFile(stream).infolist() if not m.is_dir()), key=lambda m: m.header_offset
                )
        except (*_ZIP_ERRORS, OSError) as error:
            item = Item.of(file, file.name, None, 0, 0, _reason(error))
            yield Index(to_table([item]), incomplete=[item.id])
            return
        images = [(name, m) for m in members if is_image_by_name(name := name_of(m)) and not is_system_file(name)]
        found, unique = ArchiveImages.of(file, [name for name, _ in images]), UniqueNames()
        ids = [f"{file.name}/{unique(name)}" for name, _ in images]

        def item_at(at: int) -> Item:
            name, m = images[at]
            version = file._replace(version=f"{m.CRC} {m.compress_type} {m.compress_size}")
            return Item.of(version, ids[at], class_folder(name, found.level), m.header_offset, m.file_size, _problem(m))

        for start in range(0, max(len(found.images), 1), TARGET_SHARD_FILES):
            some = found.images[start : start + TARGET_SHARD_FILES]
            yield Index(
                found.with_masks(to_table(map(item_at, some)), some, item_at),
                0 if start else len(members) - len(found.images),
                continues=start + TARGET_SHARD_FILES < len(found.images),
                skipped=Skipped() if start else found.skipped,
            )

    def read(self, items: Sequence[Item]) -> Iterator[Contents]:
        for (url, size), group in itertools.groupby(items, lambda item: (item.url, item.file_size)):
            members, done = list(group), 0
            try:
                with files.open_file(os.fsdecode(url), size, read_ahead=_READ_AHEAD) as stream:
                    for item in members:
                        yield _decompress(stream, item)
                        done += 1
            except OSError as error:
                yield from [BadImageError(unreadable(error))] * (len(members) - done)


def name_of(member: zipfile.ZipInfo) -> str:
    """Normalise a member's name. macOS writes UTF-8 without the flag for it, which zipfile decodes as code page 437."""
    name = member.filename
    if not member.flag_bits & 0x800:
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return re.sub(r"^(\.\./|/)+", "", posixpath.normpath(name.replace("\\", "/")))


def _problem(member: zipfile.ZipInfo) -> str | None:
    """Say why a member cannot be read, if so. bzip2 and LZMA are refused, as Python inflates them without a limit."""
    if member.flag_bits & 1:
        return "the zip member is encrypted"
    is_usual = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    return None if is_usual else "the zip member is neither stored nor deflated"


def _reason(error: Exception) -> str:
    return unreadable(error) if isinstance(error, OSError) else f"damaged zip: {first_line(error)}"


def _decompress(stream: IO[bytes], item: Item) -> Contents:
    """Decompress one member, up to the size in its listing, which has already been checked against the limit."""
    member = zipfile.ZipInfo(item.id)
    member.CRC, member.compress_type, member.compress_size = map(int, item.version.split())
    member.file_size = item.size
    try:
        stream.seek(item.position)
        signature, *lengths = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
        if signature != b"PK\3\4":
            raise zipfile.BadZipFile("the member is not where the directory says")
        stream.seek(sum(lengths), os.SEEK_CUR)
        return zipfile.ZipExtFile(stream, "r", member).read(item.size)
    except _ZIP_ERRORS as error:
        return BadImageError(_reason(error))
