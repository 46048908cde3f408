"""From what the user typed (a file, folder, glob or brace range) to the files it means."""

import os
import re
import stat
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import braceexpand
from fsspec.implementations.local import LocalFileSystem

from gric_ray.errors import InputError
from gric_ray.storage import files

_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information", "@eadir", "lost+found"}
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "updated")


class File(NamedTuple):
    """`name` is relative to the source's root. `version` changes when the contents do."""

    url: str
    name: str
    size: int
    version: str
    problem: str | None = None


def is_litter(name: str) -> bool:
    """Hidden files and what operating systems leave about, at any depth of the path."""
    return any((part[:1] == "." and part not in (".", "..")) or part in _LITTER for part in name.lower().split("/"))


def find(source: str) -> list[File]:
    """Sorted by name. A path that exists is taken as it is, even if it has [ or * in it."""
    if (info := _info(source)) is not None:
        is_folder = info["type"] == "directory"
        return sorted(_under(source, "")) if is_folder else [_file(source, source.rpartition("/")[2], info)]
    magic = re.search(r"[*?\[{]", source)
    if not magic:
        raise InputError(f"no such file or folder: {source}")
    root = source[: magic.start()].rpartition("/")[0]
    try:
        patterns = list(braceexpand.braceexpand(source))
    except ValueError as error:  # unbalanced braces
        raise InputError(f"no such file or folder: {source}") from error
    with ThreadPoolExecutor(files.CONNECTIONS) as pool:
        found = {file for matches in pool.map(lambda pattern: _matches(root, pattern), patterns) for file in matches}
    if not found:
        raise InputError(f"nothing matches {source}")
    return sorted(found)


def describe(url: str, name: str) -> File:
    """One named file. If it cannot be had, that is the file's problem and not the job's."""
    try:
        info = _info(url)
    except OSError as error:
        return File(url, name, 0, "", f"cannot read: {error.strerror or error}")
    if info is None or info["type"] != "file":
        return File(url, name, 0, "", f"no such file: {url}")
    return _file(url, name, info)


def _matches(root: str, pattern: str) -> list[File]:
    if not re.search(r"[*?\[]", pattern):
        if _info(pattern) is None:
            raise InputError(f"no such file or folder: {pattern}")
        names = [pattern[len(root) + 1 :]]
        infos = [_info(pattern) or {}]
    elif files.is_local(root):
        names = [path[len(root) + 1 :] for path in LocalFileSystem().glob(pattern)]
        infos = [_info(f"{root}/{name}") or {"type": "file"} for name in names]
    else:
        matched = files.request(pattern, lambda fs, path: fs.glob(path, detail=True))
        names, infos = [path[len(files.filesystem(root)[1]) + 1 :] for path in matched], list(matched.values())
    found: list[File] = []
    for name, info in zip(names, infos, strict=True):
        url = f"{root}/{name}"
        if info["type"] != "directory":
            found.append(_file(url, name, info) if "size" in info else describe(url, name))
        elif name and "**" not in pattern.rpartition("/")[2]:
            found += _under(url, f"{name}/")
    return found


def _info(url: str) -> dict[str, Any] | None:
    try:
        if not files.is_local(url):
            return dict(files.request(url, lambda fs, path: fs.info(path)))
        status = os.stat(url)
    except (FileNotFoundError, NotADirectoryError):
        return None
    kind = "directory" if stat.S_ISDIR(status.st_mode) else "file" if stat.S_ISREG(status.st_mode) else "other"
    return {"type": kind, "size": status.st_size, "mtime": status.st_mtime_ns}


def _file(url: str, name: str, info: dict[str, Any]) -> File:
    version = str(next((info[key] for key in _VERSION_KEYS if info.get(key)), ""))
    # A time in whole seconds, as unpacked archives have, does not tell a moved file from another of its name and size.
    is_vague = not version or version.endswith("000000000")
    return File(url, name, info["size"] or 0, version + ascii(url) * is_vague)


def _under(folder: str, prefix: str, above: frozenset[str] = frozenset()) -> Iterator[File]:
    if not files.is_local(folder):
        inside = len(files.filesystem(folder)[1].rstrip("/")) + 1
        for path, info in files.request(folder, lambda fs, path: fs.find(path, detail=True)).items():
            if info["type"] == "file" and not path.endswith("/"):
                yield _file(f"{folder}/{path[inside:]}", prefix + path[inside:], info)
        return
    # fsspec's walk skips linked folders, and data sets are often assembled from links.
    real = os.path.realpath(folder)
    if real in above:
        return
    for entry in os.scandir(folder):
        # The entry knows its own kind, which spares a request a file on a network mount.
        if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
            yield describe(entry.path, prefix + entry.name)
        elif os.access(entry, os.R_OK | os.X_OK):
            yield from _under(entry.path, f"{prefix}{entry.name}/", above | {real})
        elif not is_litter(entry.name):
            raise InputError(f"cannot read the folder {entry.path}: permission denied")
