"""A per-machine cache for whatever is slow to derive from a model. All of it can be deleted at any time."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock
import platformdirs

from gric_ray.errors import StorageError, first_line, is_full_disk


def cache_folder() -> Path:
    return Path(os.environ.get("GRIC_RAY_CACHE") or platformdirs.user_cache_dir("gric-ray"))


def _folder(kind: str, key: object) -> Path:
    return cache_folder() / kind / hashlib.sha256(repr(key).encode()).hexdigest()[:24]


def is_cached(kind: str, key: object) -> bool:
    return _folder(kind, key).exists()


def cached(kind: str, key: object, build: Callable[[Path], object]) -> Path:
    """Return the cache folder for a key, calling `build` to fill it the first time.

    If several processes ask at once, one builds it and the others wait.
    """
    folder = _folder(kind, key)
    try:
        if not folder.exists():
            _build_once(folder, build)
    except Exception as error:
        if isinstance(error, OSError) or is_full_disk(error):
            where = f"the cache {cache_folder()}, which GRIC_RAY_CACHE can move"
            raise StorageError(f"cannot prepare the model in {where}: {first_line(error)}") from error
        raise
    return folder


def _build_once(folder: Path, build: Callable[[Path], object]) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if folder.exists():
            return
        unfinished = folder.with_suffix(".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)  # left by a process that was killed
        try:
            unfinished.mkdir()
            build(unfinished)
            unfinished.rename(folder)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
