"""Walks local and remote folders lazily, and looks up the size and version of files."""

import itertools
import os
import stat
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from gric_ray.errors import InputError, StorageError
from gric_ray.io import files
from gric_ray.io.remote import is_s3
from gric_ray.io.sorting import external_sort

FIRST_ENTRIES = 1000
_BATCH_NAMES = 8192
_SYSTEM_NAMES = {
    "__macosx",
    "thumbs.db",
    "desktop.ini",
    "$recycle.bin",
    "system volume information",
    "@eadir",
    "lost+found",
}
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "last_modified", "updated")


class File(NamedTuple):
    """A file in a source. `name` is relative to the source's root, and `version` changes when the contents do."""

    url: str
    name: str
    size: int
    version: str
    problem: str | None = None
    label_column: str | None = None  # where a container's labels are to be taken from
    exclude: tuple[str, ...] = ()  # the patterns of a container's images to leave out
    masks_as_images: bool = False


def is_system_file(name: str) -> bool:
    """Tell whether any part of a path is hidden, or is operating system clutter such as __MACOSX."""
    return any(
        (part[:1] == "." and part not in (".", "..")) or part in _SYSTEM_NAMES for part in name.lower().split("/")
    )


def stat_file(url: str, name: str) -> File:
    """Look up one file's size and version. A failure is recorded as the file's `problem` instead of ending the job."""
    try:
        info = file_info(url)
    except OSError as error:
        return File(url, name, 0, "", f"cannot read: {error.strerror or error}")
    except StorageError as error:
        if not files.is_web(url):
            raise
        return File(url, name, 0, "", f"cannot read: {error}")
    if info is None or info["type"] != "file":
        return File(url, name, 0, "", f"no such file: {url}")
    return file_of(url, name, info)


def file_info(url: str) -> dict[str, Any] | None:
    """Return fsspec-style details of a path, or None if it does not exist."""
    try:
        if not files.is_local(url):
            return dict(files.request(url, lambda fs, path: fs.info(path)))
        status = os.stat(url)
    except (FileNotFoundError, NotADirectoryError):
        return None
    kind = "directory" if stat.S_ISDIR(status.st_mode) else "file" if stat.S_ISREG(status.st_mode) else "other"
    return {"type": kind, "size": status.st_size, "mtime": status.st_mtime_ns}


def file_of(url: str, name: str, info: dict[str, Any]) -> File:
    """Make a `File` from fsspec-style details, with its ETag or modification time as the version."""
    version = str(next((info[key] for key in _VERSION_KEYS if info.get(key)), ""))
    # A time in whole seconds, as unpacked archives have, is too coarse to identify a file, so the path is added.
    is_coarse = not version or version.endswith("000000000")
    return File(url, name, info["size"] or 0, version + ascii(files.without_query(url)) * is_coarse)


def local_names(
    root: str, prefix: str, enters: Callable[[str], bool], ancestors: frozenset[str] = frozenset()
) -> Iterator[str]:
    """Yield the names of all files under `root`/`prefix` in sorted order, following links but not cycles.

    fsspec's walk skips linked folders, and data sets are often made of links.
    """
    real = os.path.realpath(f"{root}/{prefix}")
    if real in ancestors:
        return
    for entry in _sorted_entries(f"{root}/{prefix}"):
        name = prefix + entry
        if not name.endswith("/"):
            yield name
        elif not enters(name):
            continue
        elif os.access(f"{root}/{name}", os.R_OK | os.X_OK):
            yield from local_names(root, name, enters, ancestors | {real})
        elif not is_system_file(entry):
            raise InputError(f"cannot read the folder {root}/{name[:-1]}: permission denied")


