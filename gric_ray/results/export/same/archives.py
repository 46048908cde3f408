"""Copies a tar or a zip with only some of its images, each with the members that belong to it."""

import contextlib
import copy
import gzip
import io
import json
import posixpath
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from gric_ray.data.decoding.formats import SIGNATURE_BYTES, has_image_signature, is_image_by_name
from gric_ray.data.exclusion import is_excluded
from gric_ray.data.sources import tars, zips
from gric_ray.data.sources.annotations.metadata import label_field
from gric_ray.data.sources.base import UniqueNames, printable
from gric_ray.data.sources.side_files import SideFile, match_side_file, stem_of
from gric_ray.data.sources.tar_scan import sample_key
from gric_ray.data.sources.walk import File, is_system_file
from gric_ray.io import files
from gric_ray.results.export.names import hashed_name
from gric_ray.results.export.same.other_files import is_table
from gric_ray.results.export.same.source import SetSource, in_class_folder, new_label, refuse_label
from gric_ray.results.export.samples import Sample, Tally


class _Member(NamedTuple):
    name: str
    info: Any  # a TarInfo or a ZipInfo
    is_picture: bool
    label: Any = None  # what a .cls or .json says; read only where a label must change


@dataclass
class _Image:
    member: _Member
    sample: Sample | None  # None for one that is left out
    labels: dict[str, Any] = field(default_factory=dict)  # by the suffix of the member that holds it


_Add = Callable[[_Member, str, bytes], None]  # writes a member, with this name and contents


def copy_archive(source: SetSource, file: File, samples: Sequence[Sample], outputs: Mapping[str, IO[bytes]]) -> Tally:
    """Write each part's copy of an archive to its output. A member that belongs to no image goes into all."""
    is_zip, tally = file.name.lower().endswith(zips.Zips.suffixes), Tally()
    has_new_labels = any(map(new_label, samples))
    with contextlib.ExitStack() as stack:
        reading = _reading_zip(file) if is_zip else _reading_tar(file, source.label_column, with_labels=has_new_labels)
        members, read = stack.enter_context(reading)
        adders = {
            part: stack.enter_context(_writing_zip(out) if is_zip else _writing_tar(out, tars.is_compressed(file.url)))
            for part, out in outputs.items()
        }
        owners = _owners(source, file, members, samples)
        labels = _Labels(source, members, owners)
        for member, images, rule in zip(members, *zip(*owners, strict=True), strict=True):
            kept = {image.sample.part: image for image in reversed(images) if image.sample}
            if is_excluded(f"{file.name}/{member.name}", source.spec.options.exclude) or (images and not kept):
                continue
            data = read(member)
            if not images and is_table(member.name):
                tally.old_table = tally.old_table or printable(f"{file.name}/{member.name}")
            for part in kept or adders:
                for name, contents in labels.applied(member, data, kept.get(part), rule):
                    adders[part](member, name, contents)
            tally.copied += bool(images) and images[0].member is member
    return tally


def _owners(
    source: SetSource, file: File, members: Sequence[_Member], samples: Sequence[Sample]
) -> list[tuple[list[_Image], SideFile | None]]:
    """Return the images that each member is or belongs to, and the rule that gives its name from theirs."""
    by_id, unique = {sample.item.id: sample for sample in samples}, UniqueNames()
    stems = {stem_of(member.name) for member in members if member.is_picture}
    own: dict[int, _Image] = {}
    by_key: dict[str, list[_Image]] = {}
    for at, member in enumerate(members):
        sample = by_id.get(printable(f"{file.name}/{unique(member.name)}")) if member.is_picture else None
        is_mask = not sample and source.result.record.masks and match_side_file(member.name, stems.__contains__)
        if member.is_picture and not is_mask:
            own[at] = _Image(member, sample)
            for key in (stem_of(member.name), sample_key(member.name)):
                by_key.setdefault(key, []).append(own[at])

    def owners(member: _Member) -> tuple[list[_Image], SideFile | None]:
        match = match_side_file(member.name, by_key.__contains__)
        return (by_key[match.stem], match.rule) if match else (by_key.get(sample_key(member.name), []), None)

    return [([own[at]], None) if at in own else owners(member) for at, member in enumerate(members)]


