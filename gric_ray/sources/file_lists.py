"""Lists of image files: a table with a path column, OpenOOD's `path label` lines, or one path a line."""

import os
import re

from gric_ray.decoding.formats import is_image_by_name
from gric_ray.errors import InputError
from gric_ray.sources import text
from gric_ray.sources.base import Index, Item, read_ahead, to_table
from gric_ray.sources.walk import describe
from gric_ray.storage import files

SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list")

_COLUMNS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image", "url", "uri", "imageurl"),
    "label": ("label", "class", "classname", "category"),
}
_NAME_THEN_TEXT = re.compile(r'"?(.+\.[A-Za-z]\w{1,3})"?\s*[,;\s]\s*"?([^/\\]+?)"?')
_PATH_THEN_NUMBER = re.compile(r"(.+?)\s+(-?\d+)")


def index_list(url: str, root: str | None) -> Index:
    """An image's id is its path as the list spells it. A path that is listed twice counts once."""
    entries = _entries(url)
    labels: dict[str, str | None] = {}
    for written, given in entries:
        path = written if "://" in written else written.replace("\\", "/").removeprefix("./")
        label = None if given in ("", "-1") else given
        if not path:
            raise InputError(f"{url} has a row with the label {given!r} and no path")
        if labels.setdefault(path, label) != label:
            raise InputError(f"{url} lists {path} twice, labelled {labels[path]} and {label}")

    base = files.locate(root) if root else url.rpartition("/")[0]
    urls = [files.locate(path) if "://" in path or os.path.isabs(path) else f"{base}/{path}" for path in labels]
    if all(map(files.is_local, urls)):
        found = list(map(describe, urls, labels))
    else:
        found = list(read_ahead(lambda pair: describe(*pair), zip(urls, labels, strict=True)))
    if found and all(file.problem for file in found):
        raise InputError(f"no file in {url} exists ({found[0].problem}); --list-root says where its paths start")
    items = (Item.of(file, file.name, labels[file.name], 0, file.size, file.problem) for file in found)
    return Index(to_table(items), ignored=len(entries) - len(labels))


def _entries(url: str) -> list[tuple[str, str]]:
    contents = text.read_text(url)
    if (rows := text.table(url, contents, _COLUMNS, required="path")) is not None:
        return [(row["path"], row.get("label", "")) for row in rows]
    return [_split(line) for line in text.lines(contents)]


def _split(line: str) -> tuple[str, str]:
    """With no header, a label is a number after the path, or any text after an image's name and a separator."""
    if is_image_by_name(line):
        return line, ""
    match = _NAME_THEN_TEXT.fullmatch(line) or _PATH_THEN_NUMBER.fullmatch(line)
    return (match[1], match[2]) if match else (line, "")