def _sorted_entries(folder: str) -> Iterator[str]:
    """Yield a folder's entries in sorted order, with a slash after each subfolder. A large folder is sorted on disk.

    `os.scandir` gives each entry's type, which saves a request per file on a network mount.
    """
    with os.scandir(os.fsencode(folder)) as scan:
        names = (e.name + b"/" * (os.path.isdir(e) if e.is_symlink() else e.is_dir()) for e in scan)
        first = list(itertools.islice(names, _BATCH_NAMES))
        if len(first) < _BATCH_NAMES:
            yield from map(os.fsdecode, sorted(first))
            return
        batches = itertools.chain([first], iter(lambda: list(itertools.islice(names, _BATCH_NAMES)), []))
        for table in external_sort((pa.table({"name": batch}) for batch in batches), [("name", "ascending")]):
            for piece in table.to_batches(_BATCH_NAMES):
                yield from map(os.fsdecode, piece["name"].to_pylist())


def first_entries(folder: str) -> tuple[list[str], list[str]]:
    """Return the subfolders and files among a folder's first 1,000 entries, at a bounded cost on disks and S3."""
    if files.is_local(folder):
        with os.scandir(folder) as scan:
            entries = [(entry.name, entry.is_dir()) for entry in itertools.islice(scan, FIRST_ENTRIES)]
    elif is_s3(folder):
        found = itertools.islice(s3_files(folder, "", Delimiter="/"), FIRST_ENTRIES)
        entries = [(file.name.removesuffix("/"), file.name.endswith("/")) for file in found]
    else:
        listed = files.request(folder, lambda fs, path: fs.ls(path, detail=True))
        entries = [(e["name"].rstrip("/").rpartition("/")[2], e["type"] == "directory") for e in listed]
    visible = sorted(entry for entry in entries if entry[0] and not is_system_file(entry[0]))
    return [name for name, is_folder in visible if is_folder], [name for name, is_folder in visible if not is_folder]


def s3_files(root: str, prefix: str, *, after: str | None = None, **options: str) -> Iterator[File]:
    """Yield the S3 objects under `root` whose names start with `prefix`, page by page and in the store's own order.

    With the option `Delimiter="/"`, each subfolder is one entry whose name ends in a slash.
    """
    url = f"{root}/{prefix}"
    bucket, _, start = url.partition("://")[2].partition("/")
    query = {"Bucket": bucket, "Prefix": start} | options
    cursor = {} if after is None else {"StartAfter": start + after[len(prefix) :]}

    def list_page(fs: Any, _: str) -> dict[str, Any]:
        return dict(fs.call_s3("list_objects_v2", **query, **cursor, **fs.req_kw))

    while True:
        page = files.request(url, list_page)
        folders = [{"Key": entry["Prefix"], "Size": 0} for entry in page.get("CommonPrefixes", [])]
        for entry in folders + page.get("Contents", []):
            name = prefix + entry["Key"][len(start) :]
            yield file_of(f"{root}/{name}", name, entry | {"size": entry["Size"]})
        if not page["IsTruncated"]:
            return
        cursor = {"ContinuationToken": page["NextContinuationToken"]}


def sorted_files(root: str, found: Iterator[File]) -> Iterator[File]:
    """Sort remote files under `root` by name, on disk if there are many."""
    rows = ({"name": file.name, "size": file.size, "version": file.version} for file in found)
    batches = iter(lambda: list(itertools.islice(rows, _BATCH_NAMES)), [])
    for table in external_sort(map(pa.Table.from_pylist, batches), [("name", "ascending")]):
        yield from (File(f"{root}/{row['name']}", **row) for row in table.to_pylist())


def remote_files(root: str, prefix: str, enters: Callable[[str], bool]) -> Iterator[File]:
    """Walk a remote tree one folder at a time. fsspec's walk and glob silently skip a folder that they cannot list."""
    folder = f"{root}/{prefix}".rstrip("/")
    inside = files.filesystem(folder)[1].rstrip("/")
    fresh = {"refresh": True} if folder.startswith("hf://") else {}  # it has a cache of its own
    for info in sorted(
        files.request(folder, lambda fs, path: fs.ls(path, detail=True, **fresh)), key=lambda e: e["name"]
    ):
        name = prefix + info["name"].rstrip("/")[len(inside) + 1 :]
        if name == prefix:  # a marker of the folder itself
            continue
        if info["type"] != "directory":
            yield file_of(f"{root}/{name}", name, info)
        elif enters(f"{name}/"):
            yield from remote_files(root, f"{name}/", enters)
