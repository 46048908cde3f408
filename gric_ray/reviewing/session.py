"""Holds what the server keeps between requests: the result as it is now, and the decisions on it."""

import tempfile
import threading
from typing import Any

import pyarrow as pa

from gric_ray.data.sources.walk import stat_file
from gric_ray.errors import GricRayError, InputError
from gric_ray.results.decisions import DecisionLog, DecisionReader
from gric_ray.results.folder import ResultFolder
from gric_ray.results.layout import FolderLayout
from gric_ray.results.staleness import out_of_date
from gric_ray.results.writer import FolderWriter
from gric_ray.reviewing.queries import ResultQueries
from gric_ray.reviewing.search import SimilaritySearch
from gric_ray.reviewing.thumbnails import Thumbnails


class BusyError(GricRayError):
    """A job is writing the folder."""


class OpenResult:
    """The folder as one finished job left it, with all that the routes need to query it and to decide on its images."""

    def __init__(self, root: str) -> None:
        self.folder = folder = ResultFolder.finished(root)
        if not folder.results:
            raise InputError(f"{root} holds embeddings alone; audit or score them first")
        self._lock, self._reader = threading.RLock(), DecisionReader(folder)
        self._log = self._reader.read_new()
        self._decided = {(result.part, result.name): self._log.about(result.images) for result in folder.result_sets}
        self._standing: dict[str, pa.Table] = {}
        self._files = tempfile.TemporaryDirectory(prefix="gric-ray-")  # removed when no request needs it any more
        self.queries = ResultQueries(folder, self._files.name)
        self.search = SimilaritySearch(folder, self.queries)
        self.thumbnails = Thumbnails(folder, self.queries, self.search)
        unused = (self._log.note_on_unused(r.images, self._decided[r.part, r.name]) for r in folder.result_sets)
        self.notes = [*out_of_date(folder, folder.result_sets, self._log), *dict.fromkeys(filter(None, unused))]

    def close(self) -> None:
        self._files.cleanup()

    def decided(self, part: str) -> pa.Table:
        """Return the set, id, decision and label of each decided image of a part, oldest first."""
        self.queries.sets_of(part)  # refuses an unknown part
        with self._lock:
            self._read_new_decisions()
            if part not in self._standing:
                standing = ((name, self._decided[part, name].standing) for name in self.folder.results[part])
                named = (rows.append_column("set", pa.repeat(name, len(rows))) for name, rows in standing)
                self._standing[part] = (
                    pa.concat_tables(named).sort_by("time").select(["set", "id", "decision", "label"])
                )
            return self._standing[part]

    def decide(self, part: str, rows: list[dict[str, Any]]) -> None:
        """Store rows of set, id, decision and label. Returns once they are stored."""
        with self._lock:
            self._read_new_decisions()
            time, results = self._log.next_time, self.folder.results[part]
            by_set = {
                name: [row | {"time": time} for row in rows if row["set"] == name] for name in {r["set"] for r in rows}
            }
            logs = (DecisionLog.of(results[name].images, own) for name, own in by_set.items())
            FolderWriter.add_decisions(self.folder, DecisionLog.joined(logs))

    def _read_new_decisions(self) -> None:
        if len(new := self._reader.read_new()):
            self._log, self._standing = DecisionLog.joined([self._log, new]), {}
            for result in self.folder.result_sets:
                self._decided[result.part, result.name] += new.about(result.images)


class ReviewSession:
    """Opens the folder again whenever a job has changed it."""

    def __init__(self, root: str) -> None:
        self._layout, self._lock = FolderLayout(root), threading.Lock()
        self._version = self._version_now()
        self._result = OpenResult(root)

    def close(self) -> None:
        self._result.close()

    def result(self) -> OpenResult:
        with self._lock:
            if (version := self._version_now()) is None:
                raise BusyError(
                    "A job is writing this folder. Your decisions are safe; try again when it has finished."
                )
            if version != self._version:
                self._result, self._version = OpenResult(self._layout.root), version
            return self._result

    def _version_now(self) -> tuple[str, str] | None:
        run, manifest = (stat_file(url, "") for url in (self._layout.run, self._layout.manifest))
        return None if run.problem else (run.version, manifest.version)