class _Labels:
    """Applies new labels: in an image's .cls and .json members if the archive has such, and else by moving it."""

    def __init__(
        self, source: SetSource, members: Sequence[_Member], owners: Sequence[tuple[list[_Image], SideFile | None]]
    ) -> None:
        self._source, self._has_members = source, any(member.label is not None for member in members)
        self._spellings: dict[tuple[str, str | None], Any] = {}  # a .cls may hold 3 where the .json says "cat"
        for member, (images, _) in zip(members, owners, strict=True):
            for image in images if member.label is not None else ():
                image.labels[_suffix(member)] = member.label
                if image.sample:
                    self._spellings[_suffix(member), image.sample.item.label] = member.label

    def applied(
        self, member: _Member, data: bytes, image: _Image | None, rule: SideFile | None
    ) -> Iterator[tuple[str, bytes]]:
        """Yield the names and contents that a member has in the copy."""
        if not (image and image.sample and (label := new_label(image.sample))):
            yield member.name, data
        elif not self._has_members:
            self._source.require_class_folders(item := image.sample.item, label)
            folders = in_class_folder(image.member.name.split("/")[:-1], item.label, label)
            moved = posixpath.join(*folders, hashed_name(image.member.name, item.id))
            yield moved if member is image.member else (rule and rule.name_for(moved)) or member.name, data
        else:
            yield member.name, data if member.label is None else self._rewritten(member, data, image.sample, label)
            if member is image.member and not image.labels:
                yield f"{stem_of(member.name)}.cls", label.encode()

    def _rewritten(self, member: _Member, data: bytes, sample: Sample, label: str) -> bytes:
        spelled = self._spellings.get((_suffix(member), label))
        if spelled is None and str(member.label).strip() not in (sample.item.label, "", "-1"):
            refuse_label(sample.item, label, f"no image in its tar shows how a {_suffix(member)} file names that class")
        if spelled is None:
            spelled = int(label) if isinstance(member.label, int) and label.isdecimal() else label
        if _suffix(member) == ".cls":
            return str(spelled).encode()
        fields = json.loads(data)
        return json.dumps(fields | {label_field(fields, self._source.label_column): spelled}).encode()


def _suffix(member: _Member) -> str:
    return posixpath.splitext(member.name)[1].lower()


@contextlib.contextmanager
def _reading_tar(
    file: File, column: str | None, *, with_labels: bool
) -> Iterator[tuple[list[_Member], Callable[[_Member], bytes]]]:
    with (
        tars.open_tar(file.url, file.size) as stream,
        tarfile.open(fileobj=stream, mode="r:", ignore_zeros=True) as tar,
    ):

        def read(member: _Member, size: int = -1) -> bytes:
            with contextlib.suppress(KeyError):  # a link that leads nowhere
                return contents.read(size) if (contents := tar.extractfile(member.info)) else b""
            return b""

        def described(member: _Member) -> _Member:
            if (named := is_image_by_name(member.name)) is not False:
                return member._replace(is_picture=named or has_image_signature(read(member, SIGNATURE_BYTES)))
            if with_labels and _suffix(member) == ".cls":
                return member._replace(label=read(member).decode("utf-8-sig", errors="replace").strip())
            with contextlib.suppress(ValueError, RecursionError):
                fields = json.loads(read(member)) if with_labels and _suffix(member) == ".json" else None
                if isinstance(fields, dict) and (name := label_field(fields, column)):
                    return member._replace(label=fields[name])
            return member

        members: list[_Member] = []
        with contextlib.suppress(*tars.TAR_ERRORS):  # it was cut short, and the job read it this far too
            for info in tar:
                if not (info.isdir() or is_system_file(name := posixpath.normpath(info.name).lstrip("/"))):
                    members.append(described(_Member(name, info, False)))
        try:
            for last in members[-1:]:
                read(last)
        except tars.TAR_ERRORS:
            members.pop()
        yield members, read


@contextlib.contextmanager
def _reading_zip(file: File) -> Iterator[tuple[list[_Member], Callable[[_Member], bytes]]]:
    with files.open_file(file.url, file.size, read_ahead=1 << 20) as stream, zipfile.ZipFile(stream) as archive:
        infos = sorted((info for info in archive.infolist() if not info.is_dir()), key=lambda info: info.header_offset)
        members = (_Member(name := zips.name_of(info), info, bool(is_image_by_name(name))) for info in infos)
        yield [member for member in members if not is_system_file(member.name)], lambda one: archive.read(one.info)


@contextlib.contextmanager
def _writing_tar(output: IO[bytes], is_compressed: bool) -> Iterator[_Add]:
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(gzip.GzipFile("", "wb", 6, output, mtime=0)) if is_compressed else output
        tar = stack.enter_context(tarfile.open(fileobj=stream, mode="w"))

        def add(member: _Member, name: str, data: bytes) -> None:
            info = copy.copy(member.info)  # a link becomes a file, since its target may be left out
            info.name, info.size, info.type, info.linkname, info.pax_headers = name, len(data), tarfile.REGTYPE, "", {}
            tar.addfile(info, io.BytesIO(data))

        yield add


@contextlib.contextmanager
def _writing_zip(output: IO[bytes]) -> Iterator[_Add]:
    with zipfile.ZipFile(output, "w") as archive:

        def add(member: _Member, name: str, data: bytes) -> None:
            info = zipfile.ZipInfo(name, member.info.date_time)
            info.external_attr = member.info.external_attr
            archive.writestr(info, data, member.info.compress_type)

        yield add
