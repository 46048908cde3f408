"""--copy-to: the kept images as class folders, byte for byte, in a folder that was empty."""

import io
import os
import posixpath
import re

from gric_ray.data.decoding.decode import Region, decode
from gric_ray.data.decoding.formats import is_image_by_name, suffix_of
from gric_ray.data.sources.columns import PATH
from gric_ray.data.sources.loose_files import LooseFiles
from gric_ray.errors import InputError
from gric_ray.io import files, tables
from gric_ray.results.export.selection import Selection
from gric_ray.results.finished import imaged_set
from gric_ray.results.images import Images
from gric_ray.settings import Settings

_UNSAFE = re.compile(r"^\.|[/\\\x00-\x1f]")
_LONGEST_BYTES = 200


def copy_images(selection: Selection, to: str | os.PathLike[str]) -> int:
    """Several sets get a folder each. Returns the number of images."""
    root, output = files.normalise_path(to), selection.output
    _require_free(root, selection)
    wanted, copied, lost = 0, 0, None
    for name, record in selection.records.items():
        images, folder = Images.of(output, name, record), f"{root}/{name}" if len(selection.records) > 1 else root
        is_loose = images.home is not None and images.home.kind == LooseFiles.name
        for table in selection.rows(name):
            rows = {row["id"]: row for row in table.select(["id", "label", PATH]).to_pylist()}
            items = images.locate({id_: row[PATH] for id_, row in rows.items()})
            wanted += len(rows)
            lost = lost or next((f"{id_} (its picture is not known)" for id_ in rows if id_ not in items), None)
            for item, data in images.read(items.values()):
                if isinstance(data, bytes):
                    known = item.id if images.home else rows[item.id][PATH]
                    if isinstance(data, Region):
                        data, known = _cut_out(data, images), f"{known}.png"
                    files.write(
                        f"{folder}/{_place(item.id, known, rows[item.id]['label'], data, is_loose and not item.box)}",
                        data,
                    )
                    copied += 1
                else:
                    lost = lost or f"{item.id} ({data})"
    if lost:
        raise InputError(f"{copied:,} images were copied, and {wanted - copied:,} could not be, such as {lost}")
    return copied


def _cut_out(region: Region, images: Images) -> bytes:
    png = io.BytesIO()
    decode(region, side=None, max_pixels=Settings.max_pixels, levels=images.levels).save(png, "PNG")
    return png.getvalue()


def _require_free(root: str, selection: Selection) -> None:
    if files.sizes(root) or os.path.isfile(root):
        raise InputError(f"{root} is not empty; --copy-to writes only into a new folder")
    for name, record in selection.records.items():
        source = imaged_set(selection.output, name, record)[2]["source"]
        inner, outer = (os.path.realpath(url) if files.is_local(url) else url for url in (root, source))
        if inner.startswith(f"{outer}/"):
            raise InputError(f"{root} lies inside {source}, where the copies would become part of the set")


def _place(id_: str, name: str, label: str | None, data: bytes, is_loose: bool) -> str:
    """A file that stays in its class folder keeps its path. Any other gets a mark of its id, so that no two meet."""
    steps = id_.split("/")
    if is_loose and all(step and _safe(step) == step for step in steps) and label == (steps[0] if steps[1:] else None):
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
