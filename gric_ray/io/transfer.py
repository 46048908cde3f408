"""Copies and moves files between folders of one store."""

import contextlib
import os
from collections.abc import Iterable
from functools import partial

from gric_ray.errors import StorageError
from gric_ray.io import files
from gric_ray.io.parallel import ParallelMap


def copy_files(urls: Iterable[str], folder: str, parallel_map: ParallelMap) -> None:
    """Copy files into `folder`, under their own names."""
    list(parallel_map(partial(_copy, folder), urls))


def move_files(urls: Iterable[str], folder: str, parallel_map: ParallelMap) -> None:
    """Move files into `folder`. On a remote store they are copied first, so a move that is cut short loses nothing."""
    urls = list(urls)
    if not files.is_local(folder):
        copy_files(urls, folder, parallel_map)
        list(files.map_requests(folder, files.remove, urls))
        return
    try:
        os.makedirs(folder, exist_ok=True)
        for url in urls:
            os.replace(url, f"{folder}/{os.path.basename(url)}")
    except OSError as error:
        raise StorageError(f"cannot write {folder}: {error.strerror}") from error


def remove_empty_folders(folder: str, *, up_to: str) -> None:
    """Remove a local folder's empty subfolders, and then itself and its parents below `up_to` if they are empty."""
    if not files.is_local(folder) or os.path.islink(folder):
        return
    candidates = [top for top, _, _ in os.walk(folder, topdown=False)]
    while (folder := os.path.dirname(folder)).startswith(f"{up_to}/"):
        candidates.append(folder)
    for candidate in candidates:
        with contextlib.suppress(OSError):
            os.rmdir(candidate)


def _copy(folder: str, url: str) -> None:
    files.write(f"{folder}/{url.rpartition('/')[2]}", files.read(url))
