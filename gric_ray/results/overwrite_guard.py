"""Refuses to write a list or a copy over a command's own inputs, or into the results."""

import os

from gric_ray.data.decoding.formats import is_image_by_name
from gric_ray.data.sources.layouts import MARKER
from gric_ray.data.sources.walk import file_info
from gric_ray.errors import InputError
from gric_ray.io import files
from gric_ray.results import layout
from gric_ray.results.folder import ResultFolder

Path = str | os.PathLike[str]

_OWN_ENTRIES = {
    *(layout.SCORES, layout.AUDIT, layout.EMBEDDINGS_DIR, layout.ERRORS_DIR, layout.LISTING_DIR, layout.HISTORY),
    *(layout.SET_ASIDE, layout.VERSIONS, layout.PIXEL_SCORES, layout.ASSIGNMENTS_DIR, MARKER),
    *(layout.BOXES, layout.PATCHES, layout.CROPS, layout.JOURNAL),
    *"altered box_decisions detector decisions kinds work run.json metrics.parquet report.html".split(),
}


def require_harmless(to: Path, folder: ResultFolder, decisions: Path | None = None) -> None:
    """Refuse a file to write that is the table of `decisions`, another input, an image, or a part of the results."""
    url, settings = files.normalise_path(to), folder.manifest.run.settings
    require_outside_results(url, folder)
    if not file_info(url):
        return
    inputs = {source.source: "a source" for source in folder.owner.manifest.sources.values()}
    inputs |= {
        settings[n]: f"the --{n.replace('_', '-')} file"
        for n in ("classes", "keep_classes", "lexicon")
        if settings.get(n)
    }
    inputs |= {os.fspath(decisions): "the table of decisions"} if decisions else {}
    for path, what in inputs.items():
        if _is_same_file(url, files.normalise_path(path)):
            raise InputError(f"--to {os.fspath(to)} would overwrite {what}; choose another file")
    if is_image_by_name(url):
        raise InputError(f"--to {os.fspath(to)} would overwrite an image; choose a .txt, .csv or .parquet file")
    for result in folder.result_sets:
        is_table_source = not result.images.has_own_files and url.lower().endswith(".parquet")
        if is_table_source and is_inside(url, result.images.source.source):
            raise InputError(f"--to {os.fspath(to)} would overwrite a file of the set {result.name}; choose another")


def require_outside_results(url: str, folder: ResultFolder) -> None:
    """Refuse a place among the folder's own files. Beside them is fine."""
    for root in {folder.root, folder.owner.root}:
        for entry in _OWN_ENTRIES:
            if files.is_same(url, f"{root}/{entry}") or is_inside(url, f"{root}/{entry}"):
                raise InputError(f"{url} is a part of the results in {root}; choose another place")


def is_inside(url: str, folder: str) -> bool:
    inner, outer = (os.path.realpath(some) if files.is_local(some) else some for some in (url, folder))
    return inner.startswith(f"{outer}/")


def _is_same_file(a: str, b: str) -> bool:
    """Also sees through links, and through letter case where the file system ignores it."""
    return os.path.exists(b) and os.path.samefile(a, b) if files.is_local(a) and files.is_local(b) else a == b
