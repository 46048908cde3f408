"""Finds the result that a request is about: the folder as it is now, or an earlier day in its history."""

import functools
import threading

from gric_ray.data.sources.walk import stat_file
from gric_ray.errors import GricRayError, InputError
from gric_ray.io import tables
from gric_ray.results.boxes.suspects import has_boxes
from gric_ray.results.folder import ResultFolder
from gric_ray.results.layout import FolderLayout
from gric_ray.reviewing.open_result import OpenResult


class BusyError(GricRayError):
    """A job is writing the folder."""


class UnknownImageError(InputError):
    """A request names an image, or a day or version of a set, that the folder does not have."""


class ReviewSession:
    """Opens the folder again whenever a job has changed it."""

    def __init__(self, root: str) -> None:
        self._layout, self._lock, self._closing = FolderLayout(root), threading.RLock(), threading.Event()
        self._open(self._version_now())

    def close(self) -> None:
        self._closing.set()
        self._result.close()

    @property
    def version(self) -> str:
        """Changes whenever a job has finished in the folder."""
        with self._lock:
            self.result()
            return str(self._version)

    @property
    def has_boxes(self) -> bool:
        """Whether the folder had a box audit when it was last opened."""
        return any(map(has_boxes, self._result.folder.result_sets))

    def result(self) -> OpenResult:
        with self._lock:
            if (version := self._version_now()) is None:
                raise BusyError("A job is writing this folder; try again when it has finished.")
            if version != self._version:
                self._open(version)
            return self._result

    def history(self) -> list[ResultFolder]:
        """Return the entries of the folder's history, newest first."""
        with self._lock:
            self.result()
            return self._history()

    def holding(self, part: str, name: str, date: str | None = None, version: str | None = None) -> OpenResult:
        """Return the newest result that has the set `name` with this date and this version of its files, if given.

        A job may give the name to other images while a page is open, so the name alone does not identify them.
        """

        def holds(folder: ResultFolder) -> bool:
            if not (found := folder.results.get(part, {}).get(name)):
                return False
            return date in (None, "", found.images.date) and version in (None, "", found.images.version)

        with self._lock:
            current = self.result()
            if not (date or version) or holds(current.folder):
                return current
            if entry := next(filter(holds, self._history()), None):
                return self._open_entry(entry.root)
        raise UnknownImageError(
            f"This folder no longer has those images of the set {name}{f' from {date}' if date else ''}."
        )

    def _open(self, version: str | None) -> None:
        self._result, self._version = OpenResult(self._layout.root, self._closing), version
        self._history = functools.cache(self._result.folder.history)
        self._open_entry = functools.lru_cache(3)(functools.partial(OpenResult, closing=self._closing))

    def _version_now(self) -> str | None:
        run, manifest = (stat_file(url, "") for url in (self._layout.run, self._layout.manifest))
        return None if run.problem else tables.digest_of([run.version, manifest.version])
