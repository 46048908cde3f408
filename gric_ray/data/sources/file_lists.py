"""Reads lists of image files: a table with a path column, OpenOOD's `path label` lines, or one path per line."""

import itertools
import os
import re
from collections.abc import Iterator

import pyarrow as pa

from gric_ray.data.decoding.formats import is_image_by_name
from gric_ray.data.sources.base import METADATA_COLUMN, Index, printable
from gric_ray.data.sources.file_ranges import MAX_SHARD_FILES, split_into_ranges
from gric_ray.data.sources.loose_files import index_of, path_of
from gric_ray.data.sources.walk import stat_file
from gric_ray.errors import InputError
from gric_ray.io import files, text
from gric_ray.io.sorting import external_sort

SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list")

_COLUMNS: dict[str, tuple[str, ...]] = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image", "url", "uri", "imageurl"),
    "label": ("label", "class", "classname", "category"),
}
_ENTRIES = pa.schema({"path": pa.string(), "label": pa.string(), METADATA_COLUMN: pa.string()})
_NAME_THEN_TEXT = re.compile(r'"?(.+\.[A-Za-z]\w{1,3})"?\s*[,;\s]\s*"?([^/\\]+?)"?')
_BACKSLASH = re.compile(r"\\(?!x[89a-f][0-9a-f])")
_PATH_THEN_NUMBER = re.compile(r"(.+?)\s+(-?\d+)")


Entry = tuple[str, str | None, str | None]  # path, label, cells


def list_shards(url: str, label_column: str | None = None) -> Iterator[list[Entry]]:
    """Split a list's entries into shards. They are sorted by path first, so a shuffled list gives the same shards."""
    entries = entries_of(url, label_column)
    batches = iter(lambda: list(itertools.islice(entries, MAX_SHARD_FILES)), [])
    unsorted = (pa.table(list(map(list, zip(*batch, strict=True))), schema=_ENTRIES) for batch in batches)
    ordered = (
        entry
        for table in external_sort(unsorted, [("path", "ascending")])
        for entry in zip(*(column.to_pylist() for column in table.columns), strict=True)
    )
    repeats = (list(same) for _, same in itertools.groupby(ordered, lambda entry: entry[0]))
    return (
        [entry for same in shard for entry in same] for shard in split_into_ranges(repeats, lambda same: same[0][0])
    )


def index_list_shard(url: str, root: str, entries: list[Entry]) -> Index:
    """Build the index of one shard of a list. An image's id is its path as listed; a repeated path counts once."""
    labels: dict[str, str | None] = {}
    for path, label, _ in entries:
        if labels.setdefault(path, label) != label:
            raise InputError(f"{url} lists {path} twice, labelled {labels[path]} and {label}")
    urls = {path: os.fsdecode(files.name_on_disk(path_of(root, path, listed=True))) for path in labels}
    map_paths = map if all(map(files.is_local, urls.values())) else files.threaded_map
    found = list(map_paths(lambda path: stat_file(urls[path], path), labels))
    cells = {path: metadata for path, _, metadata in reversed(entries)}
    items = index_of(found, labels.values()).items.append_column(
        METADATA_COLUMN, pa.array(map(cells.get, labels), pa.string())
    )
    return Index(items, ignored=len(entries) - len(labels))


def entries_of(url: str, label_column: str | None) -> Iterator[Entry]:
    """Yield the path, label and other cells of each entry, in the list's order."""
    contents = text.Text.at(url)
    rows = text.table(contents, _columns(label_column), required="path", rest=METADATA_COLUMN)
    plain = ((*split_line(line), None) for line in text.lines(contents))
    for written, given, cells in (
        plain if rows is None else ((r["path"], r.get("label", ""), r[METADATA_COLUMN]) for r in rows)
    ):
        path = id_of(written)
        if not path:
            raise InputError(f"{url} has a row with the label {given!r} and no path")
        yield path, None if given in ("", "-1") else given, cells


def header_of(contents: text.Text, label_column: str | None) -> text.Header | None:
    """Find a list's header, with the positions of its `path` and `label`. A list of plain lines has none."""
    return text.find_header(contents, _columns(label_column), required="path")


def id_of(written: str) -> str:
    """Return the id of the image at a path as a list spells it."""
    return written if "://" in written else printable(_BACKSLASH.sub("/", written).removeprefix("./"))


def _columns(label_column: str | None) -> dict[str, tuple[str, ...]]:
    return _COLUMNS | ({"label": (text.heading(label_column),)} if label_column else {})


def split_line(line: str) -> tuple[str, str]:
    """Split a line of a list without a header into its path and label.

    The label is a number after the path, or any text after an image's name and a separator.
    """
    if is_image_by_name(line) or (files.is_web(line) and len(line.split()) == 1 and "?" in line):
        return line, ""
    match = _NAME_THEN_TEXT.fullmatch(line) or _PATH_THEN_NUMBER.fullmatch(line)
    return (match[1], match[2]) if match else (line, "")
