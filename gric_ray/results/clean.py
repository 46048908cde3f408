"""The one place where results are deleted for good."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from gric_ray.data.sources.file_ranges import every_file
from gric_ray.data.sources.layouts import MARKER
from gric_ray.detection.detector import Detector
from gric_ray.errors import InputError
from gric_ray.io import files, tables
from gric_ray.io.serialisation import ARRAYS_FILE
from gric_ray.results.folder import HISTORY, PIXEL_SCORES, SET_ASIDE, Output, pixel_score_folders
from gric_ray.results.lease import leased

_OWN_NAMES = (MARKER, "run.json", "detector.json", "report.html")


def clean(folder: str | os.PathLike[str], *, dry_run: bool = False) -> list[dict[str, Any]]:
    """Deletes history/, the embeddings that were set aside, and the pixel scores of replaced detectors.

    Returns the `folder`, `files` and `bytes` of each. Files that gric-ray did not write stay.
    """
    output = Output.at(folder)
    if not output.state():
        raise InputError(f"{output.root} is not a result folder: it has no {MARKER}")
    rows = []
    with contextlib.nullcontext() if dry_run else leased(output.root):
        for inside in _disposable(output):
            root = f"{output.root}/{inside}"
            # run.json first, so that an entry which is half gone does not pass for a result.
            own = sorted(_own_files(root), key=lambda file: not file[0].endswith("/run.json"))
            if own:
                rows.append({"folder": inside, "files": len(own), "bytes": sum(size for _, size in own)})
            if not dry_run:
                list(files.map_requests(root, files.remove, (url for url, _ in own)))
                _remove_empty_folders(root)
    return rows


def _disposable(output: Output) -> Iterator[str]:
    has_detector = "detector.json" in files.sizes(output.detector)
    in_use = pixel_score_folders(Detector.load(output.detector)).values() if has_detector else ()
    for kind in (HISTORY, SET_ASIDE, PIXEL_SCORES):
        entries = (f"{kind}/{name}" for name in sorted(files.sizes(f"{output.root}/{kind}")))
        yield from (entry for entry in entries if entry not in in_use)


def _own_files(root: str) -> Iterator[tuple[str, int]]:
    """Links are not followed: what they lead to is not this folder's."""
    if not files.is_local(root):
        found = [(file.url, file.size) for file in every_file(root) if file.url != root]
    else:
        walked = [] if os.path.islink(root) else os.walk(root)
        found = [(f"{top}/{name}", os.lstat(f"{top}/{name}").st_size) for top, _, names in walked for name in names]
    for url, size in found:
        name = url.rpartition("/")[2]
        if name in _OWN_NAMES or any(own.fullmatch(name) for own in (tables.PART, ARRAYS_FILE, files.TEMPORARY)):
            yield url, size


def _remove_empty_folders(root: str) -> None:
    if files.is_local(root) and not os.path.islink(root):
        for folder in (*(top for top, _, _ in os.walk(root, topdown=False)), os.path.dirname(root)):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
