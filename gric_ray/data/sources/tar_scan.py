"""One walk through a tar from its start to its end, which never goes back: that would unpack a gzip again."""

import contextlib
import json
import posixpath
import tarfile
from collections.abc import Callable, Iterator
from typing import IO, cast

from gric_ray.data.decoding.formats import SIGNATURE_BYTES, has_image_signature, is_image_by_name
from gric_ray.data.sources.annotations import cells_of, label_in
from gric_ray.data.sources.base import Item, Numbering
from gric_ray.data.sources.folders import class_folder, level_among
from gric_ray.data.sources.walk import File, is_system_file

_LONGEST_LABEL, _LONGEST_JSON = 1024, 1 << 16

_Place = tuple[int, int]  # position, size


class Scan:
    """What the walk has found so far. tarfile itself stops silently at a cut or at a bad header."""

    def __init__(self, file: File) -> None:
        self.ignored = 0
        self.damage: str | None = None
        self._file, self._unique = file, Numbering()
        self._images: list[tuple[str, str, str]] = []  # id, name, and the name that a link leads to
        self._own_places: dict[str, _Place] = {}  # by id
        self._places: dict[str, _Place] = {}  # by name
        self._labels: dict[
            str, str
        ] = {}  # by the name of the member that gave each, less its suffix, and by its sample
        self._fields: dict[str, str] = {}

    def run(self, stream: IO[bytes], wants: Callable[[Item], bool]) -> Iterator[tuple[Item, bytes]]:
        """Yields the wanted images that hold their own bytes."""
        watched = _Watched(stream)
        # ignore_zeros reads on past the end marker of concatenated tars, and past a damaged header.
        with tarfile.open(fileobj=cast(IO[bytes], watched), mode="r:", ignore_zeros=True) as tar:
            while member := tar.next():
                if watched.first_filled is not None and watched.first_filled < member.offset:
                    self.damage = f"a damaged header at byte {watched.start}"
                watched.watch_from(tar.offset)
                tar.members.clear()  # type: ignore[attr-defined]
                if not member.isdir():
                    yield from self._add(stream, member, wants)
        if watched.first_filled is not None or watched.zeros < tarfile.BLOCKSIZE:
            self.damage = f"it ends without its end marker, after {len(self._images)} images"

    def items(self) -> list[Item]:
        items, level = [], level_among(name for _, name, _ in self._images)
        for id_, name, target in self._images:
            place = self._own_places.get(id_) or self._places.get(target)
            where = (*place, None) if place else (0, 0, "the link leads out of its shard")
            items.append(Item.of(self._file, id_, self._label(name, level), *where))
        return items

    def cells(self) -> list[str | None] | None:
        """For each of `items`, what its .json says."""
        return [_of_sample(self._fields, name) for _, name, _ in self._images] if self._fields else None

    def _label(self, name: str, level: int) -> str | None:
        label = _of_sample(self._labels, name) if self._labels else class_folder(name, level)
        return label if label not in ("", "-1") else None

    def _add(
        self, stream: IO[bytes], member: tarfile.TarInfo, wants: Callable[[Item], bool]
    ) -> Iterator[tuple[Item, bytes]]:
        name, target = posixpath.normpath(member.name).lstrip("/"), ""
        if not member.isreg():
            start = posixpath.dirname(name) if member.issym() else ""
            target = posixpath.normpath(posixpath.join(start, member.linkname)).lstrip("/")
        place = (member.offset_data, member.size) if member.isreg() else self._places.get(target)
        if place:
            self._places[name] = place

        def read(first: int, stop: int) -> bytes:
            if place is None:
                return b""
            stream.seek(place[0] + first)
            return stream.read(min(stop, place[1]) - first)

        if is_system_file(name):
            self.ignored += 1
            return
        stem, _, suffix = name.rpartition(".")
        if suffix.lower() == "cls":
            if place and len(label := read(0, _LONGEST_LABEL)) == place[1]:
                text = label.decode("utf-8-sig", errors="replace").strip()
                self._labels |= {stem: text} | ({} if _sample(name) in self._labels else {_sample(name): text})
            return
        if suffix.lower() == "json":
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(fields := json.loads(read(0, _LONGEST_JSON)), dict):
                    self._fields |= dict.fromkeys([stem, _sample(name)], cells_of(fields))
                    if (given := label_in(fields, self._file.label_column)) is not None:
                        own = dict.fromkeys([stem, _sample(name)], given)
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
        if place and member.isreg():
            self._own_places[id_] = place
            if wants(item := Item.of(self._file, id_, None, *place)):
                yield item, head + read(len(head), member.size)


def _sample(name: str) -> str:
    """WebDataset's key, which ends at the first dot of the name. The slash keeps it apart from a member's own stem."""
    folder, _, base = name.rpartition("/")
    return posixpath.join(folder, base.partition(".")[0]) + "/"


def _of_sample(said: dict[str, str], name: str) -> str | None:
    """What the longest stem of the name has. A name with a two-part suffix, as 7.input.jpg, may also use its key's."""
    folder, _, base = name.rpartition("/")
    pieces = base.split(".")
    stems = [posixpath.join(folder, ".".join(pieces[:n])) for n in range(len(pieces), 0, -1)]
    stems += [_sample(name)] * (len(pieces) < 3 or pieces[1].isidentifier())
    return next((said[stem] for stem in stems if stem in said), None)


class _Watched:
    """The stream as tarfile sees it. It notes what lies between one member's end and the next one's header."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.seek, self.tell = stream, stream.seek, stream.tell
        self.watch_from(0)

    def watch_from(self, start: int) -> None:
        self.start, self.zeros = start, 0
        self.first_filled: int | None = None

    def read(self, size: int) -> bytes:
        position, data = self.tell(), self._stream.read(size)
        if position >= self.start and self.first_filled is None:
            if data.strip(b"\0"):
                self.first_filled = position
            else:
                self.zeros += len(data)
        return data
