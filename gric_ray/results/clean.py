"""`gric-ray clean`, the one command that deletes results for good."""

import contextlib
import os
from collections.abc import Collection, Iterator
from typing import Any

from gric_ray.data.embeddings.patches import PATCHES_COLUMN, file_of
from gric_ray.data.sources.file_ranges import every_file
from gric_ray.data.sources.layouts import MARKER
from gric_ray.detection.detector import Detector
from gric_ray.errors import InputError
from gric_ray.io import files, tables
from gric_ray.io.serialisation import ARRAYS_FILE
from gric_ray.results.folder import ResultFolder
from gric_ray.results.layout import (
    CROPS,
    EMBEDDINGS_DIR,
    HISTORY,
    PATCHES,
    PIXEL_SCORES,
    SET_ASIDE,
    VERSIONS,
    pixel_score_folders,
)
from gric_ray.results.writer import FolderWriter

_OWN_NAMES = (MARKER, "run.json", "detector.json", "report.html")


def clean(folder: str | os.PathLike[str], *, dry_run: bool = False) -> list[dict[str, Any]]:
    """Delete history/, and the listings, embeddings, patch features and pixel scores that no current result needs.

    Returns the `folder`, `files` and `bytes` of each part. Decisions and the images' splits stay, and so do files that
    gric-ray did not write.
    """
    root = files.normalise_path(folder)
    if not (opened := ResultFolder.if_present(root)):
        raise InputError(f"{root} is not a result folder: it has no {MARKER}")
    rows = []
    with contextlib.nullcontext() if dry_run else FolderWriter.open(root) as writer:
        opened = writer.folder if writer else opened
        disposable = list(_disposable(opened))
        for subfolder in [*disposable, PATCHES]:
            found = _unused_patches(opened, disposable) if subfolder == PATCHES else _own_files(f"{root}/{subfolder}")
            # run.json first, so that an entry which is half gone does not pass for a result.
            own = dict(sorted(found, key=lambda file: not file[0].endswith("/run.json")))
            if own:
                rows.append({"folder": subfolder, "files": len(own), "bytes": sum(own.values())})
            if writer:
                writer.delete(subfolder, own)
    return rows


def _disposable(folder: ResultFolder) -> Iterator[str]:
    in_use = {f"{VERSIONS}/{record.images.version}" for record in folder.manifest.sets.values()}
    for result in folder.result_sets:
        images = result.images.set_version
        in_use.add(f"{VERSIONS}/{images.version}")
        if not (result.images.is_current or images.folder):
            in_use.add(f"{SET_ASIDE}/set={images.set}")
    if "detector.json" in files.sizes(folder.layout.detector):
        in_use.update(pixel_score_folders(Detector.load(folder.layout.detector)).values())
    crops = {record.boxes.crop_folder for record in folder.manifest.audits.values() if record.boxes}
    in_use.update(filter(None, crops))
    yield from (f"{subfolder}/{SET_ASIDE}" for subfolder in sorted(filter(None, crops)))
    for part in (HISTORY, SET_ASIDE, VERSIONS, PIXEL_SCORES, CROPS):
        entries = (f"{part}/{name}" for name in sorted(files.sizes(f"{folder.root}/{part}")))
        yield from (entry for entry in entries if entry not in in_use)


def _unused_patches(folder: ResultFolder, disposable: Collection[str]) -> Iterator[tuple[str, int]]:
    """Yield the files of patch features to which no remaining embedding points."""
    stored, used = tables.parts(folder.layout.patches), set[str]()
    for part in (EMBEDDINGS_DIR, SET_ASIDE) if stored else ():
        for subfolder in {f"{part}/{name}" for name in files.sizes(f"{folder.root}/{part}")} - set(disposable):
            for file in tables.parts(f"{folder.root}/{subfolder}").items():
                if (rows := tables.read_unless_damaged(*file, [PATCHES_COLUMN])) is not None and rows.num_columns:
                    used.update(map(file_of, rows[PATCHES_COLUMN].drop_null().to_pylist()))
    return ((url, size) for url, size in stored.items() if url.rpartition("/")[2] not in used)


def _own_files(root: str) -> Iterator[tuple[str, int]]:
    """Yield the URL and size of each file that gric-ray wrote under `root`. Links are not followed."""
    if not files.is_local(root):
        found = [(file.url, file.size) for file in every_file(root) if file.url != root]
    else:
        walked = [] if os.path.islink(root) else os.walk(root)
        found = [(f"{top}/{name}", os.lstat(f"{top}/{name}").st_size) for top, _, names in walked for name in names]
    for url, size in found:
        name = url.rpartition("/")[2]
        if name in _OWN_NAMES or any(own.fullmatch(name) for own in (tables.PART, ARRAYS_FILE, files.TEMPORARY)):
            yield url, size
