"""`export --copy-to`: copies the kept images into class folders, byte for byte, and resumes if it is cut short."""

import hashlib
import io
import logging
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from gric_ray.data.decoding.decode import Region, decode
from gric_ray.data.decoding.formats import is_image_by_name, suffix_of
from gric_ray.data.sources.base import Item
from gric_ray.data.sources.columns import PATH
from gric_ray.data.sources.walk import file_info
from gric_ray.data.vocabulary.classes import quote_labels
from gric_ray.errors import InputError
from gric_ray.io import files, tables
from gric_ray.results.export.selection import LeftOut, Selection
from gric_ray.results.folder import ResultSet
from gric_ray.results.images import ImageSet
from gric_ray.results.overwrite_guard import is_inside, require_outside_results
from gric_ray.settings import Settings
from gric_ray.wording import counted

log = logging.getLogger(__name__)

INCOMPLETE = "INCOMPLETE.txt"  # lies in the copy until its last image is there

_UNSAFE = re.compile(r"^\.|[/\\\x00-\x1f]")
_LONGEST_BYTES = 200


@dataclass
class _Progress:
    labels: Counter[str | None] = field(default_factory=Counter)  # of the images that are in the copy
    lost: int = 0
    first_lost: str | None = None

    def lose(self, id_: str, reason: object) -> None:
        self.lost, self.first_lost = self.lost + 1, self.first_lost or f"{id_} ({reason})"


def copy_images(selection: Selection, to: str | os.PathLike[str]) -> int:
    """Copy the selected images, with a folder for each set if there are several. Returns how many there are."""
    root, marker = files.normalise_path(to), _marker(selection)
    resumes = _check_destination(root, selection, marker)
    files.write(f"{root}/{INCOMPLETE}", marker)
    progress = {result.name: _Progress() for result in selection.sets}
    for result in selection.sets:
        folder, left_out = f"{root}/{result.name}" if len(selection.sets) > 1 else root, LeftOut()
        for table in selection.rows(result, left_out):
            _copy_rows(result.images, table, folder, progress[result.name], resumes=resumes)
        for note in _notes_on_left_out(result, left_out, progress[result.name]):
            log.warning(note)
    copied = sum(some.labels.total() for some in progress.values())
    if lost := [some for some in progress.values() if some.lost]:
        raise InputError(
            f"{root} is incomplete: {copied:,} images were copied and {sum(some.lost for some in lost):,} could not, "
            f"such as {lost[0].first_lost}; bring them back and repeat this command, or run the job again first"
        )
    for folder, _, _ in os.walk(root) if resumes and files.is_local(root) else ():
        tables.remove_leftovers(folder)
    files.remove(f"{root}/{INCOMPLETE}")
    return copied


def _marker(selection: Selection) -> bytes:
    """Return the text of the marker file. It names the selection, so that only the same one continues the copy."""
    digest = hashlib.blake2b(digest_size=10)
    for result in selection.sets:
        digest.update(repr((result.name, result.images.version)).encode())
        for table in selection.rows(result):
            digest.update(repr(table.select(["id", "label"]).to_pydict()).encode())
    advice = "This copy is not complete. Repeat the `gric-ray export --copy-to` command to finish it."
    return f"{advice}\nSelection {digest.hexdigest()}\n".encode()


def _check_destination(root: str, selection: Selection, marker: bytes) -> bool:
    """Refuse any folder but a new one or an unfinished copy of this selection. Returns whether it is the latter."""
    require_outside_results(root, selection.folder)
    for result in selection.sets:
        if is_inside(root, source := result.images.source.source):
            raise InputError(f"{root} lies inside {source}, where the copies would become part of the set")
    found = files.read_if_present(f"{root}/{INCOMPLETE}")
    if found not in (None, marker):
        raise InputError(f"{root} holds an unfinished copy of other images; delete it, or choose another folder")
    if not found and (any(not files.TEMPORARY.fullmatch(name) for name in files.sizes(root)) or os.path.isfile(root)):
        raise InputError(f"{root} is not empty; --copy-to writes only into a new folder")
    return bool(found or files.sizes(root))


def _copy_rows(images: ImageSet, table: pa.Table, folder: str, progress: _Progress, *, resumes: bool) -> None:
    rows = {row["id"]: row for row in table.select(["id", "label", PATH]).to_pylist()}
    items = images.locate({id_: row[PATH] for id_, row in rows.items()})
    for id_ in sorted(rows.keys() - items.keys()):
        progress.lose(id_, "its picture is not known")

    def destination(item: Item, data: bytes = b"") -> str:
        name = (item.id if images.listings else rows[item.id][PATH]) + ".png" * bool(item.box)
        return f"{folder}/{_place(item.id, name, rows[item.id]['label'], data, images.has_own_files and not item.box)}"

    if resumes:  # a file appears whole or not at all
        are_there = files.map_requests(folder, lambda item: file_info(destination(item)), items.values())
        for id_ in [id_ for id_, is_there in zip(items, are_there, strict=True) if is_there]:
            progress.labels[rows[items.pop(id_).id]["label"]] += 1
    for item, data in images.read(items.values()):
        if isinstance(data, bytes):
            data = _cut_out(data, images) if isinstance(data, Region) else data
            files.write(destination(item, data), data)
            progress.labels[rows[item.id]["label"]] += 1
        else:
            progress.lose(item.id, data)


def _notes_on_left_out(result: ResultSet, left_out: LeftOut, progress: _Progress) -> Iterator[str]:
    causes = {"flagged": left_out.flagged, "removed by a decision": left_out.removed, "failed": result.record.failed}
    causes["gone or changed"] = progress.lost
    if total := sum(causes.values()):
        listed = ", ".join(f"{count:,} {cause}" for cause, count in causes.items() if count)
        yield f"The copy leaves out {counted(total, 'image')} of the set {result.name}: {listed}."
    if emptied := set(filter(None, left_out.labels.keys() - progress.labels.keys())):
        yield f"The copy of the set {result.name} has no image of these classes: {quote_labels(emptied)}."


def _cut_out(region: Region, images: ImageSet) -> bytes:
    png = io.BytesIO()
    decode(region, side=None, max_pixels=Settings.max_pixels, levels=images.levels).save(png, "PNG")
    return png.getvalue()


def _place(id_: str, name: str, label: str | None, data: bytes, is_own_file: bool) -> str:
    """Return an image's path in the copy.

    A file that stays in its class folder keeps its path. Any other gets a hash of its id, so that no two collide.
    """
    steps = id_.split("/")
    if is_own_file and all(s and _safe(s) == s for s in steps) and label == (steps[0] if steps[1:] else None):
        return id_
    stem, suffix = posixpath.splitext(posixpath.basename(name))
    if not is_image_by_name(name):
        stem, suffix = stem + suffix, suffix_of(data)
    file = f"{_safe(stem)}-{tables.digest_of([id_])[:12]}{suffix}"
    if label is not None and _safe(label) != label:
        label = f"{_safe(label)}-{tables.digest_of([label])[:6]}"
    return f"{label}/{file}" if label else file


def _safe(name: str) -> str:
    return _UNSAFE.sub("_", name).encode()[:_LONGEST_BYTES].decode(errors="ignore")
