"""Filters the lists by which a data set defines its own splits, such as VOC's ImageSets and Darknet's train.txt."""

import itertools
import logging
import posixpath

from gric_ray.data.decoding.formats import is_image_by_name
from gric_ray.data.sources.file_lists import id_of, split_line
from gric_ray.data.sources.folders import split_of
from gric_ray.data.sources.side_files import stem_of
from gric_ray.data.sources.walk import File
from gric_ray.io import files, text
from gric_ray.results.export.same.placements import Placement, Placements, stem_key
from gric_ray.results.export.same.source import SetSource

log = logging.getLogger(__name__)

_PROBED_LINES = 100


def may_list_a_split(name: str) -> bool:
    return name.endswith(".txt") and (_is_of_voc(name) or bool(split_of(stem_of(posixpath.basename(name)))))


def write_list_of_split(source: SetSource, file: File, part: str, url: str, placements: Placements) -> None:
    """Copy the lines that start with a copied image's path or name. A file that names no images is copied whole."""
    contents, folder = text.Text.at(file.url), posixpath.dirname(file.name)

    def find(line: str) -> Placement | None:
        """Find the image whose path ends as the line's does, or the other way round."""
        path = id_of(split_line(line)[0])
        if exact := placements.find(source.name, part, posixpath.join(folder, path), path):
            return exact[0]
        written = "/" + (stem_of(path) if is_image_by_name(path) else path)
        stems = {f"/{stem_of(one.id)}": one for one in placements.find(source.name, part, stem_key(path))}
        return next((one for stem, one in stems.items() if stem.endswith(written) or written.endswith(stem)), None)

    first = itertools.islice(text.lines(contents), _PROBED_LINES)
    if not (_is_of_voc(file.name) or any(is_image_by_name(split_line(line)[0]) or find(line) for line in first)):
        files.write(url, files.read(file.url))
        return
    has_old_labels = False
    with files.writing(url) as copy:
        for line in text.lines(contents):
            if placed := find(line):
                written, label = split_line(line)
                if placed.name != placed.id or written.startswith(f"{source.spec.root}/"):
                    path = "./" + posixpath.relpath(placed.name, folder or ".")
                    line = line.replace(written, path if is_image_by_name(written) else _like(written, placed.name), 1)
                has_old_labels |= bool(label and placed.new_label)
                copy.write(f"{line}\n".encode(errors="surrogateescape"))
    if has_old_labels:
        log.warning("The copy of %s still has the old labels of the images that were relabelled.", file.name)


def _is_of_voc(name: str) -> bool:
    return "/ImageSets/" in f"/{name}"


def _like(written: str, name: str) -> str:
    """Spell an image's new name as a list without suffixes does, with as many folders as `written` has."""
    return "/".join(stem_of(name).split("/")[-1 - written.count("/") :])
