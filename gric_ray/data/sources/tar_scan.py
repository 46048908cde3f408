"""Lists and reads a tar in a single forward pass. Seeking back would decompress a gzipped tar again."""

import contextlib
import itertools
import json
import posixpath
import tarfile
from collections.abc import Callable, Iterator
from typing import IO, cast

import pyarrow as pa

from gric_ray.data.decoding.formats import SIGNATURE_BYTES, has_image_signature, is_image_by_name
from gric_ray.data.exclusion import is_excluded
from gric_ray.data.sources.annotations.metadata import label_in, metadata_json
from gric_ray.data.sources.base import METADATA_COLUMN, Index, Item, UniqueNames, to_table
from gric_ray.data.sources.folders import class_folder
from gric_ray.data.sources.masks import ArchiveImages, may_be_mask
from gric_ray.data.sources.walk import File, is_system_file

_MAX_LABEL_BYTES, _MAX_JSON_BYTES = 1024, 1 << 16

_Extent = tuple[int, int]  # position, size


class TarScan:
    """One pass over a tar, which collects its images, labels and metadata.

    It also detects damage, since tarfile itself stops silently at a truncation or a bad header.
    """

    def __init__(self, file: File) -> None:
        self.ignored = 0
        self.damage: str | None = None
        self._file, self._unique = file, UniqueNames()
        self._images: list[tuple[str, str, str]] = []  # id, name, and the name that a link leads to
        self._extents_by_id: dict[str, _Extent] = {}
        self._extents_by_name: dict[str, _Extent] = {}
        # Labels and metadata are keyed both by their member's name without its suffix, and by its sample key.
        self._labels: dict[str, str] = {}
        self._metadata: dict[str, str] = {}

    def run(self, stream: IO[bytes], wants: Callable[[Item], bool]) -> Iterator[tuple[Item, bytes]]:
        """Walk the tar and yield the wanted images. Links are listed but not yielded, as their bytes lie elsewhere."""
        gaps = _GapRecorder(stream)
        # ignore_zeros reads on past the end marker of concatenated tars, and past a damaged header.
        with tarfile.open(fileobj=cast(IO[bytes], gaps), mode="r:", ignore_zeros=True) as tar:
            while member := tar.next():
                if gaps.first_nonzero is not None and gaps.first_nonzero < member.offset:
                    self.damage = f"a damaged header at byte {gaps.start}"
                gaps.record_from(tar.offset)
                tar.members.clear()  # type: ignore[attr-defined]
                if not member.isdir():
                    yield from self._add(stream, member, wants)
        if gaps.first_nonzero is not None or gaps.zeros < tarfile.BLOCKSIZE:
            self.damage = f"it ends without its end marker, after {len(self._images)} images"

    def index(self, problem: str | None) -> Index:
        """List the images found so far, with their labels, metadata and masks. A `problem` gets a row of its own."""
        found = ArchiveImages.of(self._file, [name for _, name, _ in self._images])

        def item(at: int) -> Item:
            id_, name, target = self._images[at]
            extent = self._extents_by_id.get(id_) or self._extents_by_name.get(target)
            where = (*extent, None) if extent else (0, 0, "the link leads out of its shard")
            return Item.of(self._file, id_, self._label(name, found.level), *where)

        failures = [Item.of(self._file, self._file.name, None, 0, 0, problem)] if problem else []
        table = to_table(itertools.chain(map(item, found.images), failures))
        if self._metadata:
            cells = [_look_up(self._metadata, self._images[at][1]) for at in found.images] + [None] * len(failures)
            table = table.append_column(METADATA_COLUMN, pa.array(cells, pa.string()))
        ignored, incomplete = self.ignored + len(self._images) - len(found.images), [one.id for one in failures]
        return Index(found.with_masks(table, found.images, item), ignored, incomplete, skipped=found.skipped)

    def _label(self, name: str, level: int) -> str | None:
        label = _look_up(self._labels, name) if self._labels else class_folder(name, level)
        return label if label not in ("", "-1") else None

    def _add(
        self, stream: IO[bytes], member: tarfile.TarInfo, wants: Callable[[Item], bool]
    ) -> Iterator[tuple[Item, bytes]]:
        """Record one member as a label, metadata or an image, and yield it if it is a wanted image."""
        name, target = posixpath.normpath(member.name).lstrip("/"), ""
        if not member.isreg():
            start = posixpath.dirname(name) if member.issym() else ""
            target = posixpath.normpath(posixpath.join(start, member.linkname)).lstrip("/")
        extent = (member.offset_data, member.size) if member.isreg() else self._extents_by_name.get(target)
        if extent:
            self._extents_by_name[name] = extent

        def read(first: int, stop: int) -> bytes:
            if extent is None:
                return b""
            stream.seek(extent[0] + first)
            return stream.read(min(stop, extent[1]) - first)

        if is_system_file(name):
            self.ignored += 1
            return
        stem, _, suffix = name.rpartition(".")
        if suffix.lower() == "cls":
            if extent and len(label := read(0, _MAX_LABEL_BYTES)) == extent[1]:
                text = label.decode("utf-8-sig", errors="replace").strip()
                self._labels |= {stem: text} | ({} if sample_key(name) in self._labels else {sample_key(name): text})
            return
        if suffix.lower() == "json":
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(fields := json.loads(read(0, _MAX_JSON_BYTES)), dict):
                    self._metadata |= dict.fromkeys([stem, sample_key(name)], metadata_json(fields))
                    if (given := label_in(fields, self._file.label_column)) is not None:
                        own = dict.fromkeys([stem, sample_key(name)], given)
                        self._labels.update(
                            own if self._file.label_column else {k: v for k, v in own.items() if k not in self._labels}
                        )
        named = is_image_by_name(name)
        head = read(0, SIGNATURE_BYTES) if named is None else b""
        if not (named or has_image_signature(head)):
            self.ignored += 1
            return
        id_ = f"{self._file.name}/{self._unique(name)}"
        self._images.append((id_, name, target))
        if extent and member.isreg():
            self._extents_by_id[id_] = extent
            # Whether a picture is a mask is known only at the tar's end.
            is_certain = not (may_be_mask(name) or is_excluded(f"{self._file.name}/{name}", self._file.exclude))
            if is_certain and wants(item := Item.of(self._file, id_, None, *extent)):
                yield item, head + read(len(head), member.size)


