"""The per-machine cache of what is slow to derive from a model. All of it can be deleted at any time."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock
import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("GRIC_RAY_CACHE") or platformdirs.user_cache_dir("gric-ray"))


def cached(kind: str, key: object, build: Callable[[Path], object]) -> Path:
    """The folder that `build` fills. Of the processes that ask at once, one builds and the others wait."""
    folder = cache_folder() / kind / hashlib.sha256(repr(key).encode()).hexdigest()[:24]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                unfinished = folder.with_suffix(".unfinished")
                shutil.rmtree(unfinished, ignore_errors=True)
                unfinished.mkdir()
                build(unfinished)
                unfinished.rename(folder)
    return folder