def sample_key(name: str) -> str:
    """Return WebDataset's sample key: the name up to its first dot, plus a slash that tells it from a stem."""
    folder, _, base = name.rpartition("/")
    return posixpath.join(folder, base.partition(".")[0]) + "/"


def _look_up(by_stem: dict[str, str], name: str) -> str | None:
    """Look up an image's label or metadata, under the longest stem of its name that has any.

    A name with a two-part suffix, such as 7.input.jpg, may also fall back on its sample key.
    """
    folder, _, base = name.rpartition("/")
    pieces = base.split(".")
    stems = [posixpath.join(folder, ".".join(pieces[:n])) for n in range(len(pieces), 0, -1)]
    stems += [sample_key(name)] * (len(pieces) < 3 or pieces[1].isidentifier())
    return next((by_stem[stem] for stem in stems if stem in by_stem), None)


class _GapRecorder:
    """A stream wrapper that records what tarfile reads between one member's end and the next header.

    Non-zero bytes there mean a damaged header, and too few zeros at the end mean a truncated tar.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.seek, self.tell = stream, stream.seek, stream.tell
        self.record_from(0)

    def record_from(self, start: int) -> None:
        self.start, self.zeros = start, 0
        self.first_nonzero: int | None = None

    def read(self, size: int) -> bytes:
        position, data = self.tell(), self._stream.read(size)
        if position >= self.start and self.first_nonzero is None:
            if data.strip(b"\0"):
                self.first_nonzero = position
            else:
                self.zeros += len(data)
        return data
